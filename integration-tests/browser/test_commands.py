"""The commands that the page suggests, taken from it and run as they stand."""

import os
import re
import shlex
import subprocess

from playwright.sync_api import expect

from harness import PATIENCE_SECONDS, amend, weir_binary
from shops import counts, fridges, halt_fridges, send, start_fridges


def suggested(part):
    """The commands in a part of the page, and in its tooltips."""
    tooltips = part.locator("title").all_text_contents() + part.locator("[title]").evaluate_all(
        "all => all.map(element => element.title)"
    )
    quoted = re.findall(r"`([^`]+)`", "\n".join(tooltips))
    found = quoted + part.locator("code").all_text_contents()
    return sorted({text for text in found if text.startswith("weir ")})


def run_suggested(part, *verbs):
    """Runs them all, with nothing in the environment that says where the analyzer is."""
    commands = [shlex.split(command)[1:] for command in suggested(part)]
    assert [command[0] for command in commands] == list(verbs), commands
    environment = {key: text for key, text in os.environ.items() if not key.startswith("WEIR_")}
    for command in commands:
        # Without an address it would call whatever listens on the usual port.
        assert "--server" in command or "--help" in command, command
        subprocess.run(
            [weir_binary(), *command], env=environment, check=True, timeout=PATIENCE_SECONDS
        )


def test_the_command_for_a_first_pipeline(amended_page, shops):
    page = amended_page
    amend(page, "GetStatus", lambda answer: answer.update(pipelines=[], rollouts=[]))
    page.goto(shops.dashboard)
    expect(page.locator("#summary")).to_contain_text("No pipelines yet")
    run_suggested(page.locator("body"), "apply")


def test_the_commands_for_a_halted_rollout(page, shops):
    start_fridges(shops, "halting")
    page.goto(f"{shops.dashboard}#pipeline=halting")
    expect(page.locator(".revision")).to_contain_text("Good")
    halt_fridges(shops, "halting")
    expect(page.locator("#rollout .notice", has_text="Halted")).to_contain_text("--retry")

    # Without a good revision there is nothing to go back to.
    amend(page, "GetRollout", lambda answer: answer["revisions"].pop(0))
    expect(page.locator(".revision")).to_have_count(1)
    assert suggested(page.locator("body")) == []
    page.unroute_all(behavior="wait")
    expect(page.locator(".revision")).to_have_count(2)

    run_suggested(page.locator("body"), "rollback")

    expect(page.locator(".revision").first).to_contain_text("restores 1")


def test_the_commands_for_an_operator_that_was_moved_by_hand(page, shops):
    pipeline = {**fridges("moved"), "pause_budget": "0s"}
    pipeline["operators"][1].pop("pin")
    for shop in ("lille", "lyon"):
        send(shops, "moved", shop, {"t": 9, "kwh": 2})
    shops.apply(pipeline)
    page.goto(f"{shops.dashboard}#pipeline=moved@lyon")
    tag = page.locator(".operator[data-operator=warm] .tag")

    shops.run("migrate", "moved@lyon/warm", "--to", "lyon-1")
    expect(tag).to_have_text("held")
    run_suggested(page.locator("#map"), "release")
    expect(tag).to_have_count(0)

    shops.run("migrate", "moved@lyon/warm", "--to", "cloud-1")
    expect(tag).to_have_text("held")
    page.locator(".entry.is-move").first.click()
    expect(page.locator(".references")).to_contain_text("weir replay")
    run_suggested(page.locator("#decision"), "release", "replay")
    expect(tag).to_have_count(0)


def test_the_commands_for_advice_and_its_approval(page, cluster):
    cluster.apply_misplaced()
    page.goto(f"{cluster.dashboard}#pipeline=advised")
    page.locator(".entry.is-move", has_text="Advised").first.click()
    panel = page.locator("#decision")
    expect(panel.locator(".references")).to_contain_text("weir replay")
    advice = panel.locator("header strong").inner_text().lower()
    run_suggested(panel, "approve", "replay")

    panel.locator(".relation", has_text="Approved").get_by_role("link").click()
    expect(panel).to_contain_text(f"Carries out the advice in {advice}")
    expect(panel.locator(".references")).to_contain_text("weir replay")
    run_suggested(panel, "replay")
    urgent = page.locator(".operator[data-operator=urgent]")
    expect(urgent).to_have_attribute("data-node", re.compile("edge"))


def test_a_decision_without_inputs_is_not_offered_for_replay(page, shops):
    pipeline = counts(shops, "forgetful")
    shops.apply(pipeline)
    pipeline["operators"][1].update(kind="filter", config={"expression": "true"})
    shops.apply(pipeline, "--drop-state")
    page.goto(f"{shops.dashboard}#pipeline=forgetful")

    with page.expect_response(re.compile("withInputs")):
        page.locator(".entry", has_text="State dropped").click()
    expect(page.locator("#decision h2")).to_be_visible()
    # By the next poll the page has drawn what it learned.
    page.wait_for_event("response", lambda response: "GetStatus" in response.url)
    assert suggested(page.locator("#decision")) == []


def test_the_command_for_the_rest_of_a_long_list_of_savings(amended_page, cluster):
    page = amended_page

    def multiply(answer):
        answer["pipelines"] = [{**answer["total"], "pipeline": f"alarms@{n}"} for n in range(21)]

    amend(page, "GetSavings", multiply)
    page.goto(f"{cluster.dashboard}#view=savings&pipeline=alarms&since=7d")
    expect(page.locator("#savings")).to_contain_text("These 20 of 21")
    run_suggested(page.locator("#savings"), "savings")


def test_rejections_point_to_their_dead_letters(page, shops):
    start_fridges(shops, "rejecting")
    send(shops, "rejecting", "lyon", {"temperature": 9})
    command = f"weir dead-letters rejecting --server {shops.server}"

    page.goto(f"{shops.dashboard}#pipeline=rejecting")
    expect(page.locator("#attention .command")).to_contain_text([command])
    page.goto(f"{shops.dashboard}#pipeline=rejecting@lyon")
    expect(page.locator("#summary .command")).to_contain_text([command])


def test_a_command_names_the_analyzer_only_where_the_page_knows_its_address(page, shops):
    page.goto(shops.dashboard)
    flags = {
        "http://127.0.0.1:7700/": "",
        "http://localhost:7701/": " --server localhost:7701",
        "http://[::1]:7701/": " --server '[::1]:7701'",
        "https://weir.test:7700/": " --server weir.test:7700",
        "http://weir.test:7700/": " --server weir.test:7700 --insecure",
        "https://proxy.test/": "",
        "https://proxy.test:8443/weir/": "",
    }
    script = """async (pages) => {
        const { addressed } = await import("./commands.js");
        return pages.map((page) => addressed("weir replay 7", new URL(page)));
    }"""
    assert page.evaluate(script, list(flags)) == [f"weir replay 7{own}" for own in flags.values()]
