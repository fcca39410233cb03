"""Turns on the bundled engine."""
