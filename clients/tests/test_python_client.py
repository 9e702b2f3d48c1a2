"""Every method of the Python clients, against real services."""

import json
import os
import signal
import sys
import time
from contextlib import closing, suppress
from itertools import islice

import pytest
import weir
from pipelines import chain, counting
from processes import PATIENCE_SECONDS, REPOSITORY, WEIR, eventually, run, secure_services, service
from weir.v1 import analyzer_pb2 as pb
from weir.v1 import rollout_pb2
from weir.v1.planner_pb2 import VERDICT_FEASIBLE

NODES = ["cloud-1", "edge-1", "edge-2"]


def first_record(analyzer, pipeline, operator):
    with closing(analyzer.tail_events(pipeline, operator, timeout=PATIENCE_SECONDS)) as events:
        return json.loads(next(events).record)


def next_move_to(node, decisions):
    return next(
        decision
        for decision in decisions
        if decision.outcome == pb.OUTCOME_DONE and decision.migrations[0].to == node
    )


def test_a_pipeline_from_start_to_end(analyzer):
    pipeline = counting("life")
    assert analyzer.apply_pipeline(pipeline, dry_run=True).result == pb.APPLY_RESULT_CREATED
    assert analyzer.apply_pipeline(pipeline).result == pb.APPLY_RESULT_CREATED
    [status] = analyzer.get_status("life").pipelines
    assert analyzer.apply_pipeline(status.deployment.pipeline).result == pb.APPLY_RESULT_UNCHANGED
    assert first_record(analyzer, "life", "count")["n"] >= 1

    assert analyzer.migrate_operator("life", "count", to="edge-2").to == "edge-2"
    assert [move.operator for move in analyzer.drain_node("edge-2").migrations] == ["count"]
    analyzer.drain_node("edge-2", undo=True)
    analyzer.release_operator("life", "count")
    assert not analyzer.get_status("life").pipelines[0].deployment.operators["count"].held

    analyzer.delete_pipeline("life")
    with pytest.raises(weir.errors.NotFound) as caught:
        analyzer.get_status("life")
    assert caught.value.resource.resource_name == "life"


def test_a_file_is_applied_with_what_it_carries_and_its_faults_have_lines(analyzer, tmp_path):
    text = """name: from-file
operators:
  - {name: in, kind: http-source, pin: edge-1, config: {listen: "127.0.0.1:0"}}
  - {name: floor, kind: annotate, config: {key: sensor, table: floors.csv}}
  - {name: out, kind: file-sink, pin: edge-1, config: {path: from-file.jsonl}}
streams: [{from: in, to: floor}, {from: floor, to: out}]
"""
    file = tmp_path / "pipeline.yaml"
    (tmp_path / "floors.csv").write_text("sensor,floor\ndock,1\n")
    file.write_text(text.replace("annotate", "anotate"))
    with pytest.raises(weir.errors.InvalidArgument, match=r"pipeline\.yaml:4:"):
        analyzer.apply_file(file)
    file.write_text(text, encoding="utf-16")
    assert analyzer.apply_file(file).result == pb.APPLY_RESULT_CREATED

    assert analyzer.pause_pipeline("from-file").changed
    assert analyzer.get_status("from-file").pipelines[0].paused
    assert analyzer.pause_pipeline("from-file", resume=True).changed
    assert analyzer.list_dead_letters("from-file", "floor").count == 0
    assert analyzer.redrive_dead_letters("from-file").redriven == 0
    analyzer.delete_pipeline("from-file")


