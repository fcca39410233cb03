"""Occasional work on a whole store: verify, rebuild, compact and back up."""
