"""Say why a turn reused no more than it did."""

import contextlib
from dataclasses import replace
from typing import Any

from sessionstore import Divergence, Reason, StoreError
from sessionstore.conversation.history import History
from sessionstore.runtime import forks
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.forks import Fork
from sessionstore.runtime.generation import Generation
from sessionstore.store import tokens

_CHECKPOINT_SLACK = 4  # llama-server's own checkpoint before a reply may lie so far inside the last message.


def explain(backend: Backend, generation: Generation[Any], asked: History, held: list[int]) -> None:
    """Improve the generation's `reuse`. `held` has the ids that its slot began with.

    It runs once the reply is made, so that it never delays the first token.
    """
    reuse, prompt = generation.reuse, generation.prompt
    if reuse.reason not in (Reason.DIVERGED, Reason.NO_CHECKPOINT):
        return
    with contextlib.suppress(StoreError):  # The plainer reason stands, as for a model that has no tokenizer.
        roles, found = [message.role for message in asked.messages], _divergence(backend, generation, held)
        number, role = forks.message_at(reuse.matched, roles, prompt.spans)
        if (
            number
            and role == "assistant"
            and role not in roles[number + 1 :]
            and _loses_only(number, generation, found)
        ):
            detail = (
                f"the prompt continues a stored one; its last reply is spelt differently from token {reuse.matched:,}, "
                "as when the chat template drops the thinking"
            )
            generation.reuse = replace(reuse, reason=Reason.NOT_STORED, detail=detail)
        elif (
            found
            and not roles
            and reuse.reason is Reason.DIVERGED
            and forks.only_retokenises(found, backend.decode)
        ):
            generation.reuse = replace(
                reuse, reason=Reason.NOT_STORED, detail="the prompt continues a stored one"
            )
        elif found:
            fork = Fork.of(found, number, role, backend.decode)
            detail = fork.sentence if reuse.reason is Reason.DIVERGED else f"{fork.sentence}; {reuse.detail}"
            if prompt.dropped_messages and fork.cause == "dropped_turns":
                detail = (
                    "truncation has dropped further turns, and the next requests will go on from this one"
                )
            generation.reuse = replace(reuse, detail=detail, fork=fork)


def _loses_only(reply: int, generation: Generation[Any], found: Divergence | None) -> bool:
    """Whether all before this message was reused, and nothing after it was stored."""
    spans = generation.prompt.spans
    if generation.reuse.tokens < spans[reply - 1].end - _CHECKPOINT_SLACK:
        return False
    return found is None or not replace(found, new=found.new[spans[reply].end - found.position :]).cost


def _divergence(backend: Backend, generation: Generation[Any], held: list[int]) -> Divergence | None:
    prompt, user, position = generation.prompt, generation.request.user, generation.reuse.matched
    if position == tokens.common_length(held, prompt.ids) < len(held):
        return Divergence.at(
            position, prompt.geometry, user, tokens.pack(prompt.ids), tokens.pack(held[position:])
        )
    return (
        backend.store.divergence(prompt.geometry, prompt.ids, position, user=user) if backend.store else None
    )
