import html
import re

import pytest

from sessionstore.server.markdown import MAX_CHARS, render


@pytest.mark.parametrize(
    "text",
    [
        "def __init__(self, *args, **kwargs): _private, f(**a) and g(**b)",
        r"C:\Users\_me\*.txt \\server\share \[ x^2 \] \(y\) \n",
        "2*3*4 = a**b + c**d, (a)*(b)*(c), src/*.py and lib/*.js, /* note */",
        "handlers[name](event), a[0][1], [ ] and [x]",
        "[1]: https://example.com",
        "[bad](javascript:alert(1)) <script>alert(1)</script> <b>x</b> &amp; &lt;",
        "| a | b |\n|---|---|\n| P(A|B) | z |",
        ">" * 500 + " deep",
        "*a* " * (MAX_CHARS // 4) + "long",
    ],
    ids=lambda text: text[:12],
)
def test_every_character_stays(text):
    assert html.unescape(re.fullmatch(r"<p>([^<]*)</p>\n?", render(text).replace("<br>", ""))[1]) == text


def test_markdown_is_drawn():
    drawn = render(
        "**a** *b* 这是**重点**吗 [c](https://example.com) ![d](https://example.com/d.png)\n\n3. e\n\n|f|\n|-|\n|g|"
    )
    tags = "p strong em strong a a ol li table thead tr th tbody tr td"
    assert re.findall(r"<(\w+)", drawn) == tags.split()
    assert 'start="3"' in drawn and drawn.count('rel="noopener noreferrer"') == 2
