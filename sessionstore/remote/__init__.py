"""Share sessions and state with other stores through an S3-compatible bucket or a folder. See docs/remote.md.

Start reading at `remote.py`, and go on with `sync.py`.
"""
