"""GGUF files on the engine. tests/converted has each family, and the tokenizers, against llama.cpp."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from sessionstore import InvalidInput, StoreError
from sessionstore.conversation.events import TextDelta, ThinkingDelta
from sessionstore.conversation.messages import Message
from sessionstore.engine import Chat, Engine
from sessionstore.engine.kernels import best_kernels, blocks
from sessionstore.engine.kernels.reference import Kernels, widen
from sessionstore.engine.model import find_source
from sessionstore.errors import ModelError
from sessionstore.runtime import turn
from sessionstore.runtime.requests import Request, Sampling, SessionOptions
from tests.support import gguf_file, mixed_gguf
from tests.support.bits import LONG, in_cuts, random_blocks
from tests.support.models import REAL, prompt_ids, prose, script_reply

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return mixed_gguf.write(tmp_path_factory.mktemp("gguf") / "mixed.gguf")


@pytest.mark.parametrize("kind", blocks.RECORDS)
def test_a_type_keeps_exactly_its_values_and_its_kernel_agrees_with_the_reference(kind):
    fast, noise = best_kernels(3, write_cache=False), np.random.default_rng(0)
    is_short = blocks.TYPES[blocks.RECORDS[kind]].values == 32
    for rows, width in [(1, 256), (3, 352 if is_short else 512), (70, 32 if is_short else 768)]:
        weights, x = random_blocks(kind, 64, width), noise.standard_normal((rows, width), np.float32)
        values = gguf.quants.dequantize(weights.view(np.uint8), gguf.GGMLQuantizationType[kind])
        assert np.array_equal(widen(weights), values)
        found = fast.quantised_product(x, weights)
        np.testing.assert_allclose(
            found, Kernels().quantised_product(x, weights), atol=2e-6 * np.abs(found).max()
        )
        np.testing.assert_allclose(found, x @ values.T, atol=0.02 * np.abs(found).max())


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("kind", blocks.RECORDS)
def test_the_largest_codes_of_a_type_do_not_saturate(kind, byte):
    weights, x = random_blocks(kind, 32, 256), np.ones((2, 256), np.float32) * np.float32([[1], [-1]])
    for field in {"low", "high", "bytes", "indices"} & {*weights.dtype.names}:
        weights[field] = np.uint8(byte).view(weights[field].dtype)
    found, values = best_kernels(1, write_cache=False).quantised_product(x, weights), widen(weights)
    np.testing.assert_allclose(found, x @ values.T, atol=1e-5 * np.abs(values).sum(axis=1).max())


def test_mixed_types_run_as_integers_and_give_what_their_values_give(mixed, tmp_path, monkeypatch):
    model = Engine.load(mixed).model
    forms = {matrix.form for matrix in model.kernels.matrices.values()}
    assert forms == {None, *(kind.form for kind in blocks.TYPES.values())}
    found = in_cuts(model, LONG[:40], [])[0]
    floats = Engine.load(mixed_gguf.write(tmp_path / "floats.gguf", as_floats=True)).model
    monkeypatch.setenv("SESSIONSTORE_KERNELS", "numpy")
    for other in floats, Engine.load(mixed).model:
        np.testing.assert_allclose(in_cuts(other, LONG[:40], [])[0], found, atol=0.05 * found.std())


def test_a_hit_equals_a_miss_across_threads_drafts_and_splits(mixed, store, tmp_path):
    prompt = LONG[:150] * 2
    Engine.load(mixed, store=store, threads=3).generate(prompt[:263], max_tokens=0)
    hit = Engine.load(mixed, store=store, threads=1, draft=mixed).generate(prompt, max_tokens=20)
    mixed_gguf.write(tmp_path / "split.gguf", split_max_tensors=8)
    miss = Engine.load(tmp_path / "split-00002-of-00003.gguf", draft="off").generate(prompt, max_tokens=20)
    assert (hit.cached_tokens, miss.cached_tokens) == (263, 0) and hit.tokens == miss.tokens
    assert np.array_equal(hit.prompt_logits, miss.prompt_logits)


def test_a_real_model_says_from_its_gguf_file_what_it_says_from_its_folder(tmp_path):
    engines = [Engine.load(model) for model in (REAL, gguf_file.convert(REAL, tmp_path / "smol.gguf"))]
    text = prose()[:3000] + " 你好\r\n\t  12345<|im_end|>"
    assert engines[0].tokenizer.encode(text) == engines[1].tokenizer.encode(text)
    assert engines[0].tokenizer.has_same_ids_as(engines[1].tokenizer)
    first, second = (
        Chat(each, "s").say("What is the capital of Italy? Be brief.", max_tokens=40) for each in engines
    )
    assert first.tokens == second.tokens and "Rome" in second.text and len(second.tokens) < 40


def test_stop_tokens_sampling_and_the_first_token_come_from_the_file(mixed, tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.eom_token_id": 7}
    plain = Engine.load(mixed)
    other = Engine.load(mixed_gguf.write(tmp_path / "m.gguf", keys | {"tokenizer.ggml.add_bos_token": True}))
    assert (plain.model.end_tokens, other.model.end_tokens) == ({0, 2}, {0, 2, 7})
    assert (plain.backend.sampling_defaults, other.backend.sampling_defaults) == (
        {},
        {"temperature": 0.6, "top_k": 20},
    )
    assert prompt_ids(other, HELLO) == [0, *prompt_ids(plain, HELLO)]
    assert other.tokenizer.encode("hello", add_special_tokens=True) == [0, mixed_gguf.WORDS.index("hello")]


def test_suppressed_tokens_are_never_written(mixed, tmp_path):
    usual = Engine.load(mixed).generate(LONG[:9], max_tokens=5).tokens
    other = Engine.load(mixed_gguf.write(tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": usual}))
    assert not {*usual} & {*other.generate(LONG[:9], max_tokens=5).tokens}


@pytest.mark.parametrize("schema", [None, {"const": 7}])
@pytest.mark.parametrize(
    ("opening", "after", "closing"), [("<|channel>", "thought\n", "<channel|>"), ("[THINK]", "", "[/THINK]")]
)
def test_a_thought_is_known_by_the_models_own_markers(opening, after, closing, schema, tmp_path, store):
    kinds = [*mixed_gguf.KEYS["tokenizer.ggml.token_type"][:-2], 3, 3]
    keys = {
        "tokenizer.ggml.tokens": [*mixed_gguf.WORDS[:-2], opening, closing],
        "tokenizer.ggml.token_type": kinds,
    }
    engine = Engine.load(mixed_gguf.write(tmp_path / "m.gguf", keys), store=store)
    script_reply(engine, engine.tokenizer.encode(f"{opening}{after}a plan{closing}7<|im_end|>"))
    request = Request(
        sampling=Sampling(),
        messages=[Message.of("user", "hello")],
        schema=schema,
        session=SessionOptions("s"),
    )
    deltas = []
    turn.run(engine.backend, request, deltas.append)
    assert "".join(each.text for each in deltas if isinstance(each, ThinkingDelta)) == "a plan"
    assert "".join(each.text for each in deltas if isinstance(each, TextDelta)) == "7"
    stored = turn.read_history(engine.backend, request.user, "s").messages[-1]
    assert stored.for_template() == {"role": "assistant", "content": "7", "reasoning_content": "a plan"}


PIECES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "bc": -1.0, "ab": -2.0, "▁a": -3.0}
SENTENCEPIECE = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]


@pytest.fixture
def sentencepiece(tmp_path, store):
    own = {"model": "llama", "tokens": SENTENCEPIECE, "scores": [0.0] * 259 + [*PIECES.values()]}
    own |= {"token_type": [2, 3, 3] + [6] * 256 + [1] * len(PIECES), "bos_token_id": 1, "eos_token_id": 2}
    template = (
        "{% for each in messages %}{{ '[%s]' % each.content if each.role == 'user' else ' %s</s>' % each.content }}"
        "{% endfor %}"
    )
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {
        "tokenizer.chat_template": template
    }
    return Engine.load(mixed_gguf.write(tmp_path / "m.gguf", keys), store=store)


def test_a_sentencepiece_vocabulary_joins_by_score_and_falls_back_on_bytes(sentencepiece):
    ids = sentencepiece.tokenizer.encode("abc é</s>ab", add_special_tokens=True)
    assert [SENTENCEPIECE[id_] for id_ in ids] == [
        "<s>",
        "▁a",
        "bc",
        "▁",
        "<0xC3>",
        "<0xA9>",
        "</s>",
        "▁",
        "ab",
    ]
    assert sentencepiece.tokenizer.decode(ids[1:6]) == "abc é"


def test_with_sentencepiece_a_continuation_keeps_its_space_and_a_chat_its_sampled_ids(sentencepiece):
    reply = [
        SENTENCEPIECE.index(piece) for piece in ("▁", "a", "b", "c", "</s>")
    ]  # No tokenizer would choose these.
    script_reply(sentencepiece, reply * 4)
    assert sentencepiece.generate([1, 260], max_tokens=9).text == " abc"
    chat = Chat(sentencepiece, "s")
    first, second, third = (chat.say("ab", max_tokens=9) for _ in range(3))
    assert first.text == "abc"
    assert second.cached_tokens >= first.prompt_tokens + 4 and third.cached_tokens >= second.prompt_tokens + 4


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba'"),
        ({"more": [("output.weight", "Q3_K", np.zeros((300, 110), np.uint8))]}, "type Q3_K"),
        ({"more": [("blk.0.attn_sinks.weight", "F32", np.zeros(16, np.uint8))]}, "blk.0.attn_sinks.weight"),
        ({"keys": {"general.type": "adapter"}}, "adapter"),
        ({"keys": {"llama.expert_count": 8}}, "llama.expert_count = 8"),
        ({"keys": {"llama.attention.causal": False}}, "llama.attention.causal"),
        ({"keys": {"llama.attention.max_alibi_bias": 8.0}}, "llama.attention.max_alibi_bias"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"keys": {"llama.rope.dimension_count": 32}}, "llama.rope.dimension_count = 32"),
        ({"keys": {"llama.attention.head_count_kv": [4, 2]}}, "llama.attention.head_count_kv"),
        ({"keys": {"llama.block_count": 2**30}}, "llama.block_count"),
        ({"keys": {"llama.block_count": 1}}, "blk.1."),
        ({"keys": {"llama.embedding_length": "wide"}}, "llama.embedding_length"),
        ({"keys": {"prism.hadamard.version": 1}}, "prism.hadamard.version"),
        ({"keys": {"tokenizer.ggml.model": "t5"}}, "'t5'"),
        ({"keys": {"tokenizer.ggml.pre": "kimi-k2"}}, "'kimi-k2'"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "'default'"),
        ({"keys": {"tokenizer.ggml.merges": ["no such"]}}, "tokenizer is damaged"),
        ({"keys": {"tokenizer.ggml.token_type": [1]}}, "token_type"),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused_by_name_with_the_way_to_llama_cpp(changes, named, tmp_path):
    with pytest.raises(ModelError, match=r"--backend llama\.cpp") as refusal:
        Engine.load(mixed_gguf.write(tmp_path / "m.gguf", **changes))
    assert named in str(refusal.value)


def test_a_file_is_not_quantised_again_and_a_renamed_part_is_not_taken_for_the_whole(mixed, tmp_path):
    with pytest.raises(InvalidInput, match="as it was quantised"):
        Engine.load(mixed, weights="int4")
    mixed_gguf.write(tmp_path / "split.gguf", split_max_tensors=8)
    with pytest.raises(ModelError, match="keep their names"):
        Engine.load((tmp_path / "split-00001-of-00003.gguf").rename(tmp_path / "first.gguf"))


def test_a_file_that_is_cut_anywhere_is_refused(mixed, tmp_path):
    whole = mixed.read_bytes()
    for size in [0, 3, 4, 23, *range(24, 8000, 211), len(whole) // 2, len(whole) - 33]:
        (tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(ModelError, match=r"is empty|not a GGUF file|cut short"):
            Engine.load(tmp_path / f"{size}.gguf")


@pytest.mark.parametrize(
    ("after", "skipped"),
    [
        (b"GGUF", 4),
        (b"GGUF", 12),
        (b"GGUF", 20),
        (b".tokens", 8),
        (b".tokens", 16),
        (b".token_type", 8),
        (b"token_embd.weight", 12),
    ],
)
@pytest.mark.parametrize("claim", [2**21 - 1, 2**40, 2**64 - 1])
def test_absurd_sizes_are_refused_in_little_memory(mixed, tmp_path, after, skipped, claim):
    data = bytearray(mixed.read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skipped, claim)
    (tmp_path / "m.gguf").write_bytes(data)
    find_source(str(mixed))
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="cut short or damaged"):
            find_source(str(tmp_path / "m.gguf"))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_damaged_header_never_gives_another_kind_of_error(mixed, tmp_path):
    whole, choose, refused = mixed.read_bytes(), random.Random(0), 0
    settings = [
        *range(whole.index(b".tokens") + 40),
        *range(whole.index(b".merges"), whole.rindex(b".weight") + 40),
    ]
    for number, place in enumerate(choose.sample(settings, 150)):
        path = tmp_path / f"{number}.gguf"
        path.write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << choose.randrange(8)]) + whole[place + 1 :]
        )
        try:
            Engine.load(path, threads=1)
        except StoreError:
            refused += 1
        path.unlink()
    assert refused > 100
