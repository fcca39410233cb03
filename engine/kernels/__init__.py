"""The arithmetic that models are built from."""
