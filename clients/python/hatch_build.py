"""Generates `weir.v1.*_pb2` from Weir's protobuf files when the package is built."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


# The number of type parameters differs between releases of hatchling.
class GenerateMessages(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # A source distribution carries its own copy, since it has no repository around it.
        include = root / "proto" if (root / "proto").is_dir() else root.parents[1] / "proto"
        protos = sorted(include.glob("weir/v1/*.proto"))
        if not protos:
            raise FileNotFoundError(f"no .proto files in {include}: build from a whole clone")

        if self.target_name == "sdist":
            for proto in protos:
                build_data["force_include"][str(proto)] = f"proto/weir/v1/{proto.name}"
        else:
            generate(include, protos, root / "src")
            check_protobuf_bound(root / "src", self.metadata.core.dependencies)


def generate(include: Path, protos: list[Path], source: Path) -> None:
    for stale in source.glob("weir/v1/*_pb2.py*"):
        stale.unlink()
    protoc = [sys.executable, "-m", "grpc_tools.protoc"]
    options = [f"--proto_path={include}", f"--python_out={source}", f"--pyi_out={source}"]
    subprocess.run([*protoc, *options, *protos], check=True)


def check_protobuf_bound(source: Path, dependencies: list[str]) -> None:
    """Generated modules refuse to load on a protobuf that is older than their generator."""
    generated = (source / "weir/v1/operator_pb2.py").read_text(encoding="utf-8")
    [version] = re.findall(r"^# Protobuf Python Version: (\S+)", generated, re.MULTILINE)
    if f"protobuf>={version}" not in dependencies:
        raise ValueError(f"this generator needs `protobuf>={version}` in pyproject.toml")
