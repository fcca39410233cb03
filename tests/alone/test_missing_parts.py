"""These run where only the store's own dependencies are installed, as docs/own-engine.md says."""

import subprocess
import sys
from pathlib import Path

import pytest

from sessionstore import Store, StoreError
from sessionstore.store.catalogue import remote_log
from tests.support.state import ids, load, save


def test_a_command_names_what_it_lacks_in_one_line():
    done = subprocess.run(
        [Path(sys.executable).with_name("sessionstore"), "ls"], capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "needs typer" in line and "`pip install .`" in line


@pytest.mark.parametrize(
    ("part", "advice"),
    [("engine", "install .`"), ("adapters.mlx", r"\[mlx\]"), ("adapters.transformers", r"\[transformers\]")],
)
def test_an_import_names_what_it_lacks(part, advice):
    with pytest.raises(ImportError, match=f"which is not installed.*{advice}"):
        __import__(f"sessionstore.{part}")


def test_a_store_with_a_remote_goes_on_without_it(store, tmp_path, monkeypatch, caplog):
    with pytest.raises(StoreError, match="a remote needs"):
        store.remote.connect((tmp_path / "remote").as_uri(), tmp_path / "key")
    monkeypatch.setattr(remote_log, "settings", lambda db: ("file:///remote", "key"))
    with Store(store.path) as connected:
        connected.remote.start()
        assert save(connected, ids(9), "a").length == load(connected, ids(12)).length == 9
    assert caplog.text.count("a remote needs") == 1
