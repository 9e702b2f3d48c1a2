"""The example's job on a real cluster, seen both through Weir and through Flink."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from children import Children
from flink_build import job_jar
from flink_cluster import FlinkCluster
from local_weir import Json, unique_name
from readings import Feed, committed, final_verdict
from services import NODES, Services
from tools import find_weir

HOME = {
    "read": "edge-1",
    "filter": "edge-1",
    "count": "cloud-1",
    "average": "cloud-1",
    "store": "cloud-1",
}
DRIVER = "cloud-1"
# It has a slot for one operator, so a job with two there cannot start.
CRAMPED = "edge-2"
RATE = 500


class Job:
    def __init__(self, children: Children, folder: Path) -> None:
        self.children, self.name = children, unique_name("averages")
        self.wait_for = children.wait_for
        self.readings, self.output = folder / "readings.csv", folder / "averages"
        self.readings.touch()
        self.flink = FlinkCluster(children, folder / "flink", self.name)
        for node in NODES:
            self.flink.add_task_manager(node, slots=1 if node == CRAMPED else 100)
        self.weir = Services(children, find_weir(), folder / "files")
        shutil.copyfile(job_jar(), self.weir.folder / "averages.jar")
        self.flink.wait_until_ready()

    def apply(self, cpu: str = "1", **config: object) -> Json:
        usual = {"rest": self.flink.url, "jar": "averages.jar"}
        arguments = {"args": [str(self.readings), str(self.output)]}
        engine = {"kind": "flink", "pin": DRIVER, "config": usual | arguments | config}
        # The loop is to leave the moves and the limits to the test.
        still = {"pause_budget": 0, "cpu_limit": {"min": cpu, "max": cpu}}
        return self.weir.apply({"name": self.name, "engine": engine, "placement": HOME, **still})

    def migrate(self, operator: str, node: str) -> Json:
        return self.weir.call("migrate", f"{self.name}/{operator}", "--to", node)

    def resume_by_hand(self, savepoint: str) -> str:
        [jar] = (
            own for own in self.flink.call("/jars")["files"] if own["name"].startswith("weir-")
        )
        placement = ",".join(f"{operator}={node}" for operator, node in HOME.items())
        request = {
            "programArgsList": [str(self.readings), str(self.output)],
            "savepointPath": savepoint,
            "flinkConfiguration": {"weir.pipeline": self.name, "weir.placement": placement},
        }
        return str(self.flink.call(f"/jars/{jar['id']}/run", request)["jobid"])

    def status(self) -> Json:
        return self.weir.status(self.name)

    def jobs(self) -> list[Json]:
        """Oldest first."""
        jobs: list[Json] = self.flink.call("/jobs/overview")["jobs"]
        return sorted(jobs, key=lambda job: job["start-time"])

    def running_job(self) -> str | None:
        up = (job for job in self.jobs() if 0 < job["tasks"]["running"] == job["tasks"]["total"])
        return next((job["jid"] for job in up), None)

    def placement_in_flink(self) -> dict[str, str]:
        """By the TaskManager that each task is on, whatever it asked for."""
        job = self.wait_for("a running job", self.running_job)

        def node(vertex: Json) -> str:
            [task] = self.flink.call(f"/jobs/{job}/vertices/{vertex['id']}")["subtasks"]
            return str(task["taskmanager-id"])

        # The job is a line, and Flink lists its vertices in that order.
        return dict(zip(HOME, map(node, self.flink.call(f"/jobs/{job}")["vertices"]), strict=True))

    def savepoint(self, job: str, which: str) -> str:
        """The path of the one that it made (`savepoint`) or began from (`restored`)."""
        return str(self.flink.call(f"/jobs/{job}/checkpoints")["latest"][which]["external_path"])

    @contextmanager
    def exactly_once(self) -> Iterator[Feed]:
        """Readings flow before and during the block, and then all output so far is checked."""
        with Feed(self.readings, RATE) as feed:
            before = len(committed(self.output))
            self.wait_for("output", lambda: len(committed(self.output)) > before)
            yield feed
        verdict = final_verdict(self.readings, self.output)
        assert verdict.is_exact(), verdict
