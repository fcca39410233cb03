"""mlx-lm's `stream_generate`, with the store in front."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import generation_stream, maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from sessionstore import InvalidInput, Store, checkpoint_positions
from sessionstore.adapters import resuming
from sessionstore.adapters.mlx import layers, transfer
from sessionstore.adapters.mlx.identity import identity_of
from sessionstore.adapters.mlx.transfer import Quantising
from sessionstore.common import checks
from sessionstore.store.geometry import State
from sessionstore.store.results import DEFAULT_USER

_PREFILL_STEP = 2048  # It is mlx-lm's own default.
_REFUSED = {
    "draft_model": "its cache runs ahead of the reply",
    "input_embeddings": "the store finds state by token ids",
}


def stream_generate(
    model: Any,
    tokenizer: Any,
    prompt: Any,
    max_tokens: int = 256,
    *,
    store: Store,
    session: str | None = None,
    user: str = DEFAULT_USER,
    **options: Any,
) -> Iterator[Any]:
    """Call mlx-lm's `stream_generate`, feeding only the tokens that the store lacks, and save the state.

    The state is on the disk before the last response comes. A reply that is left early is saved as it is closed.

    Args:
        model: A model of mlx-lm's.
        tokenizer: Its tokenizer.
        prompt: The whole prompt, as text or ids.
        max_tokens: The most tokens of the reply.
        session: The session that is moved to the prompt and the reply.
        options: They go to mlx-lm. A `prompt_cache` must be empty.

    Returns:
        mlx-lm's responses.
    """
    began = time.perf_counter()
    for name in (name for name in _REFUSED if options.get(name) is not None):
        raise InvalidInput(f"{name} is not supported with the store: {_REFUSED[name]}")
    ids, identity, quantising = _ids_of(prompt, tokenizer), identity_of(model), Quantising.among(options)
    cache = options["prompt_cache"] = options.get("prompt_cache") or make_prompt_cache(
        model, options.get("max_kv_size")
    )
    turn = store.begin_turn(session, user=user)
    fed, matched = transfer.restore_ids(model, identity, ids, cache, store, user, quantising)

    def save(all_ids: list[int], earlier: dict[int, State], name: str | None) -> None:
        offered = transfer.offer_of(model, identity, all_ids, cache, store, user, quantising, earlier)
        resuming.save_or_warn(store, offered, session=name, user=user, turn=turn)

    progress = options.get("prompt_progress_callback") or (lambda *_: None)
    step = checks.integer(options.get("prefill_step_size", _PREFILL_STEP), "prefill_step_size", low=1)
    stops, taken = _stops(ids, cache, fed, matched, step), {}
    for stop in stops:
        with mx.stream(options.get("stream", generation_stream)):
            model(mx.array([ids[fed:stop]]), cache=cache)
            maybe_quantize_kv_cache(cache, *quantising)
            mx.eval([layer.state for layer in cache])
        progress(fed := stop, len(ids))
        if stop < stops[-1]:
            save(ids[:stop], {}, None)
        elif layers.is_checkpointed(cache):
            # It waits for the reply, so that no fsync delays the first token.
            taken[stop] = layers.checkpoint_of(cache)
    options["prompt_progress_callback"] = lambda done, _: progress(fed + done, len(ids))
    options["logits_processors"] = [
        _after(ids[:fed], each) for each in options.get("logits_processors") or ()
    ]

    said, speed = list(ids), 0.0
    with contextlib.closing(
        mlx_lm.stream_generate(model, tokenizer, ids[fed:], max_tokens, **options)
    ) as responses:
        # mlx-lm feeds each token before it gives it out, so the cache always holds all that was said.
        for response in responses:
            said.append(response.token)
            speed = speed or len(ids) / (time.perf_counter() - began)
            if response.finish_reason:
                save(said, taken, session)
            try:
                yield replace(response, prompt_tokens=len(ids), prompt_tps=speed)
            except GeneratorExit:
                if not response.finish_reason:
                    save(said, taken, session)
                raise


def _ids_of(prompt: Any, tokenizer: Any) -> list[int]:
    if isinstance(prompt, str):
        opening = tokenizer.bos_token
        prompt = tokenizer.encode(prompt, add_special_tokens=not (opening and prompt.startswith(opening)))
    return transfer.ids_of(prompt)


def _stops(ids: list[int], cache: list[Any], fed: int, matched: int, step: int) -> list[int]:
    """Where the prefill pauses to save. A cache that keeps its first tokens gives other state if it is cut elsewhere
    than mlx-lm cuts it."""
    last = len(ids) - 1
    if layers.is_checkpointed(cache) and not layers.keeps_first_tokens(cache):
        wanted = checkpoint_positions(ids, start=fed, matched=matched)
    else:
        wanted = [last] if fed < last else []
    return [
        stop
        for start, end in zip([fed, *wanted], wanted, strict=False)
        for stop in (*range(start + step, end, step), end)
    ]


def _after(held: list[int], processor: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A penalty must see the whole prompt, and mlx-lm shows it only the tokens that it has fed."""
    before = mx.array(held, mx.int32)
    return lambda tokens, logits: processor(mx.concatenate([before.astype(tokens.dtype), tokens]), logits)
