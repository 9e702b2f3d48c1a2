"""The slow servers start once, and each test finds them running, whatever the last one did."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from certificates import Certificates
from children import free_ports
from cluster import Cluster
from kafka_server import Kafka
from pipelines import Flow
from postgres_server import Postgres
from servers import InfluxDB, Link, Mosquitto


@pytest.fixture(scope="session")
def directory(request: pytest.FixtureRequest) -> Iterator[Path]:
    """Unlike pytest's own, PostgreSQL's user can reach it. After a failure it is kept."""
    made = Path(tempfile.mkdtemp(prefix="weir-connectors-"))
    made.chmod(0o711)
    yield made
    if request.session.testsfailed:
        print(f"The servers' logs are in {made}")
    else:
        shutil.rmtree(made)


@pytest.fixture(scope="session")
def session_cluster(directory: Path) -> Iterator[Cluster]:
    with Cluster(directory / "cluster", linked=True) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def certificates(directory: Path) -> Certificates:
    """They lie where the agents of `cluster` may read them."""
    return Certificates(directory / "cluster/secrets/certificates")


@pytest.fixture(scope="session")
def session_postgres(directory: Path, certificates: Certificates) -> Iterator[Postgres]:
    with Postgres(directory / "postgres", tls=certificates.server) as server:
        yield server


@pytest.fixture(scope="session")
def session_kafka(directory: Path, certificates: Certificates) -> Iterator[Kafka]:
    with Kafka(directory / "kafka", certificates.server, proxy_port=free_ports(1)[0]) as server:
        yield server


@pytest.fixture(scope="session")
def session_influxdb(directory: Path) -> Iterator[InfluxDB]:
    with InfluxDB(directory / "influxdb") as server:
        yield server


@pytest.fixture
def cluster(session_cluster: Cluster) -> Iterator[Cluster]:
    yield session_cluster
    session_cluster.reset()


@pytest.fixture
def flow(cluster: Cluster) -> Flow:
    return Flow(cluster)


@pytest.fixture
def postgres(session_postgres: Postgres) -> Postgres:
    session_postgres.start()
    return session_postgres


@pytest.fixture
def kafka(session_kafka: Kafka) -> Kafka:
    session_kafka.start()
    return session_kafka


@pytest.fixture
def kafka_link(kafka: Kafka) -> Iterator[Link]:
    """A client that starts at its `address` goes through it for everything."""
    with Link(kafka.proxied_port, kafka.proxy_port) as link:
        yield link


@pytest.fixture
def influxdb(session_influxdb: InfluxDB) -> InfluxDB:
    session_influxdb.start()
    return session_influxdb


@pytest.fixture
def mosquitto(tmp_path: Path) -> Iterator[Mosquitto]:
    with Mosquitto(tmp_path / "mosquitto") as server:
        yield server
