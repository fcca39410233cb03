"""Where a prefill takes checkpoints: at the positions where the next prompt is likely to leave this one."""

from collections.abc import Callable
from dataclasses import replace

from sessionstore import StoreError
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Message
from sessionstore.conversation.prompts import Landmarks, Prompt
from sessionstore.store import pictures
from sessionstore.store.tokens import common_length

# A checkpoint is large, so each must spare at least so many tokens over the one before it.
_SHORTEST_OPENING = 16
_SHORTEST_GAP_TO_A_DIVERGENCE = 32
_SHORTEST_GAP = 256
# A long prefill leaves some on its way, for an edit or a retry. Their gaps double from the end, up to the longest.
_LAST_GAP = 512
_LONGEST_GAP = 2048


def landmarks(prompt: Prompt, history: History, render: Callable[[History], Prompt]) -> Landmarks:
    """A prompt that has no messages can only be asked again, or continued."""
    last_token = len(prompt.ids) - 1
    if not prompt.spans:
        return Landmarks(before_reply=last_token)
    first = prompt.spans[min(len(history.system), len(prompt.spans) - 1)]
    before_reply = max(prompt.spans[-1].end, len(prompt.ids) - _rewritten_tokens(history, render))
    return Landmarks(
        first_message=first.start or 0,
        last_message=prompt.spans[-1].start or 0,
        before_reply=min(before_reply, last_token),
    )


def _rewritten_tokens(history: History, render: Callable[[History], Prompt]) -> int:
    """How many of the tokens that ask for a reply are gone once it is history, such as an opened thought."""
    asked = replace(history, messages=(Message.of("user", "A"),), ids=[])
    try:
        now = render(asked).ids
        later = render(asked.followed_by([Message.of("assistant", "B"), Message.of("user", "C")])).ids
    except StoreError:  # This template takes only conversations of some other form.
        return 0
    return len(now) - common_length(now, later)


def positions(ids: list[int], marks: Landmarks, held: int, matched: int) -> list[int]:
    """Those that a prefill from `held` passes, in order. The reply's end gets one more."""
    if not (end := marks.before_reply):
        return []
    least_gaps = {marks.last_message: _SHORTEST_GAP}
    distance = _LAST_GAP
    while distance < end:
        least_gaps[end - distance] = _SHORTEST_GAP
        distance += min(distance, _LONGEST_GAP)
    # Where this prompt has left a stored one, the next may well do so too.
    least_gaps[matched] = _SHORTEST_GAP_TO_A_DIVERGENCE
    least_gaps[pictures.end_of_pictures(ids)] = 1
    least_gaps[marks.first_message] = _SHORTEST_OPENING
    least_gaps[end] = 1
    chosen = [held]
    for wanted, least_gap in sorted(least_gaps.items()):
        position = pictures.outside_pictures(ids, wanted)
        if chosen[-1] + least_gap <= position <= end:
            chosen.append(position)
    return chosen[1:]
