import json
import subprocess
import time

import pytest

from cluster import wait_for
from kafka_server import Message
from pipelines import numbered, step


def source(kafka, topic, pin="edge-1", **more):
    config = {"brokers": kafka.address, "topic": topic, **more}
    return step("in", "kafka-source", config, **({"pin": pin} if pin else {"allow": ["cloud"]}))


def sink(kafka, topic, pin="cloud-1", **more):
    config = {"brokers": kafka.address, "topic": topic, **more}
    return step("out", "kafka-sink", config, **({"pin": pin} if pin else {"allow": ["cloud"]}))


def lines(records):
    return [json.dumps(record) for record in records]


def wait_for_messages(kafka, topic, count):
    return wait_for(lambda: kafka.consume(topic), 120, lambda found: len(found) >= count)


def numbers(messages):
    return [json.loads(message.value)["n"] for message in messages]


def test_a_source_reads_keys_headers_and_every_codec_and_only_what_is_committed(flow, kafka):
    kafka.create_topic(flow.name)
    codecs = ["none", "gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        message = Message(json.dumps({"pad": "x" * 999}), codec, {"h": "é"}, timestamp_ms=5)
        kafka.produce(flow.name, [message], compression=codec)
    kafka.produce(flow.name, ['{"aborted": true}'], transaction="abort")
    last = ["nonsense", Message(None, b"\xff"), '{"n": 1}\n{"n": 2}']
    kafka.produce(flow.name, last, transaction="commit")
    extras = {f"{part}_field": part for part in ("key", "headers", "time", "offset")}
    flow.apply(source(kafka, flow.name, group=flow.name, **extras))

    records = flow.wait(8)
    assert records[:5] == [
        {"pad": "x" * 999, "key": codec, "headers": {"h": "é"}, "offset": offset, "time": 5}
        for offset, codec in enumerate(codecs)
    ]
    rest = [(own["key"], own.get("n")) for own in records[5:]]
    assert rest == [("0xff", None), (None, 1), (None, 2)]
    assert f"{flow.name}, partition 0, offset 7" in flow.wait(1, "bad")[0]["reason"]
    # The marker of the last transaction counts too, or a lag of 1 would stay.
    wait_for(lambda: kafka.committed(flow.name, flow.name), until=lambda own: own == {0: 11})


def test_a_source_finds_new_partitions_and_reads_each_message_once(
    flow, cluster, kafka, kafka_link
):
    kafka.create_topic(flow.name, 2)
    kafka.produce(flow.name, ['{"n": -1}'])
    reader = source(kafka, flow.name, None, brokers=kafka_link.address, start="latest")
    count = step("count", "running-count", {"key": "all"}, pin="edge-1")
    same = step("same", "map", {"set": {"all": "1"}}, pin="edge-1")
    flow.apply(reader, same, count, failover=True, placement={"in": "cloud-1"})
    sent = 0

    def send(partitions):
        nonlocal sent
        batch = numbered(sent, sent := sent + 600)
        messages = [Message(json.dumps(own), partition=own["n"] % partitions) for own in batch]
        kafka.produce(flow.name, messages)

    send(2)
    flow.wait(sent)
    kafka.add_partitions(flow.name, 3)
    for fault in [
        lambda: cluster.kill_worker("cloud-1"),
        lambda: cluster.run("migrate", f"{flow.name}/in", "--to", "cloud-2"),
        lambda: (kafka_link.cut(), send(3), flow.wait_until_told("cannot read"), kafka_link.mend()),
        lambda: cluster.kill_node("cloud-2"),
    ]:
        send(3)
        fault()
        send(3)
        flow.wait(sent)
    records = flow.wait(sent)
    assert sorted(own["n"] for own in records) == list(range(sent))
    assert [own["count"] for own in records] == list(range(1, sent + 1))
    assert flow.operator("in")["node"] == "cloud-1"


def test_an_outage_is_not_silence_for_a_window(flow, kafka, kafka_link):
    kafka.create_topic(flow.name)
    config = {"size": "1h", "idle_timeout": "4s", "aggregates": {"n": "count"}}
    window = step("window", "time-window", config, pin="edge-1")
    flow.apply(source(kafka, flow.name, brokers=kafka_link.address), window)
    reading = json.dumps({"timestamp": 1772371800000})
    kafka.produce(flow.name, [reading])
    wait_for(lambda: flow.operator("window")["events_in"] == 1)
    kafka_link.cut()
    kafka.produce(flow.name, [reading])
    time.sleep(7)
    kafka_link.mend()
    assert [own["n"] for own in flow.wait(1)] == [2]


# A large transaction takes another way than a small one.
@pytest.mark.parametrize("count", [60, 6000])
def test_a_sink_partitions_as_the_java_client_does(flow, kafka, count):
    keys = [f"sensor-é{number}" for number in range(count)]
    for topic in (flow.name, f"{flow.name}-java"):
        kafka.create_topic(topic, 7)
    flow.send({"n": n, "id": key, "site": "a"} for n, key in enumerate(keys))
    flow.apply(sink(kafka, flow.name, key="id", headers=["site", "absent"], compression="zstd"))
    options = ["--bootstrap-server", kafka.address, "--topic", f"{flow.name}-java"]
    options += ["--reader-property", "parse.key=true"]
    command = kafka.tool("org.apache.kafka.tools.ConsoleProducer", *options)
    text = "".join(f"{key}\tx\n" for key in keys)
    subprocess.run(command, input=text.encode(), check=True, capture_output=True, timeout=120)

    ours, theirs = (
        wait_for_messages(kafka, own, count) for own in (flow.name, f"{flow.name}-java")
    )
    assert {own.key: own.partition for own in ours} == {own.key: own.partition for own in theirs}
    assert all(own.headers == {"site": b"a"} for own in ours)


def test_a_message_that_is_too_large_is_a_dead_letter(flow, kafka):
    kafka.create_topic(flow.name, config={"max.message.bytes": "20000"})
    flow.send([*numbered(0, 700), {"n": -1, "pad": "x" * 50_000}, *numbered(700, 1400)])
    flow.apply(sink(kafka, flow.name, compression="none"))
    assert numbers(wait_for_messages(kafka, flow.name, 1400)) == list(range(1400))
    (letter,) = flow.wait(1, "bad")
    assert letter["record"]["n"] == -1
    assert "TooLarge" in letter["reason"]


def test_a_sink_writes_each_message_once_through_outages_crashes_and_moves(flow, kafka, kafka_link):
    cluster, sent = flow.cluster, 0
    kafka.create_topic(flow.name)

    def send():
        nonlocal sent
        flow.send(numbered(sent, sent := sent + 2000))

    kafka_link.cut()
    writer = sink(kafka, flow.name, None, brokers=kafka_link.address)
    flow.apply(writer, checkpoint_interval="1h", placement={"out": "cloud-1"})
    send()
    flow.wait_until_told(f"cannot write to Kafka at {kafka_link.address}")
    kafka_link.mend()
    for fault, mend in [
        (lambda: cluster.kill_worker("cloud-1"), lambda: None),
        (kafka_link.stall, lambda: (cluster.kill_worker("cloud-1"), kafka_link.mend())),
        (lambda: cluster.run("migrate", f"{flow.name}/out", "--to", "cloud-2"), lambda: None),
        (kafka.kill, kafka.start),
    ]:
        wait_for_messages(kafka, flow.name, sent)
        send()
        fault()
        send()
        time.sleep(0.5)
        mend()
    assert numbers(wait_for_messages(kafka, flow.name, sent)) == list(range(sent))
    flow.wait_until_well()


@pytest.mark.parametrize("sasl", ["plain", "scram-sha-256", "scram-sha-512"])
def test_both_sign_in_under_tls(flow, cluster, kafka, certificates, sasl):
    secure = {"brokers": kafka.secure_address, "tls": {"ca": certificates.ca.certificate}}
    secure |= {
        "sasl": sasl,
        "username": "weir",
        "password": cluster.secret("kafka", kafka.password),
    }
    for topic in (flow.name, f"{flow.name}-out"):
        kafka.create_topic(topic)
    kafka.produce(flow.name, lines(numbered(0, 3)))
    for more, cause in [
        ({"password": cluster.secret("wrong", "hunter2")}, "uthentication"),
        ({"tls": {"ca": certificates.other_ca.certificate}}, "certificate"),
    ]:
        assert cause in flow.refusal(source(kafka, flow.name, **secure | more))
    flow.apply(source(kafka, flow.name, **secure), sink(kafka, f"{flow.name}-out", **secure))
    assert numbers(wait_for_messages(kafka, f"{flow.name}-out", 3)) == [0, 1, 2]


def test_apply_names_a_missing_topic(flow, kafka):
    for connector in (source, sink):
        assert "no topic `missing`" in flow.refusal(connector(kafka, "missing"))
