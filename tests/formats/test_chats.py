"""Chats from ChatGPT, from Open WebUI and from lists of messages."""

import json
import zipfile

import pytest

from sessionstore import InvalidInput
from sessionstore.formats import chat_files, import_chats
from tests.support.commands import report, run
from tests.support.server import Server
from tests.support.state import contents

BEGAN = 1_700_000_000


def node(role, *parts, recipient="all", **metadata):
    content = (
        parts[0] if isinstance(parts[0], dict) and "asset_pointer" not in parts[0] else {"parts": list(parts)}
    )
    return {"author": {"role": role}, "content": content, "recipient": recipient, "metadata": metadata}


def chatgpt(title, *messages, began=BEGAN):
    mapping = {"0": {"message": None, "parent": None}}
    mapping |= {
        str(at): {"message": each, "parent": str(at - 1)} for at, each in enumerate(messages, start=1)
    }
    mapping["abandoned"] = {"message": node("user", "An earlier wording"), "parent": "0"}
    times = {"create_time": began, "update_time": began + 60.5}
    return {
        "title": title,
        "id": f"id {began}",
        "mapping": mapping,
        "current_node": str(len(messages)),
    } | times


BEES = [
    node("system", "", is_visually_hidden_from_conversation=True),
    node(
        "user",
        {"content_type": "image_asset_pointer", "asset_pointer": "file-service://1"},
        "Which bee is it?",
    ),
    node(
        "assistant",
        {"content_type": "thoughts", "thoughts": [{"summary": "Looking", "content": "It is furry."}]},
    ),
    node("assistant", {"content_type": "reasoning_recap", "content": "Thought for 5 seconds"}),
    node("assistant", {"content_type": "code", "text": "search('bee')"}, recipient="web.run"),
    node("tool", "Results"),
    node("assistant", "A bumblebee. \ue200cite\ue202turn0search1\ue201"),
]
SHORT = [node("user", "Hi \ud83d"), node("assistant", "Hello")]


def written(path, value, encoding="utf-8"):
    path.write_bytes(json.dumps(value, indent=1).replace("\n", "\r\n").encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "zip"])
