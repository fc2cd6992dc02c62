"""The `ssd-tune` command line."""
