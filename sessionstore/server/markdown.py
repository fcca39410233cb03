"""Turn a reply's Markdown into HTML that a page can insert.

Models write code and formulas outside backticks too, so the rules that would swallow their characters are off.
"""

import functools
import html
import re

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

MAX_CHARS = 2**17
"""A longer text is shown as it is."""

_SCHEMES = {"http", "https", "mailto"}
# The underscores of __init__, and the stars of 2*3*4 or a**b.
_LITERAL_MARKS = re.compile(r"_+|(?<=[A-Za-z0-9)\]])\*+(?=[A-Za-z0-9(\[])|(?<=/)\*+|\*+(?=/|\.\w)")
# Beyond the parser's depth, it drops the text.
_TOO_DEEP = re.compile(r"^(?:[ \t]*+(?:>|[-+*][ \t]|\d{1,9}[.)][ \t])){16}", re.MULTILINE)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """So `handlers[name](event)` stays text."""
        return url.partition(":")[0].lower() in _SCHEMES and ":" in url


def _keep_literal_marks(state: StateInline, silent: bool) -> bool:
    if not (found := _LITERAL_MARKS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


@functools.cache
def _parser(*, tables: bool) -> MarkdownIt:
    parser = _Parser("js-default", {"breaks": True}).disable(["escape", "entity", "reference", "image"])
    parser.inline.ruler.before("emphasis", "literal_marks", _keep_literal_marks)
    return parser if tables else parser.disable("table")


def _cells_fit(text: str) -> bool:
    """A table drops the cells that its header has no column for, as after the bar of P(A|B)."""
    columns = 0
    for line in text.splitlines():
        cells = line.strip(" \t>|").replace("\\|", "")
        if not line.strip():
            columns = 0
        elif not columns and "|" in line and "-" in cells and not cells.strip("-:| "):
            columns = cells.count("|") + 1
        elif columns and cells.count("|") >= columns:
            return False
    return True


_CLEANER = nh3.Cleaner(
    attributes={"a": {"href", "title"}, "ol": {"start"}},
    url_schemes=_SCHEMES,
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


def render(text: str) -> str:
    text = text.encode(errors="replace").decode()
    if len(text) > MAX_CHARS or _TOO_DEEP.search(text):
        return f"<p>{html.escape(text)}</p>".replace("\n", "<br>")
    return _CLEANER.clean(_parser(tables=_cells_fit(text)).render(text))
