"""How messages look."""

import base64

import pytest
from playwright.sync_api import expect

from tests.browser.steps import begin, box, let_reply, press, send, transcript, visit
from tests.support import tiny_gguf
from tests.support.pictures import picture_part

HTML = "<img src=x onerror=\"document.title='taken'\"><script>document.title='taken'</script> & <b>bold</b>"
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Turin"}'}}
SMALLEST_TARGET = """() => Math.min(...[...document.querySelectorAll("button, a, summary, textarea, input")]
    .filter((each) => each.checkVisibility()).flatMap((each) => [each.offsetWidth, each.offsetHeight]))"""


def test_html_stays_text_and_markdown_is_drawn_and_copied(page, server, store):
    marked = "# Head\n**a** *b* __init__\n\n1. one\n   - inner\n\n```html\n<i>\n```\n|x|y|\n|-|-|\n|1|2|\n\n"
    marked += f"مرحبا بك!\n\n{HTML} [bad](javascript:alert(1)) ![picture](https://example.com/a.png)"
    forged = {"content": HTML, "html": HTML}
    transcript(store, HTML, forged, f"<think>{HTML}</think>{marked}")
    visit(page, server.url)
    page.get_by_role("link", name="<img").click()
    reply = page.locator("article.assistant")
    drawn = {"h1": "Head", "strong": "a", "em": "b", "ol ul li": "inner", "pre": "<i>", "td:last-child": "2"}
    for selector, text in (
        drawn | {"a": "picture", ":dir(rtl)": "مرحبا بك!", "details:not([open]) p": HTML}
    ).items():
        expect(reply.locator(selector)).to_have_text(text)
    expect(reply).to_contain_text("__init__")
    for label, text in [("Copy code", "<i>\n"), ("Copy", marked)]:
        press(page, label)
        assert page.evaluate("navigator.clipboard.readText()") == text
    send(page, HTML)
    expect(page.locator("article.user .body")).to_have_text([HTML, HTML])
    expect(page.locator("body :is(img, script, b)")).to_have_count(0)
    assert page.title() == "sessionstore"
    page.get_by_text("why?").click()
    expect(page.get_by_text("so the model read them again")).to_be_visible()


def test_on_a_phone_in_the_dark(page, server, store):
    result = {"role": "tool", "tool_call_id": "1", "content": "Sunny"}
    called = {"content": None, "tool_calls": [CALL]}
    transcript(store, "earlier", "w" * 300, called, result, "```\n" + "wide " * 50 + "\n```")
    page.set_viewport_size({"width": 360, "height": 640})
    visit(page, server.url)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    press(page, "Conversations")
    assert page.evaluate(SMALLEST_TARGET) >= 44
    page.get_by_role("link", name="earlier").click()
    for title, inside in [("Tool call: weather", "Turin"), ("Tool result", "Sunny")]:
        expect(page.get_by_text(inside)).to_be_hidden()
        page.get_by_text(title).click()
        expect(page.get_by_text(inside)).to_be_visible()
    assert page.evaluate("[document.documentElement, messages].every((box) => box.scrollWidth <= 360)")
    assert page.evaluate(SMALLEST_TARGET) >= 44


def test_the_page_stays_where_the_reader_has_scrolled(page, server, store):
    transcript(store, "long", *["A line"] * 40)
    visit(page, f"{server.url}/#long")
    begin(page, "Go on")
    expect(page.locator("article.assistant").last.locator(".body")).not_to_be_empty()
    assert page.evaluate("messages.scrollTop") > 1000
    page.evaluate("messages.scrollTop = 300")
    height = page.evaluate("messages.scrollHeight")
    while page.evaluate("messages.scrollHeight") == height:
        page.wait_for_timeout(50)
    let_reply(page)
    assert page.evaluate("messages.scrollTop") == 300


@pytest.mark.parametrize("endless", ["llama.cpp"], indirect=True)
class TestPictures:
    @pytest.fixture
    def flags(self, tmp_path):
        projector = tiny_gguf.projector(tmp_path / "projector.gguf", "gemma3")
        return ["--context", 2**17, "--llama-args", f"--mmproj {projector}"]

    def test_a_picture_is_attached_and_shown(self, page, server, store):
        visit(page, server.url)
        pixels = base64.b64decode(picture_part(1)["image_url"]["url"].partition(",")[2])
        for data in (b"no picture", pixels):
            with page.expect_file_chooser() as chooser:
                press(page, "Attach a document or a picture")
            chooser.value.set_files({"name": "a.bmp", "mimeType": "image/bmp", "buffer": data})
            expect(
                page.locator("#attached img") if data is pixels else page.get_by_text("not a picture")
            ).to_be_visible()
        box(page).focus()
        send(page, "What is it?")
        page.reload()
        picture = page.locator("article.user img")
        assert picture.evaluate("(img) => img.decode().then(() => img.naturalWidth)") == 48
        parts = store.session("What is it?").messages[0]["content"]
        assert [part["type"] for part in parts] == ["image_url", "text"]
