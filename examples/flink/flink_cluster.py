"""A Flink session cluster on loopback: a JobManager, and a TaskManager for each of Weir's nodes."""

import json
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from children import Child, Children, Failure, free_ports
from flink_build import flink_jars
from local_weir import Json
from tools import require

_HOST = "127.0.0.1"
# Flink's own start scripts open these, and more.
_OPENED = ("lang", "net", "io", "nio", "time", "util", "util.concurrent", "util.concurrent.atomic")
_LOGGING = """\
rootLogger.level = WARN
rootLogger.appenderRef.console.ref = Console
appender.console.name = Console
appender.console.type = Console
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = %d %p %c{1} %m%n
"""


@dataclass(frozen=True)
class Sizing:
    """By default, for JVMs that start quickly beside each other on a small machine."""

    jvm_flags: Sequence[str] = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
    task_heap_mib: int = 256
    settings: Mapping[str, object] = field(default_factory=dict)


class FlinkCluster:
    def __init__(
        self, children: Children, folder: Path, pipeline: str, sizing: Sizing | None = None
    ) -> None:
        self._children, self._folder, self._pipeline = children, folder, pipeline
        self._sizing = sizing or Sizing()
        self._java, self._jars = require("java", "install a JDK, 17 or later"), flink_jars()
        rest, rpc = free_ports(2)
        self.url = f"http://{_HOST}:{rest}"
        self.savepoints = folder / "savepoints"
        self.task_managers: dict[str, Child] = {}
        (folder / "tmp").mkdir(parents=True)
        settings = {**self._settings(rest, rpc), **self._sizing.settings}
        (folder / "config.yaml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))
        (folder / "log4j2.properties").write_text(_LOGGING)
        entry = "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint"
        self.job_manager = self._start("jobmanager", ["-Xmx384m"], entry, {})

    def _settings(self, rest: int, rpc: int) -> dict[str, object]:
        hosts = ("jobmanager.rpc.address", "jobmanager.bind-host", "rest.address")
        hosts_too = ("rest.bind-address", "taskmanager.host", "taskmanager.bind-host")
        return {
            **dict.fromkeys((*hosts, *hosts_too), _HOST),
            "rest.port": rest,
            "jobmanager.rpc.port": rpc,
            "io.tmp.dirs": self._folder / "tmp",
            "web.tmpdir": self._folder / "tmp",
            "execution.checkpointing.dir": f"file://{self._folder}/checkpoints",
            "execution.checkpointing.savepoint-dir": f"file://{self.savepoints}",
            # The REST API answers from caches, which must be fresher than the agents' reports.
            "metrics.fetcher.update-interval": "250ms",
            "web.refresh-interval": "250ms",
            # The JVMs start together, and the JobManager may be the last.
            "cluster.registration.error-delay": "500ms",
            "cluster.registration.max-timeout": "2s",
            "pekko.ask.timeout": "60s",
            "taskmanager.slot.timeout": "60s",
            # Flink's start scripts would work these out from one total.
            "taskmanager.cpu.cores": 1,
            "taskmanager.memory.task.heap.size": f"{self._sizing.task_heap_mib}m",
            "taskmanager.memory.task.off-heap.size": "0m",
            "taskmanager.memory.framework.heap.size": "128m",
            "taskmanager.memory.framework.off-heap.size": "128m",
            "taskmanager.memory.managed.size": "0m",
            "taskmanager.memory.network.min": "16m",
            "taskmanager.memory.network.max": "16m",
            "taskmanager.memory.jvm-metaspace.size": "256m",
            "taskmanager.memory.jvm-overhead.min": "192m",
            "taskmanager.memory.jvm-overhead.max": "192m",
        }

    def _start(self, name: str, flags: Sequence[str], entry: str, settings: Json) -> Child:
        command = [self._java, *self._sizing.jvm_flags, *flags, "-cp", f"{self._jars}/*"]
        command += [f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in _OPENED]
        command += [f"-Dlog4j.configurationFile={self._folder}/log4j2.properties"]
        command += [f"-Djava.io.tmpdir={self._folder}/tmp", entry, f"--configDir={self._folder}"]
        command += [f"-D{key}={value}" for key, value in settings.items()]
        return self._children.start(name, command, cwd=self._folder)

    def add_task_manager(self, node: str, slots: int = 100) -> None:
        # By these two, the node's agent finds the JVM to limit.
        flags = [f"-Dweir.node={node}", f"-Dweir.pipeline={self._pipeline}"]
        flags += [f"-Xmx{self._sizing.task_heap_mib + 128}m"]
        # Each slot that is meant for this node takes one of these.
        settings = {
            "external-resources": f"weir-{node}",
            f"external-resource.weir-{node}.amount": slots,
            "taskmanager.resource-id": node,
        }
        entry = "org.apache.flink.runtime.taskexecutor.TaskManagerRunner"
        self.task_managers[node] = self._start(f"taskmanager-{node}", flags, entry, settings)

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            try:
                return len(self.call("/taskmanagers")["taskmanagers"]) == len(self.task_managers)
            except Failure:
                return False

        self._children.wait_for("Flink's TaskManagers", is_ready, 240)

    def call(self, path: str, body: Json | None = None, method: str | None = None) -> Json:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, method=method)
        request.add_header("Content-Type", "application/json")
        # A proxy from the environment could not reach loopback.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=120) as answer:
                document: Json = json.load(answer)
        except urllib.error.HTTPError as error:
            raise Failure(f"Flink refuses {path}: {error.read(2000).decode()}") from error
        except OSError as error:
            raise Failure(f"Flink does not answer {path}: {error}") from error
        return document
