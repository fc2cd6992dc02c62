"""Proposes the tokens that the target verifies."""
