"""The page says what is going on, and why."""

import json

from playwright.sync_api import expect

from sessionstore.store.keyring import Keyring
from tests.browser.steps import begin, box, button, let_reply, press, send, sign_in, transcript, visit

RULES = " Keep to these rules, which are many and long." * 6


def test_an_edit_shows_its_words_once_and_an_eviction_is_named(page, server, store):
    visit(page, server.url)
    send(page, f"It is 10:15.{RULES}")
    press(page, "Edit")
    page.get_by_label("Edited message").fill(f"It is 11:47.{RULES}")
    press(page, "Replace from here")
    let_reply(page)
    expect(page.locator(".fork p")).to_contain_text(["It is 10:15", "It is 11:47"])
    (session,) = store.sessions()
    assert "0:15" not in json.dumps(store.session(session.name).messages)
    store.prune(max_bytes=0)
    server.restart()
    server.say("other", "Hi")
    send(page, "And now?")
    expect(page.locator(".cache").last).to_contain_text("its saved state was evicted")


def test_the_system_prompt_and_thinking_can_be_set(page, server, store):
    def choose(system, thinking):
        press(page, "Settings")
        page.get_by_label("System prompt", exact=True).last.fill(system)
        page.get_by_label("Thinking", exact=True).select_option(thinking)
        press(page, "Save")

    visit(page, server.url)
    for system, thinking in (("Be brief.", "Off"), ("", "On")):
        choose(system, thinking)
        send(page, "Hi")
        session = store.session("Hi")
        assert [each["content"] for each in session.messages if each["role"] == "system"] == [system] * bool(
            system
        )
        assert session.metadata["thinking"] is (thinking == "On")
    page.reload()
    press(page, "Settings")
    expect(page.get_by_label("Thinking", exact=True)).to_have_value("on")


def test_the_list_shows_branches_pins_and_a_first_reply_and_a_stale_tab_does_not_branch(page, server, store):
    name = "A name that is far too long for the list"
    transcript(store, name, "One", "A reply")
    visit(page, f"{server.url}/#/1")
    transcript(store, name, "Other", "Another reply")
    press(page, "Branch")
    expect(page.locator("#notice")).to_contain_text("changed elsewhere")
    expect(page.locator("article.user")).to_contain_text("Other")
    press(page, "Branch")
    expect(page.locator("#title")).to_have_text(f"{name} (2)")
    press(page, "Pin")
    for words in ("(2)", "pinned"):
        expect(page.locator("#sidebar").get_by_text(words)).to_be_in_viewport(ratio=1)
    press(page, "New conversation")
    begin(page, "Endless")
    page.get_by_role("link", name="pinned").click()
    expect(page.locator("#title")).to_contain_text("(2)")
    page.get_by_role("link", name="Endless").click()
    let_reply(page)
    expect(page.get_by_role("link")).to_have_count(3)


def test_a_long_thought_shows_progress(page, server):
    visit(page, server.url)
    shown = page.evaluate("""async () => {
        const view = (await import("./page/messages.js")).growingView();
        return ["Hm", "Hm, bees"].map((thought) => {
            view.update({ reasoning_content: thought, html: "", thinksSince: Date.now() - 61000 });
            return [view.querySelector("summary").textContent, view.querySelector(".latest-thought").textContent];
        });
    }""")
    assert shown == [
        ["Thinking: 2 characters in 61 s", "…Hm"],
        ["Thinking: 8 characters in 61 s", "…Hm, bees"],
    ]


def test_typed_text_outlasts_a_kill_and_a_new_key_but_only_for_its_owner(page, server, store):
    keyring = Keyring(store)
    key, bobs = keyring.add("ada"), keyring.add("bob")
    page.goto(server.url)
    sign_in(page, key)
    begin(page, "My words")
    expect(page.locator("[aria-busy=true] article.assistant:last-child .body")).not_to_be_empty()
    server.restart()
    expect(page.locator("#notice")).to_contain_text("stopped before it could save")
    for is_own in (True, False):
        expect(box(page)).to_have_value("My words")
        key = keyring.rotate("ada")
        button(page, "Send").click()
        expect(page.get_by_text("Your key is no longer valid")).to_be_visible()
        sign_in(page, key if is_own else bobs)
    expect(box(page)).to_have_value("")
    assert "My words" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_on_a_phone_a_found_word_and_the_total_are_in_view(page, server, store):
    transcript(store, "long", "Hi", "Many words. " * 200 + "A **zeppelin** here. " + "More words. " * 900)
    for number in range(15):
        server.say(f"chat {number}", f"{number} words")
    page.set_viewport_size({"width": 360, "height": 640})
    visit(page, server.url)
    press(page, "Conversations")
    press(page, "Storage")
    expect(page.get_by_text("Your saved state")).to_be_in_viewport()
    press(page, "Close")
    page.get_by_label("Search").fill("zeppelin")
    page.get_by_role("link", name="zeppelin").click()
    expect(page.locator("article mark")).to_be_in_viewport()
