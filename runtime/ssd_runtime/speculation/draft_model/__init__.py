"""Proposes tokens with a second, smaller model: SD, SSD and the worker that hosts the draft."""
