"""What a person does who knows only the README."""

import re

from playwright.sync_api import expect

from audits import assert_fits_phones
from harness import Demo

VERDICT = re.compile("Helped|No clear change|Made it worse|Effect unclear")


def test_a_migration_of_the_demo_says_why_what_it_cost_and_whether_it_helped(
    page, traffic, tmp_path
):
    demo = Demo(tmp_path, "40s")
    try:
        page.goto(demo.dashboard)
        timeline = page.get_by_role("navigation", name="Decisions")
        timeline.get_by_role("link", name=re.compile("^Moved .* to edge-")).last.click()

        panel = page.get_by_role("complementary", name="Decision")
        expect(panel.get_by_role("heading", level=2)).to_contain_text("from cloud-1 to edge-")
        expect(panel.get_by_role("region", name="Why")).to_contain_text("WAN")
        expect(panel.get_by_role("region", name="cost")).to_contain_text(re.compile(r"\d m?s"))

        # The verdict arrives some intervals after the move, in the panel that is already open.
        # On a busy machine it may be any of them.
        expect(panel.locator(".badges")).to_contain_text(VERDICT)
        expect(panel.get_by_role("region", name="help")).not_to_contain_text("being measured")
        wan = panel.get_by_role("row", name="WAN").get_by_role("cell")
        expect(wan).to_have_text([re.compile("B/s")] * 3)

        transfer = panel.locator(".span", has_text="migration.transfer").first
        expect(transfer.locator(".bar")).to_be_visible()
        on_agent = panel.locator(".span", has_text="agent.restore").first
        on_agent.locator("summary").click()
        expect(on_agent.get_by_text("span id")).to_be_visible()
        expect(panel.locator(".references")).to_contain_text(re.compile(r"weir replay \d+"))
        expect(panel.locator(".references")).to_contain_text(re.compile("[0-9a-f]{32}"))

        headline = panel.get_by_role("heading", level=2).inner_text()
        page.reload()
        expect(panel.get_by_role("heading", level=2)).to_have_text(headline)
        assert_fits_phones(page)
        assert traffic.unexpected_errors() == []
    finally:
        # The page goes on polling.
        traffic.may_fail = True
        demo.stop()
