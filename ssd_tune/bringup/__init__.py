"""Is this machine healthy, how fast will it decode, and what should run on it?

`inspection` gathers the `facts`, `checks` judge them, and `outlook` predicts from them.
"""
