"""The example's topology on a real cluster, seen both through Weir and through its JVMs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from children import Children
from local_weir import Json, unique_name
from services import Services
from storm_cluster import StormCluster
from temperatures import Feed, final_verdict
from tools import find_weir

HOME = {"read": "edge-1", "parse": "cloud-1", "filter": "cloud-1", "store": "cloud-1"}
DRIVER = "cloud-1"
# No worker can start there.
BROKEN = "edge-2"
RATE = 300


class Topology:
    def __init__(self, children: Children, folder: Path) -> None:
        self.children, self.name = children, unique_name("alarms")
        self.wait_for = children.wait_for
        self.readings, self.output = folder / "readings.csv", folder / "alarms.csv"
        self.readings.touch()
        self.output.touch()
        self.weir = Services(children, find_weir(), folder / "files")
        self.storm = StormCluster(children, folder / "storm", self.weir.sockets, DRIVER)
        for node in dict.fromkeys(HOME.values()):
            self.storm.add_supervisor(node)
        self.storm.wait_until_ready()
        self.storm.run("weir.example.Alarms", self.name, self.readings, self.output)

    def apply(self, cpu: str = "1", patience: str = "3min") -> Json:
        engine = {"kind": "storm", "pin": DRIVER, "config": {"resume_timeout": patience}}
        # The loop is to leave the moves and the limits to the test.
        still = {"pause_budget": 0, "cpu_limit": {"min": cpu, "max": cpu}}
        return self.weir.apply({"name": self.name, "engine": engine, "placement": HOME, **still})

    def migrate(self, operator: str, node: str) -> Json:
        return self.weir.call("migrate", f"{self.name}/{operator}", "--to", node)

    def status(self) -> Json:
        return self.weir.status(self.name)

    def workers(self) -> dict[str, int]:
        """The JVM's process on each node."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                words = (process / "cmdline").read_text().split("\0")
                # Storm starts it through a log writer, which has the same words and more.
                is_worker = "org.apache.storm.LogWriter" not in words
                if is_worker and f"-Dweir.pipeline={self.name}" in words:
                    node = next(word for word in words if word.startswith("-Dweir.node="))
                    found[node.partition("=")[2]] = int(process.name)
        return found

    def placement_in_storm(self) -> dict[str, str]:
        """By the names of the executors' threads, of which the kernel keeps 15 bytes."""
        return {
            operator: node
            for node, pid in self.workers().items()
            for thread in Path(f"/proc/{pid}/task").glob("*/comm")
            for operator in HOME
            if (name := thread.read_text()).startswith("Thread-") and f"-{operator[:4]}" in name
        }

    @contextmanager
    def at_least_once(self) -> Iterator[Feed]:
        """Readings flow before and during the block, and then all output so far is checked."""
        with Feed(self.readings) as feed:
            feed.rate, before = RATE, self.output.stat().st_size
            self.wait_for("output", lambda: self.output.stat().st_size > before)
            yield feed
        verdict = final_verdict(self.readings, self.output)
        assert verdict.lost == 0, verdict
