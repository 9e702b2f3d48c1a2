import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import cgroups
from children import Children, Failure, interrupt_on_signals
from flink_job import CRAMPED, DRIVER, HOME, RATE, Job
from local_weir import Json
from readings import judge
from summary import Verdict

APART = HOME | {"count": CRAMPED}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Job]:
    """JVMs are slow to start, so the tests share them, and one job with its state."""
    folder = tmp_path_factory.mktemp("flink")
    interrupt_on_signals()
    with Children(folder / "logs") as children:
        yield Job(children, folder)


@pytest.fixture
def job(cluster: Job) -> Job:
    """It runs with the usual settings, and with `count` wherever the last test left it."""
    cluster.apply()
    assert cluster.status()["placement"] | {"count": HOME["count"]} == HOME
    return cluster


def fill_the_cramped_node(job: Job) -> str:
    """Returns the running job. A setting that the job does not see must not restart it."""
    if job.status()["placement"] != APART:
        job.migrate("count", CRAMPED)
    running = job.running_job()
    job.apply(resume_timeout="10s")
    assert running and job.running_job() == running
    return running


def assert_fell_back(job: Job, stopped: str, placement: dict[str, str]) -> None:
    assert job.placement_in_flink() == placement
    *_, old, failed, resumed = job.jobs()
    assert (old["jid"], old["state"], resumed["state"]) == (stopped, "FINISHED", "RUNNING")
    assert failed["state"] in ("CANCELED", "FAILED")
    assert job.savepoint(resumed["jid"], "restored") == job.savepoint(stopped, "savepoint")


def last_move(job: Job) -> Json:
    moves: list[Json] = [move for own in job.weir.actions(job.name) for move in own["migrations"]]
    return moves[-1]


def test_weir_reads_the_graph_the_rates_and_the_latency(job: Job) -> None:
    def figures() -> dict[str, Json] | None:
        status = job.status()
        own = {operator["name"]: operator for operator in status["operators"]}
        rates = [own[name]["processed_per_second"] or 0 for name in ("read", "filter", "store")]
        # A tenth are outliers, and five of the rest make an average.
        is_steady = rates == pytest.approx([RATE, RATE, RATE * 0.9 / 5], rel=0.25)
        return own if is_steady and 0 < (status["p95_ms"] or 0) < 5000 else None

    with job.exactly_once():
        operators = job.wait_for("the rates of the feed", figures)
    assert list(operators) == list(HOME)
    assert job.placement_in_flink() == job.status()["placement"]


def test_a_move_keeps_state(job: Job) -> None:
    with job.exactly_once():
        moved = job.migrate("count", CRAMPED)
    assert job.placement_in_flink() == job.status()["placement"] == APART
    assert job.status()["engine"]["restart_ms"] == pytest.approx(moved["pause_ms"])


def test_a_task_manager_is_held_to_its_limit_until_the_pipeline_is_deleted(job: Job) -> None:
    pid, running = job.flink.task_managers["edge-1"].process.pid, job.running_job()
    job.wait_for("the usual quota", lambda: cgroups.quota_millicores(pid) == 1000)
    with job.exactly_once() as feed:
        job.apply(cpu="100m")
        job.wait_for("a lower quota", lambda: cgroups.quota_millicores(pid) == 100)
        feed.rate = 60_000
        throttled = cgroups.times_throttled(pid)
        started, used = time.monotonic(), cgroups.cpu_seconds(pid)
        job.wait_for("throttling", lambda: cgroups.times_throttled(pid) >= throttled + 30)
        feed.rate = RATE
        assert (cgroups.cpu_seconds(pid) - used) / (time.monotonic() - started) < 0.13
        job.wait_for("a backlog", lambda: job.status()["operators"][0]["backlog_events"])

        job.weir.call("delete", job.name)
        job.wait_for("the JVM's own cgroup", lambda: cgroups.of(pid) == cgroups.of(os.getpid()))
    job.apply()
    assert job.running_job() == running


def test_a_failed_resume_falls_back_to_the_old_placement(job: Job) -> None:
    stopped = fill_the_cramped_node(job)
    with job.exactly_once(), pytest.raises(Failure, match="enough free slots"):
        job.migrate("average", CRAMPED)
    assert_fell_back(job, stopped, APART)
    assert job.status()["placement"] == APART


@pytest.mark.parametrize("victim", ["analyzer", pytest.param(DRIVER, marks=pytest.mark.long)])
def test_it_falls_back_though_a_program_is_killed_midway(job: Job, victim: str) -> None:
    stopped, decided = fill_the_cramped_node(job), len(job.weir.actions(job.name))
    with job.exactly_once(), ThreadPoolExecutor() as background:
        background.submit(job.migrate, "average", CRAMPED)
        job.wait_for("the job that cannot start", lambda: job.jobs()[-1]["jid"] != stopped)
        job.weir.kill(victim)
        assert job.running_job() is None
        if victim == "analyzer":
            job.wait_for("the agent to fall back alone", job.running_job)
        job.weir.start(victim)
        job.weir.wait_until_ready()
        job.wait_for("the decision's end", lambda: len(job.weir.actions(job.name)) > decided)
    assert_fell_back(job, stopped, APART)
    assert job.status()["placement"] == APART
    assert "did not start" in last_move(job)["error"]


