"""Resume Hugging Face transformers models from the store. It needs the `transformers` extra."""

from sessionstore.errors import needing

with needing("the adapter for transformers", "transformers"):
    from sessionstore.adapters.transformers.generation import generate
    from sessionstore.adapters.transformers.identity import identity_of
    from sessionstore.adapters.transformers.transfer import restore, save

__all__ = ["generate", "identity_of", "restore", "save"]
