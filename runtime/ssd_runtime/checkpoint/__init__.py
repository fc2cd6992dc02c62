"""Finding and reading Hugging Face checkpoints."""
