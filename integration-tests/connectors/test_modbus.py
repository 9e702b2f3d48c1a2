import struct

import pytest

from cluster import Cluster, wait_for
from modbus_server import Modbus
from pipelines import Flow, step

MAP = {
    "volts": {"address": 0, "type": "float32"},
    "watts": {"address": 2, "type": "int32", "word_order": "little"},
    "celsius": {"address": 4, "type": "int16", "scale": 0.1},
    "alarm": {"address": 5, "bit": 3},
    "hertz": {"address": 100, "table": "input"},
    "on": {"address": 7, "table": "coil"},
}
VALUES = {"volts": 230.1, "watts": -2, "celsius": -21.3, "alarm": True, "hertz": 50, "on": True}


def fill(server, unit):
    volts = struct.unpack(">HH", struct.pack(">f", 230.1))
    server.set(unit, "holding", 0, [*volts, 0xFFFE, 0xFFFF, 0x10000 - 213, 8])
    server.set(unit, "input", 100, [50])
    server.set(unit, "coil", 7, [1])


def source(url, units=(1,), registers=MAP, **more):
    devices = [{"name": f"d{unit}", "url": url, "unit": unit} for unit in units]
    config = {"devices": devices, "registers": registers, "interval": "200ms", **more}
    return step("in", "modbus-source", config, pin="edge-1")


def readings(flow, device):
    return [{name: own[name] for name in MAP} for own in flow.read() if own["device"] == device]


@pytest.fixture(scope="module")
def serial_cluster(directory):
    with Cluster(directory / "serial", flags={"edge-1": ["--allow-path=/dev/pts"]}) as cluster:
        yield cluster


@pytest.mark.parametrize("transport", ["tcp", "rtu-over-tcp", "rtu"])
def test_a_dead_device_is_a_gap_and_delays_no_other(serial_cluster, transport):
    flow = Flow(serial_cluster)
    with Modbus(transport, silent=[2]) as server:
        fill(server, 1)
        fill(server, 2)
        scheme = {"tcp": "tcp", "rtu-over-tcp": "rtu+tcp", "rtu": "rtu"}[transport]
        url = f"{scheme}://{server.device if transport == 'rtu' else server.address}"
        flow.apply(source(url, units=(2, 1), timeout="3s"))
        flow.wait_until_told("cannot read `d2`: it does not answer")
        assert wait_for(lambda: readings(flow, "d2"))[0] == dict.fromkeys(MAP)

        # Were it to wait out the timeout in each round, these would take over two minutes.
        before = len(readings(flow, "d1"))
        wait_for(lambda: len(readings(flow, "d1")) >= before + 40)
        assert readings(flow, "d1")[-1] == VALUES
        assert {own[1:] for own in server.requests if own.unit == 1} == {
            (3, 0, 6),
            (4, 100, 1),
            (1, 7, 1),
        }
        server.silent.clear()
        wait_for(lambda: readings(flow, "d2")[-1] == VALUES, timeout=90)
        flow.wait_until_well()
        serial_cluster.delete(flow.name)


def test_silence_between_slow_polls_counts_for_a_window(flow):
    config = {"size": "1h", "idle_timeout": "3s", "aggregates": {"n": "count"}}
    with Modbus() as server:
        fill(server, 1)
        window = step("window", "time-window", config, pin="edge-1")
        flow.apply(source(f"tcp://{server.address}", interval="10min"), window)
        assert flow.wait(1)[0]["n"] == 1


def test_it_names_a_wrong_register_and_outlasts_its_device(flow):
    with Modbus() as server:
        fill(server, 1)
        url = f"tcp://{server.address}"
        assert "`typo` at address 6" in flow.refusal(
            source(url, registers=MAP | {"typo": {"address": 6}})
        )
        assert "40001 is 0" in flow.refusal(source(url, registers={"v": {"address": 40001}}))
        assert "outside the paths" in flow.refusal(source("rtu:///dev/ttyS0"))

        server.stop()
        flow.apply(source(url, registers=MAP | {"typo": {"address": 6}}))
        flow.wait_until_told(f"cannot reach {server.address}")
        server.start()
        flow.wait_until_told("`typo` at address 6")
        wait_for(lambda: readings(flow, "d1")[-1] == VALUES)
        assert flow.read()[-1]["typo"] is None
