import errno
import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open

from sessionstore import Geometry, InvalidInput, SessionConflict, Store, StoreError, StoreFull
from sessionstore.formats import export_session, import_session, inspect_file, kestrel, source
from sessionstore.store.files import disk
from tests.support import foreign_files
from tests.support.commands import refusal, report, run
from tests.support.foreign_files import SAMPLES
from tests.support.models import GLM_5_2
from tests.support.state import GEOMETRY, file_at, flip, ids, load, payloads, said, save, state_of


def imported(store, path, data=None):
    if data is not None:
        path.write_bytes(data)
    session = store.session(import_session(store, path).session)
    return session, store.load(session.geometry, session.tokens).state


def sample_rows(layer, count, width):
    return (1000 * layer + np.arange(count)[:, None] + np.arange(width) / 64).astype(np.float32)


def test_the_kestrel_sample_is_read_value_for_value(store):
    session, state = imported(store, SAMPLES / "kestrel-v1.kv")
    assert (session.name, session.tokens, session.pinned) == (
        "kestrel-v1",
        [100 + 7 * t for t in range(70)],
        True,
    )
    for layer in range(2):
        assert np.array_equal(state[f"k.{layer}"].reshape(70, 8), sample_rows(layer, 70, 8))
        assert np.array_equal(state[f"v.{layer}"].reshape(70, 8), -sample_rows(layer, 70, 8))


@pytest.mark.parametrize(
    ("name", "count"), [("colibri-v1", 9), ("colibri-v1-rewound", 5), ("colibri-v1-torn", 7)]
)
def test_a_colibri_file_yields_its_complete_counted_records(store, name, count):
    session, state = imported(store, SAMPLES / f"{name}.coli_kv")
    assert session.tokens == [100 + 7 * t for t in range(count)]
    assert np.array_equal(state["latent.2"], sample_rows(2, count, 8))
    assert np.array_equal(state["rope.1"], -sample_rows(1, count, 4))
    assert np.array_equal(state["index.1"], sample_rows(1, count, 6) + 0.5)
    assert bool(inspect_file(SAMPLES / f"{name}.coli_kv").warning) == ("torn" in name)


@pytest.mark.parametrize("name", ["kestrel-v1.kv", "colibri-v1.coli_kv"])
def test_a_sample_comes_out_as_it_went_in(store, tmp_path, name):
    export_session(store, import_session(store, SAMPLES / name).session, tmp_path / name)
    assert (tmp_path / name).read_bytes() == (SAMPLES / name).read_bytes()


@pytest.mark.parametrize("block", [1, 48, 5000])
def test_any_bits_in_any_blocks_round_trip_over_several_runs(store, tmp_path, monkeypatch, block):
    monkeypatch.setattr(source, "_CHUNK_BYTES", 1)
    planes = list(
        np.random.default_rng(0).integers(2**32, size=(4, 1100, 2, 3), dtype=np.uint32).view(np.float32)
    )
    files = {
        "a.kv": foreign_files.kestrel(ids(1100), planes, block=block),
        "b.coli_kv": foreign_files.colibri(
            ids(1100), [rows.reshape(1100, 6) for rows in planes[:3]], 1, 2000
        ),
    }
    for name, data in files.items():
        session, _ = imported(store, tmp_path / name, data)
        export_session(store, session.name, tmp_path / name, overwrite=True)
        assert (tmp_path / name).read_bytes() == data


def test_the_quantised_versions_are_read_within_their_rounding(store, tmp_path):
    planes = list(np.random.default_rng(0).uniform(-1, 1, (4, 40, 2, 8)).astype(np.float32))
    _, state = imported(store, tmp_path / "a", foreign_files.kestrel(ids(40), planes, version=2))
    np.testing.assert_allclose(list(state.values()), planes, atol=0.5 / 127)
    flat = [rows.reshape(40, 16) for rows in planes[:3]]
    _, state = imported(store, tmp_path / "b", foreign_files.colibri(ids(40), flat, 1, 100, version=2))
    np.testing.assert_allclose(list(state.values()), flat, atol=1 / 28)
    assert np.array_equal(state["index.0"], flat[2])


def test_our_sessions_export_under_kestrels_name_in_blocks_of_32(store, tmp_path):
    assert kestrel.file_name([1, 2, 3]) == "kv_6fdedb25bbb27e53.kv"
    save(store, ids(70), "s")
    done = export_session(store, "s", tmp_path, format="Kestrel")
    assert done.path == str(tmp_path / kestrel.file_name(ids(70)))
    assert (tmp_path / done.path).read_bytes() == foreign_files.kestrel(
        ids(70), list(state_of(ids(70)).values())
    )
    (tmp_path / "large").write_bytes(foreign_files.kestrel_header(1, ids(2056), 28, 8, 128))
    assert inspect_file(tmp_path / "large").expected_size == 471_605_344


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_whole_session_moves_to_another_board(store, tmp_path, dtype):
    geometry = Geometry.gqa("m", layers=2, kv_heads=2, head_dim=4, dtype=dtype)
    save(store, ids(600), "s", geometry, messages=said("é"), metadata={"a": 1}, stop=599)
    export_session(store, "s", tmp_path / "s.safetensors")
    export_session(store, "s", tmp_path / "words.json")
    with safe_open(tmp_path / "s.safetensors", "np") as file:
        assert file.get_tensor("__tokens__").tolist() == ids(600)
    (tmp_path / "words.json").write_bytes(
        b"\xef\xbb\xbf" + (tmp_path / "words.json").read_bytes().replace(b"\n", b"\r\n")
    )
    with Store(tmp_path / "other") as other:
        assert import_session(other, tmp_path / "words.json").cached_tokens == 0
        assert not import_session(other, tmp_path / "s.safetensors").pinned
        assert load(other, ids(600), geometry).length == 599
        for name in ("s", "words"):
            assert (other.session(name).messages, other.session(name).metadata) == (
                store.session("s").messages,
                {"a": 1},
            )
    flip(tmp_path / "s.safetensors")
    with pytest.raises(InvalidInput, match="checksum"):
        import_session(store, tmp_path / "s.safetensors", session="t")