def test_chatgpts_export_gives_the_current_branch_with_titles_and_dates(
    store, tmp_path, monkeypatch, encoding
):
    monkeypatch.setattr(chat_files, "_PIECE_CHARS", 7)
    chats = [
        chatgpt("Bees\n", *BEES, began=BEGAN + 99),
        chatgpt("Bees", *SHORT),
        chatgpt(None),
        {"mapping": {"a": 1}},
    ]
    file = written(tmp_path / "conversations.json", chats, encoding.replace("zip", "utf-8"))
    if encoding == "zip":
        with zipfile.ZipFile(file := tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(tmp_path / "conversations.json", "conversations-000.json")
            archive.writestr("user.json", "{}")
    done = import_chats(store, file)
    assert [(each.name, each.created_at, each.used_at) for each in store.sessions()] == [
        ("Bees (2)", BEGAN + 99, BEGAN + 159.5),
        ("Bees", BEGAN, BEGAN + 60.5),
    ]
    assert store.session("Bees (2)").messages == [
        {"role": "user", "content": "Which bee is it?"},
        {"role": "assistant", "content": "A bumblebee.", "reasoning_content": "It is furry."},
    ]
    assert contents(store, "Bees")[0] == "Hi \ufffd" and len(store.search("bumblebee")) == 1
    assert done.left_out == {
        "messages on other branches": 2,
        "tool calls and results": 2,
        "pictures and files": 1,
        "empty conversations": 1,
        "conversations that cannot be read": 1,
    }


def test_importing_again_adds_only_what_is_new_and_replaces_no_turn(store, tmp_path):
    def imported(*messages):
        return import_chats(store, written(tmp_path / "chats.json", [chatgpt("Hi", *messages)])).sessions

    assert imported(*SHORT) == ("Hi",)
    store.rename("Hi", "Renamed")
    assert (imported(*SHORT), imported(*SHORT * 2), imported(*SHORT)) == ((), ("Renamed",), ())
    session = store.session("Renamed")
    store.save(session.geometry, [1], None, session="Renamed", messages=[*session.messages, {"role": "user"}])
    assert (imported(*SHORT * 2), imported(*SHORT * 3), imported(*SHORT * 3)) == ((), ("Hi",), ())
    assert [each.message_count for each in store.sessions()] == [6, 5]


def test_open_webuis_export_of_older_and_newer_versions(store, tmp_path):
    folded = (
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> 1 &lt; 2\n</details>\nYes.'
    )
    output = [
        {"type": kind, "content": [{"text": text}]}
        for kind, text in (("reasoning", "Hm"), ("message", "No."))
    ]
    files = [
        {"type": "file", "name": "a.txt", "file": {"data": {"content": "Its text"}}},
        {"type": "file", "url": "/1"},
    ]
    messages = {
        "a": {"role": "user", "content": "Is it?", "parentId": None, "files": files},
        "b": {"role": "assistant", "content": folded, "parentId": "a"},
        "c": {"role": "user", "content": "Sure?", "parentId": "b"},
        "d": {"role": "assistant", "content": "", "output": output, "parentId": "c"},
        "e": {"role": "assistant", "content": "Regenerated", "parentId": "c"},
    }
    chat = {"history": {"currentId": "d", "messages": messages}, "params": {"system": "Be brief."}}
    export = [
        {"id": "1", "title": "Doubts", "chat": chat | {"timestamp": BEGAN * 1000}, "updated_at": BEGAN + 5}
    ]
    done = import_chats(store, written(tmp_path / "chat-export.json", export))
    attached = [{"type": "document", "name": "a.txt", "text": "Its text"}, {"type": "text", "text": "Is it?"}]
    assert contents(store, "Doubts") == ["Be brief.", attached, "Yes.", "Sure?", "No."]
    assert [each.get("reasoning_content") for each in store.session("Doubts").messages[2::2]] == [
        "1 < 2",
        "Hm",
    ]
    assert done.left_out == {"messages on other branches": 1, "pictures and files": 1}
    assert store.session("Doubts").created_at == BEGAN


def test_a_list_of_messages_is_named_after_its_file_and_computed_on_first_use(store, tiny, tmp_path):
    said = [{"role": "developer", "content": "Be brief."}, {"role": "User", "content": "Hi", "end": 99}]
    (folder := tmp_path / "chats").mkdir()
    written(folder / "trip.json", [*said, {"role": "assistant", "content": "Hello"}])
    written(folder / "user.json", {"email": "ada@example.org"})
    (folder / "lines.jsonl").write_text(
        "".join(json.dumps({"messages": said * count}) + "\n" for count in (1, 2))
    )
    where = ("--store", store.path)
    done = run("import", folder, *where)
    assert "trip.json: session trip (OpenAI messages)" in done.stdout and "skipped" in done.stderr
    assert [each["known"] for each in report("import", folder, *where)] == [2, 1]
    chat = ("chat", *where, "-s", "trip", "--max-tokens", 2, "On")
    assert run(*chat, "--model", tiny).stderr.startswith("computed") and "from disk" in run(*chat).stderr
    assert contents(store, "trip")[:4] == ["Be brief.", "Hi", "Hello", "On"]
    assert report("import", folder / "trip.json", *where)[0]["sessions"] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([chatgpt("Hi", *SHORT)] * 2)[:-99], "JSON cannot be read"),
        (json.dumps([chatgpt("Hi", *SHORT)])[:-1], "cut short"),
        ("[" * 99_999, "nested too deeply"),
        ("[1, 2]", "holds no export"),
        ("[]", "holds no export"),
        ('[{"role": "user", "content": 7}]', "must be text"),
        ("PK\x03\x04", "archive cannot be read"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_whole(store, tmp_path, text, cause):
    (file := tmp_path / "bad.json").write_text(text)
    with pytest.raises(InvalidInput, match=cause):
        import_chats(store, file)
    for command in ("import", "inspect"):
        assert "magic" not in run(command, file, "--store", store.path, status=1).stderr
    assert not store.sessions()


def test_a_fork_is_not_taken_for_the_imported_conversation(store, tmp_path):
    import_chats(store, written(tmp_path / "a.json", chatgpt("Trip", *SHORT)))
    store.fork("Trip", "Copy")
    later = written(tmp_path / "b.json", chatgpt("Trip", *SHORT, *SHORT))
    assert import_chats(store, later).sessions == ("Trip",) and len(contents(store, "Copy")) == 2
    store.delete("Trip")
    assert import_chats(store, later).sessions == ("Trip",) and len(contents(store, "Trip")) == 4


def test_a_turn_that_is_only_a_picture_keeps_its_replies_apart(store, tmp_path):
    picture = node("user", {"content_type": "image_asset_pointer", "asset_pointer": "file-service://1"})
    import_chats(
        store, written(tmp_path / "a.json", chatgpt("Cat", *SHORT, picture, node("assistant", "A cat")))
    )
    assert contents(store, "Cat")[1:] == ["Hello", "[What was attached here was left out.]", "A cat"]


def test_each_line_with_a_list_of_messages_is_a_conversation(store, tmp_path):
    lines = [json.dumps([{"role": "user", "content": text}]) for text in ("One", "Two")]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert import_chats(store, tmp_path / "a.jsonl").sessions == ("One", "Two")


def test_an_imported_conversation_is_not_said_to_be_evicted(store, tiny, tmp_path):
    import_chats(store, written(tmp_path / "a.json", chatgpt("Trip", *SHORT)))
    with Server("--store", store.path, "--model", tiny) as server:
        server.say("another", "Something else")
        cache = server.say("Trip", "And on")["cache"]
    assert "for the first time" in cache["detail"] and not cache.get("evicted_tokens")
