"""Launcher for a checkout: `python cli.py ls` is `sessionstore ls`."""

from pathlib import Path

import sessionstore
from sessionstore.__main__ import main

if __name__ == "__main__":
    # engine/ and migrations/ lie beside the package here, and inside it once installed.
    sessionstore.__path__.append(str(Path(__file__).resolve().parent))
    main()
