"""The library's reference, which `make docs` writes from the docstrings. It reads the source, and so needs no torch."""

import ast
import inspect
import re
from pathlib import Path

from tests.cli.test_surface import ONLY

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
MODULES = [
    "sessionstore",
    "sessionstore.engine",
    "sessionstore.formats",
    "sessionstore.adapters.transformers",
    "sessionstore.adapters.mlx",
]
FIRST = ["Store", "Remote", "Geometry", "Plane", "Engine", "Chat"]
COMMON = {
    "geometry": "The model's identity and planes.",
    "tokens": "The token ids from position 0, as a sequence or an array of integers.",
    "user": "Whose state or session it is. Where it may be `None`, that means everyone.",
    "name": "The session's name.",
    "store": "An open `Store`.",
    "progress": "A function that gets the work done so far, and all that there is.",
}
OPENING = """\
# Library reference

`make docs` generates this page from the docstrings. [The library](library.md) introduces the calls with examples.

Any call raises `InvalidInput` for an argument that it cannot accept, and a `StoreError` if the disk or the catalogue
fails. Results are frozen dataclasses. These arguments mean the same wherever they are not described:
"""


def parsed(module):
    path = ROOT / module.replace("sessionstore.engine", "engine").replace(".", "/")
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())


def with_notes(body):
    """Each assignment, with the string that follows it."""
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign | ast.Assign):
            is_note = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            yield node, " ".join(following.value.value.split()) if is_note else ""


def definition(module, name):
    body = parsed(module).body
    guarded = [inner for block in body if isinstance(block, ast.With) for inner in block.body]
    for node in [*body, *guarded]:
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return definition(node.module, name)
        if getattr(node, "name", None) == name:
            return node
    return next(note for node, note in with_notes(body) if ast.unparse(node).startswith(f"{name}:"))


def prose(node):
    text = ast.get_docstring(node)
    assert text, f"{node.name} has no docstring"
    text = re.sub(r"\n {8}", " ", re.sub(r"(?s)(>>> .*)", r"```pycon\n\1\n```", text))
    text = re.sub(
        r"Returns:\n((?: {4}.*\n?)+)", lambda found: f"**Returns:** {inspect.cleandoc(found[1])}\n", text
    )
    text = re.sub(r"(?m)^ {4}(\w+): ", r"- `\1`: ", text)
    return text.replace("Args:\n", "").replace("Raises:\n", "**Raises:**\n\n").strip()


def signature(node, name):
    every = ast.unparse(node.args)
    listed = [each for each in re.split(r", (?=\*|\w+:)", every) if each not in ("self", "cls", "")]
    listed = [each.replace("=", " = ", 1) for each in listed]
    result = f" -> {ast.unparse(node.returns)}" if node.name != "__init__" else ""
    if any("property" in ast.unparse(each) for each in node.decorator_list):
        return name + result.replace(" ->", ":")
    if len(line := f"{name}({', '.join(listed)}){result}") <= 100:
        return line
    return f"{name}(\n" + "".join(f"    {each},\n" for each in listed) + f"){result}"


def function(node, name):
    text, arguments = prose(node), {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    described = set(re.findall(r"(?m)^- `([a-z_]+)`", text))
    assert arguments - {"self", "cls", *COMMON} <= described <= arguments, name
    return f"```text\n{signature(node, name)}\n```\n\n{text}"


def class_parts(node):
    yield prose(node)
    if bases := [ast.unparse(base) for base in node.bases if "Error" in ast.unparse(base)]:
        yield f"It derives from {' and '.join(f'`{base}`' for base in bases)}."
    if node.name not in ONLY or node.decorator_list:
        yield "\n".join(
            f"- `{ast.unparse(field).partition(' = field(')[0]}`{note and ': '}{note}"
            for field, note in with_notes(node.body)
        )
    for method in node.body:
        if not isinstance(method, ast.FunctionDef):
            continue
        is_public = method.name == "__init__" or method.name[0] != "_"
        if method.name in ONLY.get(node.name, [method.name] * is_public):
            name = node.name if method.name == "__init__" else f"{node.name}.{method.name}"
            yield f"#### {name}\n\n" * (name != node.name) + function(method, name)


def reference():
    parts = [OPENING.strip(), "\n".join(f"- `{name}`: {text}" for name, text in COMMON.items())]
    for module in MODULES:
        parts.append(f"## {module}")
        names = next(ast.literal_eval(node.value) for node, _ in with_notes(parsed(module).body))
        for name in sorted(names, key=lambda name: [*FIRST, name].index(name)):
            parts.append(f"### {name}")
            match definition(module, name):
                case ast.ClassDef() as node:
                    parts += class_parts(node)
                case ast.FunctionDef() as node:
                    parts.append(function(node, name))
                case note:
                    parts.append(note)
    return "\n\n".join(filter(None, parts)) + "\n"


def test_every_argument_is_described_and_the_reference_is_up_to_date():
    assert reference() == PAGE.read_text()


if __name__ == "__main__":
    PAGE.write_text(reference())
