"""The Debian packages, as files. `run-vm` installs one."""

import gzip
import os
import subprocess
from pathlib import Path

import pytest


def build(deploy: Path, binary: Path, out: Path) -> subprocess.CompletedProcess[str]:
    # The usual compression is slow on a debug build.
    quick = {"DPKG_DEB_COMPRESSOR_TYPE": "gzip", "DPKG_DEB_COMPRESSOR_LEVEL": "1"}
    environment = os.environ | quick
    command = [deploy / "debian/build", binary, out]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, timeout=60).strip()


@pytest.mark.parametrize("architecture", ["amd64", "arm64"])
def test_a_package_is_whole_and_passes_lintian(
    architecture: str, deploy: Path, weir: Path, aarch64_agent: Path, tmp_path: Path
) -> None:
    is_native = architecture == "amd64"
    built = build(deploy, weir.with_name("weir-agent") if is_native else aarch64_agent, tmp_path)
    assert built.returncode == 0, built.stderr
    package, root = Path(built.stdout.strip()), tmp_path / "root"
    output("dpkg-deb", "--raw-extract", package, root)

    emulator = [] if is_native else ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    version = output(*emulator, root / "usr/bin/weir-agent", "--version").split()[1]
    assert package.name == f"weir-agent_{version.replace('-', '~')}_{architecture}.deb"
    depends = output("dpkg-deb", "--field", package, "Depends")
    assert "libc6 (" in depends and "-cross" not in depends
    assert (root / "DEBIAN/conffiles").read_text() == "/etc/default/weir-agent\n"
    assert (root / "etc/default/weir-agent").stat().st_mode & 0o077 == 0
    notices = gzip.decompress((root / "usr/share/doc/weir-agent/crate-licences.gz").read_bytes())
    assert b"Tokio Contributors" in notices and b"======== proptest " not in notices

    command = ["lintian", "--allow-root", "--fail-on", "error,warning", str(package)]
    linted = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert linted.returncode == 0, linted.stdout + linted.stderr


@pytest.mark.parametrize(
    ("name", "reason"), [("absent", "is not a file"), ("script", "is not a program for")]
)
def test_what_is_no_binary_is_refused(name: str, reason: str, deploy: Path, tmp_path: Path) -> None:
    (tmp_path / "script").write_text("#!/bin/sh\n")
    refused = build(deploy, tmp_path / name, tmp_path / "out")
    assert refused.returncode == 2 and reason in refused.stderr
    assert not (tmp_path / "out").exists()
