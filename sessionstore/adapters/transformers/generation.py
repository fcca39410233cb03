"""`model.generate`, with the store in front."""

import inspect
import logging
from typing import Any

import torch

from sessionstore import InvalidInput, Store, StoreError
from sessionstore.adapters.transformers import refusals, transfer
from sessionstore.results import DEFAULT_USER

log = logging.getLogger(__name__)


def generate(
    model: Any,
    input_ids: Any = None,
    *,
    store: Store,
    session: str | None = None,
    user: str = DEFAULT_USER,
    **options: Any,
) -> Any:
    """Return what `model.generate(input_ids, **options)` returns, feeding only the tokens that the store lacks."""
    ids = refusals.one_sequence(model, input_ids)
    refusals.check_options(model, ids, options)
    turn = store.begin_turn(session, user=user)
    cache = transfer.restore(model, ids, store=store, user=user)
    prompt = torch.tensor([ids], device=model.device)
    options |= {
        "attention_mask": torch.ones_like(prompt),
        "cache_implementation": None,
        _cache_argument(model): cache,
    }
    output = model.generate(input_ids=prompt, **options)
    try:
        transfer.save(
            model,
            getattr(output, "sequences", output),
            cache,
            store=store,
            session=session,
            user=user,
            turn=turn,
        )
    except InvalidInput:
        raise
    except StoreError as error:  # A full disk costs the cache, not the reply.
        log.warning("the state was not saved: %s", error)
    return output


def _cache_argument(model: Any) -> str:
    """transformers renamed it during version 5."""
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    return "cache" if "cache" in inspect.signature(plain.forward).parameters else "past_key_values"
