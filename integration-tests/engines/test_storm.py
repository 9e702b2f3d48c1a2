import os
from collections.abc import Iterator

import pytest

import cgroups
from children import Children, Failure, interrupt_on_signals
from local_weir import Json
from storm_topology import BROKEN, HOME, RATE, Topology
from temperatures import judge


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Topology]:
    folder = tmp_path_factory.mktemp("storm")
    interrupt_on_signals()
    with Children(folder / "logs") as children:
        yield Topology(children, folder)


@pytest.fixture
def topology(cluster: Topology) -> Topology:
    """It runs with the usual settings, wherever the last test left it."""
    cluster.apply()
    return cluster


def test_storm_follows_the_plan_and_weir_reads_its_rates_and_latency(topology: Topology) -> None:
    def is_steady() -> bool:
        status = topology.status()
        rates = {own["name"]: own["processed_per_second"] or 0 for own in status["operators"]}
        # A fifth of the readings are alarms.
        wanted = {"read": RATE, "parse": RATE, "filter": RATE, "store": RATE / 5}
        return rates == pytest.approx(wanted, rel=0.25) and 0 < (status["p95_ms"] or 0) < 5000

    with topology.at_least_once():
        topology.wait_for("the rates of the feed", is_steady)
    assert topology.placement_in_storm() == topology.status()["placement"] == HOME


def test_a_running_worker_is_limited_and_then_serves_urgent_readings_first(
    topology: Topology,
) -> None:
    def overloaded() -> Json | None:
        # What a limit serves depends on the machine.
        feed.rate += 150
        latency: Json = (topology.status()["latency"] or {}).get("p95_ms_by_priority", {})
        return latency if (latency.get("low") or 0) > 3000 and latency["high"] else None

    workers = topology.workers()
    pid = workers["cloud-1"]
    with topology.at_least_once() as feed:
        topology.apply(cpu="100m")
        topology.wait_for("a lower quota", lambda: cgroups.quota_millicores(pid) == 100)
        throttled = cgroups.times_throttled(pid)
        latency = topology.wait_for("a queue", overloaded)
        feed.rate = RATE
        assert cgroups.times_throttled(pid) > throttled
        assert latency["high"] < latency["low"], latency

        topology.weir.call("delete", topology.name)
        topology.wait_for(
            "the JVM's own cgroup", lambda: cgroups.of(pid) == cgroups.of(os.getpid())
        )
    assert topology.workers() == workers


def test_a_move_loses_nothing(topology: Topology) -> None:
    with topology.at_least_once():
        moved = topology.migrate("parse", "edge-1")
    wanted = HOME | {"parse": "edge-1"}
    assert topology.placement_in_storm() == topology.status()["placement"] == wanted
    assert topology.status()["engine"]["restart_ms"] == pytest.approx(moved["pause_ms"])


@pytest.mark.long
def test_a_move_to_a_worker_that_cannot_start_is_taken_back(topology: Topology) -> None:
    placement = topology.status()["placement"]
    topology.storm.add_supervisor(BROKEN, ["-XX:NoSuchFlag"])
    topology.storm.wait_until_ready()
    topology.apply(patience="40s")

    def refusal() -> str | None:
        with pytest.raises(Failure) as failure:
            topology.migrate("filter", BROKEN)
        # Nimbus hears of a new supervisor a little later.
        return None if "its engine has workers on" in str(failure.value) else str(failure.value)

    with topology.at_least_once():
        why = topology.wait_for("the move's end", refusal)
    assert f"its worker on {BROKEN} is not at work" in why and "it runs where it was" in why
    assert topology.placement_in_storm() == topology.status()["placement"] == placement


@pytest.mark.long
def test_restarts_of_nimbus_and_of_weir_restart_no_worker(topology: Topology) -> None:
    workers, placement = topology.workers(), topology.status()["placement"]
    with topology.at_least_once():
        topology.children.stop(topology.storm.nimbus)
        for program in ("analyzer", "cloud-1", "edge-1"):
            topology.weir.kill(program)
            topology.weir.start(program)
        topology.storm.nimbus = topology.storm.start_nimbus()
        topology.storm.wait_until_ready()
        topology.weir.wait_until_ready()
        topology.apply(cpu="900m")
        pid = workers["edge-1"]
        topology.wait_for("the new quota", lambda: cgroups.quota_millicores(pid) == 900)
    assert (topology.workers(), topology.status()["placement"]) == (workers, placement)


@pytest.mark.parametrize(
    ("written", "faults"),
    [
        (["0,s,980,HIGH", "2,s,990,HIGH"], (0, 0, 0)),
        (["2,s,990,HIGH"], (1, 0, 0)),
        (["0,s,980,LOW", "2,s,990,HIGH"], (1, 0, 0)),
        (["0,s,980,HIGH", "0,s,980,HIGH", "2,s,990,HIGH"], (0, 1, 0)),
        (["2,s,990,HIGH", "0,s,980,HIGH"], (0, 0, 1)),
    ],
)
def test_the_check_finds_each_fault(written: list[str], faults: tuple[int, int, int]) -> None:
    verdict = judge(["0,s,980,0", "1,s,100,0", "2,s,990,0"], written)
    assert (verdict.lost, verdict.duplicated, verdict.reordered) == faults
