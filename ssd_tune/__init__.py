"""The tuner and the command line."""
