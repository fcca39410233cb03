"""Requests whose replies repeat much of their prompt or of earlier replies, and chat, whose replies do not."""

import colorsys
import inspect
import json
import re
import sysconfig
import textwrap

from tests.support.models import prose


def _code(*functions):
    return "```python\n" + "\n".join(map(inspect.getsource, functions)) + "```"


def _json(value):
    return f"```json\n{json.dumps(value, indent=2)}\n```"


def _misspelt(first):
    """A passage of Python's manual, in which two letters of every fourth long word have changed places."""
    words = prose()[prose().index(". ", first) + 2 :].split()[:130]
    for at in [at for at, word in enumerate(words) if re.fullmatch("[a-z]{7,}", word)][::4]:
        word = words[at]
        words[at] = word[:2] + word[3] + word[2] + word[4:]
    return " ".join(words).rpartition(". ")[0] + "."


_ORDERS = [
    {"id": 1040 + 7 * at, "item": item, "quantity": 1 + at % 3, "shipped": False}
    for at, item in enumerate(["kettle", "desk lamp", "doormat", "bread knife", "watering can"])
]
_PATHS = {"scheme": "posix_prefix", "paths": sysconfig._INSTALL_SCHEMES["posix_home"]}

EDITS = {
    "a code edit": [
        f"Rename the parameter prefix to margin, and give the whole function back.\n\n{_code(textwrap.indent)}",
        f"Rename maxc to high and minc to low, and give the whole function back.\n\n{_code(colorsys.rgb_to_hsv)}",
    ],
    "a JSON edit": [
        f"Set shipped to true for the doormat, and give the whole JSON back.\n\n{_json(_ORDERS)}",
        f"Change the scheme to home, and give the whole JSON back.\n\n{_json(_PATHS)}",
    ],
    "proofreading": [
        f"Correct the spelling mistakes in this text, and give the whole text back.\n\n{_misspelt(first)}"
        for first in (300, 12_000)
    ],
}
CHAT = [
    "Why is the sky blue, and why are sunsets red?",
    "I have leeks, potatoes and some cheese. What could I cook tonight?",
    "How should I prepare for my first job interview?",
    "Tell me a short story about a lighthouse keeper.",
]
_ROUTINES = {
    "Write a Python script that reads {}.csv, adds up the column {} for each {}, and saves the totals as JSON.": [
        ("sales", "amount", "region"),
        ("rainfall", "millimetres", "station"),
        ("timesheets", "hours", "employee"),
        ("shipments", "weight", "carrier"),
    ],
    "Write a systemd unit that runs /usr/local/bin/{} as the user {}, and starts it again if it fails.": [
        ("backupd", "backup"),
        ("weather-relay", "pi"),
        ("doorbell", "home"),
        ("photo-sync", "media"),
    ],
    "Write a Flask route that looks up a {} by its id in the SQLite table {}, and returns it as JSON or a 404.": [
        ("book", "books"),
        ("invoice", "invoices"),
        ("recipe", "recipes"),
        ("sensor", "sensors"),
    ],
}
EARLIER_ROUTINES, NEW_ROUTINES = (
    [
        f"{text.format(*words)} Give only the code."
        for text, inputs in _ROUTINES.items()
        for words in inputs[part]
    ]
    for part in (slice(2), slice(2, None))
)
