"""Resume mlx-lm's models from the store. It needs the `mlx` extra."""

from sessionstore.errors import needing

with needing("the adapter for mlx-lm", "mlx"):
    from sessionstore.adapters.mlx.generation import stream_generate
    from sessionstore.adapters.mlx.identity import identity_of
    from sessionstore.adapters.mlx.transfer import restore, save

__all__ = ["identity_of", "restore", "save", "stream_generate"]
