"""Apache Kafka, as one process that is both broker and controller."""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka import Message as Delivered
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewPartitions, NewTopic

from children import Failure, free_ports
from daemon import Daemon, listens
from kafka_build import kafka_jars
from tools import require, run

_CALL_SECONDS = 60.0
_QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")
_MECHANISMS = ("SCRAM-SHA-256", "SCRAM-SHA-512")
_SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "listener.security.protocol.map": (
        "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,PROXIED:PLAINTEXT,SASL_SSL:SASL_SSL"
    ),
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": "1",
    "offsets.topic.replication.factor": "1",
    "transaction.state.log.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": "1000",
    "group.initial.rebalance.delay.ms": "0",
    "log.cleaner.dedupe.buffer.size": "4194304",
    # After a crash, the broker is turned away until its former session has run out.
    "broker.heartbeat.interval.ms": "500",
    "broker.session.timeout.ms": "4000",
}


@dataclass(frozen=True)
class Message:
    """One to produce. A value of None is a tombstone."""

    value: bytes | str | None
    key: bytes | str | None = None
    headers: Mapping[str, bytes | str | None] | None = None
    partition: int | None = None
    timestamp_ms: int | None = None


@dataclass(frozen=True)
class Record:
    """One that was consumed."""

    key: bytes | None
    value: bytes | None
    headers: dict[str, bytes | str | None]
    partition: int
    offset: int
    timestamp_ms: int


