"""Numbered SQL migrations of the catalogue. A released one is never edited."""
