"""The adapter on window, hybrid and recurrent models, and with pictures. Each reply is compared with a plain one."""

import numpy as np
import pytest
import torch
import transformers

from sessionstore import InvalidInput
from sessionstore.adapters.transformers import generate, restore, save
from sessionstore.adapters.transformers.continuation import cache_argument
from sessionstore.engine.sources import hub
from tests.reference import tiny
from tests.support.models import PROMPT
from tests.support.remotes import second_board
from tests.support.state import checkpoints_of, flip, positions

OPTIONS = {
    "max_new_tokens": 5,
    "min_new_tokens": 5,
    "do_sample": False,
    "suppress_tokens": list(range(290, 300)),
}
OPTIONS |= {"return_dict_in_generate": True, "output_logits": True}
WINDOW = {
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 12, "mamba_d_state": 8, "mamba_chunk_size": 16}
WINDOWED = {
    "gemma3": tiny.CONFIGS["gemma3"],
    "gemma4": {"model_type": "gemma4_text", **tiny.GQA, **WINDOW, "head_dim": 8, "global_head_dim": 16}
    | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 300},
    "mistral": tiny.CONFIGS["mistral"],
    "gpt-oss": {"model_type": "gpt_oss", **tiny.GQA, **WINDOW, "head_dim": 8, "num_local_experts": 4},
}
RECURRENT = {
    "qwen3.5": tiny.CONFIGS["qwen3.5"],
    "lfm2": tiny.CONFIGS["lfm2"],
    "granite": {"model_type": "granitemoehybrid", **tiny.GQA, **MAMBA, "layer_types": ["mamba", "attention"]}
    | {"num_local_experts": 0, "shared_intermediate_size": 16},
    "mamba2": {
        "model_type": "mamba2",
        "num_heads": 4,
        "head_dim": 12,
        "state_size": 8,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "falcon-h1": {"model_type": "falcon_h1", **tiny.GQA, **MAMBA, "mamba_d_ssm": 48, "head_dim": 8},
    "nemotron": {
        "model_type": "nemotron_h",
        **tiny.GQA,
        "head_dim": 8,
        "hybrid_override_pattern": "M-*",
        "n_groups": 1,
    }
    | {
        "num_hidden_layers": 3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 12,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
}


def made(config, dtype=torch.float32):
    """A model that notes the tokens it is fed. Making it again stands for a restart."""
    model = tiny.random_model(config if "text_config" in config else tiny.COMMON | config).to(dtype).eval()
    model.fed = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: model.fed.append(inputs[0].shape[1])
    )
    return model


def checked(model, store, ids, *, atol=1e-4, user="default", **inputs):
    """All ids after the reply, and how many of the prompt's were not fed."""
    plain = model.generate(torch.tensor([ids]), **OPTIONS, **inputs)
    model.fed.clear()
    ours = generate(model, torch.tensor([ids]), store=store, user=user, **OPTIONS, **inputs)
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(plain.logits), atol=atol, rtol=0)
    return ours.sequences[0].tolist(), len(ids) + 4 - sum(model.fed)


@pytest.mark.parametrize("family", WINDOWED)
def test_a_window_resumes_at_any_token(store, family):
    said, _ = checked(made(WINDOWED[family]), store, PROMPT)
    model = made(WINDOWED[family])
    assert checked(model, store, [*said, 5, 6, 7])[1] == 79
    assert [checked(model, store, [*PROMPT[:cut], 5, 6])[1] for cut in (3, 50)] == [3, 50]
    assert store.stats().checkpoints == 0


@pytest.mark.parametrize("family", RECURRENT)
def test_a_recurrent_model_resumes_from_its_checkpoints(store, family):
    said, _ = checked(made(RECURRENT[family]), store, PROMPT)
    assert positions(store) == [67, 79]
    model = made(RECURRENT[family])
    assert checked(model, store, [*said, *PROMPT[:20]])[1] == 79
    assert checked(model, store, PROMPT)[1] == checked(model, store, [*PROMPT[:-3], 5, 6])[1] == 67
    # A second chat with the same opening leaves a checkpoint where the two part.
    assert [checked(model, store, PROMPT[:50] + [word] * 20)[1] for word in (5, 6)] == [0, 50]
    assert checked(model, store, PROMPT, user="bob")[1] == 0


@pytest.mark.parametrize("family", ["qwen3.5", "mamba2"])
def test_the_two_halves_give_back_every_bit_of_a_recurrent_state(store, family):
    model, ids = made(RECURRENT[family], torch.bfloat16), torch.tensor([PROMPT])
    cache = restore(model, ids, store=store)
    with torch.no_grad():
        model(ids[:, :40], use_cache=True, **{cache_argument(model): cache})
        assert save(model, ids, cache, store=store).length == 40
        again = restore(made(RECURRENT[family], torch.bfloat16), ids, store=store)
        assert again.get_seq_length() == 40
        first, second = (
            model(ids[:, 40:], use_cache=True, **{cache_argument(model): one}).logits
            for one in (cache, again)
        )
    assert torch.equal(first, second)


@pytest.mark.parametrize("harm", ["flipped", "not finite"])
def test_a_bad_checkpoint_gives_the_one_before_it(store, harm):
    said, _ = checked(model := made(RECURRENT["qwen3.5"]), store, PROMPT)
    if harm == "flipped":
        flip(store.path / checkpoints_of(store)[-1].path)
    else:
        hit = store.load(geometry := store.geometries()[0], said)
        store.discard(geometry, said, start=78)
        store.save(
            geometry,
            said[:79],
            hit.state,
            checkpoints={79: {k: v * np.nan for k, v in hit.checkpoint.items()}},
        )
    assert checked(model, store, [*said, 5])[1] == 67


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_another_board_resumes_through_a_remote(store, family):
    said, _ = checked(made(tiny.CONFIGS[family]), store, PROMPT)
    with second_board(store) as second:
        assert checked(made(tiny.CONFIGS[family]), second, [*said, 5, 6, 7])[1] == 79


