"""A name belongs to one person: the served page in Chromium."""

from playwright.sync_api import expect

from pipeline import annotate, rule_preferences
from tests.preferences.examples import item
from tests.preferences.visitors import judgments


def test_a_second_anna_needs_another_name_and_gets_other_items(site, offer, visit):
    first = offer(item("mine"), item("yours"))
    second = visit(site.link, color_scheme="dark")
    second.type_name(" anna")
    second.is_told("That name is in use")
    second.sign_in("Anna B").sees("yours")
    expect(second.page.locator(".align")).to_have_css("background-color", "rgb(20, 22, 27)")
    for visitor in (second, first):
        visitor.rank("a")
        visitor.is_done()
    assert [judgments(site.store, name)[0].annotator for name in ("mine", "yours")] == ["Anna", "Anna B"]
    assert first.page.url == site.link  # so that passing on the address gives away nobody's name


def test_a_name_returns_to_its_own_browser_or_with_its_own_link(offer):
    visitor = offer(item("q"))
    link = visitor.own_link()
    visitor.button("name").click()
    visitor.sign_in("Anna").sees("q")
    assert visitor.own_link() == link
    visitor.button("sign-out").click()
    visitor.type_name("Anna")
    visitor.is_told("That name is in use")
    visitor.page.get_by_label("Paste your own link").fill(link)
    visitor.press("Enter")
    visitor.sees("q")


def test_a_revoked_link_ends_at_once_and_a_new_one_finds_the_draft(site, offer):
    visitor = offer(item("q"))
    visitor.write("mine")
    annotate(store=site.store.name, revoke="anna")
    visitor.rank("b")
    visitor.is_told("This link has been revoked")
    visitor.page.reload()
    visitor.type_name("Anna")
    visitor.is_told("That name is in use")
    assert judgments(site.store, "q") == []
    visitor.page.goto(
        annotate(store=site.store.name, invite="ANNA", serve=False, url=site.url).to_json()["people"]["Anna"]
    )
    visitor.sees("q")
    visitor.has_draft("b", "mine")


def test_a_name_is_text(site, visit):
    name = '<img src=x onerror="window.ran=1">'
    visitor = visit(site.link).sign_in(name)
    visitor.is_done()
    assert visitor.page.locator("img").count() == 0


def test_someone_whom_the_lead_excludes_is_not_told_that_the_work_is_done(site, offer):
    visitor = offer(item("q"), item("r"))
    rule_preferences(store=site.store.name, exclude="Anna")
    visitor.rank("a")
    expect(visitor.page.locator(".notice")).to_contain_text("The lead has paused your work.")
