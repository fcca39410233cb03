"""The turn, and what it needs of a back end. Start reading at `turn.py`."""
