"""The entry of the `sessionstore` command. It names what is missing where only the store is installed."""

import sys
from typing import NoReturn

from sessionstore.errors import MissingPart, needing


def main() -> NoReturn:
    try:
        with needing("this command"):
            from sessionstore import cli

            cli.main()
    except MissingPart as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
