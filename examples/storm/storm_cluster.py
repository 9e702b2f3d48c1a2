"""A Storm cluster on loopback: ZooKeeper, Nimbus, and a supervisor for each of Weir's nodes."""

import json
import secrets
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from children import Child, Children, Failure, free_ports
from local_weir import Json
from storm_build import storm_home
from tools import require

_HOST = "127.0.0.1"
# For JVMs that start quickly beside each other on a small machine.
_JVM_FLAGS = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx256m")
_START_SECONDS = 240


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


class StormCluster:
    """`sockets` has the agents' NODE.sock, and Nimbus calls that of `nimbus_node`."""

    def __init__(self, children: Children, folder: Path, sockets: Path, nimbus_node: str) -> None:
        self._children, self._folder, self._sockets = children, folder, sockets
        self._java, self._home = require("java", "install a JDK, 17 or later"), storm_home()
        self._nimbus_node = nimbus_node
        zookeeper, self._nimbus_port = free_ports(2)
        self._ports = [self._nimbus_port]
        self._shared = self._settings(zookeeper)
        self._start_zookeeper(zookeeper)
        self.nimbus = self.start_nimbus()

    def _settings(self, zookeeper: int) -> Json:
        return {
            "storm.local.hostname": _HOST,
            "storm.zookeeper.servers": [_HOST],
            "storm.zookeeper.port": zookeeper,
            "nimbus.seeds": [_HOST],
            "nimbus.thrift.port": self._nimbus_port,
            "storm.thrift.transport": "weir.example.LoopbackTransport",
            # Workers listen on every interface, whatever is set, so they ask for a secret.
            "storm.messaging.netty.authentication": True,
            "storm.zookeeper.topology.auth.payload": secrets.token_hex(16),
            "storm.metricstore.class": "org.apache.storm.metricstore.NoOpMetricStore",
            "storm.daemon.metrics.reporter.plugins": [],
            # A move waits for each of these in turn.
            "nimbus.monitor.freq.secs": 1,
            "supervisor.monitor.frequency.secs": 1,
            "supervisor.worker.shutdown.sleep.secs": 1,
            "task.refresh.poll.secs": 1,
            # By default an idle executor spins, and then wakes every millisecond.
            "topology.bolt.wait.progressive.level2.count": 0,
            "topology.bolt.wait.progressive.level3.sleep.millis": 4,
            "topology.spout.wait.progressive.level3.sleep.millis": 4,
        }

    def _start(self, name: str, settings: Json, *arguments: str | Path) -> Child:
        own = self._folder / name
        own.mkdir(parents=True, exist_ok=True)
        settings = {**self._shared, "storm.local.dir": str(own), **settings}
        (own / "storm.yaml").write_text(json.dumps(settings))
        path = [self._home / "lib/*", self._home / "extlib/*", self._home / "alarms.jar", own]
        command = [self._java, *_JVM_FLAGS, "-cp", ":".join(map(str, path))]
        command += [f"-Dstorm.home={self._home}", f"-Dstorm.log.dir={own}"]
        command += [f"-Dlog4j.configurationFile={self._home}/log4j2/cluster.xml"]
        return self._children.start(name, [*command, *arguments], {"STORM_CONF_DIR": str(own)}, own)

    def _start_zookeeper(self, port: int) -> None:
        """The server that is inside Storm's own jar."""
        self._folder.mkdir(parents=True)
        settings = (
            f"dataDir={self._folder}/zookeeper\nclientPort={port}\nclientPortAddress={_HOST}\n"
        )
        (self._folder / "zoo.cfg").write_text(settings + "admin.enableServer=false\n")
        entry = "org.apache.storm.shade.org.apache.zookeeper.server.ZooKeeperServerMain"
        self._start("zookeeper", {}, entry, self._folder / "zoo.cfg")
        self._children.wait_for("ZooKeeper", lambda: _listens(port), _START_SECONDS)

    def start_nimbus(self) -> Child:
        settings = {
            "storm.scheduler": "weir.storm.WeirScheduler",
            "weir.socket": f"{self._sockets}/{self._nimbus_node}.sock",
        }
        return self._start("nimbus", settings, "org.apache.storm.daemon.nimbus.Nimbus")

    def add_supervisor(self, node: str, worker_flags: Sequence[str] = ()) -> Child:
        thrift, *slots = free_ports(3)
        self._ports.append(thrift)
        marks = [f"-Dweir.node={node}", f"-Dweir.socket={self._sockets}/{node}.sock"]
        settings = {
            "supervisor.scheduler.meta": {"weir.node": node},
            "worker.childopts": [*_JVM_FLAGS, *marks, *worker_flags],
            "topology.worker.logwriter.childopts": [*_JVM_FLAGS],
            "supervisor.thrift.port": thrift,
            "supervisor.slots.ports": slots,
        }
        entry = "org.apache.storm.daemon.supervisor.Supervisor"
        return self._start(f"supervisor-{node}", settings, entry)

    def wait_until_ready(self) -> None:
        self._children.wait_for(
            "Nimbus and the supervisors", lambda: all(map(_listens, self._ports)), _START_SECONDS
        )

    def run(self, entry: str, *arguments: str | Path) -> None:
        """A client's main class, as `storm jar` runs it."""
        client = self._start(
            "client", {}, f"-Dstorm.jar={self._home}/alarms.jar", entry, *arguments
        )
        try:
            status = client.process.wait(_START_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise Failure(f"{entry} does not end:\n{client.last_words()}") from error
        finally:
            self._children.stop(client)
        if status:
            raise Failure(f"{entry} ended with status {status}:\n{client.last_words()}")
