"""Finds the files that a pipeline's operators carry, as `weir apply` does."""

import hashlib
import stat
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from google.protobuf.json_format import MessageToDict

from weir.v1.pipeline_pb2 import Pipeline
from weir.v1.scenario_pb2 import CarriedFile, Operator

_SETTING_BY_KIND = {
    "annotate": "table",
    "bloom-filter": "members",
    "decision-tree": "model",
    "external": "files",
    "file-source": "trace",
    "linear-regression": "model",
    "onnx": "model",
    "program-sink": "files",
    "program-source": "files",
}
_PIECE_BYTES = 1 << 20
# Also ends a loop of links.
_DEEPEST = 32


def attach_files(pipeline: Pipeline, directory: Path) -> dict[str, Path]:
    """Fills in each operator's `files`, and returns their paths by hash."""
    paths = {}
    for operator in pipeline.operators:
        operator.files.clear()
        is_program = _SETTING_BY_KIND.get(operator.kind) == "files"
        for named in _named_files(operator):
            for name in _expand(directory, named) if is_program else [named]:
                file = _identify(directory / name, may_execute=is_program)
                operator.files[name].CopyFrom(file)
                paths[file.sha256] = directory / name
    return paths


def pieces(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(_PIECE_BYTES), b"")


def _named_files(operator: Operator) -> list[str]:
    """A setting of the wrong shape names none. The analyzer says what is wrong with it."""
    if operator.kind not in _SETTING_BY_KIND:
        return []
    value = MessageToDict(operator.config).get(_SETTING_BY_KIND[operator.kind])
    if isinstance(value, dict):
        value = value.get("file")
    names = value if isinstance(value, list) else [value]
    return [name for name in names if name and isinstance(name, str)]


def _expand(directory: Path, name: str) -> Iterator[str]:
    if not (directory / name).is_dir():
        yield name
        return
    if len(PurePosixPath(name).parts) >= _DEEPEST:
        raise ValueError(f"{directory / name} lies too deep")
    for child in sorted((directory / name).iterdir()):
        # These are tools' leavings, and sometimes secrets.
        if not child.name.startswith(".") and child.name != "__pycache__":
            yield from _expand(directory, f"{name.rstrip('/')}/{child.name}")


def _identify(path: Path, *, may_execute: bool) -> CarriedFile:
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise ValueError(f"{path} is not a regular file")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for piece in pieces(file):
            digest.update(piece)
    executable = may_execute and bool(found.st_mode & stat.S_IXUSR)
    return CarriedFile(sha256=digest.hexdigest(), size_bytes=found.st_size, executable=executable)
