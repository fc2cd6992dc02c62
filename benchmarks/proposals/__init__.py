"""What trees, stopping when unsure and lookup gain."""
