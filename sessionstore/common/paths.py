"""Paths as people type them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, it takes a name such as `~$lease.docx` for what it is."""
    return Path(os.path.expanduser(path))


def is_gone(place: str) -> bool:
    """Only an absolute path can be, since any other text may be a name on a hub."""
    return os.path.isabs(place) and not os.path.exists(place)
