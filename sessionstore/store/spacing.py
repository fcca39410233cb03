"""Where a prefill takes checkpoints: at the positions where the next prompt is likely to leave this one."""

from sessionstore.common import checks
from sessionstore.store import pictures
from sessionstore.store import tokens as token_ids
from sessionstore.store.tokens import Tokens

# The next prompt may lack the last tokens of this one, such as an opened thought.
_REPLY_OPENING_TOKENS = 8
# A checkpoint is large, so each must spare at least so many tokens over the one before it.
_SHORTEST_OPENING = 16
_SHORTEST_GAP_TO_A_DIVERGENCE = 32
_SHORTEST_GAP = 256
# A long prefill leaves some on its way, for an edit or a retry. Their gaps double from the end, up to the longest.
_LAST_GAP = 512
_LONGEST_GAP = 2048


def checkpoint_positions(
    tokens: Tokens,
    *,
    start: int = 0,
    matched: int = 0,
    first_message: int = 0,
    last_message: int = 0,
    after_documents: int = 0,
    before_reply: int | None = None,
) -> list[int]:
    """Say where the prefill of a prompt should take checkpoints. Take one more at the end of the reply.

    Args:
        start: Where the prefill begins, which is the hit's `length`.
        matched: The hit's `matched`.
        first_message: Where the system prompt and the tools end, if that is known.
        last_message: Where the last message begins, if that is known.
        after_documents: Where a text ends that other prompts will open with too, if there is one.
        before_reply: The end of what the next prompt will repeat. By default it is eight tokens before the end.

    Returns:
        Positions past `start`, in order.
    """
    ids = token_ids.unpack(token_ids.pack(tokens))
    end = max(0, len(ids) - _REPLY_OPENING_TOKENS) if before_reply is None else before_reply
    given = {"start": start, "matched": matched, "first_message": first_message, "last_message": last_message}
    for name, position in (given | {"after_documents": after_documents, "before_reply": end}).items():
        checks.integer(position, name, high=len(ids))
    least_gaps = {last_message: _SHORTEST_GAP}
    distance = _LAST_GAP
    while distance < end:
        least_gaps[end - distance] = _SHORTEST_GAP
        distance += min(distance, _LONGEST_GAP)
    # Where this prompt has left a stored one, the next may well do so too.
    least_gaps[matched] = _SHORTEST_GAP_TO_A_DIVERGENCE
    least_gaps[pictures.end_of_pictures(ids)] = 1
    least_gaps[after_documents] = least_gaps[first_message] = _SHORTEST_OPENING
    least_gaps[end] = 1
    chosen = [start]
    for wanted, least_gap in sorted(least_gaps.items()):
        position = pictures.outside_pictures(ids, wanted)
        if chosen[-1] + least_gap <= position <= end:
            chosen.append(position)
    return chosen[1:]
