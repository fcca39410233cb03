"""A small inference engine on NumPy arrays, which resumes conversations from a store."""

from sessionstore.errors import ContextFull, ModelError, needing

with needing("the engine"):
    from sessionstore.engine.engine import Chat, Engine, Watcher
    from sessionstore.runtime.misses import Reuse
    from sessionstore.runtime.requests import Result, Sampling

__all__ = ["Chat", "ContextFull", "Engine", "ModelError", "Result", "Reuse", "Sampling", "Watcher"]
