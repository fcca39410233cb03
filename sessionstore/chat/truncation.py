"""Drop the oldest turns of a chat that has outgrown the context, in a way that keeps it warm.

A cut costs the whole prompt, so it moves seldom and far. The places where it may lie follow from the messages up to
them. So the chat's next requests, which only add messages, get the same cut until they outgrow it too.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sessionstore.chat.history import History
from sessionstore.chat.messages import Media, Message, ToolCall
from sessionstore.chat.prompts import Prompt, Span, windows
from sessionstore.chat.requests import ContextFull

# Shares of the room. A cut between two rounds of tools waits longer, in the hope that their turn ends.
_STEP, _STEP_INSIDE_A_TURN = 2 / 3, 3 / 4
_MEDIA_TOKENS = 256  # A guess will do, since it only places the steps.


def fitting(
    history: History, render: Callable[[History], Prompt], encode: Callable[[str], list[int]], most: int
) -> Prompt:
    """The longest prompt of at most `most` tokens, or else the shortest. Its spans count the dropped messages too."""
    messages = history.messages

    def within_room(cut: int) -> Prompt | None:
        with contextlib.suppress(ContextFull):
            prompt = _from(history, cut, render)
            return prompt if len(prompt.ids) <= most else None
        return None

    if whole := within_room(0):
        return whole
    starts, best = list(_starts(messages)), None
    for cut in reversed(list(_steps(history, starts, render, encode, most))):
        if (prompt := within_room(cut)) is None:
            break
        best = prompt
    return best or _from(history, starts[-1] if starts else 0, render)


def _starts(messages: Sequence[Message]) -> Iterator[int]:
    """Where each turn and each further round of tools begins. No call is parted from its result there."""
    for number, (before, message) in enumerate(itertools.pairwise(messages), start=1):
        opens_turn = message.role == "user" and before.role != "user" and not before.find(ToolCall)
        if opens_turn or (message.role == "assistant" and before.role == "tool"):
            yield number


def _steps(
    history: History,
    starts: list[int],
    render: Callable[[History], Prompt],
    encode: Callable[[str], list[int]],
    most: int,
) -> Iterator[int]:
    messages, first = history.messages, _after_system(history.messages)
    question, reply = Message.of("user", "A"), Message.of("assistant", "B")
    least, with_a_turn = (
        len(render(replace(history, messages=(*messages[:first], *more), ids=[])).ids)
        for more in ([question], [question, reply, question])
    )
    room, overhead, total = most - least, (with_a_turn - least) / 2 - 1, 0.0
    for start, stop in itertools.pairwise(sorted({first, *starts, len(messages)})):
        size = sum(overhead + _size(message, encode) for message in messages[start:stop])
        step = _STEP if messages[start].role == "user" else _STEP_INSIDE_A_TURN
        # A turn that does not fit beside those before it, such as a pasted document, begins a step too.
        if total and (total >= step * room or total + size > room):
            yield start
            total = 0
        total += size


def _size(message: Message, encode: Callable[[str], list[int]]) -> int:
    """Without its thinking, which clients and templates drop sooner or later."""
    texts = [message.text, *(f"{call.name} {call.arguments}" for call in message.find(ToolCall))]
    return sum(len(encode(window)) for window in windows(texts)) + _MEDIA_TOKENS * len(message.find(Media))


def _after_system(messages: Sequence[Message]) -> int:
    return next(
        (number for number, message in enumerate(messages) if message.role != "system"), len(messages)
    )


def _from(history: History, cut: int, render: Callable[[History], Prompt]) -> Prompt:
    """The system prompt stays, and so does the user's message that began the turn in which the cut lies."""
    messages, first = history.messages, _after_system(history.messages)
    if cut <= first:
        return render(history)
    asking = [number for number in range(first, cut + 1) if messages[number].role == "user"][-1:]
    numbers = sorted({*range(first), *asking, *range(cut, len(messages))})
    kept = [messages[number] for number in numbers]
    days = [message.new_day for message in messages[: cut + 1] if message.new_day]
    kept[first] = replace(kept[first], new_day=days[-1] if days else None)
    prompt = render(replace(history, messages=tuple(kept)))

    def spans() -> list[Span]:
        """A dropped message is empty, and lies where the words of the next kept one begin."""
        found: list[Span] = []
        for number, span in zip(numbers, prompt.spans, strict=True):
            at = span.start or (found[-1].end if found else 0)
            found += [*[Span(at, at)] * (number - len(found)), span]
        return found

    return replace(prompt, find_spans=spans, dropped_messages=len(messages) - len(kept))