def test_a_gateway_joins_gets_its_instance_and_is_removed(identities, tmp_path):
    def watching(path):
        source = {"path": path, "rate": 100, "loop": True}
        operators = [
            {"name": "in", "kind": "file-source", "pin": "role=plc", "config": source},
            {"name": "floor", "kind": "annotate", "config": {"key": "sensor", "table": "t.csv"}},
            {"name": "out", "kind": "file-sink", "config": {"path": "${site}-out.jsonl"}},
        ]
        return {
            "name": "watch",
            "for_each": {"labels": {"kind": "factory"}},
            "rollout": {"soak_seconds": 0},
            "operators": operators,
            "streams": [{"from": "in", "to": "floor"}, {"from": "floor", "to": "out"}],
        }

    def instance():
        [only] = admin.get_rollout("watch").rollout.instances
        return rollout_pb2.InstanceState.Name(only.state).split("_")[-1], only.revision

    files = tmp_path / "files"
    agent = ["--data-dir", tmp_path / "agent", "--allow-path", files]
    # Under root, workers would otherwise run as a user that cannot reach `tmp_path`.
    agent += ["--worker-user", f"{os.getuid()}:{os.getgid()}"]
    files.mkdir()
    (files / "lyon.jsonl").write_text('{"sensor": "boiler"}\n')
    (files / "t.csv").write_text("sensor,floor\nboiler,cellar\n")
    good, bad = watching("${site}.jsonl"), watching("/outside/${site}.jsonl")
    lyon = {"name": "lyon", "kind": "SITE_KIND_EDGE", "labels": {"kind": "factory"}}
    far = {"name": "far", "kind": "SITE_KIND_CLOUD"}
    fleet = {"sites": [lyon, far], "nodes": [{"name": "far-1", "site": "far"}]}
    options = ["--data-dir", tmp_path / "store", "--ca-dir", identities]

    with (
        secure_services(identities / "service", *options) as address,
        weir.Analyzer(address, tls_dir=identities / "admin") as admin,
    ):
        preview = admin.apply([good], fleet=fleet, files_from=files, dry_run=True)
        assert preview.fleet_differences and preview.pipelines[0].to_create == ["watch@lyon"]
        assert not admin.get_status().rollouts
        admin.apply([good], fleet=fleet, files_from=files)
        assert instance() == ("WAITING", 0)

        invited = admin.invite_node("gw", site="lyon", labels={"role": "plc"}, valid_for_seconds=60)
        assert invited.expires_at.seconds < time.time() + 120
        with service("agent", "--analyzer", address, "--join", invited.token, *agent):
            eventually(lambda: instance() == ("CURRENT", 1))
            assert first_record(admin, "watch@lyon", "floor")["floor"] == "cellar"
            whole, narrow = admin.get_status(), admin.get_status("watch", brief=True, nearby=True)
            assert [node.name for node in whole.nodes] == ["far-1", "gw"]
            assert [(node.name, node.labels["role"]) for node in narrow.nodes] == [("gw", "plc")]
            assert whole.pipelines[0].workers and not narrow.pipelines[0].workers

            admin.apply([bad], files_from=files)
            eventually(lambda: admin.get_rollout("watch").rollout.halt_reason)
            assert instance() == ("FAILED", 1)
            assert admin.rollback("watch", to_revision=1, dry_run=True).change.revision == 3
            assert len(admin.get_rollout("watch").revisions) == 2
            assert admin.rollback("watch").restores == 1
            eventually(lambda: instance() == ("CURRENT", 3))

            with pytest.raises(weir.errors.AlreadyExists):
                admin.invite_node("gw", site="lyon")
            with pytest.raises(weir.errors.FailedPrecondition, match="cannot leave"):
                admin.remove_node("gw")
            assert "watch@lyon/in" in admin.remove_node("gw", force=True).staying
            assert admin.get_status().nodes[1].state == pb.NODE_STATE_REMOVED

        [pruned] = admin.apply(prune=True).pipelines
        assert (pruned.name, pruned.result) == ("watch", pb.APPLY_RESULT_DELETED)


def test_small_pages_add_up_to_the_whole(analyzer):
    analyzer.apply_pipeline(chain("another"))
    assert [node.name for node in analyzer.list_nodes(page_size=2)] == NODES
    pipelines = analyzer.list_pipelines(page_size=1)
    assert [status.deployment.pipeline.name for status in pipelines] == ["another", "counts"]

    moves = list(analyzer.list_decisions("counts", only="moves", page_size=1))
    assert [move.migrations[0].to for move in moves[-2:]] == ["edge-1", "edge-2"]
    whole = analyzer.list_decisions("counts", only="moves")
    assert [move.id for move in moves] == [move.id for move in whole]


def test_every_kind_of_carried_file_is_uploaded(analyzer, tmp_path):
    peak = (REPOSITORY / "examples/python/peak.py").read_text()
    files = {
        "load.csv": "seconds,load\n0,100\n3600,100\n",
        "members.txt": "boiler\n",
        "table.csv": "sensor,floor\nboiler,cellar\n",
        "tree.yaml": "tree: {field: temperature, threshold: 0, at_most: cold, above: warm}",
        "linear.yaml": "{intercept: 7, coefficients: {humidity: 0}}",
        "program/peak.py": f"print('starting', flush=True)\n{peak}",
    }
    (tmp_path / "program").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    configs = {
        "bloom-filter": {"field": "sensor", "members": "members.txt"},
        "annotate": {"key": "sensor", "table": "table.csv"},
        "decision-tree": {"model": "tree.yaml", "into": "feel"},
        "linear-regression": {"model": "linear.yaml", "into": "value"},
        "external": {"command": [sys.executable, "program/peak.py"], "files": ["program"]},
    }
    operators = [{"name": kind, "kind": kind, "config": config} for kind, config in configs.items()]
    pipeline = chain("carrier", *operators, source={"trace": {"file": "load.csv"}})

    with pytest.raises(weir.errors.InvalidArgument) as caught:
        analyzer.apply_pipeline(pipeline)
    assert len(caught.value.field_violations) == len(files)
    analyzer.apply_pipeline(pipeline, files_from=tmp_path)
    record = first_record(analyzer, "carrier", "external")
    assert (record["floor"], record["feel"], record["peak"]) == ("cellar", "warm", 7)
    eventually(lambda: any("starting" in line.text for line in analyzer.get_logs("carrier")))


def test_a_running_pipeline_is_explained(analyzer):
    stages = eventually(lambda: analyzer.explain_pipeline("counts").latency.stages)
    assert [stage.operator for stage in stages] == ["in", "count", "out"]
    history = analyzer.get_history("counts")
    assert history.interval_seconds == 1
    assert any(point.figures.offered_per_second > 0 for point in history.points)


