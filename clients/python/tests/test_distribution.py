"""The package as it is shipped."""

import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
PROTOS = sorted(proto.stem for proto in PACKAGE.parents[1].glob("proto/weir/v1/*.proto"))


def test_every_proto_has_a_module_that_loads():
    assert "operator" in PROTOS
    for name in PROTOS:
        assert import_module(f"weir.v1.{name}_pb2").DESCRIPTOR.name == f"weir/v1/{name}.proto"


def test_a_whole_wheel_builds_from_the_source_distribution(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, PACKAGE], check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = set(archive.namelist())
        [licence] = (archive.read(name) for name in files if name.endswith("/LICENSE"))
    generated = {f"weir/v1/{name}_pb2.{suffix}" for name in PROTOS for suffix in ("py", "pyi")}
    assert files >= {"weir/__init__.py", "weir/py.typed", *generated}
    assert b"Apache License" in licence
