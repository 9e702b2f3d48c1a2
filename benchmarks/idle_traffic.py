"""What a real gateway's uplink carries while no events flow. It needs root and iproute2."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from figure import Figure
from plane import EXAMPLE, plane, sites
from weir import Weir

CONTROL = "10.78.0.1"
SETTLE_SECONDS = 240
# An idle gateway speaks every 200 s, so this is a whole number of its periods.
SECONDS = 1000
MOST_MEGABYTES = 50
SECONDS_PER_MONTH = 30 * 86_400
# By site: whether it gets the example's pipeline.
GATEWAYS = {"lyon": True, "toledo": True, "depot": False}


def _namespace(host: str) -> str:
    return f"weir-bench{os.getpid()}-{host}"


def _ip(host: str, words: str) -> str:
    return subprocess.check_output(["ip", "-n", _namespace(host), *words.split()], text=True)


def _enter(host: str) -> list[str]:
    return ["ip", "netns", "exec", _namespace(host)]


@contextmanager
def _network() -> Iterator[None]:
    """Each gateway has one wire, to the namespace with the services and the cloud's agents."""
    with ExitStack() as stack:
        for host in ("control", *GATEWAYS):
            subprocess.check_call(["ip", "netns", "add", _namespace(host)])
            stack.callback(subprocess.call, ["ip", "netns", "delete", _namespace(host)])
            _ip(host, "link set lo up")
        _ip("control", "link add wan up type bridge")
        _ip("control", f"address add {CONTROL}/24 dev wan")
        for number, site in enumerate(GATEWAYS, 2):
            far_end = f"peer name wire netns {_namespace(site)}"
            _ip("control", f"link add {site} up master wan type veth {far_end}")
            _ip(site, f"address add 10.78.0.{number}/24 dev wire")
            _ip(site, "link set wire up")
        yield


def _wire_bytes(site: str) -> int:
    counts = json.loads(_ip(site, "-json -stats link show wire"))[0]["stats64"]
    return int(counts["rx"]["bytes"] + counts["tx"]["bytes"])


def measure(weir: Weir) -> Iterator[Figure]:
    with _network(), plane(weir, CONTROL, _enter("control")) as control:
        (control.folder / "files").mkdir()
        for site in ("frankfurt", "virginia", *GATEWAYS):
            invited = control.call(
                "node", "invite", f"{site}-1", "--site", site, "--label=role=plc"
            )
            flags = [f"--analyzer={control.addresses['analyzer']}", f"--join={invited['token']}"]
            flags += [f"--data-dir={control.folder / site}", "--listen=0.0.0.0:0"]
            flags += [f"--allow-path={control.folder / 'files'}"]
            host = site if site in GATEWAYS else "control"
            control.start(site, *_enter(host), weir.binary, "agent", *flags)
        factories = [site for site, has_pipeline in GATEWAYS.items() if has_pipeline]
        fleet = control.write("fleet.json", json.dumps({"sites": sites(factories)}))
        control.call("apply", fleet, EXAMPLE)
        # So that there is state to checkpoint and copy, and every stream has been used.
        readings = "".join(f'{{"machine": "m{row % 50}", "g": 9}}\n' for row in range(1025))
        for site in factories:
            control.write(f"files/{site}.jsonl", readings)
        time.sleep(SETTLE_SECONDS)
        before = {site: _wire_bytes(site) for site in GATEWAYS}
        time.sleep(SECONDS)
        carried = {site: _wire_bytes(site) - before[site] for site in GATEWAYS}
        status = control.call("status")
        states = [part["state"] for part in (*status["nodes"], *status["pipelines"])]
        alarms = (control.folder / "files/alarms.jsonl").read_text().count("\n")
        if states != ["ready"] * 5 + ["running"] * 3 or alarms != 200:
            sys.exit(f"the fleet was not at rest: {states}, with {alarms} alarms")
    labels = {
        "depot": "with no pipeline",
        "lyon": "with an idle instance",
        "toledo": "the same, with its copy and its receiver in two clouds",
    }
    for site, label in labels.items():
        megabytes = carried[site] / SECONDS * SECONDS_PER_MONTH / 1e6
        yield Figure(
            f"a gateway's traffic {label}",
            f"{megabytes:.0f} MB a month",
            f"under {MOST_MEGABYTES}",
            megabytes < MOST_MEGABYTES,
        )
