"""A store's folder while it is open: its locks, its writer and its free space."""
