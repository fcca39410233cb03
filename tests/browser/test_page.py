"""The chat page in Chromium, which must be on the PATH."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from sessionstore.keyring import Keyring
from tests.support.models import REAL
from tests.support.server import Server
from tests.support.state import GEOMETRY

HTML = "<img src=x onerror=\"document.title='taken'\"><script>document.title='taken'</script> & <b>bold</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium", args=QUIET)


@pytest.fixture
def server(store, cached_kernels):
    with Server("--store", store.path, "--model", REAL) as running:
        yield running


@pytest.fixture
def page(browser, server):
    context, strays = browser.new_context(), []
    page = context.new_page()
    page.on("request", lambda request: request.url.startswith(server.url) or strays.append(request.url))
    page.on("pageerror", lambda error: strays.append(error))
    yield page
    context.close()
    assert not strays


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def let_reply(page):
    """A sampled reply may go on for long, so it is stopped once it has begun."""
    expect(page.locator("article.assistant").last.locator(".body")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("article.user").last).to_contain_text(text[:30])
    let_reply(page)


def transcript(store, name, *texts):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    store.save(GEOMETRY, [], None, session=name, messages=messages)


def test_sign_in_by_keyboard_and_chat_across_a_restart(page, server, store):
    key = Keyring(store).add("ada")
    store.quota("ada", 2**27)
    page.goto(server.url)
    for typed, shown in [("wrong", "This key is not valid."), (key, "New conversation")]:
        expect(page.get_by_label("Your key")).to_be_focused()
        page.keyboard.type(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_text(shown).first).to_be_visible()
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    send(page, "Tell me about Turin")
    expect(page.locator(".cache")).to_contain_text("0 tokens reused")
    history = store.session("Tell me about Turin", user="ada").cached_tokens

    server.stop()
    page.keyboard.type("And its river?")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("does not answer")
    expect(page.get_by_label("Message", exact=True)).to_have_value("And its river?")
    server.start()
    send(page, "And its river?")
    page.reload()
    expect(page.locator(".cache").last).to_contain_text(f"{history} tokens reused from disk")
    press(page, "Storage")
    expect(page.get_by_role("dialog")).to_contain_text("of your quota of 128.0 MiB")
    page.keyboard.press("Escape")
    press(page, "Sign out")
    expect(page.get_by_label("Your key")).to_be_visible()


def test_regenerate_edit_branch_rename_and_delete(page, server, store):
    page.goto(server.url)
    send(page, "One")
    send(page, "Two")
    press(page, "Regenerate")
    let_reply(page)
    expect(page.locator(".cache").last).to_contain_text("· 1 computed")
    for text, how in [("Three", "Send as a branch"), ("Four", "Replace from here")]:
        press(page, "Edit")
        page.get_by_label("Edited message").fill(text)
        press(page, how)
        expect(page.locator("article.user").last).to_contain_text(text)
        let_reply(page)
    asked = {s.name: [m["content"] for m in store.session(s.name).messages[::2]] for s in store.sessions()}
    assert asked == {"One": ["One", "Two"], "One (2)": ["One", "Four"]}
    press(page, "Rename")
    page.keyboard.type("..")
    page.keyboard.press("Enter")
    expect(page.locator("#title")).to_have_text("..")
    press(page, "Delete")
    press(page, "Erase")
    expect(page.get_by_role("link")).to_have_text(["One"])


def test_html_stays_text_and_markdown_is_drawn(page, server, store):
    marked = "# Head\n**a** *b* `c` snake_case_name\n\n1. one\n   - inner\n2. two\n\n"
    marked += "```html\n<i>\n```\n|x|y|\n|-|-|\n|1|2|\n\n"
    links = (
        "[bad](javascript:alert(1)) ![picture](https://example.com/a.png) " + "*a " * 500 + "\n" + ">" * 500
    )
    transcript(store, HTML, HTML, f"<think>{HTML}</think>{marked}{HTML} {links}")
    page.goto(server.url)
    page.get_by_role("link", name="<img").click()
    reply = page.locator("article.assistant")
    for selector, text in {
        "h2": "Head",
        "strong": "a",
        "em": "b",
        "ol ul li": "inner",
        "pre": "<i>",
        "td:last-child": "2",
        "a": "picture",
    }.items():
        expect(reply.locator(selector)).to_have_text(text)
    send(page, HTML)
    expect(page.locator("article.user .body")).to_have_text([HTML, HTML])
    expect(page.locator("body :is(img, script, b)")).to_have_count(0)
    assert page.title() == "sessionstore"


def test_on_a_phone_in_the_dark_a_long_prefill_shows_progress(page, server, store):
    transcript(store, "earlier", "w" * 300, "```\n" + "wide " * 50 + "\n```")
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(server.url)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    press(page, "Conversations")
    page.get_by_role("link", name="earlier").click()
    expect(page.locator("pre")).to_be_visible()
    assert page.evaluate("[document.documentElement, messages].every((box) => box.scrollWidth <= 360)")
    page.get_by_label("Message", exact=True).fill("river " * 4000)
    press(page, "Send")
    expect(page.get_by_text("Reading the prompt")).to_be_visible()
    press(page, "Stop")
    expect(page.get_by_label("Message", exact=True)).to_have_value("river " * 4000)


def test_older_conversations_come_a_page_at_a_time_and_can_be_linked(page, server, store):
    for number in range(60):
        transcript(store, f"chat {number}", "Hi", f"Reply {number}")
    page.goto(f"{server.url}/#chat%201")
    expect(page.locator("article.assistant")).to_contain_text("Reply 1")
    expect(page.get_by_role("link")).to_have_count(50)
    press(page, "Show older")
    expect(page.get_by_role("link")).to_have_count(60)
    expect(page.get_by_role("button", name="Show older")).to_be_hidden()
    press(page, "New conversation")
    page.reload()
    send(page, "chat 0")
    assert len(store.session("chat 0").messages) == len(store.session("chat 0 (2)").messages) == 2
