"""What the kernel says of a process's CPU, under either version of cgroups."""

import os
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def of(pid: int) -> Path:
    lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    paths = {name: path.lstrip("/") for _, names, path in lines for name in names.split(",")}
    return _ROOT / "cpu" / paths["cpu"] if "cpu" in paths else _ROOT / paths[""]


def quota_millicores(pid: int) -> int | None:
    files = (of(pid) / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    quota, period = "".join(file.read_text() for file in files if file.exists()).split()
    return None if quota in ("max", "-1") else 1000 * int(quota) // int(period)


def times_throttled(pid: int) -> int:
    lines = (of(pid) / "cpu.stat").read_text().splitlines()
    return int(dict(line.split() for line in lines)["nr_throttled"])


def cpu_seconds(pid: int) -> float:
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
