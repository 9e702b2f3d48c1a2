"""The units, as systemd reads them. `run-vm` runs them."""

import shutil
import subprocess
from pathlib import Path

import pytest

SERVICES = [f"weir@{role}.service" for role in ("monitor", "planner", "tuner", "analyzer")]
AGENT = "weir-agent.service"
UNITS = Path("etc/systemd/system")


@pytest.fixture
def root(tmp_path: Path, deploy: Path) -> Path:
    """A system on which the units and their programs are installed."""
    shutil.copytree("/usr/lib/systemd/system", tmp_path / "usr/lib/systemd/system", symlinks=True)
    shutil.copytree(deploy / "systemd/services", tmp_path / UNITS)
    shutil.copy(deploy / "systemd/agent" / AGENT, tmp_path / UNITS)
    programs = tmp_path / "usr/local/bin"
    programs.mkdir(parents=True)
    for name in ("weir", "weir-agent"):
        (programs / name).touch(mode=0o755)
    return tmp_path


def analyze(root: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["systemd-analyze", f"--root={root}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def complaints(root: Path, unit: str) -> str:
    # A setting that it does not know is reported, but does not fail it.
    done = analyze(root, "verify", "--man=no", unit)
    return done.stderr or (f"status {done.returncode}" if done.returncode else "")


def exposure(root: Path, unit: str) -> float:
    """From 0 to 10; a unit with no hardening has 9.6."""
    report = analyze(root, "security", "--offline=yes", unit).stdout
    return float(report.rpartition(f"{unit}: ")[2].split()[0])


@pytest.mark.parametrize("unit", [*SERVICES, AGENT, "weir.target"])
def test_systemd_understands_every_setting(root: Path, unit: str) -> None:
    assert complaints(root, unit) == ""


def test_a_misspelt_setting_would_be_noticed(root: Path) -> None:
    with (root / UNITS / "weir@tuner.service.d/10-role.conf").open("a") as drop_in:
        drop_in.write("ProtectHom=yes\n")
    assert "ProtectHom" in complaints(root, "weir@tuner.service")


@pytest.mark.parametrize("unit", SERVICES)
def test_a_service_is_hardened(root: Path, unit: str) -> None:
    assert exposure(root, unit) <= 1.2


@pytest.mark.parametrize("unit", SERVICES)
def test_a_service_can_have_its_own_identity(root: Path, deploy: Path, unit: str) -> None:
    drop_ins = root / UNITS / "weir@.service.d"
    drop_ins.mkdir()
    shutil.copy(deploy / "systemd/own-identities.conf", drop_ins / "05-own-identities.conf")
    assert complaints(root, unit) == ""


def test_the_agent_is_hardened_as_its_own_user_and_as_root(root: Path, deploy: Path) -> None:
    assert exposure(root, AGENT) <= 2.0
    drop_ins = root / UNITS / f"{AGENT}.d"
    drop_ins.mkdir()
    shutil.copy(deploy / "systemd/agent/as-root.conf", drop_ins)
    assert complaints(root, AGENT) == ""
    assert exposure(root, AGENT) <= 3.1