def test_a_job_that_cannot_be_built_is_refused_before_anything_stops(job: Job) -> None:
    running = job.running_job()
    (job.weir.folder / "text.jar").write_text("not a jar")
    mistakes: list[tuple[Json, str]] = [
        ({"args": ["one"]}, "give the input file and the output folder"),
        ({"entry_class": "no.Such"}, "no.Such"),
        ({"jar": "text.jar"}, "it is not a jar"),
        ({"jar": "missing.jar"}, "missing.jar"),
    ]
    for config, cause in mistakes:
        with pytest.raises(Failure, match=cause):
            job.apply(**config)
    assert job.running_job() == running


@pytest.mark.long
def test_an_update_that_fails_on_its_first_read_is_taken_back(job: Job) -> None:
    stopped, placement = job.running_job(), job.status()["placement"]
    with job.exactly_once(), pytest.raises(Failure, match="FileNotFoundException"):
        job.apply(args=[f"{job.readings}.missing", str(job.output)])
    assert stopped
    assert_fell_back(job, stopped, placement)


@pytest.mark.long
def test_a_job_that_makes_no_savepoint_stays_where_it_is(job: Job) -> None:
    placement = job.status()["placement"]
    job.apply(savepoints=f"file://{job.readings}/not-a-folder")
    with job.exactly_once(), pytest.raises(Failure, match="made no savepoint"):
        job.migrate("filter", "cloud-1")
    assert job.placement_in_flink() == job.status()["placement"] == placement


@pytest.mark.long
def test_a_move_is_finished_though_its_agent_is_killed_once_the_job_has_stopped(
    job: Job,
) -> None:
    stopped, before = job.running_job(), len(job.jobs())
    with job.exactly_once(), ThreadPoolExecutor() as background:
        moved = background.submit(job.migrate, "count", "edge-1")
        job.wait_for("the stop", lambda: job.running_job() != stopped)
        job.weir.kill(DRIVER)
        job.weir.start(DRIVER)
        moved.result()
    assert job.placement_in_flink() == job.status()["placement"] == HOME | {"count": "edge-1"}
    assert len(job.jobs()) == before + 1


@pytest.mark.long
def test_a_job_that_was_resumed_by_hand_is_not_started_twice(job: Job) -> None:
    stopped = fill_the_cramped_node(job)
    with job.exactly_once(), ThreadPoolExecutor() as background:
        moved = background.submit(job.migrate, "average", CRAMPED)
        job.wait_for("the job that cannot start", lambda: job.jobs()[-1]["jid"] != stopped)
        job.weir.kill(DRIVER)
        own = job.resume_by_hand(job.savepoint(stopped, "savepoint"))
        job.weir.start(DRIVER)
        with pytest.raises(Failure, match="somebody else has resumed it"):
            moved.result()
    assert job.running_job() == job.jobs()[-1]["jid"] == own
    assert job.status()["placement"] == HOME


@pytest.mark.long
def test_a_pipeline_that_is_applied_anew_in_mid_move_starts_no_job_without_state(job: Job) -> None:
    stopped = fill_the_cramped_node(job)
    with job.exactly_once(), ThreadPoolExecutor() as background:
        background.submit(job.migrate, "average", CRAMPED)
        job.wait_for("the job that cannot start", lambda: job.jobs()[-1]["jid"] != stopped)
        job.weir.call("delete", job.name)
        with suppress(Failure):
            job.apply()
        job.wait_for("the way back", job.running_job)
    assert_fell_back(job, stopped, APART)


@pytest.mark.long
def test_a_lost_task_manager_is_reported_and_limited_again_when_it_returns(job: Job) -> None:
    with job.exactly_once():
        lost = job.flink.task_managers["edge-1"]
        lost.process.kill()
        job.children.stop(lost)
        job.wait_for("a problem", lambda: "its engine: the job is" in str(job.status()["problems"]))
        job.flink.add_task_manager("edge-1")
        pid = job.flink.task_managers["edge-1"].process.pid
        job.wait_for("the job", job.running_job, 240)
        job.wait_for("a quota", lambda: cgroups.of(pid) != cgroups.of(os.getpid()))
    assert cgroups.quota_millicores(pid) == 1000


@pytest.mark.long
def test_a_stopped_job_is_reported_and_never_started_without_its_state(job: Job) -> None:
    stopped = job.running_job()
    assert stopped
    with job.exactly_once():
        job.flink.call(f"/jobs/{stopped}/stop", {"drain": False})
        job.wait_for("a problem", lambda: "from_savepoint" in str(job.status()["problems"]))
        with pytest.raises(Failure, match="from_savepoint"):
            job.migrate("filter", "cloud-1")
        assert job.jobs()[-1]["jid"] == stopped
        job.weir.call("delete", job.name)
        job.apply(from_savepoint=job.savepoint(stopped, "savepoint"))
    assert job.placement_in_flink() == HOME


@pytest.mark.parametrize(
    ("written", "faults"),
    [
        (["s,5,102.0", "s,10,107.0"], (0, 0, 0)),
        (["s,10,107.0"], (5, 0, 0)),
        (["s,5,102.0", "s,5,107.0"], (5, 0, 0)),
        (["s,5,102.0", "s,5,102.0", "s,10,107.0"], (0, 5, 0)),
        (["s,5,102.0", "s,10,107.0", "s,15,107.0"], (0, 5, 0)),
        (["s,10,107.0", "s,5,102.0"], (0, 0, 5)),
    ],
)
def test_the_recount_finds_each_fault(
    tmp_path: Path, written: list[str], faults: tuple[int, int, int]
) -> None:
    readings = tmp_path / "readings.csv"
    readings.write_text("".join(f"s,{value},0\n" for value in (999, *range(100, 110))))
    assert judge(readings, written) == Verdict(11, len(written), *faults)
