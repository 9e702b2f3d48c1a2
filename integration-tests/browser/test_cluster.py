"""The dashboard of a cluster that runs pipelines of a user's own."""

import json
import re
import time
from contextlib import suppress

from playwright.sync_api import expect

from harness import PATIENCE_SECONDS

LINE = re.compile(r"^M[\d. ]+L[\d. ]+")
MARKUP = "<img src=x onerror=alert(1)>"


def copy(name, source, sink, **settings):
    """A pipeline from one file to another."""
    return {
        "name": name,
        "operators": [
            {"name": "in", "kind": "file-source", "pin": "edge-2", "config": source},
            {"name": "out", "kind": "file-sink", "pin": "edge-2", "config": {"path": sink}},
        ],
        "streams": [{"from": "in", "to": "out"}],
        **settings,
    }


def open_alarms(page, cluster):
    page.goto(f"{cluster.dashboard}#pipeline=alarms")
    expect(page.locator(".operator")).to_have_count(3)


def move_count(page, cluster):
    """Moves `count` to another edge node, and returns the entry for that in the timeline."""
    is_on_first = (
        page.locator(".operator[data-operator=count]").get_attribute("data-node") == "edge-1"
    )
    node = "edge-2" if is_on_first else "edge-1"
    cluster.run("migrate", "alarms/count", "--to", node)
    entry = page.locator(".entry.is-move").first
    expect(entry).to_contain_text(re.compile(f"Moved .* to {node}"))
    return entry


def await_polls(page, method):
    """Returns once the page has drawn at least one more answer of that method."""
    for _ in range(2):
        page.wait_for_event("response", lambda response: method in response.url)


