"""Weir's programs, each started alone, so that a test can kill one and start it again."""

from pathlib import Path

from children import Child, Children, Failure, free_ports
from local_weir import Client

NODES = ("edge-1", "edge-2", "cloud-1")
_ROLES = ("monitor", "planner", "tuner", "analyzer")


class Services(Client):
    def __init__(self, children: Children, binary: Path, folder: Path) -> None:
        names = (*_ROLES, *NODES)
        ports = zip(names, free_ports(len(names)), strict=True)
        self._addresses = {name: f"127.0.0.1:{port}" for name, port in ports}
        super().__init__(binary, self._addresses["analyzer"], folder)
        self._children, self.sockets = children, folder.parent
        self._running: dict[str, Child] = {}
        folder.mkdir()
        for name in names:
            self.start(name)
        self.wait_until_ready()

    def _arguments(self, name: str) -> list[str]:
        def calling(*roles: str) -> list[str]:
            return [f"--{role}={self._addresses[role]}" for role in roles]

        data = f"--data-dir={self.folder.with_name(name)}"
        if name == "analyzer":
            return [name, data, "--interval=2s", *calling("monitor", "planner", "tuner")]
        if name in NODES:
            own = [f"--name={name}", f"--allow-path={self.folder}", "--enforcement=cgroup"]
            own += [f"--engine-socket={self.sockets}/{name}.sock"]
            return ["agent", data, "--report-interval=1s", *own, *calling("analyzer", "monitor")]
        return [name]

    def start(self, name: str) -> None:
        command = [str(self.binary), *self._arguments(name), f"--listen={self._addresses[name]}"]
        self._running[name] = self._children.start(name, command)

    def kill(self, name: str) -> None:
        child = self._running.pop(name)
        child.process.kill()
        self._children.stop(child)

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            try:
                states = [node["state"] for node in self.call("status")["nodes"]]
            except Failure:
                return False
            return states == ["ready"] * len(NODES)

        self._children.wait_for("the agents", is_ready)
