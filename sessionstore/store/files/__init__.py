"""A store's folder: its payloads, its locks, and the one seam to the disk."""
