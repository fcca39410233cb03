"""What programs may rely on. After adding to it, `make docs` writes the two files that are compared here."""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import typer

from sessionstore.cli import app_for
from sessionstore.server.app import ROUTERS

ROOT = Path(__file__).parents[2]
PINNED, REFERENCE = ROOT / "tests/fixtures/surface.txt", ROOT / "docs/commands.md"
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
        own = [
            key
            for key in vars(value)
            if key[0] != "_" and key not in getattr(value, "__dataclass_fields__", ())
        ]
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
    adapter = (
        ROOT / "sessionstore/adapters/transformers/__init__.py"
    ).read_text()  # importing it needs torch
    lines.append(
        "sessionstore.adapters.transformers: " + re.search(r"__all__ = \[(.*)\]", adapter)[1].replace('"', "")
    )
    for context in commands():
        flags = [
            flag
            for parameter in context.command.params
            for flag in [*parameter.opts, *parameter.secondary_opts]
        ]
        lines.append(f"$ {context.command_path} {' '.join(flags)}")
    lines += [
        f"{method} {route.path}" for router in ROUTERS for route in router.routes for method in route.methods
    ]
    return "\n".join(lines) + "\n"


def reference():
    parts = [
        f"## {context.command_path.partition(' ')[2]}\n\n```text\n{context.get_help()}\n```\n"
        for context in commands()
    ]
    return "\n".join([OPENING, *parts])


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text()


def test_the_command_reference_is_up_to_date():
    assert reference().split() == REFERENCE.read_text().split()


if __name__ == "__main__":
    PINNED.write_text(surface())
    REFERENCE.write_text(reference())
