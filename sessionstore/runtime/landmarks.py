"""The places in a rendered conversation that the rule for checkpoints needs to know."""

from collections.abc import Callable
from dataclasses import replace

from sessionstore import StoreError, checkpoint_positions
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Document, Message, Text
from sessionstore.conversation.prompts import Landmarks, Prompt
from sessionstore.runtime.misses import Reuse
from sessionstore.store.tokens import common_length


def of(prompt: Prompt, history: History, render: Callable[[History], Prompt]) -> Landmarks:
    """A prompt that has no messages can only be asked again, or continued."""
    last_token = len(prompt.ids) - 1
    if not prompt.spans:
        return Landmarks(before_reply=last_token)
    first = prompt.spans[min(len(history.system), len(prompt.spans) - 1)]
    before_reply = max(prompt.spans[-1].end, len(prompt.ids) - _rewritten_tokens(history, render))
    return Landmarks(
        first_message=first.start or 0,
        last_message=prompt.spans[-1].start or 0,
        after_documents=max(0, len(prompt.ids) - after)
        if (after := _after_documents(history, render))
        else 0,
        before_reply=min(before_reply, last_token),
    )


def _after_documents(history: History, render: Callable[[History], Prompt]) -> int:
    """How many of the prompt's tokens another question about the same documents would not share."""
    last = history.messages[-1]
    if last.role != "user" or not (documents := last.find(Document)):
        return 0
    stand_in, own = (
        replace(documents[-1], text="A"),
        [part for part in last.parts if not isinstance(part, Document)],
    )
    asked, *others = (
        render(replace(history, messages=(Message("user", (stand_in, *parts)),), ids=[])).ids
        for parts in (own, [Text("A")], [Text("?")], [Text("")])
    )
    return len(asked) - min(common_length(asked, other) for other in others)


def _rewritten_tokens(history: History, render: Callable[[History], Prompt]) -> int:
    """How many of the tokens that ask for a reply are gone once it is history, such as an opened thought."""
    asked = replace(history, messages=(Message.of("user", "A"),), ids=[])
    try:
        now = render(asked).ids
        later = render(asked.followed_by([Message.of("assistant", "B"), Message.of("user", "C")])).ids
    except StoreError:  # This template takes only conversations of some other form.
        return 0
    return len(now) - common_length(now, later)


def checkpoints_for(prompt: Prompt, reuse: Reuse) -> list[int]:
    """A reply that was paused resumes beyond its prompt."""
    if prompt.landmarks.before_reply <= reuse.tokens:
        return []
    return checkpoint_positions(
        prompt.ids, start=reuse.tokens, matched=min(reuse.matched, len(prompt.ids)), **vars(prompt.landmarks)
    )
