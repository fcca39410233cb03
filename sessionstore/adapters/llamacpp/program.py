"""Find llama-server. Every start with a GGUF file asks, so this imports next to nothing."""

import shutil

from sessionstore.errors import StoreError


def find() -> str | None:
    return shutil.which("llama-server")


def require() -> str:
    found = find()
    if found is None:
        raise StoreError(
            "llama.cpp needs llama-server on the PATH; install it with `brew install llama.cpp` or "
            "`conda install -c conda-forge llama.cpp`, or run the model with --backend engine"
        )
    return found
