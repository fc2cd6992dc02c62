"""Finds Hugging Face checkpoints, reads them, and loads their weights into a back end."""
