"""One browser, and several people."""

import pytest
from playwright.sync_api import expect

from sessionstore.store.keyring import Keyring
from tests.browser.steps import box, press, sign_in, transcript
from tests.support.state import ids, save

pytestmark = pytest.mark.parametrize("endless", ["engine"], indirect=True)  # No model replies here.

EVERYTHING = """[document.documentElement.outerHTML, location.href, JSON.stringify([localStorage, sessionStorage]),
    ...[...document.querySelectorAll("input, textarea")].map((field) => field.value)].join()"""


def test_every_tab_follows_a_sign_out_and_nothing_of_the_last_person_stays(page, server, store):
    keys = {user: Keyring(store).add(user) for user in ("ada", "bob")}
    for name in ("secret diary", "secret plans"):
        transcript(store, name, "a secret question", "a secret reply", user="ada")
    transcript(store, "shopping", "Milk", "Bread", user="bob")
    tabs, visited = [page, page.context.new_page()], []
    page.on("framenavigated", lambda frame: visited.append(frame.url))
    for tab in tabs:
        tab.goto(server.url)
    page.get_by_label("Your key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("This key is not valid.")).to_be_visible()
    sign_in(page, keys["ada"])
    for tab in tabs:
        for name in ("secret diary", "secret plans"):
            tab.get_by_role("link", name=name).click()
            expect(tab.locator("#title")).to_have_text(name)
        box(tab).fill("a secret draft")
        tab.get_by_label("Search").fill("secret")

    third = page.context.new_page()
    third.goto(server.url)
    sign_in(third, keys["ada"])
    page.reload()
    expect(box(page)).to_have_value("a secret draft")

    press(page, "Sign out")
    for tab in tabs:
        expect(tab.get_by_label("Your key")).to_be_visible()
        assert "secret" not in tab.evaluate(EVERYTHING) and keys["ada"] not in tab.evaluate(EVERYTHING)
    sign_in(tabs[1], keys["bob"])
    for tab in tabs:
        expect(tab.get_by_role("link")).to_have_text(["shopping"])
    page.go_back()
    expect(page.locator("#notice")).to_contain_text("no such conversation")
    assert "secret" not in page.evaluate(EVERYTHING) + " ".join(visited)


def test_search_and_storage_show_only_ones_own(page, server, store):
    store.quota("ada", 2**27)
    transcript(store, "trip", "🐝 I went to a Café <b>in</b> 北京", *["Nice " * 99] * 30, user="ada")
    transcript(store, "hers", "A café", user="bob")
    save(store, ids(800), "first", user="ada")
    save(store, ids(1600), "second", user="ada")
    key = Keyring(store).add("ada")
    page.goto(server.url)
    sign_in(page, key)
    page.get_by_label("Search").fill("CAFE 北京")
    expect(page.locator("mark")).to_have_text(["Café", "北京"])
    page.get_by_role("link", name="<b>in</b>").click()
    expect(page.locator("article.user").first).to_be_in_viewport()
    page.get_by_label("Search").fill('" OR *')
    expect(page.get_by_text("No conversation matches.")).to_be_visible()
    press(page, "Storage")
    expect(page.get_by_role("dialog")).to_contain_text("of your quota of 128.0 MiB")
    total, *parts = page.locator(".usage progress").evaluate_all("(bars) => bars.map((bar) => bar.value)")
    assert total == sum(parts) and len(parts) == 2
