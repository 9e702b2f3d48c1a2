"""The dashboard of a pipeline with hundreds of instances, on simulated agents."""

import json
import re
import time
from contextlib import ExitStack
from itertools import pairwise
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from audits import assert_fits_phones
from harness import PATIENCE_SECONDS
from swarm import SimulatedFleet

MARKUP = "<marquee>plc</marquee>"
# A rollout goes by name, so it starts with these. Each has a swarm of its own, to be switched off.
FIRST = ["aarhus", "akron"]
# Its gateway is too small, it has no gateway, and its `reader` label fits no gateway.
SLOW, EMPTY, MISLABELLED = "turin", "porto", "reno"
CONNECTED = ["lyon", SLOW, MISLABELLED, *(f"plant-{number:03}" for number in range(294))]
SITES = [*FIRST, *CONNECTED, EMPTY]
DEPLOYED = len(SITES) - len([EMPTY, MISLABELLED])
CLOUD = {"name": "cloud-1", "site": "frankfurt", "cores": 8}


def fleet_with(gateways, *other_nodes):
    def factory(name):
        reader = MARKUP if name == MISLABELLED else "plc"
        return {"name": name, "kind": "edge", "labels": {"kind": "factory", "reader": reader}}

    def gateway(site):
        cores = 0.05 if site == SLOW else 2
        return {"name": f"{site}-gw", "site": site, "cores": cores, "labels": {"role": "plc"}}

    return {
        "sites": [{"name": "frankfurt", "kind": "cloud"}, *map(factory, SITES)],
        "nodes": [*map(gateway, gateways), *other_nodes],
    }


def vibration(path="readings.jsonl"):
    """A rollout of it stays at its first instance for as long as that is online."""
    here = {"pin": {"role": "${labels.reader}"}}
    central = {"allow": "frankfurt", "fleet_wide": True}
    operators = [
        ("sensors", "file-source", here, {"path": path, "follow": True}),
        ("shaking", "filter", here, {"expression": "g > 4"}),
        ("tally", "running-count", central, {"key": "machine"}),
        ("report", "file-sink", central, {"path": "alarms.jsonl"}),
    ]
    names = [name for name, *_ in operators]
    return {
        "name": "vibration",
        "for_each": {"kind": "factory"},
        # A model for each instance would keep a debug build busy.
        "tuner": "static",
        "slo": {"p95": "300ms"},
        "rollout": {"batch": 1, "soak": "10min"},
        "operators": [
            {"name": name, "kind": kind, "config": config, **place}
            for name, kind, place, config in operators
        ],
        "streams": [{"from": a, "to": b} for a, b in pairwise(names)],
    }


