"""What the store's calls do: look up, save, load, edit, evict and erase."""
