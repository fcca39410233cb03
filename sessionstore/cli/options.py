"""The options that commands share, and how their values are read."""

import contextlib
import datetime
import enum
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from sessionstore import UNLIMITED, InvalidInput, Store, StoreError
from sessionstore.common import units
from sessionstore.common.paths import expanded
from sessionstore.store.results import DEFAULT_USER, Limit

Value = TypeVar("Value")

_MOST_COMPLETED = 2000
_NO_LIMIT = ("none", "unlimited", "off")


class StateType(enum.StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT8 = "int8"


class WeightType(enum.StrEnum):
    ORIGINAL = "original"
    INT8 = "int8"
    INT4 = "int4"


def store_path(given: str | Path | None) -> Path:
    if given == "":  # An unset shell variable must not choose some other store.
        raise typer.BadParameter("--store is empty; name a folder")
    if chosen := given or os.environ.get("SESSIONSTORE_DIR"):
        return expanded(chosen).absolute()
    import platformdirs

    return platformdirs.user_data_path("sessionstore")


def existing_store(given: str | Path | None) -> Store:
    return Store(store_path(given), create=False)


@contextlib.contextmanager
def store_if_any(given: str | Path | None) -> Iterator[Store | None]:
    """For commands to which no store is the same as an empty one."""
    path = store_path(given)
    with existing_store(path) if Store.exists(path) or path.is_file() else contextlib.nullcontext() as store:
        yield store


def _parser(parse: Callable[[str], Value]) -> Callable[[Any], Value]:
    def parsed(text: Any) -> Value:
        try:
            return parse(str(text))
        except InvalidInput as error:
            raise typer.BadParameter(str(error)) from None

    return parsed


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text.strip())
    except ValueError:
        raise InvalidInput(f"{text!r:.40} is not a date like 2026-12-31") from None


def size_limit(text: str) -> Limit:
    return UNLIMITED if text.strip().lower() in _NO_LIMIT else units.parse_size(text)


def _count_limit(text: str) -> Limit:
    return UNLIMITED if text.strip().lower() in _NO_LIMIT else units.parse_count(text)


def size_option(help: str, *, clearable: bool = False) -> Any:
    parse = size_limit if clearable else units.parse_size
    return typer.Option(parser=_parser(parse), metavar="SIZE", help=help, show_default=False)


def count_option(help: str, *, clearable: bool = False) -> Any:
    parse = _count_limit if clearable else units.parse_count
    return typer.Option(parser=_parser(parse), metavar="N", help=help, show_default=False)


def age_option(help: str) -> Any:
    return typer.Option(parser=_parser(units.parse_age), metavar="AGE", help=help, show_default=False)


def session_names(context: typer.Context, incomplete: str) -> list[str]:
    """For shell completion."""
    try:
        with existing_store(context.params.get("store") or None) as store:
            found = store.sessions(
                user=context.params.get("user") or DEFAULT_USER, prefix=incomplete, limit=_MOST_COMPLETED
            )
    except StoreError:
        return []
    return [session.name for session in found]


StoreDir = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="DIR", help="The store's folder; else $SESSIONSTORE_DIR, else your data folder."
    ),
]
User = Annotated[str, typer.Option("--user", "-u", metavar="NAME", help="Whose session it is.")]
AnyUser = Annotated[str | None, typer.Option("--user", "-u", metavar="NAME", help="Only this user's.")]
SessionName = Annotated[
    str, typer.Argument(metavar="SESSION", help="The session's name.", autocompletion=session_names)
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite an existing file.")]
Date = Annotated[
    datetime.date | None,
    typer.Option(
        parser=_parser(_date), metavar="YYYY-MM-DD", help="Take this for today, where a template prints it."
    ),
]
KvType = Annotated[
    StateType | None,
    typer.Option(
        case_sensitive=False,
        help="float32 by default; float16 halves the state, and int8 nearly quarters it.",
    ),
]
Draft = Annotated[
    str | None,
    typer.Option(
        metavar="lookup|off|MODEL",
        help="Where guesses that speed a reply up come from: by default earlier text, or also a smaller model.",
    ),
]
Weights = Annotated[
    WeightType | None,
    typer.Option(case_sensitive=False, help="Quantise the model's weights, to save memory and time."),
]