def await_true(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def start(directory, stack):
    fleet = SimulatedFleet(directory, stack)
    fleet.apply(fleet_with([*FIRST, *CONNECTED], CLOUD))
    fleet.connect("most", fleet_with(CONNECTED, CLOUD))
    swarms = [fleet.connect(site, fleet_with([site])) for site in FIRST]
    await_true(lambda: all(n["state"] == "ready" for n in fleet.run("node", "list")["nodes"]))
    fleet.apply(vibration())
    await_true(lambda: fleet.run("status")["rollouts"][0]["state"] != "progressing")
    return fleet, swarms


@pytest.fixture(scope="module")
def factories(tmp_path_factory):
    with ExitStack() as stack:
        yield start(tmp_path_factory.mktemp("fleet"), stack)


@pytest.fixture
def fleet(factories):
    return factories[0]


def group(page, state):
    return page.locator("#instances").get_by_role("group", name=state, exact=True)


def trouble(page, site):
    return page.locator("#attention li").filter(has=page.get_by_role("link", name=site))


def status_requests(traffic):
    urls = [urlsplit(url) for _, url in traffic.requests]
    queries = {url.query for url in urls if url.path == "/api/GetStatus"}
    return sorted((json.loads(parse_qs(query)["request"][0]) for query in queries), key=len)


def test_a_pipeline_shows_its_instances_and_why_some_need_attention(page, fleet, traffic):
    page.goto(fleet.dashboard)
    expect(page).to_have_url(re.compile("#pipeline=vibration$"))
    expect(page.locator("#fleet")).to_contain_text(f"of {len(SITES)} instances in trouble")
    expect(page.locator("#rollout")).to_contain_text(
        f"Revision 1 is rolled out to {DEPLOYED} of {len(SITES)} instances"
    )
    expect(page.locator(".cell")).to_have_count(len(SITES))
    expect(page.locator(".cell").last).to_be_in_viewport()

    expect(trouble(page, EMPTY)).to_contain_text(f"Waitingno node at {EMPTY} is connected")
    expect(trouble(page, SLOW)).to_contain_text(re.compile("Late.*objective of 300 ms|Stuck."))
    expect(trouble(page, MISLABELLED)).to_contain_text(MARKUP)
    expect(page.locator("marquee")).to_have_count(0)
    assert status_requests(traffic) == [{"brief": True}]

    assert_fits_phones(page)
    on_time = group(page, "On time")
    expect(on_time.get_by_role("link")).to_have_count(12)
    on_time.get_by_role("button", name="Show all").click()
    expect(on_time.get_by_role("link", name=CONNECTED[-1])).to_have_text(CONNECTED[-1])

    page.get_by_role("searchbox").fill("plant-29")
    expect(group(page, "On time").get_by_role("link")).to_have_text(CONNECTED[-4:])
    for key in ("Tab", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#summary h2")).to_have_text("vibration@plant-291")
    expect(page.locator("#summary h2")).to_be_focused()


def test_the_picker_folds_instances_until_a_site_is_asked_for(page, fleet):
    page.goto(fleet.dashboard)
    page.get_by_role("button", name="Pipeline").click()
    expect(page.get_by_role("option")).to_have_text([re.compile(f"vibration{len(SITES)} inst")])

    page.get_by_role("combobox").fill(EMPTY)
    expect(page.get_by_role("option")).to_have_text([re.compile(f"vibration@{EMPTY}.*Waiting")])
    page.keyboard.press("Enter")

    expect(page.locator("#summary .title")).to_contain_text("not deployed yet")
    expect(page.locator(".notice")).to_contain_text(f"no node at {EMPTY} is connected")
    expect(page.locator("#map")).to_contain_text(f"No node has joined at {EMPTY} yet")


def test_maps_show_only_what_is_near_and_where_streams_cross(page, fleet, traffic):
    page.goto(f"{fleet.dashboard}#pipeline=vibration@lyon")
    expect(page.locator(".site-name")).to_have_text(["lyon", "frankfurt"])
    expect(page.locator(".operator .name")).to_have_text(["sensors", "shaking", "tally"])
    expect(page.locator(".stream.wan")).to_have_attribute("data-to", "tally")
    expect(page.locator(".pill")).to_have_text(re.compile(r"WAN · [\d.]+/s"))

    page.locator(".operator[data-operator=tally]").click()
    expect(page.locator("#summary h2")).to_have_text("vibration · fleet-wide part")
    expect(page.locator(".site-name")).to_have_text([f"{DEPLOYED} sites", "frankfurt"])
    expect(page.locator(".stream")).to_have_count(2)
    expect(page.locator("#cpu [data-node=cloud-1]")).to_contain_text(re.compile(r"\d+m of \d+m"))

    page.locator("#summary h2").get_by_role("link", name="vibration").click()
    expect(page.locator(".cell")).to_have_count(len(SITES))
    expect(page.locator("#map")).to_be_hidden()
    assert status_requests(traffic) == [
        {"brief": True},
        {"pipeline": "vibration@lyon", "nearby": True},
    ]


def test_an_instances_decision_opens_beside_its_pipeline(page, fleet):
    page.goto(f"{fleet.dashboard}#pipeline=vibration")
    page.get_by_role("button", name="All", exact=True).click()
    page.locator(".entry", has_text="plant-").first.press("Enter")

    subject = page.locator("#decision").get_by_role("link", name="vibration@plant-")
    name = subject.inner_text()
    expect(page.locator("#rollout")).to_be_visible()
    subject.click()
    expect(page.locator("#summary h2")).to_have_text(name)


def test_a_site_that_can_have_no_instance_is_shown_as_failed(page, fleet):
    fleet.apply({**vibration(), "name": "pilot", "for_each": {"site": "oslo"}})
    page.goto(f"{fleet.dashboard}#pipeline=pilot")
    expect(page.locator("#instances")).to_contain_text("No site has the labels")

    # The analyzer has not been told of this site, so it has no labels.
    newcomer = {"name": "oslo-gw", "site": "oslo"}
    fleet.connect("oslo", {"sites": [{"name": "oslo", "kind": "edge"}], "nodes": [newcomer]})

    expect(trouble(page, "oslo")).to_contain_text(re.compile("Failed.*oslo has no label reader"))
    expect(page.locator("#rollout .badge")).to_have_text("Incomplete")


# It comes last, since the fleet does not recover from it.
def test_a_rollout_is_followed_to_its_halt_and_a_node_to_its_removal(page, factories):
    fleet, swarms = factories
    page.goto(f"{fleet.dashboard}#pipeline=vibration")
    fleet.apply(vibration(path="elsewhere.jsonl"))
    expect(page.locator("#rollout .badge")).to_have_text("Rolling out")
    expect(group(page, "Queued")).to_be_visible()

    # More instances than a batch go silent with the new revision, which halts it.
    for site, swarm in zip(FIRST, swarms, strict=True):
        updating = group(page, "Updating").get_by_role("link", name=site)
        expect(updating).to_have_attribute("title", re.compile("revision 2"))
        swarm.stop()
        expect(trouble(page, site)).to_contain_text(f"Offline{site}-gw is disconnected")

    expect(page.locator("#rollout .notice")).to_contain_text("2 instances went offline")
    expect(page.locator(".revision")).to_have_text(
        [re.compile("^2Halted.*2 instances$"), re.compile(f"^1Good.*{DEPLOYED - 2} instances$")]
    )
    expect(trouble(page, EMPTY)).to_contain_text("Waiting")
    expect(group(page, "Held").get_by_role("link", name="lyon", exact=True)).to_be_visible()

    fleet.run("node", "remove", f"{FIRST[0]}-gw")
    trouble(page, FIRST[0]).get_by_role("link").click()
    expect(page.locator(f".lane[data-node={FIRST[0]}-gw]")).to_contain_text("removed")
    expect(page.locator("#fleet")).to_contain_text("1 removed")