def await_arrival(page, operator, lane):
    """Returns once the operator has slid into the lane."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        box, bounds = operator.locator("> rect").bounding_box(), lane.bounding_box()
        if bounds["y"] < box["y"] < bounds["y"] + bounds["height"] - box["height"]:
            return
        assert time.monotonic() < deadline
        page.wait_for_timeout(100)


def test_the_charts_are_drawn_from_measurements(page, cluster):
    open_alarms(page, cluster)

    for priority in ("high", "medium", "low"):
        expect(page.locator(f"#latency [data-priority={priority}]")).to_have_attribute("d", LINE)
    expect(page.locator("#latency .objective")).to_have_text(
        ["high objective 500 ms", "medium, low objective 2 s"]
    )

    for node in ("edge-1", "cloud-1"):
        worker = page.locator(f"#cpu [data-node={node}]")
        expect(worker.locator(".line.limit")).to_have_attribute("d", LINE)
        expect(worker.locator(".line.used")).to_have_attribute("d", LINE)
        expect(worker).to_contain_text(re.compile(r"\d+m of \d+m"))

    expect(page.locator("#breakdown .stage-name strong")).to_have_text(["in", "count", "out"])
    expect(page.locator("#breakdown .stack .links")).to_be_visible()

    tuner = page.locator("#tuner")
    expect(tuner.locator(".line.mean")).to_be_visible()
    expect(tuner.locator(".area.band")).to_be_visible()
    expect(tuner.locator(".samples > *").first).to_be_visible()
    expect(tuner.locator(".rule.chosen")).to_have_text(re.compile(r"chosen \d+m"))

    page.locator("#latency .plot").press("End")
    expect(page.locator("#latency .readout")).to_contain_text(
        re.compile(r"high at out.* of 500 ms")
    )


def test_a_move_shows_on_the_map_and_in_the_charts(page, cluster):
    cluster.run("migrate", "alarms/count", "--to", "edge-1")
    open_alarms(page, cluster)
    count = page.locator(".operator[data-operator=count]")
    expect(count).to_have_attribute("data-node", "edge-1")
    expect(page.locator(".stream.wan")).to_have_attribute("data-from", "count")

    cluster.run("migrate", "alarms/count", "--to", "cloud-1")

    expect(page.locator(".ghost.trail[data-operator=count]")).to_be_attached()
    expect(count.locator(".tag")).to_have_text("held")
    expect(page.locator(".stream.wan")).to_have_attribute("data-from", "in")
    expect(page.locator(".pill")).to_have_text(re.compile(r"WAN · \d+/s"))
    await_arrival(page, count, page.locator(".lane[data-node=cloud-1]"))

    page.locator("#latency .move-mark").last.press("Enter")
    expect(page.locator("#decision h2")).to_contain_text("count from edge-1 to cloud-1")


def test_the_keyboard_is_enough_and_polling_disturbs_nothing(page, cluster):
    open_alarms(page, cluster)
    entry = move_count(page, cluster)
    entry.press("Enter")
    expect(page.locator("#decision")).to_be_focused()
    expect(page.locator("#decision .badges")).not_to_contain_text("In progress")

    span = page.locator(".span", has_text="migration.commit")
    span.locator("summary").press("Enter")
    page.locator("#decision h2").select_text()
    span.locator("summary").focus()
    selected = page.evaluate("getSelection().toString()")
    await_polls(page, "GetDecision")

    expect(span.locator("summary")).to_be_focused()
    expect(span.locator("dl")).to_be_visible()
    assert page.evaluate("getSelection().toString()") == selected != ""

    page.keyboard.press("Escape")
    expect(page.locator("#decision")).to_be_hidden()
    expect(entry).to_be_focused()


def test_older_decisions_come_a_page_at_a_time(page, cluster, traffic):
    traffic.may_fail = True
    moves = 52
    pipeline = copy("restless", {"path": "readings.jsonl", "rate": 10, "loop": True}, "r.jsonl")
    pipeline["operators"].append(
        {"name": "count", "kind": "running-count", "config": {"key": "level"}}
    )
    pipeline["streams"] = [{"from": "in", "to": "count"}, {"from": "count", "to": "out"}]
    cluster.apply({**pipeline, "placement": {"count": "edge-2"}})
    for move in range(moves):
        cluster.run("migrate", "restless/count", "--to", f"edge-{1 + move % 2}")
    cluster.run("delete", "restless")

    page.goto(f"{cluster.dashboard}#pipeline=restless")
    page.get_by_role("button", name="Moves").click()
    expect(page.locator(".entry")).to_have_count(50)
    page.get_by_role("button", name="Show older").click()
    await_polls(page, "ListDecisions")
    expect(page.locator(".entry")).to_have_count(moves)
    expect(page.get_by_role("button", name="Show older")).to_be_hidden()


def test_a_step_of_a_joint_plan_links_to_the_other_pipelines(page, cluster):
    def add_others(route):
        detail = route.fetch().json()
        assert detail["decision"]["plannedWith"] == []
        detail["decision"]["plannedWith"] = ["meters", "vibration@lyon"]
        route.fulfill(json=detail)

    page.route("**/api/GetDecision?*", add_others)
    open_alarms(page, cluster)
    move_count(page, cluster).click()
    plan = page.locator(".relation", has_text="Planned together")
    expect(plan).to_have_text("Planned together with meters, vibration@lyon.")
    expect(plan.get_by_role("link").last).to_have_attribute("href", "#pipeline=vibration@lyon")
    page.unroute_all(behavior="wait")


def test_a_strategy_without_a_curve_says_so(page, cluster):
    source = {"path": "readings.jsonl", "rate": 10, "loop": True}
    cluster.apply(copy("fixed", source, "fixed.jsonl", tuner="static"))
    open_alarms(page, cluster)

    page.get_by_role("button", name="Pipeline").click()
    page.get_by_role("combobox").fill("fix")
    expect(page.get_by_role("option")).to_have_count(1)
    page.keyboard.press("Enter")

    expect(page).to_have_url(re.compile("#pipeline=fixed$"))
    expect(page.locator("#tuner")).to_contain_text("The static strategy learns no curve")


def test_users_text_is_shown_as_text_and_trouble_comes_first(page, cluster):
    (cluster.directory / "markup.jsonl").write_text(json.dumps({"n": 1}) + "\n")
    source = {"path": "markup.jsonl", "rate": 10, "loop": True}
    cluster.apply(copy("markup", source, f"{MARKUP}.jsonl"))
    # A directory in the place of its file makes the sink fail, and name the path.
    sink = cluster.directory / f"{MARKUP}.jsonl"
    while not sink.is_dir():
        sink.unlink(missing_ok=True)
        # The sink may be quicker, and make its file again.
        with suppress(FileExistsError):
            sink.mkdir()

    page.goto(f"{cluster.dashboard}#pipeline=markup")
    expect(page.locator(".notice", has_text="Problem")).to_contain_text(MARKUP)
    expect(page.locator(".operator.has-problem title")).to_contain_text(MARKUP)
    expect(page.locator("img[src=x], [onerror]")).to_have_count(0)

    page.goto(cluster.dashboard)
    expect(page).to_have_url(re.compile("#pipeline=markup$"))


def test_links_to_what_does_not_exist_say_so(page, cluster, traffic):
    traffic.may_fail = True
    page.goto(f"{cluster.dashboard}#pipeline={MARKUP}&decision=999999")
    expect(page.locator("#summary")).to_contain_text(f"No pipeline is called {MARKUP}")
    expect(page.locator("#decision")).to_contain_text("There is no such decision")
    expect(page.locator(".lane")).to_have_count(3)
    expect(page.locator("img[src=x], [onerror]")).to_have_count(0)
