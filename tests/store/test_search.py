"""Search finds a user's own conversations, and keeps nothing of a deleted one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessionstore import InvalidInput, Store
from sessionstore.store import words
from tests.support.commands import report, run
from tests.support.state import GEOMETRY, holders, ids, said, save


def names(store, query, **options):
    return [found.session.name for found in store.search(query, **options)]


def marked(store, query):
    return [found.excerpt[start:stop] for found in store.search(query) for start, stop in found.spans]


@pytest.mark.parametrize(
    ("text", "query", "expected"),
    [
        ("At the Café Müller", "CAFE muller", ["Café", "Müller"]),
        ("Cafe\u0301 au lait", "\ufeff café\r\n", ["Cafe\u0301"]),
        (
            "Łódź, Tromsø, Straße, İstanbul",
            "lodz tromso strasse istanbul",
            ["Łódź", "Tromsø", "Straße", "İstanbul"],
        ),
        ("Beekeeping, or to be", "bee", ["Beekeeping"]),
        ("Beekeeping, or to be", "be", ["be"]),
        ("Beekeeping", "keeping", []),
        ("Room 1204, или 12", "120 12 или", ["1204", "или", "12"]),
        ("Room 1204, или 12", "204", []),
        ("internationalisation", "internationalisations", []),
        ("internationalisations", "internationalisation", ["internationalisations"]),
        ("我想去北京看长城", "北京", ["北京"]),
        ("北方的京剧", "北京", []),
        ("東京で東京都の京都", "京都の", ["京都の"]),
        ("ｶﾞｯｺｳでPythonを学ぶ", "ガッコウ python 学", ["ｶﾞｯｺｳ", "Python", "学"]),
        ("서울에서 만나요", "서울", ["서울에서"]),
        ("שָׁלוֹם ΟΔΌΣ", "שלום οδοσ", ["שָׁלוֹם", "ΟΔΌΣ"]),
        ("नमस्ते दुनिया 🐝", "दुनिया 🐝", ["दुनिया", "🐝"]),
        (
            'cats AND dogs, "near" NOT terms:x',
            'terms:x AND "NEAR(dogs* -not',
            ["AND", "dogs", "near", "NOT", "terms", "x"],
        ),
        ("cats", "cats OR dogs", []),
        ("100% sure", "'%\"*\0\ud800", []),
    ],
)
def test_what_matches(store, text, query, expected):
    save(store, [], "1", messages=said(text))
    assert marked(store, query) == expected


@given(st.text(max_size=40))
def test_any_word_is_found_where_it_stands(text):
    for word in words.words_of(text):
        assert words.needle(word) in words.listed(words.terms_of_text(text))
        _, start, stop = next(words.occurrences(text, [word]))
        assert any(word in found for found in words.words_of(text[start:stop]))


def test_words_may_lie_in_the_name_and_in_several_messages(store):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,zebra"}}
    messages = [
        {"role": "system", "content": "Be helpful"},
        {
            "role": "user",
            "content": [picture, {"type": "text", "text": "word " * 50 + "river Po " + "word " * 50}],
        },
        {"role": "assistant", "content": None, "reasoning_content": "Piedmont"},
    ]
    save(store, [], "Turin trip", messages=messages)
    save(store, [], "later", messages=said("river"))
    assert names(store, "river") == ["later", "Turin trip"] and names(store, "river", limit=1) == ["later"]
    (found,) = store.search("turin piedmont river po")
    assert found.message == 1 and found.excerpt.startswith("…word ") and found.excerpt.endswith(" word…")
    assert store.search("trip")[0].message is None
    assert names(store, "helpful") == names(store, "zebra") == names(store, "role") == []
    with pytest.raises(InvalidInput, match="256 characters"):
        store.search("a" * 257)


def test_the_index_follows_every_change(store, tmp_path):
    save(store, ids(9), "s", messages=said("apple"))
    save(store, ids(20), "s", messages=said("apple", "banana"))
    store.fork("s", "copy")
    save(store, ids(30), "s", messages=said("apple", "cherry"))
    assert (names(store, "banana"), names(store, "cherry")) == (["copy"], ["s"])
    store.truncate("s", 9)
    store.rename("s", "orchard")
    store.hand_over("copy", "ada")
    save(store, [], "resp_api_1", messages=said("apple"))
    store.backup(tmp_path / "backup")
    Store.rebuild(tmp_path / "other", backup=tmp_path / "backup")
    with Store(tmp_path / "other") as restored:
        for each in (store, restored):
            assert names(each, "apple") == names(each, "orchard") == ["orchard"]
            assert names(each, "cherry") == names(each, "banana") == []
            assert names(each, "banana copy", user="ada") == ["copy"] and each.verify().ok


@pytest.mark.parametrize(
    "remove", [lambda store: store.delete("doomed", user="ada"), lambda store: store.delete_user("ada")]
)
def test_no_file_keeps_a_word_or_a_term_of_a_deleted_conversation(store, remove):
    secrets = [f"secret{number:05}" for number in range(3000)]
    for turn in range(1, 7):
        texts = [" ".join(secrets[part::6]) for part in range(turn)]
        store.save(GEOMETRY, [], None, session="doomed", user="ada", messages=said(*texts))
        store.save(GEOMETRY, [], None, session=f"kept {turn}", messages=said(f"other{turn} words"))
    terms = [words.needle(secret).decode() for secret in secrets[::100]]
    assert all(holders(store.path, term) for term in terms)
    remove(store)
    assert [text for text in ("secret", "Secret", "doomed", "Doomed") if holders(store.path, text)] == []
    assert len(names(store, "words")) == 6


def test_the_command(store):
    save(store, [], "bees", user="ada", messages=said("I keep\nbees \x1b[2J here"))
    where = ("--store", store.path, "--user", "ada")
    assert run("search", "KEEP", "bee", *where).stdout.splitlines()[1] == r"  I keep bees \x1b[2J here"
    assert [(each["name"], each["spans"]) for each in report("search", "keep", *where)] == [
        ("bees", [[2, 6]])
    ]
    assert "no conversation of user 'default'" in run("search", "keep", *where[:2]).stderr


def test_an_index_that_another_process_has_changed_is_not_taken_for_corrupt(store):
    with Store(store.path) as other:
        for number in range(40):
            save(store, [], "s", messages=said(f"word{number}"))
            assert names(store, "word") == ["s"]
            other.delete("s")
            assert store.verify().problems == ()


@pytest.mark.parametrize(("filler", "word"), [("and so on ", "zebra"), ("的", "北京大学")])
def test_a_word_is_found_anywhere_in_a_long_message(store, filler, word):
    for at in (2**18 - 2, 2**19 + 1000):
        save(
            store,
            [],
            "s",
            messages=said(f"{(filler * 2**20)[: at - 1]}{filler[-1]}{word}{filler[-1]}{filler * 9}"),
        )
        assert marked(store, word) == [word]
