import numpy as np
import pytest

from sessionstore import InvalidInput
from sessionstore.engine import Chat, Engine
from sessionstore.engine.models.batch import Chunk
from sessionstore.formats import export_session, import_session
from tests.support import foreign_files
from tests.support.commands import refusal, report, run
from tests.support.foreign_files import SAMPLES
from tests.support.models import PROMPT, REAL, TINY, count_fed

pytestmark = pytest.mark.usefixtures("cached_kernels")

SAID = "<|im_start|>user\nI live in Turin.<|im_end|>\n<|im_start|>assistant\nA fine city!"


def planes_of(engine, tokens):
    state = engine.geometry.allocate(len(tokens))
    engine.model.forward([Chunk(tokens, 0, state)])
    return list(state.values())


def test_a_real_chat_resumes_from_a_quantised_kestrel_file(store, tmp_path):
    engine = Engine.load(REAL, store=store)
    tokens = engine.tokenizer.encode(SAID)
    (tmp_path / "trip.kv").write_bytes(foreign_files.kestrel(tokens, planes_of(engine, tokens), version=2))
    (done,) = report("import", tmp_path / "trip.kv", "--model", REAL, "--store", store.path)
    assert 0 < done["error"] < 0.05 and not done["pinned"]
    chat = run(
        "chat",
        "--store",
        store.path,
        "-s",
        "trip",
        "--temperature",
        0,
        "--max-tokens",
        20,
        "Where do I live?",
    )
    assert f"resumed {len(tokens)} tokens from disk" in chat.stderr and "Turin" in chat.stdout


def test_bound_rows_serve_that_session_and_its_forks_while_they_last(tiny, store, tmp_path):
    engine = Engine.load(tiny, store=store)
    tokens = engine.tokenizer.encode(SAID)
    (tmp_path / "s.kv").write_bytes(foreign_files.kestrel(tokens, planes_of(engine, tokens), version=2))
    import_session(store, tmp_path / "s.kv", engine=engine)
    store.fork("s", "fork")
    assert store.match(engine.geometry, tokens) == 0
    for name in ("s", "fork"):
        engine = Engine.load(tiny, store=store)
        fed = count_fed(engine)
        result = Chat(engine, name).say(name, max_tokens=2)
        assert (
            fed[0] <= result.prompt_tokens - len(tokens) and store.session(name).geometry != engine.geometry
        )
    store.prune(max_bytes=0)
    assert Chat(Engine.load(tiny, store=store), "s").say("More", max_tokens=2).cached_tokens == 0
    assert (
        store.session("s").geometry == engine.geometry and store.session("s").tokens[: len(tokens)] == tokens
    )


def test_adjacent_rope_pairs_are_converted_and_go_out_as_they_came(tiny, store, tmp_path):
    engine = Engine.load(tiny, store=store)
    ours = planes_of(engine, PROMPT)
    theirs = list(ours)
    theirs[::2] = [np.stack(np.split(keys, 2, axis=-1), axis=-1).reshape(keys.shape) for keys in ours[::2]]
    (tmp_path / "s.kv").write_bytes(foreign_files.kestrel(PROMPT, theirs))
    assert import_session(store, tmp_path / "s.kv", engine=engine).error == 0
    assert np.array_equal(store.load(store.session("s").geometry, PROMPT).state["k.1"], ours[2])
    export_session(store, "s", tmp_path / "out.kv")
    assert (tmp_path / "out.kv").read_bytes() == (tmp_path / "s.kv").read_bytes()


@pytest.mark.parametrize("version", [1, 2])
def test_colibri_index_rows_find_their_layers(store, tmp_path, version):
    engine = Engine.load(TINY / "glm", store=store)
    planes = planes_of(engine, PROMPT[:60])
    (tmp_path / "s.coli_kv").write_bytes(foreign_files.colibri(PROMPT[:60], planes, 5, 300, version=version))
    import_session(store, tmp_path / "s.coli_kv", engine=engine)
    assert np.array_equal(store.load(store.session("s").geometry, PROMPT).state["index.3"], planes[-1])
    assert engine.generate(PROMPT, max_tokens=0, session="s").cached_tokens == 60


def test_another_models_file_is_not_bound(tiny, store, tmp_path):
    engine, glm = Engine.load(tiny, store=store), Engine.load(TINY / "glm")
    for data, model, cause in [
        (foreign_files.kestrel(PROMPT, planes_of(engine, PROMPT[::-1])), engine, "the tolerance is 5.0%"),
        (
            foreign_files.kestrel(PROMPT, planes_of(engine, PROMPT)[:2]),
            engine,
            "the file's geometry is 2 planes",
        ),
        (foreign_files.colibri(PROMPT, planes_of(glm, PROMPT), 5, 301), glm, "vocabulary is 301"),
    ]:
        (tmp_path / "s").write_bytes(data)
        with pytest.raises(InvalidInput, match=cause):
            import_session(store, tmp_path / "s", engine=model)
    assert store.stats().segments == 0
    import_session(store, SAMPLES / "kestrel-v1.kv", session="s")
    assert "bound to no model" in refusal("chat", "--store", store.path, "-m", tiny, "-s", "s", "Hi")
