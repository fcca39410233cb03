"""Documents and pictures on the page."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.steps import box, button, let_reply, press, questions, send, transcript, visit
from tests.support.pdfs import PICTURE, pdf, words
from tests.support.server import wait_until

DIGITS = "3141592653"


def attach(page, *files):
    page.locator("#files").set_input_files(
        [{"name": name, "mimeType": kind, "buffer": data} for name, kind, data in files]
    )


def text_file(name, text):
    return name, "text/plain", text.encode()


def test_a_document_is_read_while_the_question_is_typed(page, server, store):
    visit(page, server.url)
    attach(page, text_file("long.txt", DIGITS * 9000))
    expect(page.locator("#reading")).to_contain_text(re.compile("Reading: [1-9]"))
    press(page, "Remove long.txt")
    expect(page.locator("#reading")).to_be_hidden()
    server.wait_until_idle()
    wait_until(lambda: not store.stats().tokens)

    attach(page, text_file("b.txt", DIGITS * 50), ("scan.pdf", "application/pdf", pdf(PICTURE)))
    expect(page.locator("#notice")).to_contain_text("scan.pdf has no text")
    attach(page, ("a.pdf", "application/pdf", pdf(words("The zeppelin stays outside."))))
    expect(page.locator("#attached bdi")).to_have_text(["b.txt", "a.pdf"])
    expect(page.locator("#reading")).to_contain_text("Ready")
    press(page, "Storage")
    expect(page.get_by_role("dialog")).to_contain_text("got no reply")
    expect(page.get_by_role("dialog")).not_to_contain_text("other apps")
    press(page, "Close")
    send(page, "What is it?")
    cache = store.session("What is it?").messages[-1]["cache"]
    assert cache["cached_tokens"] > 500 and cache["computed_tokens"] < 40
    page.get_by_label("Search").fill("zeppelin")
    page.get_by_role("link", name="zeppelin").click()
    expect(page.locator("article mark")).to_be_in_viewport()


@pytest.mark.parametrize("flags", [["--context", 1024]])
def test_carrying_over_counts_what_is_attached(page, server, store):
    transcript(store, "full", *[DIGITS * 10, "Yes"] * 5)
    visit(page, f"{server.url}/#full")
    attach(page, text_file("a.txt", DIGITS * 40), text_file("b.txt", DIGITS * 40))
    expect(page.locator("#reading")).to_contain_text("too long")
    box(page).fill("And these?")
    for notice in ("remove a document", "of 5 earlier turns came along"):
        press(page, "Send")
        press(page, "Continue in a new conversation")
        expect(page.locator("#notice")).to_contain_text(notice)
        if "remove" in notice:
            press(page, "Remove b.txt")
    expect(button(page, "Regenerate")).to_be_visible()
    assert [each.name for each in store.sessions()] == ["full (2)", "full"]


def test_pictures_keep_their_order_and_the_editor_shows_them(page, server, store):
    def as_if_it_sees(route):
        listed = route.fetch().json()
        route.fulfill(json=listed | {"data": [each | {"takes_pictures": True} for each in listed["data"]]})

    def widths(where):
        expect(page.locator(f"{where} img")).to_have_count(2)
        return page.locator(f"{where} img").evaluate_all(
            "(all) => Promise.all(all.map((one) => one.decode().then(() => one.naturalWidth)))"
        )

    page.route("**/v1/models", as_if_it_sees)
    visit(page, server.url)
    for width in (30, 20):
        attach(
            page, ("a.png", "image/png", page.screenshot(clip={"x": 0, "y": 0, "width": width, "height": 9}))
        )
    assert widths("#attached") == [30, 20]
    urls = page.locator("#attached img").evaluate_all("(all) => all.map((one) => one.src)")
    transcript(
        store, "s", {"content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}, "Yes"
    )
    page.goto(f"{server.url}/#s")
    press(page, "Edit")
    assert widths(".editor") == [30, 20]
    page.locator(".editor").get_by_role("button", name="Remove the picture").first.click()
    expect(page.locator(".editor img")).to_have_attribute("src", urls[1])


def test_regenerating_never_rewrites_the_question(page, server, store):
    pictured = [{"type": "image_url", "image_url": {"url": f"{server.url}/a.png"}}]
    documented = [{"type": "text", "text": "Read it"}, {"type": "document", "name": "a.txt", "text": "Words"}]
    for name, content in {"pictured": pictured, "documented": documented}.items():
        transcript(store, name, {"content": content}, "Yes")
    visit(page, f"{server.url}/#pictured")
    press(page, "Regenerate")
    expect(page.locator("#notice")).to_contain_text("'image_url' is not supported")
    page.get_by_role("link", name="documented").click()
    expect(page.locator("#title")).to_have_text("documented")
    press(page, "Regenerate")
    let_reply(page)
    assert questions(store) == {"pictured": [pictured], "documented": [documented]}


def test_no_reading_of_a_document_outlives_its_conversation(page, server, store):
    visit(page, server.url)
    attach(page, text_file("secret.txt", DIGITS * 50), text_file("b.txt", DIGITS[::-1] * 50))
    expect(page.locator("#reading")).to_contain_text("Ready")
    press(page, "Remove secret.txt")
    send(page, "What is it?")
    server.call("DELETE", "/v1/sessions/What is it%3F")
    wait_until(lambda: not store.stats().tokens)


@pytest.mark.parametrize("leaves", [False, True])
def test_a_message_is_not_sent_without_its_document_or_in_another_conversation(page, server, store, leaves):
    transcript(store, "other", "One", "A reply")
    visit(page, f"{server.url}/#other")
    box(page).fill("Unfinished")
    press(page, "New conversation")
    held = []
    page.route("**/v1/documents", lambda route: held.append(route))
    attach(page, text_file("a.txt", "Words" if leaves else "\0"))
    expect(page.locator("#attached")).to_contain_text("Opening a.txt")
    box(page).fill("Summarise it")
    press(page, "Send")
    if leaves:
        page.get_by_role("link", name="other").click()
    expect(box(page)).to_have_value(typed := "Unfinished" if leaves else "Summarise it")
    with page.expect_response("**/v1/documents"):
        held.pop().continue_()
    if leaves:
        press(page, "New conversation")
        expect(page.locator("#attached bdi")).to_have_text("a.txt")
        page.get_by_role("link", name="other").click()
    else:
        expect(page.locator("#notice")).to_contain_text("binary")
    expect(box(page)).to_have_value(typed)
    assert [each.message_count for each in store.sessions()] == [2]
