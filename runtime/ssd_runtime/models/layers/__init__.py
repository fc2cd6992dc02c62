"""Parts of a layer. Each names its tensors, shapes, sharding and forward pass. Only `ops` imports torch."""
