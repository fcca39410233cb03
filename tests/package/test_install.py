"""The package as its users get it. These tests install from a package index."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), input="", capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Holds an environment with no checks installed, and the last commit as an sdist and as a wheel made from it."""
    folder = tmp_path_factory.mktemp("outside")
    output_of("git", "clone", ROOT, folder / "clone")
    for name in ("builder", "user"):
        output_of(sys.executable, "-m", "venv", folder / name)
    output_of(folder / "builder/bin/pip", "install", "build")
    output_of(folder / "builder/bin/python", "-m", "build", "--outdir", folder, folder / "clone")
    return folder


def test_the_wheel_adds_one_typed_import_name(place):
    names = zipfile.ZipFile(next(place.glob("*.whl"))).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"sessionstore"}
    sources = output_of(
        "git", "ls-files", "sessionstore", "engine", "migrations", cwd=place / "clone"
    ).split()
    assert "sessionstore/py.typed" in names
    assert {f"sessionstore/{name.removeprefix('sessionstore/')}" for name in sources} <= set(names)


def test_no_save_compiles_the_kernels_only_once(place, tiny, tmp_path):
    """It comes before the next test, which then finds them compiled."""
    output_of(place / "user/bin/pip", "install", next(place.glob("*.whl")))
    shutil.rmtree(cache := place / "cache", ignore_errors=True)
    chat = (place / "user/bin/sessionstore", "chat", "--no-save", "-m", tiny, "--max-tokens", 3, "Hi")
    told = [output_of(*chat, cwd=tmp_path, env=os.environ | {"SESSIONSTORE_CACHE": str(cache)}) for _ in "12"]
    assert ["compiling" in text for text in told] == [True, False]
    assert [path.name for path in cache.iterdir()] == ["kernels"]


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_it_runs_chat_serve_and_the_page(source, place, tiny, tmp_path):
    pip, command = place / "user/bin/pip", place / "user/bin/sessionstore"
    output_of(pip, "uninstall", "--yes", "sessionstore")
    output_of(
        pip, "install", f"git+file://{place / 'clone'}" if source == "git" else next(place.glob(source))
    )
    folders = {"SESSIONSTORE_DIR": str(tmp_path / "store"), "SESSIONSTORE_CACHE": str(place / "cache")}
    options = {"cwd": tmp_path, "env": os.environ | folders}
    output_of(command, "chat", "-m", tiny, "-s", "s", "--max-tokens", 3, "One", **options)
    assert "from disk" in output_of(command, "chat", "-s", "s", "--max-tokens", 3, "Two", **options)
    with subprocess.Popen(
        [command, "serve", "-m", tiny, "--port", "0"], stderr=subprocess.PIPE, text=True, **options
    ) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("serving")).split()[-1]
            with httpx.Client(base_url=url, trust_env=False) as client:
                assert client.get("/health").json()["kernels"].startswith("numba")
                answer = client.post("/v1/sessions/s/messages", json={"content": "Three", "max_tokens": 3})
                assert answer.json()["cache"]["source"] == "disk"
                assets = re.findall(r'"(page/[^"]+)"', client.get("/").text)
                assert [client.get(asset).status_code for asset in assets] == [200] * 3
        finally:
            server.terminate()


@pytest.mark.parametrize(
    "platforms",
    [
        ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 32))],
        ["macosx_14_0_arm64"],
    ],
    ids=["aarch64", "macOS"],
)
def test_every_dependency_has_a_binary_wheel(platforms, place):
    flags = [f"--platform={platform}" for platform in platforms]
    pip = place / "builder/bin/pip", "install", "--dry-run", "--only-binary=:all:", *flags
    wheel = next(place.glob("*.whl"))
    told = output_of(*pip, "--target", place / "unused", wheel, env=os.environ | {"PIP_QUIET": "0"})
    assert re.search(r"llvmlite-\S+(aarch64|arm64)", told)
