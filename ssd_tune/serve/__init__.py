"""The OpenAI-compatible server. Its modules need the `serve` extra."""
