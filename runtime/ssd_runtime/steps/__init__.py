"""Fixed-shape model steps, captured once per shape bucket and replayed."""
