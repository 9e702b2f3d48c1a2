"""The programs in examples/python and examples/go."""

import json
import re
import subprocess
import sys

import pytest
from processes import REPOSITORY, WEIR, free_address, run, service


def python_example(name, address):
    return run(sys.executable, REPOSITORY / "examples/python" / name, address)


@pytest.fixture(scope="module")
def go_example(tmp_path_factory):
    program = tmp_path_factory.mktemp("go") / "example"
    run("go", "build", "-o", program, cwd=REPOSITORY / "examples/go", timeout=None)
    return program


def test_the_planner_on_its_own(lone_planner):
    output = python_example("plan.py", lone_planner)
    offline = json.loads(run(WEIR, "plan", REPOSITORY / "examples/scenario.yaml", "--json"))
    bills = [f"{plan['metrics']['usd_per_month']:.2f}" for plan in (offline["before"], offline)]
    assert re.findall(r"\$(\S+) a month", output) == bills
    assert re.findall(r"^move (\w+) to gw-1", output, re.M) == ["clean", "average"]
    assert "\ninfeasible: " in output
    assert re.search(r"^refused: \S*placement.*did you mean `vm-1`", output, re.M)


def test_the_tuner_on_its_own(lone_tuner):
    output = python_example("tune.py", lone_tuner)
    assert "simulated" in output.splitlines()[0]
    rows = re.findall(r"^ +\d+ +\d+ +(\d+)m +\d+ ms(  late)?$", output, re.M)
    limits = [int(limit) for limit, _ in rows]
    late = [interval for interval, (_, is_late) in enumerate(rows) if is_late]
    assert len(rows) == 60
    assert 200 < limits[29] < 500 and 600 < limits[59] < 1200
    # Nothing foretells the step, and its backlog takes a while to clear.
    assert 30 in late and set(late) <= {30, 31, 32, 33}
    assert len(re.findall(r"^At \d+m, the chance", output, re.M)) >= 3


def test_following_decisions(analyzer):
    output = python_example("follow.py", analyzer.address)
    assert re.findall(r"hot is on (\w+)-", output)[-1] == "edge"
    assert re.search(r"^decision \d+: Moved `hot` from cloud-1 to edge-", output, re.M)
    assert re.search(r"^  [A-Z].*\.$", output, re.M)
    assert len(analyzer.get_status().pipelines) == 1


def test_go_pages_explains_and_reads_field_details(go_example, analyzer):
    known = [decision.id for decision in analyzer.list_decisions("counts")]
    output = run(go_example, "-server", analyzer.address, "-pipeline", "counts", "-page-size", "1")
    assert "node edge-1: NODE_STATE_READY" in output
    assert "pipeline counts: PIPELINE_STATE_RUNNING" in output
    listed = [int(id) for id in re.findall(r"^decision (\d+): \S", output, re.M)]
    assert len(known) > 1 and listed[-len(known) :] == known
    assert re.search(rf"^explanation of {listed[0]}: \S.*\n  \S.*\n    \S", output, re.M)
    assert "\nrefused: page_token: " in output


def test_go_under_mutual_tls(go_example, secure_analyzer, identities):
    output = run(go_example, "-server", secure_analyzer, "-tls-dir", identities / "viewer")
    assert output.startswith("refused: page_token: ")
    with pytest.raises(subprocess.CalledProcessError):
        run(go_example, "-server", secure_analyzer)


def test_go_accepts_the_analyzers_own_role(go_example, identities, tmp_path):
    nobody = [f"--{role}={free_address()}" for role in ("monitor", "planner", "tuner")]
    options = ["--tls-dir", identities / "analyzer", "--data-dir", tmp_path, *nobody]
    with service("analyzer", *options) as address:
        output = run(go_example, "-server", address, "-tls-dir", identities / "viewer")
    assert output.startswith("refused: page_token: ")


@pytest.mark.parametrize("role", ["monitor", "planner", "tuner"])
def test_go_takes_no_other_service_for_the_analyzer(go_example, identities, role):
    with service(role, "--tls-dir", identities / role) as address:
        command = [go_example, "-server", address, "-tls-dir", identities / "viewer"]
        with pytest.raises(subprocess.CalledProcessError) as caught:
            run(*command, stderr=subprocess.PIPE)
    assert "not an analyzer's" in caught.value.stderr
