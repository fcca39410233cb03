"""The store. Start reading at `store.py`."""
