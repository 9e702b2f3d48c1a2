"""A pod's volumes, as directories with the owners and modes that a kubelet gives them."""

import os
from base64 import b64decode
from pathlib import Path

from control_plane import ControlPlane, Refusal
from support import Json


class Volumes:
    def __init__(self, api: ControlPlane, pod: Json, directory: Path, node: Path) -> None:
        self.api, self.pod, self.directory, self.node = api, pod, directory, node
        self.namespace = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        self.group = pod["spec"].get("securityContext", {}).get("fsGroup")
        self.paths: dict[str, Path] = {}

    def refresh(self) -> bool:
        """False while a secret that the pod needs is missing."""
        try:
            for volume in self.pod["spec"].get("volumes", []):
                if volume["name"] not in self.paths or "secret" in volume:
                    self.paths[volume["name"]] = self._make(volume)
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            return False
        return True

    def _make(self, volume: Json) -> Path:
        path: Path = self.directory / volume["name"]
        match volume:
            case {"hostPath": source}:
                path = self.node / str(source["path"]).lstrip("/")
                if source["type"] == "DirectoryOrCreate":
                    path.mkdir(mode=0o755, parents=True, exist_ok=True)
                return path
            case {"persistentVolumeClaim": {"claimName": claim}}:
                bound = self.api.call("GET", f"{self.namespace}/persistentvolumeclaims/{claim}")
                # Like a network disk, it follows its pod to another node.
                path = self.node.parent / bound["spec"]["volumeName"]
                path.mkdir(mode=0o755, exist_ok=True)
                self._give_to_group(path)
            case {"emptyDir": _}:
                path.mkdir()
                path.chmod(0o777)
                self._give_to_group(path)
            case {"secret": source}:
                self._write(path, self.secret(source), source["defaultMode"])
            case {"configMap": source}:
                data = self.api.call("GET", f"{self.namespace}/configmaps/{source['name']}")["data"]
                self._write(path, data, source["defaultMode"])
            case {"projected": source}:
                files = {"token": self._token(), "ca.crt": self.api.authority.read_text()}
                self._write(path, files, source["defaultMode"])
            case _:
                raise NotImplementedError(volume)
        return path

    def secret(self, source: Json) -> dict[str, str]:
        try:
            secret = self.api.call("GET", f"{self.namespace}/secrets/{source['secretName']}")
        except Refusal:
            if source.get("optional"):
                return {}
            raise
        return {name: b64decode(data).decode() for name, data in secret.get("data", {}).items()}

    def _token(self) -> str:
        account, metadata = self.pod["spec"]["serviceAccountName"], self.pod["metadata"]
        pod = {"kind": "Pod", "apiVersion": "v1", "name": metadata["name"], "uid": metadata["uid"]}
        path = f"{self.namespace}/serviceaccounts/{account}/token"
        return str(
            self.api.call("POST", path, {"spec": {"boundObjectRef": pod}})["status"]["token"]
        )

    def _write(self, path: Path, files: dict[str, str], mode: int) -> None:
        """Each file is a link through `..data`, which is swapped to change them all at once."""
        path.mkdir(exist_ok=True)
        current = path / "..data"
        if current.exists() and files == {own.name: own.read_text() for own in current.iterdir()}:
            return
        version = path / f"..{len(list(path.iterdir()))}"
        version.mkdir()
        for name, text in files.items():
            (version / name).write_text(text)
            (version / name).chmod(mode)
            os.chown(version / name, 0, self.group or 0)
            if not (path / name).is_symlink():
                (path / name).symlink_to(f"..data/{name}")
        (path / "..next").symlink_to(version.name)
        (path / "..next").replace(current)

    def _give_to_group(self, top: Path) -> None:
        for path in [top, *top.rglob("*")] if self.group else []:
            os.chown(path, -1, self.group)
            path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o660))
