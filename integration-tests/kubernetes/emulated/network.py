"""A routed network with a namespace for each pod, inside the namespace that `check` has made."""

import socket
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from support import run

# It is on the loopback device too, where the API server listens.
GATEWAY = "10.244.0.1"


@dataclass(frozen=True)
class Sandbox:
    address: str
    namespace: Path


class Network:
    def __init__(self, directory: Path) -> None:
        devices = [name for _, name in socket.if_nameindex()]
        is_fresh = not run("ip", "-oneline", "address")
        assert is_fresh, f"this network is in use ({devices}); run the tests through `check`"
        self.directory, self.numbers, self.rules = directory, count(2), ""
        run("ip", "-batch", "-", given=f"link set lo up\naddress add {GATEWAY}/32 dev lo\n")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")

    def sandbox(self) -> Sandbox:
        number = next(self.numbers)
        address, device = f"10.244.0.{number}", f"pod{number}"
        namespace = self.directory / device
        namespace.touch()
        run("unshare", f"--net={namespace}", "true")
        outside = f"""
            link add {device} type veth peer name eth0 netns {namespace}
            address add {GATEWAY}/32 dev {device}
            link set {device} up
            route add {address} dev {device}
        """
        inside = f"""
            link set lo up
            address add {address}/32 dev eth0
            link set eth0 up
            route add {GATEWAY} dev eth0
            route add default via {GATEWAY}
        """
        run("ip", "-batch", "-", given=outside)
        run("nsenter", f"--net={namespace}", "ip", "-batch", "-", given=inside)
        return Sandbox(address, namespace)

    def route(
        self,
        services: Iterable[tuple[str, int, str, int]],
        refused: Iterable[tuple[str, str, int]],
    ) -> None:
        """Each service's address and port lead to a pod's. A refusal is from, to and port."""
        translations = "\n".join(
            f"ip daddr {address} tcp dport {port} dnat to {pod}:{target}"
            for address, port, pod, target in sorted(services)
        )
        drops = "\n".join(
            f"ip saddr {source} ip daddr {target} tcp dport {port} drop"
            for source, target, port in sorted(refused)
        )
        rules = f"""
            table ip pods
            delete table ip pods
            table ip pods {{
                chain services {{
                    type nat hook prerouting priority -100
                    {translations}
                }}
                chain policies {{
                    type filter hook forward priority 0
                    {drops}
                }}
            }}
        """
        if rules != self.rules:
            run("nft", "--file", "-", given=rules)
            self.rules = rules
