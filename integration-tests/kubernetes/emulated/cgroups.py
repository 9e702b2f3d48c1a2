"""Real CPU limits, in a tree of cgroup v1 that the tests make and remove."""

import secrets
from pathlib import Path

from support import until

PERIOD_MICROS = 100_000


class Cgroups:
    def __init__(self) -> None:
        name = f"weir-kubelet-{secrets.token_hex(4)}"
        cpu, accounts = (Path("/sys/fs/cgroup", own).resolve() for own in ("cpu", "cpuacct"))
        assert (cpu / "cpu.cfs_quota_us").exists(), "these tests need cgroup v1"
        self.cpu, self.trees = cpu / name, {cpu / name, accounts / name}
        for tree in self.trees:
            tree.mkdir()
        # So that on a busy machine a pod waits for its limit, and not for other processes.
        (self.cpu / "cpu.shares").write_text("16384")

    def add(self, name: str, pid: int, shown_at: Path) -> None:
        """`shown_at` gets the files of both controllers, as on a node that mounts them together."""
        shown_at.mkdir(parents=True)
        for tree in self.trees:
            (tree / name).mkdir()
            (tree / name / "cgroup.procs").write_text(str(pid))
            for file in (tree / name).glob("cpu*"):
                (shown_at / file.name).symlink_to(file)

    def limit(self, name: str, millicores: int) -> None:
        (self.cpu / name / "cpu.cfs_quota_us").write_text(str(millicores * PERIOD_MICROS // 1000))

    def millicores(self, name: str) -> int:
        return int((self.cpu / name / "cpu.cfs_quota_us").read_text()) * 1000 // PERIOD_MICROS

    def close(self) -> None:
        for tree in self.trees:
            for group in [*filter(Path.is_dir, tree.iterdir()), tree]:
                until((group / "cgroup.procs").read_text, lambda members: not members)
                group.rmdir()
