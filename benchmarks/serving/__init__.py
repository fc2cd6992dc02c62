"""The server under load, and how soon it answers: `python -m benchmarks.serving --help`."""
