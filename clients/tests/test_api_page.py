"""What docs/api.md tells its readers to type, taken from the page itself."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
from processes import PATIENCE_SECONDS, REPOSITORY, eventually, run

PAGE = (REPOSITORY / "docs/api.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


# Each paragraph of shell that uses grpcurl is known by the comment that it starts with.
RECIPES = {
    paragraph.partition("\n")[0].removeprefix("# "): paragraph
    for block in blocks("sh")
    for paragraph in block.split("\n\n")
    if "grpcurl" in paragraph
}


@pytest.fixture
def shell(analyzer, lone_planner, lone_tuner, cluster):
    """Gives the arguments that run a recipe, with the variables that the page uses."""
    addresses = {
        "ANALYZER": analyzer.address,
        "MONITOR": cluster.addresses["monitor"],
        "PLANNER": lone_planner,
        "TUNER": lone_tuner,
    }

    def shell(title, **variables):
        environment = {**os.environ, **addresses, **variables}
        return {"args": ["bash", "-euc", RECIPES[title]], "env": environment, "text": True}

    return shell


@pytest.fixture
def answer(shell):
    def answer(title, parse=json.loads, **variables):
        return parse(subprocess.check_output(**shell(title, **variables), timeout=PATIENCE_SECONDS))

    return answer


def test_every_recipe_is_run_here():
    source = Path(__file__).read_text()
    assert [title for title in RECIPES if f'("{title}"' not in source] == []
    assert len(re.findall(r"^grpcurl -", PAGE, re.M)) == len(RECIPES)


def test_discovery(answer):
    assert "weir.v1.AnalyzerService" in answer("List the services", str.split)
    description = answer("Describe a message, with its comments", str)
    assert "page_token" in description and "// Default: 50." in description
    assert answer("Check health") == {"status": "SERVING"}


def test_status_and_measurements(answer):
    status = answer("Get the status of one pipeline")
    assert [pipeline["state"] for pipeline in status["pipelines"]] == ["PIPELINE_STATE_RUNNING"]
    assert answer("Get half a minute of measurements")["snapshot"]["windowSeconds"] == 30


def test_paging_and_explaining(answer):
    first = answer("Get a page of decisions; leave TOKEN empty for the first", TOKEN="")
    second = answer(
        "Get a page of decisions; leave TOKEN empty for the first", TOKEN=first["nextPageToken"]
    )
    [newer], [older] = first["decisions"], second["decisions"]
    assert int(newer["id"]) > int(older["id"])
    explained = answer("Explain the decision with the id ID", ID=older["id"])
    assert explained["decision"]["id"] == older["id"]
    assert explained["explanation"]["passages"]


def test_applying_following_and_deleting(answer, shell, analyzer):
    assert answer("Apply a pipeline")["result"] == "APPLY_RESULT_CREATED"
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(**shell("Follow moves until Ctrl-C"), **options) as follower:
        try:
            # It sees only moves from when it has connected, which it does not announce.
            nodes = ["edge-1", "edge-2"]

            def has_seen_a_move():
                nodes.reverse()
                analyzer.migrate_operator("tally", "count", to=nodes[0])
                return select.select([follower.stdout], [], [], 0.2)[0]

            eventually(has_seen_a_move)
            lines = takewhile(lambda line: line != "}\n", follower.stdout)
            message = json.loads("".join(lines) + "}")
        finally:
            os.killpg(follower.pid, signal.SIGTERM)
    assert message["resumeToken"] and message["decision"]["migrations"]
    assert answer("Delete a pipeline") == {}
    assert len(analyzer.get_status().pipelines) == 1


def test_an_error_with_its_details(shell):
    refused = subprocess.run(
        **shell("See the details of an error"), capture_output=True, timeout=PATIENCE_SECONDS
    )
    assert refused.returncode == 64 + 3
    assert "google.rpc.BadRequest" in refused.stderr
    assert '"field": "page_token"' in refused.stderr


def test_mutual_tls(answer, secure_analyzer, identities):
    variables = {"ANALYZER": secure_analyzer, "WEIR_TLS_DIR": str(identities / "viewer")}
    assert answer("List nodes under mutual TLS", **variables) == {}


def test_the_planner_on_its_own(answer):
    plan = answer("Plan where a filter should run")
    assert (plan["verdict"], plan["placement"]["filter"]) == ("VERDICT_FEASIBLE", "gw")
    assert [plan[when]["metrics"]["wanBytesPerS"] for when in ("before", "after")] == [2e5, 2e4]


def test_the_tuner_on_its_own(answer):
    [limit] = answer("Report one interval, and get the next limit")["limits"]
    assert 300 < limit["millicores"] < 1000
    model = answer("Ask what 350 millicores would do")["model"]
    assert model["forecasts"][0]["limitsMillicores"] == {"gw": 350}
    assert 0 < model["forecasts"][0]["chanceLate"] <= 1


def test_the_python_on_the_page(analyzer):
    [source] = blocks("python")
    output = run(sys.executable, "-c", source, env={**os.environ, "WEIR_SERVER": analyzer.address})
    assert "counts PIPELINE_STATE_RUNNING" in output
    assert "Moved `count` from edge-1 to edge-2" in output
    assert "operators[0].kind" in output
