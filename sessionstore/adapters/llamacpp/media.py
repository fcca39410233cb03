"""Pictures and sounds in a prompt. llama-server tokenises them itself, and tells only how many tokens they take."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from sessionstore.adapters.llamacpp.endpoint import Endpoint
from sessionstore.adapters.llamacpp.probing import Probed
from sessionstore.conversation.messages import Media, Message
from sessionstore.conversation.prompts import texts_in
from sessionstore.store.pictures import Picture

_REMEMBERED_COUNTS = 4096
_MODALITIES = {"image_url": "vision", "input_audio": "audio", "input_video": "video"}


class Placed(NamedTuple):
    picture: Picture
    encoded: str


def why_unreadable(part: Media, modalities: Sequence[str]) -> str:
    # llama-server would fetch any address on the user's behalf.
    if (
        not str(part.source.get("url", "data:")).startswith("data:")
        or "://" in str(part.source.get("data"))[:16]
    ):
        return "media must be in the request, as a data: URL"
    if _MODALITIES.get(part.kind) not in modalities:
        return "this model reads no such content, or was started without its --mmproj"
    return (
        "" if all(text.isascii() for text in texts_in(part.source)) else "media must be encoded, as base64 is"
    )


def place(endpoint: Endpoint, probed: Probed, part: Media, start: int, user: str) -> Placed:
    """Its tokens include those that the model puts around it, and between its tiles."""
    encoded = str(part.source.get("url") or part.source.get("data")).rpartition(",")[2]
    digest = hashlib.sha256(f"{part.kind} {encoded}".encode()).digest()
    # The counts are kept for each user, or a quick answer would tell that someone else has sent this picture.
    key, counts = digest + user.encode(), probed.media_tokens
    if probed.why_no_media:  # Its ids then only tell llama-server's slots apart, so any count will do.
        return Placed(Picture(start, start + 1, digest), encoded)
    if (count := counts.get(key)) is None:
        if len(counts) >= _REMEMBERED_COUNTS:
            counts.clear()
        count = counts[key] = _count_tokens(endpoint, probed.facts.media_marker, part)
    return Placed(Picture(start, start + count, digest), encoded)


def _count_tokens(endpoint: Endpoint, marker: str, part: Media) -> int:
    alone = {"messages": [Message("user", (part,)).plain()]}
    before, _, after = endpoint.call("/apply-template", alone)["prompt"].partition(marker)
    around = len(endpoint.tokenize(before)) + len(endpoint.tokenize(after, add_special=False))
    return max(1, int(endpoint.call("/v1/chat/completions/input_tokens", alone)["input_tokens"]) - around)


def as_prompt(
    endpoint: Endpoint, marker: str, tokens: list[int], media: Sequence[Placed]
) -> list[int] | dict[str, Any]:
    """The start of a prompt, for a completion. With media, llama-server takes only text."""
    inside = [placed for placed in media if placed.picture.stop <= len(tokens)]
    if not inside:
        return tokens
    added = len(endpoint.tokenize(""))  # It puts these before the text again.
    edges = [added, *(edge for placed in inside for edge in placed.picture[:2]), len(tokens)]
    texts = [
        endpoint.detokenize(tokens[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)
    ]
    return {"prompt_string": marker.join(texts), "multimodal_data": [placed.encoded for placed in inside]}
