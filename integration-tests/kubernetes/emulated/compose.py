"""Runs the services of a Compose file, as `docker compose config` has resolved them."""

import os
from pathlib import Path

from emulated import runtime
from emulated.network import Network
from support import Json


class Compose:
    """A service that is named in `without` only gets its address."""

    def __init__(self, config: Json, network: Network, directory: Path, without: str) -> None:
        self.services: Json = config["services"]
        self.directory = directory
        self.sandboxes = {name: network.sandbox() for name in self.services}
        self.hosts = directory / "hosts"
        self.hosts.write_text(
            "".join(f"{own.address} {name}\n" for name, own in self.sandboxes.items())
        )
        self.containers = {name: self._start(name) for name in self.services if name != without}

    def _start(self, name: str) -> runtime.Container:
        service = self.services[name]
        image = runtime.image(service["image"])
        mounts = [self._mount(volume, image) for volume in service.get("volumes", [])]
        for index, target in enumerate(service.get("tmpfs", [])):
            source = self.directory / f"{name}-{index}"
            source.mkdir()
            source.chmod(0o1777)
            mounts.append((source, target, False))
        command = image.entrypoint + (service.get("command") or [])
        env = service.get("environment", {})
        spec = runtime.Spec(command, env, image.user, image.directory, mounts)
        log = self.directory / f"{name}.log"
        return runtime.Container(spec, self.sandboxes[name], self.hosts, log)

    def _mount(self, volume: Json, image: runtime.Image) -> tuple[Path, str, bool]:
        source = self.directory / volume["source"]
        if volume["type"] == "volume":
            source.mkdir()
            # A new volume takes its owner from the image.
            if volume["target"] in image.owned:
                os.chown(source, *image.user)
        return source, volume["target"], volume.get("read_only", False)

    def is_healthy(self, name: str) -> bool:
        kind, *command = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.containers[name].execute(*command).returncode == 0

    def close(self) -> None:
        for container in self.containers.values():
            container.stop(0)
