"""Benchmarks of the scheduler: how it shares passes, and what simulating it costs."""
