"""Paths as people type them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, it takes a name such as `~$lease.docx` for what it is."""
    return Path(os.path.expanduser(path))
