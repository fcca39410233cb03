"""Fit messages and tools to what a chat template can render. docs/prompts.md lists each change.

Nothing here depends on what is stored, and no message changes the text before it. So a prefix holds, and an answer is
the same warm or cold.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from sessionstore.conversation.abilities import Abilities, Fields, ToolSupport
from sessionstore.conversation.calls import ANY_ID, CallFormat
from sessionstore.conversation.messages import Message
from sessionstore.conversation.tools import parsed_arguments, spelt

_FILLER = "…"
"""What a message says that is there only because the template wants one."""


def fields_of(messages: Sequence[Message], able: Abilities) -> list[Fields]:
    """A call is rendered from its parsed arguments, so a client's spacing and escapes leave no trace."""
    listed, names = [message.for_template() for message in messages], dict[str, str]()
    for message, fields in zip(messages, listed, strict=True):
        for call in fields.get("tool_calls", ()):
            call["function"]["arguments"] = parsed_arguments(call["function"]["arguments"])
            names[call["id"]] = call["function"]["name"]
        if fields.get("tool_call_id") in names:
            fields.setdefault("name", names[fields["tool_call_id"]])
        if (day := message.new_day) and able.prints_date:
            note = f"[The date has changed. Today is {day.day} {day:%B %Y}.]"
            fields["content"] = _concatenated([note, fields["content"]], "\n")
    return listed


def fitted(messages: list[Fields], tools: list[Fields], able: Abilities) -> list[Fields]:
    messages = _with_user_first(messages, able)
    if any(map(_is_of_a_round, messages)):
        messages = _with_fitted_rounds(messages, able)
    if tools and (told := _description(tools, able.tools)):
        # The tools come first, since a system prompt changes more often than they do.
        messages = _joined([{"role": "system", "content": told}, *messages[:1]], "system") + messages[1:]
    return [_with_fitted_thought(message, able) for message in _with_fitted_turns(messages, able)]


# Tools


def _is_of_a_round(message: Fields) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _description(tools: list[Fields], support: ToolSupport) -> str:
    if support.explains_calls:
        return ""
    listed = "\n".join(spelt(tool["function"]) for tool in tools)
    opening = (
        "When you need a tool"
        if support.lists_tools
        else f"You have these tools:\n{listed}\n\nWhen you need one"
    )
    example = support.form.spell([("tool_name", {"argument_name": "value"})]).strip()
    return (
        f"{opening}, call it in exactly this form, and its result will be sent to you:\n{example}\n"
        "When you need none, answer in plain words."
    )


def _with_fitted_rounds(messages: list[Fields], able: Abilities) -> list[Fields]:
    support, rounds = able.tools, list[list[Fields]]()
    for message in messages:
        if message["role"] != "tool":
            rounds.append([message])
        elif rounds and "tool_calls" in rounds[-1][0] and support.prints_results:
            rounds[-1].append(message)
        else:
            is_taken = support.prints_results and able.takes_result_without_call
            rounds.append([message if is_taken else _result_as_text(message)])
    if not support.prints_calls:
        rounds = [[_calls_as_text(first, support.form), *results] for first, *results in rounds]
    elif any(len(first.get("tool_calls", ())) > 1 for first, *_ in rounds) and not able.takes_parallel_calls:
        rounds = [single for round_ in rounds for single in _call_by_call(round_)]
    messages = list(itertools.chain.from_iterable(rounds))
    return (
        list(map(_with_short_ids, messages)) if support.prints_calls and not able.takes_any_id else messages
    )


def _result_as_text(message: Fields) -> Fields:
    tagged = _concatenated(["<tool_response>", message["content"], "</tool_response>"], "\n")
    return {"role": "user", "content": tagged}


def _calls_as_text(message: Fields, form: CallFormat) -> Fields:
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
    ]
    if not calls:
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _concatenated([message["content"], form.spell(calls)], "\n")}


