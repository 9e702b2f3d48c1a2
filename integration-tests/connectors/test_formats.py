import gzip
import queue
import urllib.request

import pysparkplug as psp

from cluster import wait_for
from pipelines import step


def test_sparkplug_aliases_outlast_a_crash_and_a_gap_asks_for_births(flow, mosquitto):
    config = {"broker": mosquitto.url, "topic": "spBv1.0/#", "format": "sparkplug"}
    flow.apply(step("in", "mqtt-source", config, pin="edge-1"))

    def metric(value, name=None):
        return psp.Metric(1772371800250, name, psp.DataType.INT16, value=value, alias=9)

    client, commands = psp.Client(), queue.Queue()
    node = psp.EdgeNode("g", "n", [], client, lambda _, message: commands.put(message))
    node.register(psp.Device("d", [metric(-1, "level")]))
    node.connect("127.0.0.1", port=mosquitto.port)

    def send(seq, value):
        topic = psp.Topic("g", psp.MessageType.DDATA, "n", "d")
        data = psp.DData(timestamp=1, seq=seq, metrics=(metric(value),))
        client.publish(psp.Message(topic, data, psp.QoS.AT_LEAST_ONCE, retain=False))

    common = {"group": "g", "node": "n", "device": "d", "metric": "level", "quality": "good"}
    assert flow.wait(1) == [{**common, "event": "birth", "value": -1, "timestamp": 1772371800250}]
    flow.cluster.kill_worker("edge-1")
    send(2, -300)
    assert flow.wait(2)[1] == {**common, "event": "data", "value": -300, "timestamp": 1772371800250}
    assert commands.empty()

    send(5, 7)
    (request,) = commands.get(timeout=60).payload.metrics
    assert (request.name, request.value) == ("Node Control/Rebirth", True)
    node.disconnect()
    last = [(own["event"], own["device"]) for own in flow.wait(5)[2:]]
    assert last == [("data", "d"), ("death", "d"), ("death", None)]


def test_points_pass_from_a_client_of_influxdb_to_influxdb(flow, cluster, influxdb):
    influxdb.create_database(flow.name)
    influxdb.create_database(f"{flow.name}direct")
    token = cluster.secret("influx", "s3")
    taking = {"listen": "127.0.0.1:0", "format": "influx", "token": token}
    writing = {"url": f"{influxdb.url}/write?db={flow.name}", "format": "influx"}
    writing |= {"tags": ["host name", "path"], "integers": "count"}
    flow.apply(
        step("in", "http-source", taking, pin="edge-1"),
        step("out", "http-sink", writing, pin="cloud-1"),
    )
    points = [
        r'my\ disk,host\ name=a\,b\=c,path=C:\x used=21,count=3i,note="say \"hi\", \\",ok=t 60',
        r"my\ disk,host\ name=z used=21.5 61",
    ]

    def post(path, body):
        headers = {"Authorization": "Token s3", "Content-Encoding": "gzip"}
        url = f"http://{flow.operator('in')['address']}{path}"
        request = urllib.request.Request(url, gzip.compress(body.encode()), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status

    influxdb.stop()
    # These are the requests that Telegraf's outputs make.
    assert post("/query", "q=CREATE+DATABASE+telegraf") == 200
    assert post("/api/v2/write?precision=s", "\n".join([points[0], "nonsense", points[1]])) == 204
    flow.wait_until_told("cannot post")
    influxdb.start()

    influxdb.write(f"{flow.name}direct", "\n".join(f"{point}000000000" for point in points))
    expected = influxdb.query(f"{flow.name}direct", 'SELECT * FROM "my disk"')
    assert len(expected) == 2
    wait_for(lambda: influxdb.query(flow.name, 'SELECT * FROM "my disk"'), until=expected.__eq__)
    assert [letter["text"] for letter in flow.wait(1, "bad")] == ["nonsense"]


def test_a_point_that_influxdb_refuses_costs_no_other(flow, influxdb):
    influxdb.create_database(flow.name)
    flow.send([{"v": 1}, {"v": True}, {"v": 2.5}, {"v": 3, "site": "a\nm v=666"}])
    config = {"url": f"{influxdb.url}/write?db={flow.name}", "format": "influx", "measurement": "m"}
    flow.apply(step("out", "http-sink", config, pin="cloud-1"))
    assert [letter["record"]["v"] for letter in flow.wait(2, "bad")] == [True, 3]
    # InfluxDB takes the sound points of a batch that it refuses, so they must come again unchanged.
    assert [row["v"] for row in influxdb.query(flow.name, "SELECT * FROM m")] == [1, 2.5]
