import json
import time
from datetime import UTC, datetime

import pytest
from asyncua import ua

from cluster import wait_for
from opcua_server import NAMESPACE, OpcUa, Security
from pipelines import step
from servers import Link

TYPES = ua.VariantType
VARIABLES = {"Speed": (TYPES.Float, 21.3), "km/h": (TYPES.Int32, 0), "Tags": (TYPES.String, ["a"])}
COUNTER = {"n": "ns=2;s=Line1.km/h"}


@pytest.fixture
def server():
    with OpcUa(VARIABLES) as server:
        yield server


def source(url, nodes=COUNTER, **more):
    config = {"url": url, "nodes": nodes, "interval": "50ms", **more}
    return step("in", "opcua-source", config, pin="edge-1")


def test_changes_have_their_source_time_and_a_bad_quality_is_a_gap(flow, server):
    nodes = {"speed": "/Objects/2:Line1/Speed", "tags": f"nsu={NAMESPACE};s=Line1.Tags"}
    flow.apply(source(server.url, nodes))
    assert {own["node"]: own["value"] for own in flow.wait(2)} == {"speed": 21.3, "tags": ["a"]}
    at = datetime(2026, 3, 1, 13, 30, 0, 250_000, UTC)
    for value, status in [(1, "BadSensorFailure"), (2, "UncertainLastUsableValue"), (3, "Good")]:
        server.write("Speed", float(value), getattr(ua.StatusCodes, status), at)
    common = {"node": "speed", "timestamp": 1772371800250}
    assert flow.wait(5)[2:] == [
        {**common, "value": None, "quality": "bad", "status": "BadSensorFailure"},
        {**common, "value": 2.0, "quality": "uncertain", "status": "UncertainLastUsableValue"},
        {**common, "value": 3.0, "quality": "good"},
    ]


def test_apply_names_a_wrong_node(flow, server):
    for node, cause in [
        ("ns=2;s=Line1.Sped", "no such node"),
        ("/Objects/Line1/Sped", "`Speed`"),
        ("/Objects/Line1", "not a variable"),
        ("nsu=urn:other;i=1", "no namespace `urn:other`"),
        ("Speed", "does not name a node"),
    ]:
        message = flow.refusal(source(server.url, [node]))
        assert node in message
        assert cause in message


def test_each_change_comes_once_through_a_late_start_cuts_crashes_and_a_restart(flow, server):
    written = 0

    def write(count):
        nonlocal written
        for _ in range(count):
            server.write("km/h", written := written + 1)
            time.sleep(0.01)

    with Link(server.port) as link:
        link.cut()
        flow.apply(source(f"opc.tcp://{link.address}"))
        flow.wait_until_told(f"cannot reach {link.address}")
        link.mend()
        flow.wait(1)
        for fault, mend in [
            (link.cut, link.mend),
            # What the server sends meanwhile is lost with the connection, and is asked for again.
            (link.stall, lambda: (link.cut(), link.mend())),
            (lambda: flow.cluster.kill_node("edge-1"), flow.cluster.start),
        ]:
            write(20)
            time.sleep(1.5)
            fault()
            write(40)
            mend()
            flow.wait(written + 1)
        server.stop()
        flow.wait_until_told("cannot read from")
        server.start()
        flow.wait_until_well()
        write(5)
        assert [own["value"] for own in flow.wait(written + 1)] == list(range(written + 1))


def test_an_outage_is_not_silence_for_a_window(flow, server):
    config = {"size": "1h", "idle_timeout": "4s", "aggregates": {"n": "count"}}
    at = datetime(2026, 3, 1, tzinfo=UTC)
    server.write("km/h", 1, source_time=at)
    with Link(server.port) as link:
        window = step("window", "time-window", config, pin="edge-1")
        flow.apply(source(f"opc.tcp://{link.address}"), window)
        wait_for(lambda: flow.operator("window")["events_in"] == 1)
        link.cut()
        server.write("km/h", 2, source_time=at)
        time.sleep(7)
        link.mend()
        assert [own["n"] for own in flow.wait(1)] == [2]


@pytest.mark.parametrize(("security", "is_issued"), [("sign", False), ("encrypt", True)])
def test_a_secure_session_checks_both_sides(flow, cluster, certificates, security, is_issued):
    own, theirs, trusted = certificates.opcua_client, certificates.opcua_server, None
    if is_issued:
        own, theirs = certificates.opcua_signed_client, certificates.opcua_signed_server
        trusted = certificates.ca
    tls = {"ca": (trusted or theirs).certificate, "cert": own.certificate, "key": own.key}
    mode = {"sign": "Sign", "encrypt": "SignAndEncrypt"}[security]
    policies = [ua.SecurityPolicyType[f"Basic256Sha256_{mode}"]]
    secured = Security(*theirs, [(trusted or own).certificate], policies)
    login = {"username": "ada", "password": cluster.secret("opcua", "right")}
    with OpcUa(VARIABLES, security=secured, users={"ada": "right"}) as server:
        secure = {"tls": tls, "security": security, **login}
        for settings, cause in [
            (login, "only secure sessions"),
            ({"tls": tls, "security": security}, "asks for a `username`"),
            (secure | {"password": cluster.secret("wrong", "hunter2")}, "BadUserAccessDenied"),
            (
                secure | {"tls": tls | {"ca": certificates.other_ca.certificate}},
                "`tls.ca` has neither",
            ),
        ]:
            assert cause in flow.refusal(source(server.url, **settings))
        flow.apply(source(server.url, **secure))
        assert flow.wait(1)[0]["value"] == 0


def test_browse_lists_paths_that_a_source_can_use(flow, cluster, server):
    listed = cluster.call("browse", server.url)["nodes"]
    line = {own["path"]: own for own in listed if own["path"].startswith("/Objects/Line1/")}
    assert line["/Objects/Line1/km&/h"]["id"] == COUNTER["n"]
    assert line["/Objects/Line1/Speed"]["reading"]["value"] == 21.3
    assert "There are more" in cluster.run("browse", server.url, "-n", "1").stdout
    flow.apply(source(server.url, list(line)))
    assert {own["node"] for own in flow.wait(3)} == set(line)

    server.stop()
    done = cluster.run("browse", server.url, "--json", check=False)
    assert done.returncode
    assert "cannot reach" in json.loads(done.stdout)["error"]