def _call_by_call(round_: list[Fields]) -> Iterator[list[Fields]]:
    """The results are in their calls' order already, although some may be missing."""
    reply, *results = round_
    for call in reply.get("tool_calls", ())[:-1]:
        is_answered = bool(results) and results[0].get("tool_call_id") == call["id"]
        yield [reply | {"tool_calls": [call]}, *results[:is_answered]]
        reply, results = (
            {"role": "assistant", "content": "", "tool_calls": reply["tool_calls"][1:]},
            results[is_answered:],
        )
    yield [reply, *results]


def _with_short_ids(message: Fields) -> Fields:
    def short(call_id: str) -> str:
        fits = len(call_id) == len(ANY_ID) and call_id.isascii() and call_id.isalnum()
        return call_id if fits else xxhash.xxh3_64_hexdigest(call_id.encode())[: len(ANY_ID)]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    return message


# The order of turns


def _with_user_first(messages: list[Fields], able: Abilities) -> list[Fields]:
    for number, message in enumerate(messages):
        if message["role"] == "user":
            break
        if message["role"] != "system":
            if able.takes_round_first if _is_of_a_round(message) else able.takes_reply_first:
                break
            return [*messages[:number], {"role": "user", "content": _FILLER}, *messages[number:]]
    return messages


def _with_fitted_turns(messages: list[Fields], able: Abilities) -> list[Fields]:
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    has_later_system = len(leading) > 1 or any(message["role"] == "system" for message in rest)
    if has_later_system and not able.keeps_later_system:
        leading = _joined(leading, "system")
        rest = [each | {"role": "user"} if each["role"] == "system" else each for each in rest]
    if leading and not able.keeps_system:
        opening = [*(each | {"role": "user"} for each in leading), *rest[:1]]
        leading, rest = [], _joined(opening, "user") + rest[1:]
    neighbours = set(itertools.pairwise(message["role"] for message in rest))
    if ("user", "user") in neighbours and not able.takes_users_in_a_row:
        rest = _joined(rest, "user")
    if ("assistant", "assistant") in neighbours and not able.takes_replies_in_a_row:
        rest = _joined(rest, "assistant")
    return leading + list(_with_fillers(rest, able))


def _with_fillers(messages: list[Fields], able: Abilities) -> Iterator[Fields]:
    is_in_round = False
    for message in messages:
        role = message["role"]
        if role == "user" and is_in_round and able.tools.prints_calls and not able.takes_user_in_a_round:
            yield {"role": "assistant", "content": _FILLER}
        if role != "system":
            is_in_round = _is_of_a_round(message)
        is_empty_reply = role == "assistant" and not (message["content"] or is_in_round)
        yield message | {"content": _FILLER} if is_empty_reply and not able.takes_empty_reply else message


def _with_fitted_thought(message: Fields, able: Abilities) -> Fields:
    if thought := message.get("reasoning_content"):
        return message | {"thinking": thought} if able.names_thought_thinking else message
    needs_one = message["role"] == "assistant" and not able.takes_reply_without_thought
    return message | {"reasoning_content": ""} if needs_one else message


def _joined(messages: list[Fields], role: str) -> list[Fields]:
    """With each run of this role's messages made into one."""
    joined: list[Fields] = []
    for is_role, group in itertools.groupby(messages, lambda message: message["role"] == role):
        run = list(group)
        if is_role and len(run) > 1:
            calls = [call for message in run for call in message.get("tool_calls", ())]
            content = _concatenated([message["content"] for message in run], "\n\n")
            run = [run[0] | {"content": content} | ({"tool_calls": calls} if calls else {})]
        joined += run
    return joined


def _concatenated(contents: list[Any], separator: str) -> Any:
    """A content is text, or a list of parts if it has media."""
    if all(isinstance(content, str) for content in contents):
        return separator.join(filter(None, contents))
    lists = (
        [{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents
    )
    return list(itertools.chain.from_iterable(lists))
