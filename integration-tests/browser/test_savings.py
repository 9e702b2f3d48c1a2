"""The savings view."""

import json
import re
import subprocess
from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect

from audits import assert_fits_phones
from harness import PATIENCE_SECONDS, Cluster, weir_binary

MARKUP = "<img src=x onerror=alert(1)>"
CORE_TIME = re.compile(r"^[\d.]+ core-seconds$")
STATIC, ADVICE = "Against static limits", "If the advice had been followed"
REFRESH_MS = 60_000


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def cells(page, card, row):
    return region(page, card).get_by_role("row", name=row).get_by_role("cell")


def asks_for(**request):
    def matches(sent):
        url = urlsplit(sent.url)
        is_savings = url.path.endswith("/GetSavings")
        return is_savings and json.loads(parse_qs(url.query)["request"][0]) == request

    return matches


def usage(cpu, wan=0, usd=0, on_time=1000):
    return {"cpuReservedCoreSeconds": cpu, "wanBytes": wan, "usd": usd, "onTimeSeconds": on_time}


def savings(name, actual, baseline):
    measured = {"seconds": 1000, "cpuUsedCoreSeconds": 10}
    return {"pipeline": name, "actual": actual, "baseline": baseline, **measured}


def answer_with(page, total, pipelines):
    """Stands in for the figures that a real cluster would need days and a fleet to reach."""
    report = {"since": "2025-01-01T00:00:00Z", "total": total, "pipelines": pipelines}
    page.route("**/api/GetSavings?*", lambda route: route.fulfill(json=report))


def test_the_keyboard_reaches_each_view_and_period(page, cluster):
    page.goto(f"{cluster.dashboard}#pipeline=alarms")
    views = page.get_by_role("navigation", name="Views")
    expect(page.locator(".operator")).to_have_count(3)
    with page.expect_request(asks_for(pipeline="alarms", sinceSeconds=86_400)):
        views.get_by_role("link", name="Savings").press("Enter")

    expect(page).to_have_url(re.compile("#view=savings&pipeline=alarms$"))
    expect(region(page, STATIC).get_by_role("columnheader")).to_have_text(
        ["Measured", "Static (modelled)", "Weir took"]
    )
    expect(cells(page, STATIC, "CPU")).to_have_text(
        [CORE_TIME, CORE_TIME, re.compile("less|more|the same")]
    )
    expect(cells(page, STATIC, "Money")).to_have_text(["no declared price applies"])
    expect(region(page, ADVICE)).to_be_hidden()
    expect(page.locator("#map")).to_be_hidden()

    week = page.get_by_role("button", name="7 days")
    with page.expect_request(asks_for(pipeline="alarms", sinceSeconds=7 * 86_400)):
        week.press("Enter")
    expect(week).to_have_attribute("aria-pressed", "true")
    expect(week).to_be_focused()

    page.get_by_role("link", name="All pipelines").press("Enter")
    expect(page).to_have_url(re.compile("#view=savings&since=7d$"))
    page.reload()
    expect(week).to_have_attribute("aria-pressed", "true")
    region(page, "By pipeline").get_by_role("link", name="alarms").press("Enter")
    expect(page).to_have_url(re.compile("#view=savings&pipeline=alarms&since=7d$"))

    views.get_by_role("link", name="Status").press("Enter")
    expect(page.locator("#tuner .line.mean")).to_be_visible()
    expect(page.locator("#savings")).to_be_hidden()


def test_the_picker_stays_in_the_view(page, cluster):
    page.goto(f"{cluster.dashboard}#view=savings&since=1h")
    page.get_by_role("button", name="Pipeline all").click()
    page.get_by_role("option", name="alarms").click()
    expect(page).to_have_url(re.compile("#view=savings&pipeline=alarms&since=1h$"))


def test_advice_shows_what_acting_would_save_as_the_command_does(page, cluster, traffic):
    traffic.may_fail = True
    cluster.apply_misplaced()
    page.goto(f"{cluster.dashboard}#pipeline=advised")
    expect(page.locator(".entry.is-move", has_text="Advised").first).to_be_visible()
    # The advice must stand for some intervals to save anything.
    for _ in range(3):
        page.wait_for_event("response", lambda response: "GetHistory" in response.url)
    # A deleted pipeline's figures stay, and no longer change.
    cluster.run("delete", "advised")

    page.goto(f"{cluster.dashboard}#view=savings&pipeline=advised")
    expect(region(page, ADVICE).get_by_role("columnheader")).to_have_text(
        ["Measured", "Advised (modelled)", "Acting would take"]
    )
    expect(cells(page, ADVICE, "WAN").last).to_have_text(re.compile(r"B less \(\d+%\)"))

    command = [weir_binary(), "savings", "advised", "--server", cluster.server]
    printed = subprocess.check_output(command, text=True, timeout=PATIENCE_SECONDS)
    [line] = [line for line in printed.splitlines() if "CPU reserved" in line]
    page.reload()
    columns = re.split(r"\s{2,}", line.strip())[1:]
    expect(cells(page, STATIC, "CPU")).to_have_text(columns[:3])
    expect(cells(page, ADVICE, "CPU")).to_have_text([columns[0], *columns[3:]])


