"""A small inference engine on NumPy arrays, which resumes conversations from a store."""

from sessionstore.engine.chat import Chat
from sessionstore.engine.conversation import Reuse
from sessionstore.engine.engine import Engine, Watcher
from sessionstore.engine.errors import ContextFull, ModelError
from sessionstore.engine.generation import Result
from sessionstore.engine.sampling import Sampling

__all__ = ["Chat", "ContextFull", "Engine", "ModelError", "Result", "Reuse", "Sampling", "Watcher"]
