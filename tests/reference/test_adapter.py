"""The transformers adapter. Tokens are counted where they enter the model."""

import pytest
import torch
import transformers

from sessionstore import Geometry, InvalidInput
from sessionstore.adapters.transformers import generate, identity_of, restore, save
from sessionstore.adapters.transformers.continuation import cache_argument
from sessionstore.engine.sources import hub
from tests.support.models import PROMPT, REAL, TINY
from tests.support.state import file_at, flip, payloads, spoil

GREEDY = {"max_new_tokens": 5, "do_sample": False}
IDS = torch.tensor([PROMPT])


def load(folder, dtype=torch.float32, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", **settings
    )
    model.fed = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: model.fed.append(inputs[0].shape[1])
    )
    return model


def first_fed(model, store, ids=IDS, **options):
    model.fed.clear()
    generate(model, ids, store=store, **GREEDY, **options)
    return model.fed[0]


def test_a_real_model_resumes_after_a_restart(store):
    folder = hub.locate(REAL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    opening = tokenizer("Ada lives in Turin. " * 20, return_tensors="pt").input_ids
    said = generate(load(folder), opening, store=store, session="s", **GREEDY)
    assert store.session("s").tokens == said[0].tolist()
    prompt, model = (
        torch.cat([said, tokenizer(" Ada lives in", return_tensors="pt").input_ids], dim=1),
        load(folder),
    )
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    resumed = generate(model, prompt, store=store, **options)
    assert model.fed == [prompt.shape[1] - said.shape[1] + 1, 1, 1, 1, 1]
    plain = model.generate(prompt, **options)
    assert type(resumed) is type(plain) and torch.equal(resumed.sequences, plain.sequences)
    torch.testing.assert_close(resumed.logits[0], plain.logits[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3"])
def test_the_two_halves_give_back_every_bit(family, dtype, store):
    model = load(TINY / family, dtype)
    cache = restore(model, IDS, store=store)
    assert cache.get_seq_length() == 0
    model(IDS[:, :40], **{cache_argument(model): cache})
    assert save(model, IDS, cache, store=store).new_tokens == 40
    model(IDS[:, 40:60], **{cache_argument(model): cache})
    assert save(model, PROMPT, cache, store=store).new_tokens == 20
    again = load(TINY / family, dtype)
    for ours, theirs in zip(restore(again, PROMPT, store=store).layers, cache.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)
    assert [first_fed(again, store), first_fed(again, store), first_fed(again, store, user="bob")] == [
        15,
        1,
        75,
    ]


def test_damage_is_computed_again(store):
    model = load(TINY / "qwen3")
    first = generate(model, IDS, store=store, session="s", **GREEDY)
    flip(file_at(store, "s", 0))
    assert torch.equal(generate(model, IDS, store=store, **GREEDY), first) and model.fed[5] == 75
    assert first_fed(model, store, cache_implementation="dynamic") == 1


def test_a_session_keeps_its_ids_when_its_state_cannot_be_written(store):
    (store.path / "payloads").touch()
    said = generate(load(TINY / "qwen3"), IDS, store=store, session="s", **GREEDY)
    assert (store.session("s").tokens, store.session("s").cached_tokens) == (said[0].tolist(), 0)


def test_the_identity_follows_the_weights_in_memory_and_is_not_computed_again(store, monkeypatch):
    model = load(TINY / "qwen3")
    weight, seen = model.model.layers[0].self_attn.k_proj.weight, [identity_of(model)]
    with monkeypatch.context() as patch:
        patch.setattr("sessionstore.adapters.transformers.identity.bytes_of", None)
        assert [first_fed(model, store), first_fed(model, store)] == [75, 1]
    with torch.no_grad():
        weight[3, 1] += 1
    assert first_fed(model, store) == 75
    seen.append(identity_of(model))
    weight.data *= 2
    seen.append(identity_of(model))
    weight.data[3, 1] = 0
    seen += [identity_of(model, refresh=True), identity_of(load(TINY / "qwen3", rms_norm_eps=0.5))]
    assert len(set(seen)) == 5 and identity_of(load(TINY / "qwen3")) == seen[0]


def test_an_adapter_that_is_switched_on_or_off_is_another_model(store):
    import peft

    base = load(TINY / "qwen3")
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    ).eval()
    assert [first_fed(model, store), first_fed(model, store)] == [75, 1]
    with model.disable_adapter():
        assert first_fed(model, store) == 75
    assert first_fed(model, store) == 1


@pytest.mark.parametrize(
    ("settings", "ids", "options", "cause"),
    [
        ({}, IDS.repeat(2, 1), {}, "batches"),
        ({}, IDS[:, :0], {}, "empty"),
        ({}, IDS, {"attention_mask": (IDS > 9).long()}, "padding"),
        ({}, IDS, {"pad_token_id": PROMPT[0]}, "padding"),
        ({}, IDS, {"num_beams": 2}, "num_beams"),
        ({}, IDS, {"generation_config": transformers.GenerationConfig(num_beams=3)}, "num_beams"),
        ({}, None, {"inputs_embeds": torch.zeros(1, 3, 8)}, "embeddings"),
        ({}, IDS, {"pixel_values": torch.zeros(1)}, "pixel_values"),
        ({}, IDS, {"cache_implementation": "static"}, "cache_implementation"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            IDS,
            {},
            "total length",
        ),
        ({}, IDS, {"token_type_ids": torch.ones_like(IDS)}, "token_type_ids"),
    ],
)
def test_what_could_give_wrong_state_is_refused(settings, ids, options, cause, store):
    model = load(TINY / "qwen3", **settings)
    with pytest.raises(InvalidInput, match=cause):
        generate(model, ids, store=store, max_new_tokens=1, **options)
    assert not model.fed and not payloads(store.path)


def test_the_positions_of_an_earlier_image_do_not_shift_stored_text(store):
    model = transformers.AutoModelForImageTextToText.from_pretrained(TINY / "qwen3-vl", dtype=torch.float32)
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    plain = model.generate(IDS, **options)
    generate(model, IDS[:, :40], store=store, **GREEDY)
    for _ in range(2):
        model.model.rope_deltas = torch.tensor([[-9]])  # A call with an image leaves this behind.
        ours = generate(model, IDS, store=store, **options)
        torch.testing.assert_close(ours.logits[0], plain.logits[0], atol=1e-4, rtol=0)
    cache = restore(model, IDS, store=store)
    model.model.rope_deltas = torch.tensor([[-9]])
    with pytest.raises(InvalidInput, match="earlier image"):
        save(model, IDS, cache, store=store)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stored_rows_that_are_not_finite_are_computed_again(store, dtype):
    model = load(TINY / "qwen3", dtype)
    first = generate(model, IDS, store=store, session="s", **GREEDY)
    spoil(store, store.session("s").geometry, PROMPT, 30)
    model.fed.clear()
    assert torch.equal(generate(model, IDS, store=store, **GREEDY), first) and model.fed[0] == 45
    assert first_fed(model, store) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_store_takes_torchs_tensors_in_place(store, dtype):
    geometry = Geometry.gqa("paged", layers=1, kv_heads=2, head_dim=8, dtype=dtype)
    pool, other = torch.randn(2, 3, 16, 2, 8).to(dtype), torch.zeros(2, 2, 48, 8, dtype=dtype).transpose(1, 2)
    store.save(geometry, range(48), {"k.0": list(pool[0]), "v.0": pool[1].reshape(48, 2, 8)})
    assert store.load(geometry, range(48), into={"k.0": other[0], "v.0": other[1].split(16)}).length == 48
    assert torch.equal(other.float(), pool.float().reshape(2, 48, 2, 8))
    for unusable in (other[0].to("meta"), other[0].float().requires_grad_()):
        with pytest.raises(InvalidInput, match=r"\.detach\(\)\.cpu\(\)"):
            store.save(geometry, range(48), {"k.0": unusable, "v.0": other[1]})
