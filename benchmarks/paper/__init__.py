"""The SSD paper's findings, measured on one model pair."""
