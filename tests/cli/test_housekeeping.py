import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sessionstore import Store
from sessionstore.common import units
from sessionstore.engine import Engine
from tests.support.accounts import NOBODY, as_nobody
from tests.support.commands import refusal, report, run
from tests.support.state import HYBRID, checkpoints_of, file_at, flip, holders, ids, load, said, save

pytestmark = pytest.mark.thorough

NASTY = "\x1b[2J\x9b31m\u202egnp\r"


@pytest.fixture
def at(store):
    save(store, ids(300), "long", messages=said("a secret"))
    save(store, [*ids(100), 7], "short", messages=said(NASTY))
    save(store, ids(20), "'; DROP TABLE --\u202e", user="ada")
    save(store, ids(30, 500), user="ada")
    return "--store", store.path


def names(*arguments):
    return [found["name"] for found in report("ls", *arguments)]


def test_ls_sorts_filters_and_shows_anonymous_state(at):
    assert names(*at, "--user", "default") == ["short", "long"]
    assert names(*at, "--sort", "SIZE", "--limit", 1) == ["long", None]
    assert names(*at, "--model", "other") == []
    lines = run("ls", *at).stdout.splitlines()
    assert lines[0].split()[:6] == ["SESSION", "USER", "MODEL", "TOKENS", "CACHED", "SIZE"]
    assert lines[3].split()[:5] == ["long", "default", "test", "300", "300"]
    assert lines[4].split()[:4] == ["(anonymous)", "ada", "test", "30"]


def test_control_characters_never_reach_the_terminal(at):
    printed = [
        run(*command, *at).stdout
        for command in (["ls"], ["tree"], ["show", "short"], ["show", "short", "--json"])
    ]
    assert not re.search("[\x1b\x9b\u202e\r]", "".join(printed) + refusal("show", "no\u202e", *at))
    assert report("show", "short", *at)["messages"][0]["content"] == NASTY


def test_tree_shows_where_sessions_part(at):
    drawn = run("tree", *at, "--user", "default").stdout
    assert re.search(r"└─ 0–256 .*\n.*─ (256–300 .*← long|100–101 .*← short)\n.*─ (256–300|100–101)", drawn)


def test_prune_rehearses_then_evicts_and_keeps_transcripts_and_pins(at, store):
    run("pin", "long", *at)
    rehearsed = report("prune", *at, "--max-bytes", "0 kb", "--dry-run")
    assert store.session("short").cached_tokens == 101
    assert report("prune", *at, "--max-bytes", "0 kb") == rehearsed
    left = [(each.cached_tokens, each.message_count) for each in store.sessions(user="default")]
    assert left == [(100, 1), (300, 1)]
    run("unpin", "long", *at)
    assert report("prune", *at, "--older-than", "12 hours")["tokens"] == 0
    assert report("prune", *at, "--keep", 0)["tokens"] == 300


def test_rm_erases_and_asks_before_removing_many(at, store):
    assert "--yes" in refusal("rm", "long", "short", *at, status=2)
    assert "missing" in refusal("rm", "long", "missing", "--yes", *at)
    run("fork", "long", "copy", "--length", 50, *at)
    run("rm", "long", "short", "--yes", *at)
    assert not holders(store.path, "a secret") and load(store, ids(300)).length == 50
    run("rm", "--user", "ada", "--anonymous", *at)
    assert len(names(*at, "--user", "ada")) == 1
    run("rm", "--user", "ada", "--all", "--yes", *at)
    run("rename", "copy", "kept", *at)
    assert names(*at) == ["kept"]


def test_limits_are_set_cleared_and_kept(at, store):
    run("limits", *at, "--max-bytes", "1.5GiB", "--max-sessions", 8, "--max-tokens", "8k")
    run("limits", *at, "--max-sessions", "None")
    run("limits", *at, "--user", "ada", "--max-user-bytes", "2 gb")
    given = {"max_bytes": 3 * 2**29, "max_sessions": None, "max_tokens": 8192, "quotas": {"ada": 2 * 10**9}}
    others = ["max_user_bytes", "max_user_pinned_bytes", "max_user_transcript_bytes", "max_daily_write_bytes"]
    assert report("limits", *at) == given | dict.fromkeys(others)
    assert "not a size" in refusal("limits", *at, "--max-bytes", "-1", status=2)
    run("pin", "long", *at)
    assert "pin" in run("limits", *at, "--max-bytes", "1K").stderr


def test_sizes_and_ages_are_read_as_people_type_them():
    sizes = {"2G": 2**31, " 2 gb": 2 * 10**9, "1.5GiB": 3 * 2**29, "1,000": 1000}
    assert {text: units.parse_size(text) for text in sizes} == sizes
    assert [units.parse_age(text) for text in ("7d", "12 Hours", "1h 30m")] == [604_800, 43_200, 5400]


