"""A simulated line and its meters, behind real OPC UA and Modbus servers."""

import json
import math
import threading
from contextlib import ExitStack
from pathlib import Path

from asyncua import ua

from kafka_server import Kafka
from modbus_server import Modbus
from opcua_server import OpcUa
from postgres_server import Postgres
from service import Service

# It has no unique key, so nothing but Weir keeps a row from coming twice.
_TABLE = """CREATE TABLE summaries (
    signal text NOT NULL, window_start timestamptz NOT NULL, window_end timestamptz NOT NULL,
    readings integer, mean double precision, peak double precision)"""
_TICK_SECONDS = 0.2

Summary = tuple[str, int, int, float | None]
"""A signal, its window's start in Unix milliseconds, its number of readings, and its peak."""


class Plant(Service):
    def __init__(self) -> None:
        self.line = OpcUa(dict.fromkeys(("Speed", "Temperature"), (ua.VariantType.Double, 0.0)))
        self.meters = Modbus()
        self.ticks = 0
        self._held = ExitStack()

    def start(self) -> None:
        self._tick()
        self._held.enter_context(self.line)
        self._held.enter_context(self.meters)
        stopping = threading.Event()

        def keep_ticking() -> None:
            while not stopping.wait(_TICK_SECONDS):
                self._tick()

        thread = threading.Thread(target=keep_ticking)
        thread.start()
        self._held.callback(thread.join)
        self._held.callback(stopping.set)

    def stop(self) -> None:
        self._held.close()

    def _tick(self) -> None:
        self.ticks += 1
        wave = math.sin(self.ticks / 25)
        self.line.write("Speed", 120 + 15 * wave)
        self.line.write("Temperature", 180 + 4 * math.cos(self.ticks / 40))
        for unit, kilowatts in ((1, 700 + 90 * wave), (2, 55 - 20 * wave)):
            self.meters.set(unit, "holding", 0, divmod(round(kilowatts * 100), 1 << 16))

    def install(self, postgres: Postgres, kafka: Kafka, folder: Path) -> Path:
        """Makes the table and the topic. Returns the pipeline, with these servers' addresses."""
        postgres.execute(_TABLE)
        kafka.create_topic("summaries", 3)
        password = folder / "postgres-password"
        password.write_text(postgres.password)
        text = Path(__file__).with_name("pipeline.yaml").read_text()
        text = text.replace(password.name, json.dumps(str(password)))
        ports = {4840: self.line.port, 502: self.meters.port, 5432: postgres.port, 9092: kafka.port}
        for usual, own in ports.items():
            text = text.replace(f"localhost:{usual}", f"127.0.0.1:{own}")
        (folder / "plant.yaml").write_text(text)
        return folder / "plant.yaml"


def in_postgres(postgres: Postgres) -> list[Summary]:
    start = "(extract(epoch FROM window_start) * 1000)::bigint"
    return sorted(postgres.rows(f"SELECT signal, {start}, readings, peak FROM summaries"))


def in_kafka(kafka: Kafka) -> list[Summary]:
    rows = (json.loads(message.value or b"") for message in kafka.consume("summaries"))
    return sorted(
        (own["signal"], own["window_start"], own["readings"], own["peak"]) for own in rows
    )
