"""`model.generate`, with the store in front."""

from typing import Any

from sessionstore import Store, checkpoint_positions
from sessionstore.adapters import resuming
from sessionstore.adapters.transformers import inputs, layers, refusals, transfer
from sessionstore.adapters.transformers.continuation import cache_argument
from sessionstore.store.geometry import State
from sessionstore.store.results import DEFAULT_USER


def generate(
    model: Any,
    input_ids: Any = None,
    *,
    store: Store,
    session: str | None = None,
    user: str = DEFAULT_USER,
    **options: Any,
) -> Any:
    """Call `model.generate`, feeding only the tokens that the store lacks, and save the state.

    Args:
        model: A transformers model.
        input_ids: One sequence.
        session: The session that is moved to the prompt and the reply.
        options: They go to `model.generate`.

    Returns:
        What `model.generate` returns.
    """
    ids = refusals.one_sequence(model, input_ids)
    prompt = inputs.Inputs(model, ids, options)
    options = {name: value for name, value in options.items() if name not in inputs.NAMES}
    refusals.check_options(model, ids, options)
    turn = store.begin_turn(session, user=user)
    cache, fed, matched = transfer.restore_ids(model, prompt.store_ids, store, user)
    options |= {"cache_implementation": None, cache_argument(model): cache}

    def save(all_ids: list[int], earlier: dict[int, State], name: str | None) -> None:
        offered = transfer.offer_of(model, all_ids, cache, store, user, earlier)
        resuming.save_or_warn(store, offered, session=name, user=user, turn=turn)

    is_checkpointed = layers.is_checkpointed(cache)
    stops = checkpoint_positions(prompt.store_ids, start=fed, matched=matched) if is_checkpointed else []
    prefill_only = {
        name: options[name] for name in (*refusals.CACHE_OPTIONS, "generation_config") if name in options
    }
    prefill_only |= {"max_new_tokens": 1, "min_new_tokens": 0, "do_sample": False, "stop_strings": None}
    taken: dict[int, State] = {}
    for stop in stops:
        model.generate(**prefill_only | prompt.between(fed, stop))
        fed = stop
        if stop < stops[-1]:
            save(prompt.store_ids[:stop], {}, None)
        else:  # It waits for the reply, so that no fsync delays the first token.
            taken[stop] = layers.checkpoint_of(cache)
    output = model.generate(**options | prompt.between(fed, len(ids)))
    reply = getattr(output, "sequences", output)[0, len(ids) :].tolist()
    save(prompt.store_ids + reply, taken, session)
    return output