def test_verify_compact_backup_and_stats(at, store, tmp_path):
    assert report("compact", *at)["compressed_segments"] == 0
    assert report("compact", *at, "--older-than", 0)["compressed_segments"] > 0
    assert report("backup", tmp_path / "copy.db", *at)["sessions"] == 3
    flip(file_at(store, "long", -1))
    assert len(report("verify", *at, status=1)["problems"]) == 1
    run("verify", "--repair", *at)
    assert report("verify", *at)["ok"]
    load(store, ids(300))
    assert report("stats", *at)["tokens_loaded"] == 256
    run("verify", "--repair", "--from", tmp_path / "copy.db", "--store", tmp_path / "new")
    assert len(names("--store", tmp_path / "new")) == 3


def test_the_weight_cache_shows_in_stats_and_can_be_removed(tiny, store, own_cache):
    Engine.load(tiny, store=store)
    (own_cache / "weights" / "mine.txt").write_text("not ours")
    size = (tiny / "model.safetensors").stat().st_size
    assert report("stats", "--store", store.path)["cache"]["bytes"] > size / 2
    run("prune", "--cache", "--store", store.path)
    assert [path.name for path in own_cache.rglob("*") if path.is_file()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("ls", 0),
        ("tree", 0),
        ("prune", 0),
        ("stats", 1),
        ("show s", 1),
        ("limits", 1),
        ("verify", 1),
        ("rm s", 1),
    ],
)
def test_looking_creates_no_store(command, status, tmp_path):
    run(*command.split(), "--store", tmp_path / "none", status=status)
    assert not (tmp_path / "none").exists()


def test_housekeeping_loads_no_engine_web_or_hub_code(at):
    imported = set(re.findall(r"\| +([\w.]+)", run("ls", *at, PYTHONPROFILEIMPORTTIME=1).stderr))
    libraries = {"tokenizers", "llvmlite", "huggingface_hub", "fastapi", "httpx", "pydantic"}
    heavy = {"sessionstore.engine", "sessionstore.server", *libraries}
    assert "apsw" in imported and not imported & heavy


def test_a_shell_completes_session_names(store):
    save(store, ids(3), "trip")
    words = {
        "COMP_WORDS": "sessionstore show tr",
        "COMP_CWORD": "2",
        "_SESSIONSTORE_COMPLETE": "complete_bash",
    }
    script = Path(sys.executable).with_name("sessionstore")
    variables = os.environ | words | {"SESSIONSTORE_DIR": str(store.path)}
    assert subprocess.check_output([script], env=variables) == b"trip\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can work in another account's store")
def test_root_leaves_nothing_in_another_accounts_store_that_its_owner_cannot_open():
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        path = Path(folder) / "store"
        with Store(path) as theirs:
            save(theirs, ids(300), "s")
        for command in (["ls"], ["compact", "--older-than", 0], ["fork", "s", "t"], ["verify", "--repair"]):
            run(*command, "--store", path)
        (path / "catalogue.db").write_bytes(b"damaged" * 1000)
        run("verify", "--repair", "--store", path)
        assert {file.stat().st_uid for file in path.rglob("*")} == {NOBODY}
        with as_nobody():
            assert all(file.read_bytes() for file in path.rglob("*.safetensors"))


def test_what_could_be_misread_is_refused(at):
    assert "name a folder" in run("limits", "--max-tokens", 5, "--store", "", status=2).stderr
    assert "minutes or months" in run("prune", "--older-than", "6M", *at, status=2).stderr
    run("users", "add", "webui", "--gateway", *at)
    assert "is a gateway" in refusal("limits", "--user", "webui", "--max-user-bytes", "1G", *at)


def test_the_numbers_of_stats_agree_with_each_other(store):
    save(store, ids(30), "a", user="ada")
    save(store, ids(50), "b", user="bob")
    save(store, ids(7, 900), user="bob")
    load(store, ids(40), user="ada"), load(store, [5], user="ada")
    store.delete_user("bob", anonymous_only=True)
    whole, hers = (
        " ".join(run("stats", "--store", store.path, *user).stdout.split()) for user in ([], ["-u", "ada"])
    )
    assert "sessions 2 " in whole and "for 80 tokens in 2 files" in whole
    assert "sessions 1 " in hers and "for 30 tokens in 1 file " in hers and "bob" not in hers
    assert "lookups 2: 1 found some state, 1 found none ended as 2 not_stored" in whole
    assert "written 87 tokens" in whole and "of which 7 have since been removed" in whole


def test_checkpoints_and_a_spent_write_budget_are_shown(store):
    at = "--store", store.path
    save(store, ids(300), "a", HYBRID, at=[40])
    first = checkpoints_of(store)[0]
    assert "2 checkpoints at 40 300" in run("tree", *at).stdout
    assert re.search(rf"CHECKPOINT AT.*\n +40 .*{first.path}", run("show", "a", *at).stdout)
    facts = report("inspect", store.path / first.path)
    assert facts["position"] == 40 and facts["arrays"].startswith("1 × ssm float32[2, 32]")
    assert "one checkpoint of a store" in run("import", store.path / first.path, *at, status=1).stderr
    assert report("limits", "--max-daily-write-bytes", "1KiB", *at)["max_daily_write_bytes"] == 1024
    shown = run("stats", *at).stdout
    assert "2 of those files" in shown and "it is spent" in shown
    run("limits", "--max-daily-write-bytes", "none", *at)
    assert "is spent" not in run("stats", *at).stdout
