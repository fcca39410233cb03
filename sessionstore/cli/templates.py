"""Say what a model's chat template can do, and what sessionstore writes in its place."""

from typing import TYPE_CHECKING

from sessionstore.cli import output

if TYPE_CHECKING:
    from sessionstore.conversation.abilities import Abilities


def facts(able: "Abilities") -> dict[str, int | str]:
    abilities = {
        "template lists tools": able.tools.lists_tools,
        "template prints calls": able.tools.prints_calls,
        "template prints results": able.tools.prints_results,
        "template switches thinking": able.switches_thinking,
        "template prints the date": able.prints_date,
    }
    return {name: "yes" if has_it else "no" for name, has_it in abilities.items()}


def of_checkpoint(name: str) -> dict[str, int | str]:
    from sessionstore.engine import ModelError
    from sessionstore.engine.sources import hub
    from sessionstore.engine.text.template import ChatTemplate
    from sessionstore.engine.text.tokenizer import Tokenizer, end_tokens

    try:
        folder = hub.locate_template(hub.canonical(name))
        tokenizer = Tokenizer(folder)
        ends = end_tokens(folder, hub.read_json(folder / "config.json"), tokenizer)
        return facts(ChatTemplate(folder, tokenizer, ends).abilities)
    except ModelError as error:  # A config alone is enough for the sizes.
        return {"template": f"unknown: {error}"}


def tell_what_is_ours(able: "Abilities") -> None:
    if ours := able.tools.ours:
        output.note(f"for tools, sessionstore writes what the chat template does not: {', '.join(ours)}")
