"""The fields that a request may have in every dialect, and those that are refused in all of them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from sessionstore import InvalidInput
from sessionstore.errors import Unsupported
from sessionstore.runtime.requests import Request, Sampling
from sessionstore.server.bodies import Body
from sessionstore.server.services import Services

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"}
_THINKING = ("enable_thinking", "thinking")

# Other servers know these. Each changes the reply, or what may be reused, unless it has one of the values here.
_FOR_LLAMA_SERVER: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "ignore_eos"), (0,)),
    **dict.fromkeys(("adaptive_target", "reasoning_budget_tokens", "thinking_budget_tokens"), (-1,)),
    **dict.fromkeys(("grammar", "json_schema", "samplers", "lora"), ("", [])),
    "logit_bias": ({}, []),
    "typical_p": (1,),
    "top_n_sigma": (-1, 0),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}
_FOR_NO_BACK_END: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("suffix", "cache_salt", "chat_template", "container"), ("",)),
    **dict.fromkeys(("functions", "documents", "mcp_servers", "stop_token_ids", "bad_words"), ([],)),
    **dict.fromkeys(("audio", "web_search_options", "allowed_token_ids", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(
        ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()
    ),
    **dict.fromkeys(("echo", "min_tokens", "use_beam_search", "include_stop_str_in_output"), (0,)),
    **dict.fromkeys(("n", "best_of", "n_cmpl", "cache_prompt", "skip_special_tokens"), (1,)),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}


class SharedFields(Body):
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    """llama-server's name for it."""
    chat_template_kwargs: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] | None = None
    stream: bool = False
    save: bool = True
    """This is not OpenAI's `store`, which clients send as false without meaning this."""

    def sampling(self, services: Services, **own: Any) -> Sampling:
        given = self.model_dump(include=_SAMPLING) | ({"top_k": 0} if self.top_k == -1 else {})
        penalties = {self.repetition_penalty, self.repeat_penalty} - {None}
        if len(penalties) > 1:
            raise InvalidInput("repetition_penalty and repeat_penalty mean the same, but differ")
        return services.sampling(repetition_penalty=next(iter(penalties), None), **given, **own)

    def request(
        self, services: Services, body: Mapping[str, Any], *, thinking: bool | None, **own: Any
    ) -> Request:
        """`body` has the fields that the dialect has not taken, and `thinking` is what its own say."""
        for name in _effective(body, _FOR_NO_BACK_END):
            raise Unsupported(name, "neither back end can honour this value; leave the field out")
        variables = self.chat_template_kwargs
        switches = [bool(variables[name]) for name in _THINKING if variables.get(name) is not None]
        required = _effective(body, _FOR_LLAMA_SERVER)
        return Request(
            thinking=switches[0] if switches else thinking,
            template_variables={name: value for name, value in variables.items() if name not in _THINKING},
            truncates=None if self.truncation is None else self.truncation == "auto",
            policy=services.policy,
            options=own.pop("options", {name: body[name] for name in required}),
            required_options=required,
            save=self.save,
            **own,
        )


def _effective(body: Mapping[str, Any], neutral_values: Mapping[str, tuple[Any, ...]]) -> list[str]:
    return [name for name, neutral in neutral_values.items() if name in body and body[name] not in neutral]
