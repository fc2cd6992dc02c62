"""The ops of a decoding step, their back ends and their tile parameters."""
