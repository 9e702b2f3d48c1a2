from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from cluster import EXAMPLE, Cluster
from control_plane import ControlPlane
from emulated.kubelet import Kubelet
from emulated.network import Network
from support import run

LOGS = pytest.StashKey[Path]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--long", action="store_true", help="keep the default intervals of the loop")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and LOGS in item.config.stash:
        for log in item.config.stash[LOGS].rglob("*.log"):
            if lines := log.read_text().splitlines()[-8:]:
                report.sections.append((log.name, "\n".join(line[:300] for line in lines)))
    return report


@pytest.fixture(scope="session")
def scratch(pytestconfig: pytest.Config) -> Iterator[Path]:
    """In memory, since etcd waits for its disk."""
    with TemporaryDirectory(prefix="weir-kubernetes-") as directory:
        run("mount", "--types", "tmpfs", "--options", "mode=700", "scratch", directory)
        pytestconfig.stash[LOGS] = Path(directory)
        yield Path(directory)
        run("umount", "--lazy", directory)


@pytest.fixture(scope="session")
def network(scratch: Path) -> Network:
    return Network(scratch)


@pytest.fixture(scope="session")
def api(scratch: Path, network: Network) -> Iterator[ControlPlane]:
    with ExitStack() as stack:
        yield ControlPlane(scratch, stack)


@pytest.fixture(scope="session")
def cluster(
    scratch: Path, network: Network, api: ControlPlane, pytestconfig: pytest.Config
) -> Iterator[Cluster]:
    overlay = "files" if pytestconfig.getoption("--long") else "hurried"
    with closing(Kubelet(api, network, scratch)) as kubelet:
        cluster = Cluster(api, kubelet, scratch, overlay)
        api.kubectl("apply", "--kustomize", EXAMPLE)
        yield cluster
