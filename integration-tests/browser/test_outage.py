"""The dashboard of an analyzer that goes away and returns."""

from playwright.sync_api import expect

from audits import assert_fits_phones
from harness import Cluster


def test_the_page_says_that_the_analyzer_is_gone_and_recovers(page, traffic, tmp_path):
    traffic.may_fail = True
    alert = page.get_by_role("alert")

    cluster = Cluster(tmp_path)
    try:
        page.goto(cluster.dashboard)
        expect(page.locator("#summary")).to_contain_text("No pipelines yet")
        expect(page.locator("#fleet")).to_contain_text("3 nodes ready")
        expect(alert).to_be_empty()
    finally:
        cluster.stop()

    expect(alert).to_contain_text("The analyzer cannot be reached")
    expect(page.locator("#fleet")).to_have_text("Offline")
    expect(page.locator(".lane")).to_have_count(3)
    assert_fits_phones(page)

    cluster = Cluster(tmp_path, listen=cluster.server)
    try:
        expect(alert).to_be_empty()
        expect(page.locator("#fleet")).to_contain_text("3 nodes ready")
    finally:
        cluster.stop()
