from collections.abc import Iterator
from contextlib import ExitStack

import pytest

import node
from control_plane import ControlPlane
from emulated.network import Network
from installation import NAMESPACES, Installation


@pytest.fixture(scope="session")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[tuple[ControlPlane, Network]]:
    with ExitStack() as stack:
        api, network = node.start(tmp_path_factory.mktemp("node"), stack)
        yield api, network
        (node.LOGS / "events.log").write_text(api.kubectl("get", "events", "--all-namespaces"))


@pytest.fixture(scope="session", params=list(NAMESPACES))
def installed(
    cluster: tuple[ControlPlane, Network],
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Installation]:
    with ExitStack() as stack:
        yield Installation(*cluster, request.param, tmp_path_factory.mktemp(request.param), stack)
