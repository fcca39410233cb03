"""Chatting, editing, and what happens to typed text when something goes wrong."""

import signal

import pytest
from playwright.sync_api import expect

from tests.browser.steps import begin, box, button, let_reply, press, questions, send, transcript, visit
from tests.support.server import Server

LONG = "3141592653" * 2000  # A token each, and so a prefill that takes a while.


def test_a_chat_and_a_link_outlast_an_outage(page, server, store):
    transcript(store, "other", "Hi", "Another reply")
    visit(page, server.url)
    box(page).fill("Tell me about Turin")
    button(page, "Send").dblclick()
    let_reply(page)
    expect(page.locator(".cache")).to_contain_text("0 tokens reused")
    server.stop()
    page.keyboard.type("And its river?")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("does not answer")
    expect(box(page)).to_have_value("And its river?")
    page.get_by_role("link", name="other").click()
    server.start()
    expect(page.locator("article.assistant")).to_contain_text("Another reply")
    expect(box(page)).to_have_value("")
    with page.expect_response("**/load?*"):
        page.go_back()
    page.reload()
    expect(box(page)).to_have_value("And its river?")
    send(page, "And its river?")
    expect(page.locator(".cache").last).to_contain_text("tokens reused from")

    begin(page, "Third")
    expect(page.locator("[aria-busy=true] article.assistant:last-child .body")).not_to_be_empty()
    server.stop(signal.SIGTERM)
    expect(page.locator("#notice")).to_contain_text("connection was lost")
    server.start()
    expect(page.get_by_text("This reply was stopped.")).to_have_count(3)
    expect(box(page)).to_have_value("")


def test_regenerate_edit_branch_rename_and_delete(page, server, store):
    visit(page, server.url)
    send(page, "One")
    send(page, "Two")
    press(page, "Regenerate")
    let_reply(page)
    press(page, "Edit")
    page.get_by_label("Edited message").fill("Three")
    press(page, "Send as a branch")
    let_reply(page)
    assert questions(store) == {"One": ["One", "Two"], "One (2)": ["One", "Three"]}

    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("Four")
    press(page, "Pin")
    expect(button(page, "Unpin")).to_be_visible()
    server.say("One (2)", "Meanwhile")
    for is_stale in (True, False):
        press(page, "Replace from here")
        expect(page.get_by_role("dialog")).to_contain_text(
            "drop the turn" if is_stale else "drop the 2 turns"
        )
        press(page, "Replace")
        if is_stale:
            expect(page.locator("#notice")).to_contain_text("changed elsewhere")
            expect(page.get_by_label("Edited message")).to_have_value("Four")
    let_reply(page)
    assert questions(store)["One (2)"] == ["Four"]

    press(page, "Rename")
    page.keyboard.type("..")
    page.keyboard.press("Enter")
    expect(page.locator("#title")).to_have_text("..")
    press(page, "Delete")
    press(page, "Erase")
    expect(page.get_by_role("link")).to_have_text(["One"])
    page.get_by_role("link").click()
    expect(page.locator("#title")).to_have_text("One")
    store.delete("One")
    box(page).fill("Too late")
    press(page, "Send")
    expect(page.locator("#notice")).to_contain_text("no such conversation")
    expect(box(page)).to_have_value("Too late")


def test_a_message_outlasts_a_stop_and_a_reload_before_its_first_token(page, server, store):
    visit(page, server.url)
    begin(page, LONG)
    expect(page.get_by_text("Reading the prompt")).to_be_visible()
    press(page, "Stop")
    expect(box(page)).to_have_value(LONG)
    begin(page, LONG[1:])
    expect(page.get_by_text("Reading the prompt")).to_be_visible()
    page.reload()
    expect(page.locator("article.user")).to_contain_text(LONG[1:])
    let_reply(page)
    assert list(questions(store).values()) == [[LONG[1:]]]


@pytest.mark.parametrize("flags", [["--context", 512]])
def test_a_full_conversation_is_carried_over_with_one_click(page, server, store):
    transcript(store, "full", LONG[:400], "Yes", "The latest question", "The latest reply")
    visit(page, f"{server.url}/#full")
    box(page).fill("And now?")
    press(page, "Send")
    expect(page.locator("#notice")).to_contain_text("is full")
    press(page, "Continue in a new conversation")
    expect(page.get_by_text("This reply was cut off")).to_be_visible()
    expect(box(page)).to_have_value("")
    assert questions(store)["full (2)"] == ["The latest question", "And now?"]
    press(page, "Continue in a new conversation")
    expect(page.locator("#title")).to_have_text("full (3)")
    expect(button(page, "Regenerate")).to_be_visible()
    assert questions(store)["full (3)"][-1] == "And now?"


def test_links_older_conversations_and_names_that_exist(page, server, store):
    for name in ["100%", "a+b & c", *(f"chat {number}" for number in range(58))]:
        transcript(store, name, "Hi", f"Reply to {name}")
    for link, name in [("chat%201", "chat 1"), ("100%", "100%"), ("a+b & c", "a+b & c")]:
        page.goto(f"{server.url}/#{link}")
        expect(page.locator("article.assistant")).to_contain_text(f"Reply to {name}")
    page.goto(f"{server.url}/#/999")
    expect(page.locator("#notice")).to_contain_text("no such conversation")
    expect(page.get_by_role("link")).to_have_count(50)
    press(page, "Show older")
    expect(page.get_by_role("link")).to_have_count(60)
    expect(button(page, "Show older")).to_be_hidden()

    def take_the_name(route):
        transcript(store, "chat 0 (2)", "Hi", "From another tab")
        route.continue_()

    page.route("**/messages?*", take_the_name, times=1)
    send(page, "chat 0")
    asked = [questions(store)[f"chat 0{ending}"] for ending in ("", " (2)", " (3)")]
    assert asked == [["Hi"], ["Hi"], ["chat 0"]]


def test_a_turn_that_came_meanwhile_costs_no_reply_and_is_not_erased_unseen(page, server, store):
    transcript(store, "s", "One", "A reply")
    visit(page, f"{server.url}/#s")
    begin(page, "Mine")
    expect(page.locator("[aria-busy=true] article.assistant:last-child .body")).not_to_be_empty()
    transcript(store, "s", "One", "A reply", "Theirs", "Another reply")
    let_reply(page)
    expect(page.locator("#notice")).to_contain_text("is kept in “s (fork ")
    expect(page.locator("#title")).to_contain_text("s (fork ")
    name = page.locator("#title").text_content()
    assert questions(store) == {"s": ["One", "Theirs"], name: ["One", "Mine"]}
    transcript(store, name, "One", "A reply", "Unseen", "A third reply")
    for notice in ("nothing was erased", None):
        page.locator("#delete").click()
        page.get_by_role("dialog").get_by_role("button", name="Erase").click()
        expect(page.locator("#notice" if notice else "#title")).to_contain_text(notice or "New conversation")
    assert list(questions(store)) == ["s"]


def test_a_conversation_shows_its_model_and_can_be_moved_to_another(browser, endless, tiny, store):
    with Server("--store", store.path, "-m", f"first={endless}", "-m", f"second={tiny}") as server:
        server.say("earlier", "Hi", model="second")
        page = browser.new_page()
        visit(page, server.url)
        expect(choice := page.get_by_label("Model")).to_have_value("first")
        page.get_by_role("link", name="earlier").click()
        expect(choice).to_have_value("second")
        choice.select_option("first")
        send(page, "Go on")
        assert server.call("GET", "/v1/sessions/earlier")["offered_as"] == "first"
        page.close()
