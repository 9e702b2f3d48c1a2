"""The dashboard of a chain of shops, where things go wrong that must not look well."""

import re
from itertools import count

import pytest
from playwright.sync_api import expect

from harness import amend
from shops import SHOPS, counts, fridges, halt_fridges, send, start_fridges

MARKUP = "<img src=x onerror=alert(1)>"
NAMES = (f"pipeline-{number}" for number in count(1))


@pytest.fixture(autouse=True)
def name(shops):
    """A name for the test's pipeline. As `autouse`, it is deleted after the page has closed."""
    name = next(NAMES)
    yield name
    shops.run("delete", name)


def group(page, state):
    return page.locator("#instances").get_by_role("group", name=state, exact=True)


def trouble(page, site):
    return page.locator("#attention li").filter(has=page.get_by_role("link", name=site))


def rejections_of(operator):
    time = r"\d\d:\d\d:\d\d"
    return re.compile(f"{operator} has rejected \\d+ records.*{time}.* The commonest reason: \\S")


def test_a_shop_that_rejects_its_readings_is_in_trouble_until_that_is_mended(page, shops, name):
    start_fridges(shops, name)
    send(shops, name, "lyon", {"temperature": 9})

    page.goto(f"{shops.dashboard}#pipeline={name}")
    expect(trouble(page, "lyon")).to_contain_text(rejections_of("warm"))
    # A shop that is still watched after its first revision has failed, and any other is degraded.
    troubled = group(page, re.compile("^(Degraded|Failed)$"))
    expect(troubled.get_by_role("link")).to_have_text(["lyon"])
    expect(page.locator("#fleet")).to_contain_text("1 of 2 instances in trouble")
    expect(page.locator("#summary .title > .badge")).to_have_text("1 needs attention")

    trouble(page, "lyon").get_by_role("link").click()
    notice = page.locator("#summary .notice", has_text="Rejections")
    expect(notice).to_have_text(rejections_of("warm"))
    expect(page.locator(".operator[data-operator=warm] .tag")).to_have_text("rejects")

    for _ in range(60):
        send(shops, name, "lyon", {"t": 9, "kwh": 2})
        page.wait_for_timeout(1000)
        if notice.count() == 0:
            break
    assert notice.count() == 0


def test_rejections_in_the_fleet_wide_part_show_there_and_at_their_shop(page, shops, name):
    start_fridges(shops, name)
    send(shops, name, "lille", {"t": 9})

    page.goto(f"{shops.dashboard}#pipeline={name}")
    for part in ("fleet-wide part", "lille"):
        expect(trouble(page, part)).to_contain_text(rejections_of("costly"))

    trouble(page, "fleet-wide part").get_by_role("link").click()
    expect(page.locator("#summary .notice", has_text="Rejections")).to_have_text(
        rejections_of("costly")
    )


def test_a_few_rejections_are_never_on_time_and_their_reason_is_text(amended_page, shops, name):
    page = amended_page
    start_fridges(shops, name)

    def reject(answer):
        for status in answer.get("pipelines", []):
            if status["deployment"]["pipeline"]["name"] == f"{name}@lyon":
                status["figures"] = {"late": False}
                status["warnings"] = [f"`warm` rejects some records: {MARKUP}"]
                status["rejections"] = {
                    "operator": "warm",
                    "count": "3",
                    "share": 0.125,
                    "reason": MARKUP,
                    "lastTime": "2026-01-05T10:00:00Z",
                    "severe": False,
                }

    amend(page, "GetStatus", reject)
    page.goto(f"{shops.dashboard}#pipeline={name}")
    expect(trouble(page, "lyon")).to_contain_text(rejections_of("Rejectingwarm"))
    cell = group(page, "Rejecting").get_by_role("link", name="lyon")
    expect(cell).to_have_attribute("title", re.compile(re.escape(MARKUP)))

    cell.click()
    expect(page.locator("#summary .title .badge")).to_have_text(["Rejecting"])
    expect(page.locator("#summary .notice", has_text=MARKUP)).to_have_text([rejections_of("warm")])
    expect(page.locator(".operator[data-operator=warm] title")).to_contain_text(MARKUP)
    expect(page.locator("img[src=x], [onerror]")).to_have_count(0)


def test_a_revision_whose_fleet_wide_part_failed_is_not_rolled_out(page, shops, name):
    start_fridges(shops, name)
    page.goto(f"{shops.dashboard}#pipeline={name}")
    rollout = page.locator("#rollout")
    expect(rollout).to_contain_text("Revision 1 is rolled out to 2 of 2 instances")

    halt_fridges(shops, name)

    expect(rollout).to_contain_text("Revision 2 failed in the fleet-wide part")
    expect(rollout).not_to_contain_text("rolled out")
    expect(rollout.locator(".progress .bad")).to_be_visible()
    expect(rollout.locator(".notice", has_text=f"{name}-folder").first).to_be_visible()
    expect(page.locator(".revision").last).to_contain_text(re.compile("^1.*fleet-wide part"))