def test_what_has_lost_or_would_ignore_its_state_is_refused(store):
    model, ids = made(WINDOWED["mistral"]), torch.tensor([PROMPT])
    own = transformers.DynamicCache(config=model.config)
    model(ids, **{cache_argument(model): own})
    with pytest.raises(InvalidInput, match="dropped rows"):
        save(model, ids, own, store=store)

    model = made(RECURRENT["mamba2"] | {"layer_norm_epsilon": 0.01})
    model.register_forward_pre_hook(
        lambda _, __, given: given[cache_argument(model)].reset(), with_kwargs=True
    )
    with pytest.raises(InvalidInput, match="cannot go on from a cache"):
        generate(model, ids, store=store, max_new_tokens=1)


def with_vision_count(model):
    model.encoded = []
    tower = next(
        module
        for name, module in model.named_modules()
        if name.split(".")[-1] in ("visual", "vision_tower", "vision_model")
    )
    tower.register_forward_pre_hook(
        lambda _, given, named: model.encoded.append(len([*given, *named.values()][0])), with_kwargs=True
    )
    return model


def qwen_inputs(ids, seeds):
    """Each picture has 4 by 8 patches, which become 8 tokens."""
    pixels = [torch.randn(32, 24, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    types = (torch.tensor([ids]) == 298).long()
    return {
        "pixel_values": torch.cat(pixels),
        "image_grid_thw": torch.tensor([[1, 4, 8]] * len(seeds)),
        "mm_token_type_ids": types,
    }


def gemma_inputs(ids, seeds):
    pixels = [torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    return {"pixel_values": torch.stack(pixels), "token_type_ids": (torch.tensor([ids]) == 298).long()}


@pytest.mark.parametrize(
    ("config", "inputs", "tokens", "patches"),
    [
        (tiny.CONFIGS["qwen3-vl"], qwen_inputs, 8, 32),
        (tiny.CONFIGS["qwen3.5-moe"], qwen_inputs, 8, 32),
        (tiny.FURTHER_CONFIGS["gemma3-vision"] | {"image_token_index": 298}, gemma_inputs, 4, 1),
    ],
    ids=["qwen3-vl", "qwen3.5", "gemma3"],
)
def test_a_picture_inside_the_hit_is_not_encoded_and_another_is_another_prefix(
    store, config, inputs, tokens, patches
):
    def ask(ids, *seeds):
        model = with_vision_count(made(config))
        said, cached = checked(model, store, ids, **inputs(ids, seeds))
        return said, cached, sum(model.encoded[1:]) // patches  # The plain reply has encoded them first.

    picture = [297, *[298] * tokens, 296]
    prompt = PROMPT[:20] + picture + PROMPT[20:40]
    said, _, encoded = ask(prompt, 1)
    assert encoded == 1 and ask([*said, 5, 6], 1)[1:] == (len(said) - 1, 0)
    with_two, *outcome = ask(said + picture + PROMPT[40:], 1, 2)
    assert outcome[0] >= len(said) - 1 and outcome[1] == 1
    assert ask([*with_two, 5], 1, 2)[1:] == (len(with_two) - 1, 0)
    assert ask(prompt[:-15] + [7] * 15, 1)[2] == 0
    _, cached, encoded = ask(prompt, 3)
    assert cached <= 21 and encoded == 1
    with pytest.raises(InvalidInput, match="pixel_values"):
        generate(made(config), prompt, store=store)


def test_a_hit_that_would_end_inside_a_picture_ends_before_it(store):
    ids = PROMPT[:20] + [298] * 8 + PROMPT[20:30]
    store.limits(max_tokens=24)
    model = made(tiny.CONFIGS["qwen3-vl"])
    assert [checked(model, store, ids, **qwen_inputs(ids, [1]))[1] for _ in range(2)] == [0, 20]


def test_a_real_vision_model_answers_about_a_picture_that_it_no_longer_looks_at(store):
    folder = hub.locate("HuggingFaceTB/SmolVLM-256M-Instruct")
    model = with_vision_count(
        transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tile = "<fake_token_around_image><global-img>" + "<image>" * 64 + "<fake_token_around_image>"

    def ask(text, *colours):
        pixels = torch.tensor(colours, dtype=torch.float32)[None, :, :, None, None].expand(1, -1, 3, 512, 512)
        ids = tokenizer(text, return_tensors="pt", add_special_tokens=False).input_ids
        model.encoded.clear()
        said = generate(model, ids, store=store, pixel_values=pixels, max_new_tokens=12, do_sample=False)
        return tokenizer.decode(said[0, ids.shape[1] :]), sum(model.encoded)

    red, blue = (1, -1, -1), (-1, -1, 1)
    opening, question = (
        f"<|im_start|>User:{tile}",
        "What colour is this picture?<end_of_utterance>\nAssistant:",
    )
    answer, encoded = ask(opening + question, red)
    assert "red" in answer.lower() and encoded == 1
    other, encoded = ask(opening + "Name the colour.<end_of_utterance>\nAssistant:", red)
    assert "red" in other.lower() and encoded == 0
    other, encoded = ask(opening + question, blue)
    assert "blue" in other.lower() and encoded == 1
    assert ask(f"{opening}{question}{answer}\nUser:{tile}{question}", red, blue)[1] == 1
