"""Keeps a language model's attention state on disk, so that conversations resume at once and exactly."""

import logging

from sessionstore.errors import (
    CatalogueDamaged,
    InvalidInput,
    RemoteError,
    SessionConflict,
    SessionNotFound,
    StoreError,
    StoreFull,
)
from sessionstore.remote.remote import Remote
from sessionstore.store.divergence import Divergence
from sessionstore.store.dlpack import as_array
from sessionstore.store.geometry import Geometry, Plane
from sessionstore.store.results import (
    UNLIMITED,
    CheckpointInfo,
    Compacted,
    Found,
    Hit,
    Latest,
    Limits,
    Problem,
    Reason,
    RemoteStatus,
    Removed,
    Report,
    Saved,
    SegmentInfo,
    Session,
    SessionSummary,
    Stats,
    Transcripts,
    TurnStart,
    Usage,
)
from sessionstore.store.spacing import checkpoint_positions
from sessionstore.store.store import Store

__all__ = [
    "UNLIMITED",
    "CatalogueDamaged",
    "CheckpointInfo",
    "Compacted",
    "Divergence",
    "Found",
    "Geometry",
    "Hit",
    "InvalidInput",
    "Latest",
    "Limits",
    "Plane",
    "Problem",
    "Reason",
    "Remote",
    "RemoteError",
    "RemoteStatus",
    "Removed",
    "Report",
    "Saved",
    "SegmentInfo",
    "Session",
    "SessionConflict",
    "SessionNotFound",
    "SessionSummary",
    "Stats",
    "Store",
    "StoreError",
    "StoreFull",
    "Transcripts",
    "TurnStart",
    "Usage",
    "as_array",
    "checkpoint_positions",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
