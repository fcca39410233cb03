"""What a person does on the page."""

from playwright.sync_api import expect

from tests.support.state import GEOMETRY


def box(page):
    return page.get_by_label("Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).last


def press(page, name):
    button(page, name).click()


def visit(page, url):
    page.goto(url)
    expect(box(page)).to_be_focused()


def sign_in(page, key):
    page.get_by_label("Your key").fill(key)
    page.keyboard.press("Enter")
    expect(box(page)).to_be_focused()


def let_reply(page):
    """The reply never ends, so it is stopped once it has begun."""
    expect(page.locator("[aria-busy=true] article.assistant:last-child .body")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(button(page, "Regenerate")).to_be_visible()


def begin(page, text):
    box(page).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("article.user").last).to_contain_text(text[:30])


def send(page, text):
    begin(page, text)
    let_reply(page)


def transcript(store, name, *texts, user="default"):
    messages = [
        {"role": ("user", "assistant")[at % 2]} | (text if isinstance(text, dict) else {"content": text})
        for at, text in enumerate(texts)
    ]
    store.save(GEOMETRY, [], None, session=name, user=user, messages=messages)


def questions(store, user="default"):
    return {
        each.name: [message["content"] for message in store.session(each.name, user=user).messages[::2]]
        for each in store.sessions(user=user)
    }