def test_a_revision_that_has_seen_no_event_says_so(amended_page, shops, name):
    page, why = amended_page, "it has seen no event, so it is still watched"
    start_fridges(shops, name)

    def watch(answer):
        for rollout in answer.get("rollouts") or [answer["rollout"]]:
            for place in rollout["instances"]:
                place.update(state="INSTANCE_STATE_CURRENT", reason=why if place["site"] else "")

    for method in ("GetRollout", "GetStatus"):
        amend(page, method, watch)
    page.goto(f"{shops.dashboard}#pipeline={name}")
    expect(page.locator("#rollout .notice")).to_have_text(f"On trial lille and 1 more: {why}")
    page.locator("#instances").get_by_role("link", name="lyon").click()
    expect(page.locator("#summary .notice", has_text="on trial")).to_contain_text(why)


def test_a_pipeline_that_is_applied_again_has_none_of_its_predecessors_moves(
    page, shops, name, traffic
):
    traffic.may_fail = True
    shops.apply(counts(shops, name))
    shops.run("migrate", f"{name}/count", "--to", "lille-1")
    page.goto(f"{shops.dashboard}#pipeline={name}")
    moves = page.get_by_role("button", name="Moves")
    moves.click()
    expect(page.locator(".last-move")).to_contain_text("to lille-1")
    old_move = page.locator(".entry.is-move").get_attribute("href")

    shops.run("delete", name)
    shops.apply(counts(shops, name))

    expect(page.locator(".entries")).to_contain_text("a deleted pipeline of this name are left out")
    expect(page.locator(".last-move, .move-mark, .entry")).to_have_count(0)
    expect(moves).to_have_text("Moves")

    shops.run("migrate", f"{name}/count", "--to", "cloud-1")
    expect(page.locator(".entry")).to_have_text([re.compile("to cloud-1")])
    page.goto(shops.dashboard + old_move)
    expect(page.locator("#decision")).to_contain_text(f"About an earlier {name}")


def test_instances_that_are_made_again_have_none_of_their_predecessors_moves(
    page, shops, name, traffic
):
    traffic.may_fail = True
    pipeline = fridges(name)
    pipeline["operators"][1].pop("pin")
    pipeline["pause_budget"] = "0s"
    for shop in SHOPS:
        send(shops, name, shop, {"t": 9, "kwh": 2})
    shops.apply(pipeline)
    for node in ("lyon-1", "cloud-1"):
        shops.run("migrate", f"{name}@lyon/warm", "--to", node)
    page.goto(f"{shops.dashboard}#pipeline={name}")
    expect(page.locator(".entry.is-move").first).to_contain_text("to cloud-1")

    shops.run("delete", name)
    shops.apply(pipeline)

    expect(page.locator(".entries")).to_contain_text("a deleted pipeline of this name are left out")
    expect(page.locator(".entry.is-move")).to_have_count(0)


def test_a_starved_pipeline_shows_the_worker_at_its_limit_and_why_it_is_late(page, shops, name):
    # The idle worker in the cloud has to stay well below it, even on a slow machine.
    limit = {"min": "40m", "max": "40m"}
    shops.apply(counts(shops, name, rate=30_000, cpu_limit=limit, slo={"p95": "500ms"}))
    page.goto(f"{shops.dashboard}#pipeline={name}")

    tile = page.locator(".tile.is-alarming", has_text="CPU")
    expect(tile).to_contain_text(re.compile(r"nearest its limit\d+mlimit 40m on lyon-1"))
    # The first is the page's own, until the analyzer has made its finding.
    reasons = re.compile("on lyon-1 is at its CPU limit|Finding: limit-too-low")
    expect(page.locator("#summary .notices")).to_contain_text(reasons)


def test_an_update_that_dropped_state_stands_out(amended_page, shops, name):
    page = amended_page
    shops.apply(counts(shops, name))
    shops.run("migrate", f"{name}/count", "--to", "lille-1")

    def drop(answer):
        for decision in answer["decisions"]:
            if decision["migrations"]:
                decision.update(trigger="TRIGGER_APPLY", migrations=[], droppedState=["count"])

    amend(page, "ListDecisions", drop)
    page.goto(f"{shops.dashboard}#pipeline={name}")
    expect(page.locator(".entry.is-alert", has_text="State dropped")).to_be_visible()
