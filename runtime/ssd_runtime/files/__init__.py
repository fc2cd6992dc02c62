"""Reads and writes files: text, strict JSON and atomic replacement."""