class Kafka(Daemon):
    """With `tls`, a certificate and its PKCS #8 key, it also takes SASL at `secure_address`.

    Clients dial the address that a broker advertises, and so would go round a proxy. With
    `proxy_port`, one more listener on `proxied_port` advertises that port instead of its own.
    """

    def __init__(
        self, directory: Path, tls: tuple[Path, Path] | None = None, proxy_port: int | None = None
    ) -> None:
        self._directory = directory.absolute()
        super().__init__(self._directory / "kafka.log")
        self.port, self.secure_port, self.proxied_port, self._controller_port = free_ports(4)
        self.address = f"127.0.0.1:{self.port}"
        self.secure_address = f"127.0.0.1:{self.secure_port}"
        self.password = secrets.token_hex(12)
        self._tls, self.proxy_port, self._is_made = tls, proxy_port, False

    def start(self) -> None:
        file = self._directory / "server.properties"
        if not self._is_made:
            self._make_files(file)
            self._is_made = True
        self.launch(self.tool("kafka.Kafka", str(file)), self._answers)

    def tool(self, main_class: str, *args: str) -> list[str]:
        """The command line of one of Kafka's own programs."""
        java = require("java", "install a JDK, 17 or later")
        logging = ["defaultLogLevel=warn", "showDateTime=true", "dateTimeFormat=HH:mm:ss.SSS"]
        options = [*_QUICK_START, "-Xmx512m", *(f"-Dorg.slf4j.simpleLogger.{o}" for o in logging)]
        return [java, *options, "-cp", f"{kafka_jars()}/*", main_class, *args]

    def client_config(self, more: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """For a client of `confluent_kafka`."""
        return {"bootstrap.servers": self.address, "log_level": 2, **(more or {})}

    def create_topic(
        self, name: str, partitions: int = 1, config: Mapping[str, str] | None = None
    ) -> None:
        admin = AdminClient(self.client_config())
        topic = NewTopic(name, partitions, 1, config=dict(config or {}))
        admin.create_topics([topic])[name].result(_CALL_SECONDS)
        self._wait_for_partitions(name, partitions)

    def add_partitions(self, name: str, total: int) -> None:
        admin = AdminClient(self.client_config())
        admin.create_partitions([NewPartitions(name, total)])[name].result(_CALL_SECONDS)
        self._wait_for_partitions(name, total)

    def produce(
        self,
        topic: str,
        messages: Iterable[Message | bytes | str],
        compression: str = "none",
        transaction: Literal["commit", "abort"] | None = None,
    ) -> None:
        """Returns once the broker has them all. Keys are partitioned as Java's client does it."""
        config = {"compression.type": compression, "partitioner": "murmur2_random"}
        config |= {"enable.idempotence": "true", "queue.buffering.max.messages": "0"}
        if transaction:
            config["transactional.id"] = secrets.token_hex(8)
        producer = Producer(self.client_config(config))
        # Otherwise it may first look for the topic a second later.
        producer.list_topics(topic, _CALL_SECONDS)
        if transaction:
            producer.init_transactions(_CALL_SECONDS)
            producer.begin_transaction()
        last = _send(producer, topic, messages)
        if transaction:
            is_kept = transaction == "commit"
            (producer.commit_transaction if is_kept else producer.abort_transaction)(_CALL_SECONDS)
            # The broker answers before it has written the markers that readers wait for.
            _wait("the transaction's end", lambda: self._has_passed(topic, last))

    def consume(self, topic: str, committed_only: bool = True) -> list[Record]:
        """All that is there now, by partition and offset. An open transaction ends a partition."""
        isolation = "read_committed" if committed_only else "read_uncommitted"
        config = {"isolation.level": isolation, "enable.partition.eof": True}
        records, deadline = [], time.monotonic() + _CALL_SECONDS
        with self._consumer(config) as consumer:
            unread = set(_partitions(consumer, topic))
            consumer.assign([TopicPartition(topic, own, OFFSET_BEGINNING) for own in unread])
            while unread:
                if time.monotonic() > deadline:
                    raise Failure(f"cannot read {topic} to its end")
                if (message := consumer.poll(0.1)) is None:
                    continue
                if (error := message.error()) is None:
                    records.append(_record(message))
                elif error.code() == KafkaError._PARTITION_EOF:
                    unread -= {message.partition()}
                else:
                    raise KafkaException(error)
        return sorted(records, key=lambda record: (record.partition, record.offset))

    def committed(self, group: str, topic: str) -> dict[int, int]:
        """The next offset to read, for each partition in which the group has committed one."""
        with self._consumer({"group.id": group}) as consumer:
            asked = [TopicPartition(topic, own) for own in _partitions(consumer, topic)]
            found = consumer.committed(asked, _CALL_SECONDS)
        return {own.partition: own.offset for own in found if own.offset >= 0}

    def _consumer(self, more: Mapping[str, Any] | None = None) -> closing[Consumer]:
        config = {"group.id": "onlooker", "enable.auto.commit": False, "fetch.wait.max.ms": 10}
        return closing(Consumer(self.client_config({**config, **(more or {})})))

    def _has_passed(self, topic: str, offsets: Mapping[int, int]) -> bool:
        """Whether each of those partitions has something after that offset."""
        ends = self._ends(topic, offsets)
        return all(ends[partition] > offset + 1 for partition, offset in offsets.items())

    def _ends(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        with self._consumer({"isolation.level": "read_uncommitted"}) as consumer:
            asked = (TopicPartition(topic, own) for own in partitions)
            return {own.partition: consumer.get_watermark_offsets(own, 5)[1] for own in asked}

    def _wait_for_partitions(self, topic: str, count: int) -> None:
        # A new partition is announced a moment before it can be used.
        _wait(f"the partitions of {topic}", lambda: bool(self._ends(topic, range(count))))

    def _answers(self) -> bool:
        if not listens(self.port):
            return False
        try:
            found = AdminClient(self.client_config()).list_topics(timeout=1)
        except KafkaException:
            return False
        partitions = (own for topic in found.topics.values() for own in topic.partitions.values())
        return bool(found.brokers) and all(own.leader >= 0 for own in partitions)

    def _make_files(self, file: Path) -> None:
        # Each listener has the port that it listens on, and the one that it advertises.
        ports = {"PLAINTEXT": (self.port,) * 2, "CONTROLLER": (self._controller_port,) * 2}
        settings = _SETTINGS | {"log.dirs": str(self._directory / "data")}
        settings["controller.quorum.voters"] = f"1@127.0.0.1:{self._controller_port}"
        if self.proxy_port:
            ports["PROXIED"] = (self.proxied_port, self.proxy_port)
        if self._tls:
            ports["SASL_SSL"] = (self.secure_port,) * 2
            settings |= self._security(self._tls)
        for side, key in enumerate(("listeners", "advertised.listeners")):
            settings[key] = ",".join(f"{name}://127.0.0.1:{p[side]}" for name, p in ports.items())
        file.touch(0o600)
        file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        arguments = ["format", f"--config={file}", f"--cluster-id={secrets.token_urlsafe(16)}"]
        for mechanism in _MECHANISMS:
            arguments += ["--add-scram", f"{mechanism}=[name=weir,password={self.password}]"]
        run("format Kafka's storage", *self.tool("kafka.tools.StorageTool", *arguments))

    def _security(self, tls: Sequence[Path]) -> dict[str, str]:
        store = self._directory / "keystore.pem"
        store.touch(0o600)
        store.write_text("".join(file.read_text() for file in tls))
        modules = "org.apache.kafka.common.security"
        logins = dict.fromkeys(_MECHANISMS, f"{modules}.scram.ScramLoginModule required;")
        logins["PLAIN"] = f'{modules}.plain.PlainLoginModule required user_weir="{self.password}";'
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(store),
            "sasl.enabled.mechanisms": ",".join(logins),
            **{f"listener.name.sasl_ssl.{m.lower()}.sasl.jaas.config": logins[m] for m in logins},
        }


def _wait(what: str, is_done: Callable[[], bool]) -> None:
    deadline, reason = time.monotonic() + _CALL_SECONDS, ""
    while time.monotonic() < deadline:
        try:
            if is_done():
                return
        except KafkaException as error:
            reason = f": {error}"
        time.sleep(0.05)
    raise Failure(f"waited in vain for {what}{reason}")


def _partitions(consumer: Consumer, topic: str) -> list[int]:
    found = consumer.list_topics(topic, _CALL_SECONDS).topics[topic]
    if found.error:
        raise KafkaException(found.error)
    return list(found.partitions)


def _send(
    producer: Producer, topic: str, messages: Iterable[Message | bytes | str]
) -> dict[int, int]:
    """Returns the last offset that it wrote in each partition."""
    last: dict[int, int] = {}
    errors: list[KafkaError] = []

    def note_delivery(error: KafkaError | None, message: Delivered) -> None:
        if error is None:
            last[message.partition() or 0] = message.offset() or 0
        else:
            errors.append(error)

    for given in messages:
        own = given if isinstance(given, Message) else Message(given)
        producer.produce(
            topic,
            own.value,
            own.key,
            partition=-1 if own.partition is None else own.partition,
            timestamp=own.timestamp_ms or 0,
            headers=dict(own.headers or {}),
            on_delivery=note_delivery,
        )
    if producer.flush(_CALL_SECONDS) or errors:
        raise Failure(f"cannot produce to {topic}: {errors[0] if errors else 'no answer'}")
    return last


def _record(message: Delivered) -> Record:
    return Record(
        message.key(),
        message.value(),
        dict(message.headers() or {}),
        message.partition() or 0,
        message.offset() or 0,
        message.timestamp()[1],
    )
