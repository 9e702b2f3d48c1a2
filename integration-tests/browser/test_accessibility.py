"""Every view on a phone, in light and dark, and with only a keyboard."""

import re

import pytest
from playwright.sync_api import expect

from audits import assert_fits_phones, assert_readable_badges
from shops import counts, halt_fridges, send, start_fridges

# Names may be this long, and need have nowhere to break.
FRIDGES = "temperatures_of_all_fridges_and_freezers_in_the_north"
COUNTS = "openings_of_the_doors_of_each_fridge_since_this_morning"
COUNTER = "count_of_the_openings_of_each_door"


@pytest.fixture(scope="module")
def troubled(shops):
    """It has a halted rollout, rejections, a move, and revisions with long values."""
    start_fridges(shops, FRIDGES)
    halt_fridges(shops, FRIDGES)
    pipeline = counts(shops, COUNTS)
    pipeline["operators"][1]["name"] = pipeline["streams"][0]["to"] = COUNTER
    pipeline["streams"][1]["from"] = COUNTER
    pipeline["operators"][2]["config"]["expression"] = "true"
    pipeline["placement"] = {COUNTER: "lyon-1"}
    shops.apply(pipeline)
    pipeline["operators"][-1]["config"]["path"] = f"{COUNTS}_again.jsonl"
    shops.apply(pipeline)
    shops.run("migrate", f"{COUNTS}/{COUNTER}", "--to", "lille-1")
    send(shops, FRIDGES, "lyon", {"temperature": 9})
    return shops


def tour(page, dashboard):
    """Stops at each view and panel once it is drawn, and says whether it has badges."""

    def visit(address, *selectors):
        page.goto(f"{dashboard}#{address}")
        for selector in selectors:
            expect(page.locator(selector).first).to_be_visible()

    visit(f"pipeline={FRIDGES}", "#rollout .notice.bad", "#attention li", ".change", ".cell")
    yield True
    page.get_by_role("button", name="Pipeline").click()
    page.get_by_role("combobox").fill("@")
    expect(page.get_by_role("option")).to_have_count(2)
    yield True
    page.keyboard.press("Escape")

    visit(f"pipeline={FRIDGES}@lyon", ".notice .command", ".operator.is-far", "#cpu .plot")
    yield True
    visit(f"pipeline={FRIDGES}&part=fleet-wide", "h2:has-text('fleet-wide part')", ".operator")
    yield True
    visit(f"pipeline={COUNTS}", ".last-move", ".move-mark", ".stage-name", "#tuner svg", ".change")
    page.locator("#latency .plot").press("End")
    expect(page.locator("#latency .readout")).to_be_visible()
    yield True

    page.locator(".last-move").click()
    expect(page.locator("#decision .command", has_text="replay")).to_be_visible()
    page.locator(".span summary").first.click()
    yield True

    visit("view=savings", "#savings .parts")
    yield False
    visit(f"view=savings&pipeline={FRIDGES}", "#savings :text('By instance')")
    yield False


def test_on_a_phone_nothing_is_cut_off_and_all_can_be_tapped(page, troubled):
    page.set_viewport_size({"width": 360, "height": 740})
    for _ in tour(page, troubled.dashboard):
        assert_fits_phones(page)


def test_a_phone_lists_what_the_map_would_draw(page, troubled):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{troubled.dashboard}#pipeline={COUNTS}")
    expect(page.locator("[data-site=lille] .operator")).to_have_text(
        f"{COUNTER} running-count held"
    )
    streams = page.get_by_role("list", name="Streams").get_by_role("listitem")
    expect(streams).to_have_count(3)
    expect(streams.first).to_have_text(re.compile(rf"^in → {COUNTER}WAN[\d.]+/s$"))


def test_badges_are_readable_in_light_and_dark(page, troubled):
    for has_badges in tour(page, troubled.dashboard):
        if has_badges:
            assert_readable_badges(page)


def test_badges_stay_readable_while_the_page_is_out_of_date(page, troubled, traffic):
    traffic.may_fail = True
    page.goto(f"{troubled.dashboard}#pipeline={FRIDGES}")
    expect(page.locator("#rollout .badge")).to_be_visible()
    page.route("**/api/*", lambda route: route.abort())
    expect(page.locator("body.is-stale")).to_be_visible()
    assert_readable_badges(page)


@pytest.mark.parametrize("card", ["#instances", "#attention"])
def test_the_focus_goes_on_from_the_heading_of_a_site_that_is_opened(page, troubled, card):
    page.goto(f"{troubled.dashboard}#pipeline={FRIDGES}")
    # A site that changes its state changes its place, so this waits for the last one.
    expect(page.locator("#attention li", has_text="lyon")).to_contain_text("rejected")
    page.locator(card).get_by_role("link", name="lyon", exact=True).press("Enter")

    heading = page.locator("#summary h2")
    expect(heading).to_have_text(f"{FRIDGES}@lyon")
    expect(heading).to_be_focused()

    page.keyboard.press("Tab")
    expect(heading.get_by_role("link")).to_be_focused()
    page.keyboard.press("Enter")
    expect(heading).to_have_text(FRIDGES)
    expect(heading).to_be_focused()
