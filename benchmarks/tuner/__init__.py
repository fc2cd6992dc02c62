"""Checks the tuner's claims on real models and in simulation."""
