"""Model families, their weights and the forward pass."""
