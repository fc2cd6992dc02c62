"""A frozen config beside its baselines, beside its own record, or beside another config."""
