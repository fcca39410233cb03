"""Dispatcher on the bundled engine."""
