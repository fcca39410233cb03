"""Write what a reply may say as a grammar: a thought, and then calls or JSON."""

from collections.abc import Sequence

from sessionstore.conversation import thinking
from sessionstore.conversation.calls import CallFormat, Ending, KeyedFormat
from sessionstore.conversation.tools import Tool
from sessionstore.engine.text.arguments import Arguments
from sessionstore.engine.text.lark import Rules, quoted

_NEWLINES = "/\\n{1,2}/?"


def reply(
    rules: Rules,
    alternatives: Sequence[str],
    markers: thinking.Markers = thinking.USUAL,
    *,
    in_thought: bool = False,
    may_think: bool = False,
) -> str:
    """The reply is one of the alternatives. Thinking comes before it, and is free."""
    thought = ""
    if in_thought or may_think:
        thought = f"{rules.text_up_to(markers.closing)} {_NEWLINES}"
        thought = thought if in_thought else f"({rules.literal(markers.opening)} {thought})?"
    return rules.grammar(f"{thought} ({' | '.join(alternatives)})")


def calls(rules: Rules, form: CallFormat, tools: Sequence[Tool], *, parallel: bool, lenient: bool) -> str:
    call = rules.declare()

    def ending(ending: Ending) -> str:
        closing = rules.literal(ending.closing)
        if not parallel or ending.next_call is None:
            return closing
        return rules.one_of(closing, f"{rules.literal(ending.next_call)} {call}")

    end, arguments = ending(form.ending), [Arguments(rules, tool, lenient=lenient) for tool in tools]
    if isinstance(form, KeyedFormat):
        bare_end = ending(form.bare_ending)
        rests = [each.one_by_one(form, end, bare_end) for each in arguments]
    else:
        rests = [f"{rules.literal(form.before_arguments)} {each.as_json()} {end}" for each in arguments]
    rules.define(
        call, " | ".join(f"{quoted(tool.name)} {rest}" for tool, rest in zip(tools, rests, strict=True))
    )
    opening = form.opening.lstrip()
    return f"{_NEWLINES if opening != form.opening else ''} {rules.literal(opening)} {call}"
