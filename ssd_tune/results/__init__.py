"""What a search stores: the evidence in tuned.json, and report.json."""
