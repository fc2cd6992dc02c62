# The fastest decoding of each stream.
kind: latency
