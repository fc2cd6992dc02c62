"""The draft model's side of a round: the SD and SSD proposers, and the worker that hosts them."""
