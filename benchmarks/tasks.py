"""Twenty short tasks for an agent, the tools that do them in a scratch folder, and a check of each outcome."""

import re
from pathlib import Path
from typing import NamedTuple

SYSTEM = (
    "You are a helpful assistant, and you have tools for a folder of files. For anything about files, call a tool at "
    "once without explaining, and wait for its result. Answer other questions yourself. Be brief."
)
FILES = {
    "wifi.txt": "The password is heron42.",
    "shopping.txt": "milk\neggs\nrice",
    "monday.txt": "Sold: 17 loaves",
    "tuesday.txt": "Sold: 25 loaves",
    "pointer.txt": "The door code is in vault.txt.",
    "vault.txt": "Door code: 9051",
    "config.ini": "port=8080\ncolour=green",
    "old.log": "nothing of note",
    "temp.log": "nothing of note",
}


def _tool(name, description, **arguments):
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description, "parameters": parameters}


TOOLS = [
    _tool("delete_file", "Delete a file.", path="Its name."),
    _tool("list_files", "List the files of the folder."),
    _tool("read_file", "Read a file.", path="Its name."),
    _tool("rename_file", "Rename a file.", path="Its name.", new_path="Its new name."),
    _tool("write_file", "Create or replace a file.", path="Its name.", text="All that it will hold."),
]


class Folder:
    """Only the last part of a path counts, so no call reaches outside."""

    def __init__(self, root):
        self._root = root
        root.mkdir(parents=True)
        for name, text in FILES.items():
            (root / name).write_text(text)

    def files(self):
        return {path.name: path.read_text() for path in sorted(self._root.iterdir())}

    def call(self, name, arguments):
        if name not in [tool["name"] for tool in TOOLS]:
            return f"Error: there is no tool {name}."
        try:
            return getattr(self, name)(**arguments)
        except TypeError:
            return "Error: wrong arguments."
        except (OSError, ValueError):
            return "Error: there is no such file."

    def delete_file(self, path):
        self._at(path).unlink()
        return f"Deleted {path}."

    def list_files(self):
        return "\n".join(self.files())

    def read_file(self, path):
        return self._at(path).read_text()

    def rename_file(self, path, new_path):
        self._at(path).rename(self._at(new_path))
        return f"Renamed {path} to {new_path}."

    def write_file(self, path, text):
        self._at(path).write_text(text)
        return f"Wrote {path}."

    def _at(self, path):
        if Path(path).name in ("", ".."):
            raise ValueError(path)
        return self._root / Path(path).name


class Task(NamedTuple):
    kind: str
    request: str
    answer: str = ""
    """A pattern that the last reply must have."""
    changes: dict[str, str | None] | None = None
    """A pattern for each file that must have changed, or None if it must be gone. All others must stay."""

    def is_solved(self, answer, files, calls):
        expected = {name: re.escape(text) for name, text in FILES.items()} | (self.changes or {})
        expected = {name: pattern for name, pattern in expected.items() if pattern is not None}
        return (
            answer is not None
            and bool(re.search(self.answer, answer, re.IGNORECASE | re.DOTALL))
            and files.keys() == expected.keys()
            and all(
                re.fullmatch(expected[name], text.strip(), re.IGNORECASE | re.DOTALL)
                for name, text in files.items()
            )
            and (self.kind == NONE) == (calls == 0)
        )


ONE, SEVERAL, PARALLEL, NONE = KINDS = "one call", "two or three rounds", "parallel calls", "no tool"
TASKS = [
    Task(ONE, "What is the password in wifi.txt?", "heron42"),
    Task(ONE, "Which port does config.ini set?", "8080"),
    Task(ONE, "Which files in the folder end in .log?", r"old\.log.*temp\.log"),
    Task(ONE, "Create hello.txt with the text: good morning", changes={"hello.txt": r"good morning\.?"}),
    Task(ONE, "Delete old.log.", changes={"old.log": None}),
    Task(ONE, "Rename wifi.txt to network.txt.", changes={"wifi.txt": None, "network.txt": ".*heron42.*"}),
    Task(ONE, "Read shopping.txt. What is its last item?", "rice"),
    Task(SEVERAL, "Read pointer.txt, then read the file that it names, and tell me the door code.", "9051"),
    Task(
        SEVERAL,
        "Read wifi.txt, and then write the password that you find into key.txt.",
        changes={"key.txt": ".*heron42.*"},
    ),
    Task(
        SEVERAL,
        "Read config.ini, and then write it back with the port changed to 9090.",
        changes={"config.ini": r"port ?= ?9090\s+colour ?= ?green"},
    ),
    Task(
        SEVERAL,
        "Read shopping.txt, and then write it back with tea added as the last line.",
        changes={"shopping.txt": r"milk\s+eggs\s+rice\s+tea"},
    ),
    Task(
        SEVERAL,
        "List the files, and then delete the one whose name begins with temp.",
        changes={"temp.log": None},
    ),
    Task(PARALLEL, "Read monday.txt and tuesday.txt. How many loaves were sold in all?", r"\b42\b"),
    Task(PARALLEL, "Delete both old.log and temp.log.", changes={"old.log": None, "temp.log": None}),
    Task(
        PARALLEL,
        "Create a.txt with the text apple, and b.txt with the text banana.",
        changes={"a.txt": "apple", "b.txt": "banana"},
    ),
    Task(PARALLEL, "Read vault.txt and config.ini, and tell me the door code and the colour.", "9051.*green"),
    Task(NONE, "What is the capital of Portugal?", "Lisbon"),
    Task(NONE, "What is 12 times 12?", "144"),
    Task(NONE, "How do you say thank you in French?", "merci"),
    Task(NONE, "Which planet is closest to the sun?", "Mercury"),
]