def test_a_loss_reads_as_more(page, cluster):
    loss = savings("alarms", usage(10_800, 3e9, 2.5, 900), usage(7200, 0, 10, 950))
    answer_with(page, loss, [loss])
    page.goto(f"{cluster.dashboard}#view=savings&pipeline=alarms")

    for row, expected in {
        "CPU": ["3.00 core-hours", "2.00 core-hours", "1.00 core-hours more (50%)"],
        "WAN": ["3 GB", "0 B", "3 GB more"],
        "Money": ["$2.50", "$10.00", "$7.50 less (75%)"],
        "objective": ["90.0%", "95.0%", "-5.0 points"],
    }.items():
        expect(cells(page, STATIC, row)).to_have_text(expected)


def test_a_long_list_is_sorted_bounded_and_fits_a_phone(page, cluster):
    page.set_viewport_size({"width": 360, "height": 740})
    reserved = {f"p{n}": n for n in range(30)} | {MARKUP: 50, "v": 20, "v@a": 20, "v@b": 20}
    pipelines = [savings(name, usage(cpu), usage(100)) for name, cpu in reserved.items()]
    answer_with(page, savings("", usage(545), usage(3400)), pipelines)
    page.goto(f"{cluster.dashboard}#view=savings")

    listed = region(page, "By pipeline")
    expect(listed.get_by_role("link")).to_have_text(
        ["v", MARKUP, *(f"p{n}" for n in range(29, 11, -1))]
    )
    expect(listed.get_by_role("cell").first).to_have_text(
        "60.0 core-seconds 240.0 core-seconds less (80%)"
    )
    expect(listed).to_contain_text("These 20 of 32")
    expect(page.locator("#savings")).not_to_contain_text("$")
    expect(page.locator("img[src=x], [onerror]")).to_have_count(0)
    assert_fits_phones(page)


def test_a_pipeline_with_instances_lists_them(page, cluster):
    parts = [savings(name, usage(cpu), usage(9)) for name, cpu in (("v", 1), ("v@lyon", 2))]
    answer_with(page, savings("", usage(3), usage(18)), parts)
    page.goto(f"{cluster.dashboard}#view=savings&pipeline=v")

    listed = region(page, "By instance")
    expect(listed.get_by_role("rowheader")).to_have_text(["lyon", "fleet-wide part"])
    listed.get_by_role("link").click()
    expect(page).to_have_url(re.compile("#view=savings&pipeline=v@lyon$"))


def test_a_failure_is_told_and_keeps_the_last_figures(page, cluster, traffic):
    traffic.may_fail = True
    view = page.locator("#savings")

    def fail():
        refusal = {"code": "Internal", "message": "the store failed"}
        page.route("**/api/GetSavings?*", lambda route: route.fulfill(status=500, json=refusal))

    page.clock.install()
    fail()
    page.goto(f"{cluster.dashboard}#view=savings")
    expect(view).to_contain_text("This could not be loaded: the store failed.")

    page.unroute_all()
    page.clock.fast_forward(REFRESH_MS)
    expect(region(page, STATIC)).to_be_visible()

    fail()
    page.clock.fast_forward(REFRESH_MS)
    expect(view.locator(".notice")).to_contain_text("Not up to date the store failed.")
    expect(region(page, STATIC)).to_be_visible()


def test_an_unknown_pipeline_and_an_empty_cluster_say_so(page, traffic, tmp_path):
    traffic.may_fail = True
    cluster = Cluster(tmp_path)
    try:
        page.goto(f"{cluster.dashboard}#view=savings&since=never")
        expect(page.locator("#savings")).to_contain_text("Nothing has been measured since")
        expect(page.get_by_role("button", pressed=True)).to_have_text("24 hours")

        page.goto(f"{cluster.dashboard}#view=savings&pipeline=ghost")
        expect(page.locator("#savings")).to_contain_text("No pipeline is called ghost")
    finally:
        cluster.stop()
