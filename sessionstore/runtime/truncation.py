"""Drop the oldest turns of a chat that has outgrown the context, in a way that keeps it warm.

A cut costs the whole prompt, so it moves seldom and far. The places where it may lie follow from the messages up to
them. So the chat's next requests, which only add messages, get the same cut until they outgrow it too.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Document, Media, Message, ToolCall
from sessionstore.conversation.prompts import Prompt, Span, windows
from sessionstore.errors import ContextFull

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
    least, overhead = _template_tokens(history, render)
    room, sizes = most - least, [overhead + _size(message, encode) for message in messages]
    starts, best = list(_starts(messages, sizes, room)), None
    for cut in reversed(list(_steps(messages, starts, sizes, room))):
        if (prompt := within_room(cut)) is None:
            break
        best = prompt
    last = starts[-1] if starts else 0
    return best or within_room(last) or _from(history, last, render, keeps_task=False)


def _starts(messages: Sequence[Message], sizes: list[float], room: int) -> Iterator[int]:
    """Where each turn and each further round of tools begins. No call is parted from its result there."""
    spoken = [(number, message) for number, message in enumerate(messages) if message.role != "system"]
    for (earlier, before), (number, message) in itertools.pairwise(spoken):
        # Messages of the user in a row are one turn, unless the earlier one could never be answered.
        opens_turn = message.role == "user" and (before.role != "user" or sizes[earlier] > room)
        if (opens_turn and not _precedes_result(messages, number)) or (
            message.role == "assistant" and before.role == "tool"
        ):
            yield number


def _precedes_result(messages: Sequence[Message], number: int) -> bool:
    roles = (messages[later].role for later in range(number, len(messages)))
    return next((role for role in roles if role not in ("user", "system")), None) == "tool"


def _template_tokens(history: History, render: Callable[[History], Prompt]) -> tuple[int, float]:
    """Those of the shortest prompt, and those around each further message."""
    system = history.messages[: _after_system(history.messages)]
    question, reply = Message.of("user", "A"), Message.of("assistant", "B")
    least, with_a_turn = (
        len(render(replace(history, messages=(*system, *more), ids=[])).ids)
        for more in ([question], [question, reply, question])
    )
    return least, (with_a_turn - least) / 2 - 1


def _steps(messages: Sequence[Message], starts: list[int], sizes: list[float], room: int) -> Iterator[int]:
    total = 0.0
    for start, stop in itertools.pairwise(sorted({_after_system(messages), *starts, len(messages)})):
        size = sum(sizes[start:stop])
        step = _STEP if messages[start].role == "user" else _STEP_INSIDE_A_TURN
        # A turn that does not fit beside those before it, such as a pasted document, begins a step too.
        if total and (total >= step * room or total + size > room):
            yield start
            total = 0
        total += size


def _size(message: Message, encode: Callable[[str], list[int]]) -> int:
    """Without its thinking, which clients and templates drop sooner or later."""
    texts = [message.text, *(f"{call.name} {call.arguments}" for call in message.find(ToolCall))]
    texts += [document.rendered for document in message.find(Document)]
    return sum(len(encode(window)) for window in windows(texts)) + _MEDIA_TOKENS * len(message.find(Media))


def _after_system(messages: Sequence[Message]) -> int:
    return next(
        (number for number, message in enumerate(messages) if message.role != "system"), len(messages)
    )


def _from(
    history: History, cut: int, render: Callable[[History], Prompt], *, keeps_task: bool = True
) -> Prompt:
    """The system prompt stays, and so does the user's message that began the turn in which the cut lies."""
    messages, first = history.messages, _after_system(history.messages)
    if cut <= first:
        return render(history)
    asking = [number for number in range(first, cut + 1) if messages[number].role == "user"]
    # Agents put reminders beside a result, so the task may be an earlier message than the last.
    tasks = [number for number in asking if number == first or messages[number - 1].role != "tool"]
    numbers = sorted(
        {*range(first), *(tasks[-1:] if keeps_task else ()), *asking[-1:], *range(cut, len(messages))}
    )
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
