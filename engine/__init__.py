"""A small inference engine on NumPy arrays, which resumes conversations from a store."""

from sessionstore.chat.requests import ContextFull, Result, Reuse
from sessionstore.chat.sampling import Sampling
from sessionstore.engine.chat import Chat
from sessionstore.engine.engine import Engine, Watcher
from sessionstore.engine.errors import ModelError

__all__ = ["Chat", "ContextFull", "Engine", "ModelError", "Result", "Reuse", "Sampling", "Watcher"]
