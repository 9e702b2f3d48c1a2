"""What NetworkPolicies allow between pods, for the parts of their language that Weir's use."""

from dataclasses import dataclass

from support import Json


def selects(selector: Json, labels: dict[str, str]) -> bool:
    expressions = selector.get("matchExpressions", [])
    assert all(expression["operator"] == "In" for expression in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(expression["key"]) in expression["values"] for expression in expressions
    )


def ports_of(pod: Json) -> list[Json]:
    return [port for container in pod["spec"]["containers"] for port in container.get("ports", [])]


@dataclass
class Policies:
    policies: list[Json]
    namespace_labels: dict[str, dict[str, str]]

    def allow(self, source: Json, target: Json, port: Json) -> bool:
        ends = source["metadata"], target["metadata"]
        return self._lets("Egress", *ends, port) and self._lets("Ingress", ends[1], ends[0], port)

    def _lets(self, direction: str, own: Json, other: Json, port: Json) -> bool:
        binding = [
            policy["spec"]
            for policy in self.policies
            if policy["metadata"]["namespace"] == own["namespace"]
            and direction in policy["spec"]["policyTypes"]
            and selects(policy["spec"]["podSelector"], own.get("labels", {}))
        ]

        def is_other(peer: Json) -> bool:
            assert "ipBlock" not in peer
            is_in_namespace = (
                selects(peer["namespaceSelector"], self.namespace_labels[other["namespace"]])
                if "namespaceSelector" in peer
                else other["namespace"] == own["namespace"]
            )
            return is_in_namespace and selects(peer.get("podSelector", {}), other.get("labels", {}))

        def is_port(entry: Json) -> bool:
            names = port.get("name"), port["containerPort"]
            return entry["protocol"] == port["protocol"] and entry["port"] in names

        def matches(rule: Json) -> bool:
            peers, ports = rule.get("to") or rule.get("from"), rule.get("ports")
            return (not peers or any(map(is_other, peers))) and (
                not ports or any(map(is_port, ports))
            )

        rules = (rule for spec in binding for rule in spec.get(direction.lower(), []))
        return not binding or any(map(matches, rules))
