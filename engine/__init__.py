"""A small inference engine on NumPy arrays, which resumes conversations from a store."""

from sessionstore.engine.chat import Chat
from sessionstore.engine.engine import Engine, Watcher
from sessionstore.engine.errors import ModelError
from sessionstore.runtime.requests import ContextFull, Result, Reuse
from sessionstore.runtime.sampling import Sampling

__all__ = ["Chat", "ContextFull", "Engine", "ModelError", "Result", "Reuse", "Sampling", "Watcher"]
