"""Checks a machine's health, measures it, and predicts how fast each model will decode on it.

`inspection` gathers the `facts`, `checks` grade them, and `outlook` predicts from them.
"""
