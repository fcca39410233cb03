"""The manual's examples run, and what it points to exists."""

import doctest
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from sessionstore.store import geometry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("library", "checkpoints", "files", "own-engine"))]
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert "assert " in examples[0]
    exec("\n".join(examples), {})


def test_the_docstring_examples_run():
    assert doctest.testmod(geometry) == (0, 2)


def test_the_example_engine_computes_only_what_the_store_lacks(store):
    path = ROOT / "examples/own_engine.py"
    example = runpy.run_path(str(path))
    first, restarted, cold, tuned = (example["ToyEngine"](seed) for seed in (0, 0, 0, 1))
    history = [*example["reply"](first, store, [1, 2, 3], "ada"), 7]
    assert example["reply"](restarted, store, history, "ada") == example["reply"](cold, store, history, "bob")
    example["reply"](tuned, store, history, "ada")
    assert (restarted.fed, cold.fed, tuned.fed) == (2 + 3, len(history) + 3, len(history) + 3)
    rows = [store.load(cold.geometry, history, user=user).state["k.0"] for user in ("ada", "bob")]
    assert np.array_equal(*rows) and len(path.read_text().splitlines()) < 60


def test_the_paged_example_resumes_into_other_blocks_and_uses_them_again_once_saved(store):
    example = runpy.run_path(str(ROOT / "examples/paged_engine.py"))
    busy, restarted, cold = (example["PagedEngine"](0, blocks) for blocks in (4, 9, 9))
    histories = [[*example["reply"](busy, store, list(range(n, n + 40)), "ada"), 7] for n in range(5)]
    busy.saving[-1][0].result()
    for history in histories:
        assert example["reply"](restarted, store, history, "ada") == example["reply"](
            cold, store, history, "bob"
        )
    assert (restarted.fed, cold.fed) == (5 * (2 + 3), 5 * (45 + 3))


def test_the_recurrent_example_resumes_from_a_checkpoint(store):
    example = runpy.run_path(str(ROOT / "examples/recurrent_engine.py"))
    first, again, restarted, cold = (example["ToyEngine"](0) for _ in range(4))
    history = [*example["reply"](first, store, [1, 2, 3], "ada"), 7]
    assert example["reply"](again, store, [1, 2, 3], "ada") == history[:-1]
    assert example["reply"](restarted, store, history, "ada") == example["reply"](cold, store, history, "bob")
    assert (again.fed, restarted.fed, cold.fed) == (1 + 3, 2 + 3, len(history) + 3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text, tests = page.read_text(), "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [
        link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()
    ] == []
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []


def test_the_files_that_the_architecture_names_exist():
    files = [f"/{path}" for folder in ("sessionstore", "engine") for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"[\w/]+\.py\b", (ROOT / "docs/architecture.md").read_text())
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
