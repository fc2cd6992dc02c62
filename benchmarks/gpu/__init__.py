"""What can be shown about the GPU path without a GPU."""
