import pytest

from pipelines import Flow, numbered, step


@pytest.mark.parametrize("protocol", ["http", "mqtt"])
def test_a_sink_that_only_dials_moves_and_repeats_nothing(flow, cluster, mosquitto, protocol):
    receiver = Flow(cluster)
    if protocol == "http":
        receiver.apply(step("in", "http-source", {"listen": "127.0.0.1:0"}, pin="edge-1"))
        key, url, more = "url", f"http://{receiver.operator('in')['address']}", {"batch": 20}
    else:
        key, url, more = "broker", mosquitto.url, {"topic": "t"}
        receiver.apply(step("in", "mqtt-source", {key: url, **more}, pin="edge-1"))

    def apply(url):
        flow.apply(
            step("out", f"{protocol}-sink", {key: url, **more}), placement={"out": "cloud-1"}
        )

    apply(url)
    refused = cluster.run("migrate", f"{flow.name}/out", "--to", "cloud-2", check=False)
    assert "on its own node" in refused.stderr

    # Weir does not know this spelling for a loopback address, so it stands for a remote server.
    apply(url.replace("127.0.0.1", "127.1"))
    for start, node in [(0, "cloud-2"), (300, "edge-1"), (600, "cloud-1")]:
        flow.send(numbered(start, start + 300))
        receiver.wait(start + 1)
        cluster.run("migrate", f"{flow.name}/out", "--to", node)
    assert receiver.wait(900) == numbered(0, 900)
