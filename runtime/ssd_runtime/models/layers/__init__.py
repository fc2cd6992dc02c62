"""The parts of a layer. Each names its tensors, shapes, sharding and forward pass. Imports no torch."""
