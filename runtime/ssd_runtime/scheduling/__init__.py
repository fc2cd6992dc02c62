"""Decides which requests run, and in which KV pages. Integers only, no tensors."""
