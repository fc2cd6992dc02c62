"""The passes of a search: probe, plan, tiles, trace, predict, optimize, confirm and freeze.

Each returns a frozen value, and imports only earlier passes. A folder's `__init__.py` is its entry.
"""