def test_the_live_system_can_be_measured_and_planned(analyzer, cluster):
    with weir.Monitor(cluster.addresses["monitor"]) as monitor:
        eventually(lambda: sorted(node.name for node in monitor.get_snapshot().nodes) == NODES)
        assert monitor.get_snapshot(window_seconds=30).window_seconds == 30
    scenario = eventually(lambda: (found := analyzer.get_scenario().scenario).operators and found)
    with weir.Planner(cluster.addresses["planner"]) as planner:
        plan = planner.plan(scenario, algorithm="ALGORITHM_TDTS_SARSA", iterations=50, lambda_=0.5)
    assert (plan.verdict, plan.placement["counts/in"]) == (VERDICT_FEASIBLE, "edge-1")


def test_a_change_continues_the_callers_trace(analyzer):
    trace_id = os.urandom(16).hex()
    traced = analyzer.with_options(metadata={"traceparent": f"00-{trace_id}-{'1' * 16}-01"})
    analyzer.apply_pipeline(counting("traced"))
    traced.migrate_operator("traced", "count", to="edge-2")
    [move] = islice(analyzer.list_decisions("traced", only="moves"), 1)
    assert move.trace_id == trace_id
    spans = eventually(lambda: analyzer.get_decision(move.id).spans)
    assert {span.trace_id for span in spans} == {trace_id}
    assert analyzer.get_decision(move.id, with_inputs=True).inputs.relocation.manual.to == "edge-2"


def test_advice_is_approved_once(analyzer):
    hot = {"name": "hot", "kind": "filter", "config": {"expression": "temperature > 60"}}
    pipeline = chain("advised", hot, mode="MODE_ADVISE", placement={"hot": "cloud-1"})
    with analyzer.watch_decisions("advised", only="moves", timeout=PATIENCE_SECONDS) as decisions:
        analyzer.apply_pipeline(pipeline)
        advice = next(decisions)
    approval = analyzer.approve_decision(advice.id)
    assert (approval.approves, approval.outcome) == (advice.id, pb.OUTCOME_DONE)
    for decision, obstacle in ((advice, "APPROVED"), (approval, "NOT_ADVICE")):
        with pytest.raises(weir.errors.FailedPrecondition) as caught:
            analyzer.approve_decision(decision.id)
        assert [violation.type for violation in caught.value.precondition_violations] == [obstacle]


def test_errors_name_their_fields(analyzer):
    misspelt = chain("wrong", {"name": "m", "kind": "fïlter 100%25"})
    with pytest.raises(weir.errors.InvalidArgument) as caught:
        analyzer.apply_pipeline(misspelt)
    [violation] = caught.value.field_violations
    assert violation.field == "operators[1].kind"
    assert "fïlter 100%25" in violation.description

    with pytest.raises(weir.errors.InvalidArgument) as caught:
        next(analyzer.watch_decisions(resume_token="made up"))
    assert [violation.field for violation in caught.value.field_violations] == ["resume_token"]


def test_the_largest_error_arrives_whole(analyzer):
    wrong = [{"name": f"m{index}", "kind": "ü" * 200} for index in range(40)]
    with pytest.raises(weir.errors.InvalidArgument) as caught:
        analyzer.apply_pipeline(chain("wrong", *wrong))
    assert len(caught.value.field_violations) == 12


def test_the_wrong_service_is_unimplemented(lone_planner):
    with weir.Analyzer(lone_planner) as analyzer, pytest.raises(weir.errors.Unimplemented):
        analyzer.get_status()


def test_a_backup_can_be_restored(analyzer, tmp_path):
    analyzer.get_backup(tmp_path / "backup")
    restored = run(WEIR, "restore", tmp_path / "backup", "--data-dir", tmp_path / "new", "--json")
    assert json.loads(restored)["pipelines"] == ["counts"]


def test_a_watch_misses_nothing_across_a_crash_of_the_analyzer(analyzer, cluster):
    def is_back():
        with suppress(weir.errors.Unavailable):
            return all(node.state == pb.NODE_STATE_READY for node in analyzer.list_nodes())

    def is_gone(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True

    with analyzer.watch_decisions("counts", only="moves", timeout=PATIENCE_SECONDS) as decisions:
        analyzer.migrate_operator("counts", "count", to="edge-2")
        before = next_move_to("edge-2", decisions)
        token = decisions.resume_token

        # `weir up` starts it again, on the same port.
        os.kill(cluster.pids["analyzer"], signal.SIGKILL)
        eventually(lambda: is_gone(cluster.pids["analyzer"]))
        eventually(is_back)
        analyzer.migrate_operator("counts", "count", to="edge-1")
        after = next_move_to("edge-1", decisions)
    assert after.id > before.id

    options = {"only": "moves", "resume_token": token, "timeout": PATIENCE_SECONDS}
    with analyzer.watch_decisions("counts", **options) as later:
        assert next_move_to("edge-1", later).id == after.id