def test_an_export_appears_whole_or_not_at_all_and_overwrites_nothing(store, tmp_path, monkeypatch):
    save(store, ids(600), "s")
    (out := tmp_path / "out").mkdir()
    (out / "mine.kv").write_text("mine")
    for target, options, cause in [
        ("mine.kv", {}, "already exists"),
        ("x.coli_kv", {}, "holds MLA state"),
        ("x", {"format": "gguf"}, "must be one of"),
        ("no/folder/x.kv", {}, "cannot write"),
    ]:
        with pytest.raises(StoreError, match=cause):
            export_session(store, "s", out / target, **options)
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="cannot write"):
        patch.setattr(disk, "sync", lambda _: (_ for _ in ()).throw(OSError(errno.EIO, "I/O error")))
        export_session(store, "s", out / "mine.kv", overwrite=True)
    flip(file_at(store, "s", 2))
    with pytest.raises(StoreError, match="given up"):
        export_session(store, "s", out / "mine.kv", overwrite=True)
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("mine.kv", "mine")]


@pytest.mark.parametrize("limit", [{"max_bytes": 9000}, {"max_tokens": 69}, {"max_user_bytes": 9000}])
def test_an_import_that_cannot_fit_is_refused_and_evicts_nothing(store, limit):
    save(store, ids(5), "mine")
    store.limits(**limit)
    before = payloads(store.path)
    with pytest.raises(StoreFull, match="sessionstore limits"):
        import_session(store, SAMPLES / "kestrel-v1.kv")
    with pytest.raises(SessionConflict):
        import_session(store, SAMPLES / "kestrel-v1.kv", session="mine")
    assert payloads(store.path) == before and len(store.sessions()) == 1


def test_an_unbound_import_serves_no_engine_of_the_same_shape(store):
    session, _ = imported(store, SAMPLES / "kestrel-v1.kv")
    assert session.geometry.planes == GEOMETRY.planes and store.match(GEOMETRY, session.tokens) == 0


def test_the_commands_take_a_folder_and_explain_files(store, tmp_path):
    at, folder = ("--store", store.path), shutil.copytree(SAMPLES, tmp_path / "in")
    (folder / "notes.txt").write_text("hello")
    done = run("import", folder, *at)
    assert "skipped" in done.stderr and "7 of its 9 records" in done.stderr and len(store.sessions()) == 4
    run("export", "kestrel-v1", tmp_path / "out", "--format", "kestrel", *at)
    assert (tmp_path / "out").read_bytes() == (SAMPLES / "kestrel-v1.kv").read_bytes()
    assert "--session" in refusal("import", folder, "--session", "s", *at, status=2)
    assert report("inspect", file_at(store, "kestrel-v1", 0))["tokens"] == 70
    (tmp_path / "out").write_bytes((tmp_path / "out").read_bytes()[:-4])
    facts = report("inspect", tmp_path / "out", status=1)
    assert (facts["block"], facts["expected_size"], facts["actual_size"]) == (32, 9304, 9300)


def test_inspect_needs_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GLM_5_2))
    facts = report("inspect", tmp_path, "--context", "8k")
    assert facts["before_index_rows"] == 179_712 and facts["against_expanded"].startswith("56.9× smaller")
    assert (facts["session_size"], facts["sessions_that_fit"]) == (8192 * facts["bytes_per_token"], 2)


def test_an_export_whose_messages_outlast_its_ids_imports_again(store, tmp_path):
    save(store, ids(20), "a", messages=[{"role": "user", "content": "hi", "end": end} for end in (5, 20)])
    save(store, ids(10), "a")
    assert export_session(store, "a", tmp_path / "b.kv.json").format == "json"
    session, _ = imported(store, tmp_path / "b.kv.json")
    assert [(message["content"], message.get("end")) for message in session.messages] == [
        ("hi", 5),
        ("hi", None),
    ]


@pytest.mark.parametrize("name", ["x.md", "X.TXT"])
def test_a_transcript_for_people(store, tmp_path, name):
    call = {"function": {"name": "lamp", "arguments": '{"on": "```"}'}}
    reply = {"role": "assistant", "content": "<think>Hm.\nYes.</think>Voilà", "tool_calls": [call]}
    save(store, ids(5), "trip", messages=[*said("Light?"), reply])
    assert export_session(store, "trip", tmp_path / name).format == "markdown"
    assert (tmp_path / name).read_text(encoding="utf-8").split("\n\n") == [
        *(
            "# trip",
            "Model: test",
            "## User",
            "Light?",
            "## Assistant",
            "> *Thinking*\n>\n> Hm.\n> Yes.",
            "Voilà",
        ),
        '````\nlamp({"on": "```"})\n````\n',
    ]


def test_kestrels_second_version_holds_each_value_to_half_a_step(store, tmp_path):
    state = {
        name: np.random.default_rng(0).standard_normal((70, 2, 4), np.float32)
        for name in GEOMETRY.allocate(0)
    }
    state["k.0"][3] = 0
    store.save(GEOMETRY, ids(70), state, session="s")
    path = export_session(store, "s", tmp_path, format="kestrel2").path
    assert inspect_file(path).fields["version"] == 2
    back = store.load(store.session(import_session(store, path).session).geometry, ids(70)).state
    for name, rows in state.items():
        assert (abs(back[name] - rows) <= abs(rows).max(axis=-1, keepdims=True) / 253).all()
