"""The engine's loop: its thread, its loaded models, and the step that prefills and decodes."""
