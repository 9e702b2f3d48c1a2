"""Writes the same rows with a sink and with its server's own tool, in turns."""

import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from children import Failure
from confluent_kafka import Consumer, TopicPartition
from kafka_server import Kafka
from postgres_server import Postgres

from cluster import Cluster, Json
from figure import Figure, compare
from gateways import gateways
from weir import Weir

ROUNDS = 3
# Both sides go through these distinct rows again and again.
DISTINCT = 100_000
POSTGRES_ROWS = 3_000_000
KAFKA_ROWS = 10_000_000
PATIENCE_SECONDS = 300
COLUMNS = "sensor text, at timestamptz, temperature float8, cycles int, running bool"


def _write_rows(folder: Path) -> None:
    rng, lines, cells = random.Random(1), [], []
    for index in range(DISTINCT):
        row: Json = {
            "sensor": f"sensor-{rng.randrange(1000)}",
            "at": 1_772_371_800_000 + 7 * index,
            "temperature": round(rng.gauss(20, 5), 2),
            "cycles": rng.randrange(10**6),
            "running": rng.random() < 0.9,
        }
        lines.append(json.dumps(row, separators=(",", ":")) + "\n")
        row["at"] = datetime.fromtimestamp(row["at"] / 1000, UTC).isoformat()
        cells.append("\t".join(map(str, row.values())) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines))
    (folder / "rows.tsv").write_text("".join(cells) * (POSTGRES_ROWS // DISTINCT))


def _rate_of_sink(cluster: Cluster, sink: Json, rows: int, written: Callable[[], int]) -> float:
    """The time runs from before `apply`, so it has the worker's start too."""
    config = {"path": "rows.jsonl", "loop": True, "limit": rows}
    operators = [{"name": "in", "kind": "file-source", "config": config}, {"name": "out", **sink}]
    began = time.monotonic()
    cluster.apply(
        {
            "name": "p",
            "operators": operators,
            "streams": [{"from": "in", "to": "out"}],
            "mode": "advise",
        }
    )
    while written() < rows:
        if time.monotonic() - began > PATIENCE_SECONDS:
            raise Failure(f"the {sink['kind']} has written only {written()} rows")
        time.sleep(0.05)
    return rows / (time.monotonic() - began)


def _postgres(cluster: Cluster, server: Postgres) -> tuple[float, float]:
    def afresh() -> None:
        server.execute(f"DROP TABLE IF EXISTS rows, weir_receipts; CREATE TABLE rows ({COLUMNS})")
        server.admin("CHECKPOINT")

    afresh()
    began = time.monotonic()
    copy = ["psql", "--quiet", server.url, "-c", f"\\copy rows from '{cluster.folder}/rows.tsv'"]
    subprocess.run(copy, check=True, env={**os.environ, "PGPASSWORD": server.password})
    theirs = POSTGRES_ROWS / (time.monotonic() - began)

    afresh()
    (cluster.folder / "password").write_text(server.password)
    config = {"url": server.url, "password": {"file": "password"}, "table": "rows"}
    with server.connect() as connection:

        def written() -> int:
            # Counting the rows would take the server's time, and each has a receipt of 8 bytes.
            found = connection.execute("SELECT sum(length(receipts)) FROM weir_receipts").fetchall()
            return int(found[0][0] or 0) // 8

        ours = _rate_of_sink(
            cluster, {"kind": "postgres-sink", "config": config}, POSTGRES_ROWS, written
        )
    if server.rows("SELECT count(*) FROM rows") != [(POSTGRES_ROWS,)]:
        raise Failure("the table has another number of rows than were sent")
    cluster.call("delete", "p")
    return ours, theirs


def _kafka(cluster: Cluster, server: Kafka, topic: str) -> tuple[float, float]:
    for name in (topic, f"{topic}-java"):
        server.create_topic(name)
    settings = ["acks=all", "compression.type=lz4", "batch.size=262144", "linger.ms=5"]
    options = ["--topic", f"{topic}-java", "--num-records", str(KAFKA_ROWS), "--throughput", "-1"]
    options += ["--payload-file", str(cluster.folder / "rows.jsonl")]
    options += ["--bootstrap-server", server.address, "--command-property", *settings]
    command = server.tool("org.apache.kafka.tools.ProducerPerformance", *options)
    # Those flags trade speed for a quick start.
    command = [part for part in command if not str(part).startswith("-XX:")]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    theirs = float(re.findall(r"([\d.]+) records/sec", printed)[-1])

    watcher = Consumer(server.client_config({"group.id": "watcher"}))

    def written() -> int:
        return int(watcher.get_watermark_offsets(TopicPartition(topic, 0))[1])

    config = {"brokers": server.address, "topic": topic}
    ours = _rate_of_sink(cluster, {"kind": "kafka-sink", "config": config}, KAFKA_ROWS, written)
    watcher.close()
    cluster.call("delete", "p")
    return ours, theirs


def measure(weir: Weir) -> Iterator[Figure]:
    with gateways(weir, "a") as cluster, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Under root, PostgreSQL runs as another user.
        folder.chmod(0o711)
        _write_rows(cluster.folder)
        with Postgres(folder / "postgres") as postgres:
            ratio, text = compare([_postgres(cluster, postgres) for _ in range(ROUNDS)], " rows/s")
        yield Figure("`postgres-sink`, over `COPY` from psql", text, "at least 0.5", ratio >= 0.5)
        with Kafka(folder / "kafka") as kafka:
            pairs = [_kafka(cluster, kafka, f"rows{number}") for number in range(ROUNDS)]
        ratio, text = compare(pairs, " rows/s")
        yield Figure("`kafka-sink`, over `ProducerPerformance`", text, "at least 0.5", ratio >= 0.5)
