"""The charts over longer periods, and across a restart."""

import re
from datetime import datetime, timedelta, timezone

from playwright.sync_api import expect

from conftest import ALARMS
from harness import Cluster

DATE = re.compile(r"^\d{1,2} [A-Z][a-z]+$")
SOME_POINTS = re.compile(r"M[\d. ]+(L[\d. ]+){7}")


def choose(page, label):
    page.get_by_role("group", name="Period of the charts").get_by_role("button", name=label).click()


def time_labels(page):
    return page.locator("#latency svg > .axis text")


def first_reading(page):
    page.locator("#cpu .plot").press("Home")
    reading = page.locator("#cpu .readout")
    expect(reading).to_be_visible()
    return reading.inner_text()


def test_a_period_is_kept_in_the_address_and_asked_for_seldom(page, cluster, traffic):
    page.goto(f"{cluster.dashboard}#pipeline=alarms")
    pressed = page.locator("#chart-period [aria-pressed=true]")
    expect(pressed).to_have_text("240 intervals")
    expect(page.locator("#latency [data-priority=high]")).to_be_attached()
    expect(page.locator("#identity")).to_be_hidden()
    expect(page.locator("#summary .team")).to_have_count(0)

    choose(page, "24 hours")
    expect(page.locator("#chart-period")).to_contain_text("each 5 min")
    expect(time_labels(page).filter(has_text=DATE)).to_have_count(1)
    choose(page, "30 days")
    expect(page.locator("#chart-period")).to_contain_text("each 1 h")
    expect(time_labels(page).first).to_have_text(DATE)
    expect(time_labels(page).filter(has_not_text=DATE)).to_have_count(0)

    # The summary goes on with the last intervals.
    for _ in range(4):
        page.wait_for_event("response", lambda own: re.search(r"GetHistory(?!.*since)", own.url))
    assert len([url for _, url in traffic.requests if "2592000" in url]) == 1

    assert page.url.endswith("#pipeline=alarms&charts=30d")
    page.reload()
    expect(pressed).to_have_text("30 days")
    choose(page, "240 intervals")
    expect(time_labels(page).first).to_have_text(re.compile(r"^\d\d:\d\d:\d\d$"))
    assert page.url.endswith("#pipeline=alarms")


def test_an_hour_that_is_missing_from_a_week_is_a_gap(page, cluster):
    end = datetime.now(timezone.utc).replace(minute=0, second=0, microsecond=0)

    def point(hours_ago):
        latency = {"p95Seconds": 0.1, "objectiveSeconds": 0.5}
        return {
            "time": (end - timedelta(hours=hours_ago)).isoformat(),
            "figures": latency,
            "priorities": [{"priority": "PRIORITY_HIGH", "sink": "out", **latency}],
            "workers": [{"node": "edge-1", "limitMillicores": 100, "usedMillicores": 40}],
        }

    points = [point(hours) for hours in range(160, -1, -1) if hours != 30 and not 70 < hours < 100]
    week = {"points": points, "intervalSeconds": 3600}
    page.route(re.compile("GetHistory.*604800"), lambda route: route.fulfill(json=week))
    page.goto(f"{cluster.dashboard}#pipeline=alarms&charts=7d")

    three_runs = re.compile("^(M[^M]+){3}$")
    expect(page.locator("#latency [data-priority=high]")).to_have_attribute("d", three_runs)
    expect(page.locator("#cpu .line.used")).to_have_attribute("d", three_runs)
    assert re.match(r"\d{1,2} [A-Z][a-z]+, \d\d:\d\d\n", first_reading(page))


def test_the_charts_outlast_a_restart(page, traffic, tmp_path):
    traffic.may_fail = True
    (tmp_path / "readings.jsonl").write_text('{"level": "high"}\n')
    line = page.locator("#latency [data-priority=high]")

    cluster = Cluster(tmp_path)
    try:
        cluster.apply(ALARMS)
        page.goto(f"{cluster.dashboard}#pipeline=alarms")
        expect(line).to_have_attribute("d", SOME_POINTS)
        before = first_reading(page)
    finally:
        cluster.stop()
    # Long enough for a gap.
    page.wait_for_timeout(3000)

    cluster = Cluster(tmp_path, listen=cluster.server)
    try:
        page.reload()
        expect(line).to_have_attribute("d", re.compile(SOME_POINTS.pattern + ".*M"))
        assert first_reading(page) == before
    finally:
        cluster.stop()
