"""Prompts with pictures. Only newer builds can save them, and the start-up probe tells which this is."""

import pytest

from sessionstore.conversation.tools import Toolset
from sessionstore.runtime import warming
from sessionstore.runtime.requests import Policy, SessionOptions
from tests.llamacpp.comparing import pair, user
from tests.support import tiny_gguf as tiny
from tests.support.pictures import picture_part

ONE, TWO = picture_part(1), picture_part(2, 32, 64)
SYSTEM = {"role": "system", "content": "You describe pictures, briefly and in plain words. " * 3}


@pytest.mark.parametrize(
    ("make", "kind"),
    [(tiny.llama, "gemma3"), (tiny.sliding_window, "gemma3"), (tiny.qwen35, "qwen2vl_merger")],
)
def test_a_picture_is_computed_once_and_serves_no_other(store, made, tmp_path, make, kind):
    model, projector = made(make), tiny.projector(tmp_path / "projector.gguf", kind)
    with pair(store, model, "--mmproj", projector) as both:
        asked = [SYSTEM, user("Look:", ONE, "What is it?")]
        first = both.ask(asked)
        history, end = [*asked, first.message.plain()], first.result.prompt_tokens + 4
        if both.backend.probed.why_no_media:
            assert both.backend.health().get("slot_version", 2) == 2 and first.result.warning
            assert both.ask([*history, user("Thanks")]).result.cached_tokens == end
            return
        both.kill()
        second = both.ask([*history, user(TWO, ONE)])
        assert (second.result.cached_tokens, second.result.warning) == (end, "")
        both.kill()
        third = both.ask([*history, user(TWO, ONE), second.message.plain(), user("Compare them")])
        assert third.result.cached_tokens == second.result.prompt_tokens + 4

        both.kill()
        with_picture = both.ask([SYSTEM, user("Look:", ONE, "How large is it?")]).result.cached_tokens
        other = both.ask([SYSTEM, user("Look:", picture_part(3), "What is it?")]).result.cached_tokens
        assert other + 16 <= with_picture < end

        both.ask(asked, session=SessionOptions("s"))
        both.kill()
        assert both.ask([user("Thanks")], session=SessionOptions("s")).result.cached_tokens >= end
        assert store.truncate("s", store.session("s").messages[1]["end"]).message_count == 2
        (house,) = warming.warm(
            both.backend, store, SYSTEM["content"], Toolset(), Policy(), None, "operator", lambda *_: None
        )
        assert both.ask(asked, user="bob").result.cached_tokens == house.length
    with pair(store, model, "--mmproj", tiny.projector(tmp_path / "tuned.gguf", kind, seed=1)) as both:
        assert both.ask(asked).result.reuse.reason == "other_geometry"
