"""The clients, against a scripted server. `clients/check-live` runs them against real ones."""

import hashlib
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

import weir
from weir._client import decision_watch
from weir.v1 import analyzer_pb2 as pb
from weir.v1 import files_pb2, planner_pb2
from weir.v1.pipeline_pb2 import Pipeline

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("WEIR_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(decision_watch, "_FIRST_WAIT_SECONDS", 0.001)


@pytest.fixture
def serve():
    """Serves functions under the names of methods, and returns a client of them."""

    def handler(name, function):
        module = next(m for m in (pb, files_pb2, planner_pb2) if hasattr(m, f"{name}Request"))
        streams = {"WatchDecisions": "unary_stream", "GetBackup": "unary_stream"}
        shape = (streams | {"PutFile": "stream_unary"}).get(name, "unary_unary")
        return getattr(grpc, f"{shape}_rpc_method_handler")(
            function,
            getattr(module, f"{name}Request").FromString,
            getattr(module, f"{name}Response").SerializeToString,
        )

    def serve(client=weir.Analyzer, **methods):
        handlers = {name: handler(name, function) for name, function in methods.items()}
        services = [
            grpc.method_handlers_generic_handler(f"weir.v1.{service}Service", handlers)
            for service in ("Analyzer", "File", "Planner")
        ]
        server = grpc.server(ThreadPoolExecutor(4), services)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        cleanup.callback(server.stop, None)
        return cleanup.enter_context(client(f"127.0.0.1:{port}"))

    with ExitStack() as cleanup:
        yield serve


def test_an_operator_does_not_load_the_clients():
    source = "import sys, weir, weir.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not [name for name in loaded if name.startswith(("grpc", "google", "weir._client"))]


def test_every_public_name_loads():
    assert all(getattr(weir, name) for name in weir.__all__)
    assert set(dir(weir)) >= set(weir.__all__)
    assert not hasattr(weir, "Analyser")


@pytest.mark.parametrize("address", ["", "localhost", "localhost:0", "::1:80", "unix:/a", "a:1/b"])
def test_an_address_needs_a_host_and_a_port(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        weir.Analyzer(address)


def test_plaintext_stays_on_loopback_unless_allowed(monkeypatch):
    # Channels are lazy, so nothing is dialled here.
    for address in ("localhost:1", "127.0.0.2:1", "http://[::1]:1/"):
        weir.Tuner(address).close()
    with pytest.raises(ValueError, match="insecure=True"):
        weir.Tuner("localhost.invalid:1")
    with pytest.raises(ValueError, match="needs a certificate"):
        weir.Tuner("https://localhost:1", insecure=True)
    weir.Tuner("gateway.invalid:1", insecure=True).close()
    monkeypatch.setenv("WEIR_INSECURE", "true")
    weir.Tuner("gateway.invalid:1").close()


def test_half_an_identity_never_falls_back_to_plaintext(monkeypatch, tmp_path):
    with pytest.raises(FileNotFoundError):
        weir.Analyzer("localhost:1", tls_dir=tmp_path)
    with pytest.raises(ValueError, match="TLS needs"):
        weir.Analyzer("localhost:1", tls_dir="")
    (tmp_path / "ca.pem").touch()
    monkeypatch.setenv("WEIR_TLS_CA", str(tmp_path / "ca.pem"))
    with pytest.raises(ValueError, match="WEIR_TLS_KEY"):
        weir.Analyzer("localhost:1")


def test_the_environment_names_only_the_analyzer(monkeypatch):
    monkeypatch.setenv("WEIR_SERVER", "localhost:1")
    with weir.Analyzer() as analyzer, weir.Planner() as planner:
        assert (analyzer.address, planner.address) == ("localhost:1", "127.0.0.1:7702")


def test_deadlines_suit_the_call(serve):
    minutes = []

    def note(response):
        def method(_, context):
            minutes.append(round(context.time_remaining() / 60))
            return response

        return method

    analyzer = serve(
        GetStatus=note(pb.GetStatusResponse()), DeletePipeline=note(pb.DeletePipelineResponse())
    )
    planner = serve(weir.Planner, Plan=note(planner_pb2.PlanResponse()))
    analyzer.with_options(timeout=120).get_status()
    analyzer.get_status()
    analyzer.delete_pipeline("p")
    planner.plan({})
    planner.plan({}, time_limit_seconds=300)
    planner.plan({}, iterations=5)
    assert minutes == [2, 0, 15, 1, 5, 60]


def test_pages_are_fetched_as_they_are_needed(serve):
    tokens = []

    def list_decisions(request, _):
        assert (request.pipeline, request.filter) == ("p", pb.DECISION_FILTER_MOVES)
        tokens.append(request.page_token)
        ids, token = {"": ([3, 2], "a"), "a": ([], "b"), "b": ([1], "")}[request.page_token]
        return pb.ListDecisionsResponse(decisions=[{"id": id} for id in ids], next_page_token=token)

    decisions = serve(ListDecisions=list_decisions).list_decisions("p", only="moves")
    assert [decision.id for decision in islice(decisions, 2)] == [3, 2]
    assert tokens == [""]
    assert [decision.id for decision in decisions] == [1]


def test_an_error_has_its_class_and_its_details(serve):
    def refuse(_, context):
        status = status_pb2.Status(code=9, message="too late")
        status.details.add().Pack(error_details_pb2.RetryInfo())
        status.details.add().Pack(
            error_details_pb2.PreconditionFailure(violations=[{"type": "STALE"}])
        )
        context.abort_with_status(rpc_status.to_status(status))

    with pytest.raises(weir.errors.FailedPrecondition) as caught:
        serve(ApproveDecision=refuse).approve_decision(1)
    error = caught.value
    assert str(error) == str(pickle.loads(pickle.dumps(error))) == "FAILED_PRECONDITION: too late"
    assert [violation.type for violation in error.precondition_violations] == ["STALE"]
    assert (error.field_violations, error.resource) == ([], None)


def test_unreadable_details_leave_the_code_and_the_message(serve):
    def fail(_, context):
        context.set_trailing_metadata([("grpc-status-details-bin", b"\xff")])
        context.abort(grpc.StatusCode.INTERNAL, "broken")

    with pytest.raises(weir.errors.ApiError, match="INTERNAL: broken"):
        serve(GetStatus=fail).get_status()


def test_a_dict_must_be_the_message(serve):
    with pytest.raises(ValueError, match=r"not a Pipeline.*opertors"):
        serve().apply_pipeline({"opertors": []})
    with pytest.raises(TypeError, match="Pipeline or a dict"):
        serve().apply_pipeline("counts.yaml")


def test_a_watch_resumes_from_before_its_first_decision_and_after_each(serve):
    tokens = []

    def watch(request, context):
        tokens.append(request.resume_token)
        if len(tokens) % 2 == 0:
            yield pb.WatchDecisionsResponse(decision={"id": len(tokens)}, resume_token=str(tokens))
        context.abort(UNAVAILABLE, "stopping")

    now = pb.ListDecisionsResponse(resume_token="now")
    analyzer = serve(WatchDecisions=watch, ListDecisions=lambda *_: now)
    with analyzer.watch_decisions(retries=2) as decisions:
        assert next(decisions).id == 2
        after_first = decisions.resume_token
        assert [decision.id for decision in islice(decisions, 2)] == [4, 6]
    assert tokens[:4] == ["now", "now", after_first, after_first]
    assert after_first != "now"


@pytest.mark.parametrize(
    ("code", "calls"), [(UNAVAILABLE, 4), (None, 4), (grpc.StatusCode.INVALID_ARGUMENT, 1)]
)
def test_a_watch_gives_up(serve, code, calls):
    requests = []

    def watch(request, context):
        requests.append(request)
        return context.abort(code, "no") if code else iter(())

    with pytest.raises(weir.errors.ApiError) as caught:
        next(serve(WatchDecisions=watch).watch_decisions(resume_token="t", retries=3))
    assert (caught.value.code, len(requests)) == (code or UNAVAILABLE, calls)


def test_a_quiet_watch_ends_when_it_is_closed_or_its_time_is_up(serve):
    opened = threading.Event()

    def watch(_, context):
        ended = threading.Event()
        if context.add_callback(ended.set):
            opened.set()
            ended.wait()
        yield from ()

    analyzer = serve(WatchDecisions=watch)
    decisions = analyzer.watch_decisions(resume_token="t")
    threading.Thread(target=lambda: opened.wait() and decisions.close(), daemon=True).start()
    assert list(decisions) == []
    with pytest.raises(weir.errors.DeadlineExceeded):
        next(analyzer.watch_decisions(resume_token="t", timeout=0.05))


def test_state_is_dropped_only_when_that_is_asked_for(serve):
    asked = []

    def note(response):
        return lambda request, _: asked.append(request.drop_state) or response

    analyzer = serve(
        ApplyPipeline=note(pb.ApplyPipelineResponse()),
        Apply=note(pb.ApplyResponse()),
        Rollback=note(pb.RollbackResponse()),
    )
    for options in ({}, {"drop_state": True}):
        analyzer.apply_pipeline({}, **options)
        analyzer.apply([{}], **options)
        analyzer.rollback("p", **options)
    assert asked == [False] * 3 + [True] * 3


def test_a_release_tells_whether_the_operator_was_held(serve):
    analyzer = serve(
        ReleaseOperator=lambda asked, _: pb.ReleaseOperatorResponse(was_held=asked.operator == "a")
    )
    assert [analyzer.release_operator("p", name) for name in "ab"] == [True, False]


def test_state_is_asked_for_by_key_and_comes_by_replica(serve):
    asked = []

    def get_state(request, _):
        query = request.query
        asked.append((request.pipeline, query.operator, list(query.key), query.limit))
        return pb.GetStateResponse(replicas=[{"operator": "n.1of2"}, {"operator": "n.2of2"}])

    analyzer = serve(GetState=get_state)
    assert [replica.operator for replica in analyzer.get_state("p", "n")] == ["n.1of2", "n.2of2"]
    analyzer.get_state("p", "n", key="dock")
    analyzer.get_state("p", "n", key="")
    analyzer.get_state("p", "n", key=("lyon", "dock"), limit=5)
    assert asked == [
        ("p", "n", [], 0),
        ("p", "n", ["dock"], 0),
        ("p", "n", [""], 0),
        ("p", "n", ["lyon", "dock"], 5),
    ]


def test_apply_uploads_only_what_the_analyzer_lacks(serve, tmp_path):
    large = os.urandom(5 << 20)
    for name, data in {"run": b"#!", "lib/model": large, "lib/.env": b"secret"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    (tmp_path / "run").chmod(0o755)
    stored, applied = {hashlib.sha256(b"#!").hexdigest(): b"held"}, []

    def put(requests, _):
        data = b"".join(request.data for request in requests)
        stored[sha256 := hashlib.sha256(data).hexdigest()] = data
        return files_pb2.PutFileResponse(sha256=sha256)

    analyzer = serve(
        PutFile=put,
        FindMissingFiles=lambda request, _: files_pb2.FindMissingFilesResponse(
            sha256=set(request.sha256) - set(stored)
        ),
        ApplyPipeline=lambda request, _: applied.append(request) or pb.ApplyPipelineResponse(),
    )
    pipeline = Pipeline(operators=[{"kind": "external", "config": {"files": ["run", "lib/"]}}])
    analyzer.apply_pipeline(pipeline, files_from=tmp_path, dry_run=True)
    assert len(stored) == 1
    analyzer.apply_pipeline(pipeline, files_from=tmp_path)
    assert list(stored.values()) == [b"held", large]
    files = applied[-1].pipeline.operators[0].files
    assert {name: file.executable for name, file in files.items()} == {
        "run": True,
        "lib/model": False,
    }
    assert not pipeline.operators[0].files


def test_a_broken_backup_leaves_the_older_one(serve, tmp_path):
    def backup(_, context):
        yield pb.GetBackupResponse(data=b"half")
        context.abort(UNAVAILABLE, "stopping")

    path = tmp_path / "backup"
    path.write_bytes(b"older")
    with pytest.raises(weir.errors.Unavailable):
        serve(GetBackup=backup).get_backup(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]
