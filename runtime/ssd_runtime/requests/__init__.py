"""A request's state, with the processing of its prompt and of its output."""
