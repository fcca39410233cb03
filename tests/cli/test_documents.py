"""`chat --file`, and how a file becomes a document."""

import itertools
from pathlib import Path

import pytest

from sessionstore import InvalidInput
from sessionstore.conversation import documents
from tests.support.commands import report, run
from tests.support.pdfs import PICTURE, pdf, words
from tests.support.state import holders

TEXT = "The lease of the café ends in March.\n\n  The rent is due on Mondays, and the zeppelin stays outside."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_gives_the_same_text_however_it_was_saved(encoding, ending):
    assert documents.of_bytes("a", f"\n{TEXT} \n".replace("\n", ending).encode(encoding)).text == TEXT


def test_a_pdf_gives_its_text_and_says_which_pages_are_pictures():
    data = pdf(words("The café is open.", "Come in."), b"", PICTURE, words("The end."))
    assert documents.of_bytes("a", data).text == (
        "The café is open.\nCome in.\n\n[Page 3 is a picture, which was not read.]\n\nThe end."
    )


BAD = {
    "is binary": lambda: b"\x7fELF\0\0",
    "not saved as UTF-8": lambda: "café".encode("latin-1"),
    "is empty": lambda: b"\xef\xbb\xbf \n",
    "scanned": lambda: pdf(PICTURE, PICTURE + b" " + words("Scanned by a phone")),
    "is encrypted": lambda: pdf(words("Secret"), is_locked=True),
    "damaged PDF": lambda: pdf(words("Cut"))[:90],
    "too long": lambda: b"a " * documents.MAX_CHARS,
    "256 MiB": lambda: pdf(itertools.chain([words("Small")], itertools.repeat(b" " * 2**20, 300))),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_by_name(tmp_path, cause):
    (tmp_path / "bad.pdf").write_bytes(BAD[cause]())
    with pytest.raises(InvalidInput, match=rf"bad\.pdf.*{cause}"):
        documents.of_paths([tmp_path / "bad.pdf"], print)


def test_a_folder_comes_in_a_fixed_order_without_hidden_and_binary_files(tmp_path):
    for name in ("z.md", "a/b.py", "a/__pycache__/b.pyc", ".git/config", ".env", "B.txt", "../first"):
        (file := tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"\0" if name.endswith("pyc") else b"text")
    (tmp_path / "src/loop").symlink_to(tmp_path)
    skipped = []
    found = documents.of_paths([tmp_path / "first", tmp_path / "src"], skipped.append)
    assert [each.name for each in found] == ["first", "src/B.txt", "src/z.md", "src/a/b.py"]
    assert len(skipped) == 1 and "b.pyc" in skipped[0]


def test_a_document_is_read_once_found_by_its_words_and_erased(store, tiny, tmp_path):
    (tmp_path / "lease.txt").write_text(TEXT)
    (tmp_path / "copy.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    where = ("--store", store.path)
    chat = ("chat", *where, "--model", tiny, "--max-tokens", 2)
    run(*chat, "-s", "one", "--file", tmp_path / "lease.txt", stdin="When does it end?\nAnd then?\n")
    first, _, second, _ = store.session("one").messages
    assert [part["text"] for part in first["content"]] == [TEXT, "When does it end?"] and second[
        "content"
    ] == "And then?"
    again = run(*chat, "-s", "two", "-f", tmp_path / "copy.txt", "What is the rent?")
    assert int(again.stderr.split()[1]) > len(TEXT) and " from disk" in again.stderr
    assert len(report("search", "zeppelin", *where)) == 2 and "zeppelin" in run("show", "one", *where).stdout

    assert "remove a document" in run(*chat, "--context", 64, "-f", tmp_path / "copy.txt", status=1).stderr
    assert "no message" in run(*chat, "-f", tmp_path / "copy.txt", status=1).stderr
    for name in ("one", "two"):
        store.delete(name)
    assert holders(store.path, "zeppelin") == [] and store.stats().tokens == 0


def test_a_folder_goes_on_past_a_large_binary_file_and_a_damaged_pdf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path("~$notes")).mkdir()
    for name, data in {
        "a.bin": b"\xfa" * 18_000_000,
        "b.pdf": b"%PDF-1.4 and no more",
        "c.txt": b"Words",
    }.items():
        (folder / name).write_bytes(data)
    skipped = []
    assert [each.name for each in documents.of_paths([folder], skipped.append)] == ["~$notes/c.txt"]
    assert len(skipped) == 2
