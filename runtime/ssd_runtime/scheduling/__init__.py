"""Which requests run, in which pages, and when they end. Integers only, no tensors."""
