"""Runs engines in worker processes, so that a crash, a hang or a lack of memory costs one job."""
