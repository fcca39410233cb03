"""A conversation's turn, the same for every caller and every back end. Start reading at `turn.py`."""
