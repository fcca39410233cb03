"""What programs may rely on. Each release has a frozen copy of it, and `make docs` writes the page of commands."""

import dataclasses
import enum
import importlib
import inspect
import itertools
import re
import sys
from pathlib import Path

import pytest
import typer

from sessionstore.cli import app_for
from sessionstore.server.app import ROUTERS

ROOT = Path(__file__).parents[2]
RELEASES, REFERENCE = sorted(ROOT.glob("tests/fixtures/surface-*.txt")), ROOT / "docs/commands.md"
# Each released line that was broken on purpose, with the line that takes its place or None. The changelog says why.
BROKEN = {}
# These also have attributes for the other parts of the package, which are not public.
ONLY = {
    "Divergence": ["position", "cost"],
    "Remote": ["connect", "disconnect", "sync", "status", "prune", "start", "fetch"],
    "Engine": ["load", "generate", "geometry", "tokenizer"],
    "Chat": ["__init__", "say", "carry_over", "reload"],
}
OPENING = """\
# Commands

This page is generated from `--help` by `make docs`.

Results go to stdout; progress and status go to stderr. The exit status is 0 on success, 1 on a failure or a
finding, and 2 on wrong usage. `sessionstore --install-completion` sets up your shell.

An option may be given only once, unless its help says that it can be repeated.

Sizes are read as `500MB` (thousands), or `2G` and `1.5GiB` (1,024s); counts as `8,192` or `8k`; ages as `7d`,
`12 hours` or `1h 30m`.

| variable | meaning |
|---|---|
| `SESSIONSTORE_DIR` | The store's folder, unless `--store` is given. By default in your data folder |
| `SESSIONSTORE_CACHE` | The folder of packed weights, compiled kernels and digests. By default in your cache folder |
| `SESSIONSTORE_KERNELS` | `numpy` runs the reference kernels |
| `LLAMA_API_KEY` | The key of the server given with `--llama-server` |
"""


def commands(command=None, context=None, name="sessionstore"):
    command = command or typer.main.get_command(app_for())
    context = typer.Context(
        command, parent=context, info_name=name, terminal_width=100, help_option_names=["-h", "--help"]
    )
    if not getattr(command, "commands", None):
        yield context
    for child, below in getattr(command, "commands", {}).items():
        yield from commands(below, context, child)


def parameters(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare))


def described(name, value):
    if isinstance(value, enum.EnumType):
        yield f"{name}: {', '.join(value)}"
    elif inspect.isclass(value) and not issubclass(value, Exception):
        if dataclasses.is_dataclass(value):
            yield f"{name}: {', '.join(field.name for field in dataclasses.fields(value))}"
        fields = getattr(value, "__dataclass_fields__", ())
        own = [key for key in vars(value) if key[0] != "_" and key not in fields]
        is_written = "__init__" in vars(value) and value.__init__.__code__.co_filename.endswith(".py")
        for key in ONLY.get(value.__name__, ["__init__"] * is_written + own):
            member = getattr(value, key)
            yield f"{name}.{key}{parameters(member) if callable(member) else ''}"
    else:
        yield name + (parameters(value) if inspect.isfunction(value) else "")


def surface():
    lines = []
    for module in map(
        importlib.import_module, ["sessionstore", "sessionstore.engine", "sessionstore.formats"]
    ):
        lines += [
            line
            for name in module.__all__
            for line in described(f"{module.__name__}.{name}", getattr(module, name))
        ]
    # Importing this one needs torch.
    adapter = (ROOT / "sessionstore/adapters/transformers/__init__.py").read_text()
    lines.append(
        "sessionstore.adapters.transformers: " + re.search(r"__all__ = \[(.*)\]", adapter)[1].replace('"', "")
    )
    for context in commands():
        flags = [flag for each in context.command.params for flag in each.opts + each.secondary_opts]
        lines.append(f"$ {context.command_path} {' '.join(flags)}")
    lines += [
        f"{method} {route.path}" for router in ROUTERS for route in router.routes for method in route.methods
    ]
    return lines


def words(line):
    """Those whose place matters, and those that are given by name. A client never sees what a route calls its parts."""
    found = re.findall(r"[^\s(),]+", re.sub(r"/{.*?}", "/{}", line))
    ordered = list(itertools.takewhile(lambda word: word[0] not in "*-", found))
    return ordered, [word for word in found[len(ordered) :] if word != "*"]


def keeps(line, released):
    """Whether a program that was written for the released line still works."""
    (ordered, named), (old_ordered, old_named) = words(line), words(released)
    if old_ordered[0].endswith(":"):  # Fields are read by name, so a new one may stand anywhere.
        return [word for word in ordered if word in old_ordered] == old_ordered
    # A parameter that was required may gain a default.
    old = {*old_ordered, *old_named}
    now = [name if (name := word.partition("=")[0]) in old else word for word in ordered + named]
    needs_more = line.endswith(")") and any(word.isidentifier() for word in set(now) - old)
    return now[: len(ordered)][: len(old_ordered)] == old_ordered and old <= set(now) and not needs_more


def lost(released, lines):
    return [old for old in released if not any(keeps(line, old) for line in lines)]


def reference():
    parts = [
        f"## {context.command_path.partition(' ')[2]}\n\n```text\n{context.get_help()}\n```\n"
        for context in commands()
    ]
    return "\n".join([OPENING, *parts])


def test_all_that_was_released_is_still_there():
    released = dict.fromkeys(line for file in RELEASES for line in file.read_text().splitlines())
    assert len(RELEASES) >= 2 and lost(filter(None, map(BROKEN.get, released, released)), surface()) == []


@pytest.mark.parametrize(
    ("released", "additions", "breaks"),
    [
        ("f(a, b)", ["f(a, b=1)", "f(a, b, c=1, *, d=2)"], ["g(a, b)", "f(a)", "f(a, c)", "f(b, a)"]),
        ("f(a, b=1)", ["f(a, b=1, **c)"], ["f(a, b=2)", "f(a, b)", "f(a, *, b=1)", "f(a, c=0, b=1)"]),
        ("f(*, a=1, b=2)", ["f(*, b=2, c=3, a=1)", "f(a=1, *, b=2)"], ["f(*, a=1)", "f(*, a=1, b=2, c)"]),
        ("Hit: a, b", ["Hit: a, c, b"], ["Hit: a", "Hit: b, a", "Miss: a, b"]),
        ("Hit.size", [], ["Hit.sizes", "Hit.size(self)"]),
        ("$ cp a b --all", ["$ cp a b -v --all"], ["$ cp a b", "$ cp b a --all", "$ mv a b --all"]),
        ("GET /a/{b}", ["GET /a/{c}"], ["POST /a/{b}", "GET /a", "GET /a/{b}/c"]),
    ],
)
def test_an_addition_passes_and_a_break_does_not(released, additions, breaks):
    assert [line for line in additions + breaks if lost([released], [line, "GET /new"])] == breaks


def test_the_command_reference_is_up_to_date():
    assert reference().split() == REFERENCE.read_text().split()


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    if sys.argv[1:] == ["--freeze"]:
        with open(ROOT / f"tests/fixtures/surface-{len(RELEASES) + 1}.txt", "x") as frozen:
            print(*surface(), sep="\n", file=frozen)
