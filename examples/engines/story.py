"""Watches what the loop does about a pipeline, and tells it. It asks for no move and no limit."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import quantities
from children import Failure
from local_weir import Json, LocalWeir


@dataclass(frozen=True)
class Sample:
    """One interval in which every operator was measured."""

    status: Json
    wan_bytes_per_second: float


def _actions(decision: Json) -> list[str]:
    def limit(change: Json) -> str:
        return "CPU limit on {node}: {from_millicores}m -> {to_millicores}m".format_map(change)

    def move(migration: Json) -> str:
        if migration["error"]:
            return "{pipeline}/{operator} did not move: {error}".format_map(migration)
        pause = migration["pause_ms"]
        paused = "" if pause is None else f", paused {quantities.duration(pause)}"
        return "{pipeline}/{operator}: {from} -> {to}".format_map(migration) + paused

    return [*map(limit, decision["limits"]), *map(move, decision["migrations"])]


class Story:
    """`streams` are the job's, each from one operator to another."""

    def __init__(
        self,
        weir: LocalWeir,
        pipeline: str,
        streams: Sequence[tuple[str, str]],
        say: Callable[[str], None],
    ) -> None:
        self.weir, self.pipeline, self._streams, self._say = weir, pipeline, streams, say
        self._sites = weir.sites()
        self._started = time.monotonic()
        self._told: set[tuple[int, str]] = set()
        self.decisions: list[Json] = []
        self.was_limited = False

    def introduce(self, engine: str) -> None:
        self._say(
            f"Four services, three agents and {engine} run on this machine.\n"
            "The engine's own traffic stays on loopback and does not cross the emulated links, so\n"
            "latency includes no WAN delay, and WAN traffic is computed from its counters.\n"
            f"Look around with `weir status --server {self.weir.server}`.\n"
            f"The dashboard is at {self.weir.greeting['dashboard']}\n"
        )

    def narrate(self, text: str) -> None:
        self._say(f"{time.monotonic() - self._started:5.1f}s  {text}")

    def has_moved(self) -> bool:
        return any(not move["error"] for own in self.decisions for move in own["migrations"])

    def watch(self, intervals: int) -> list[Sample]:
        """Until so many intervals have been measured."""
        return self.watch_until(
            "measurements",
            lambda samples: len(samples) >= intervals,
            120 + intervals * self.weir.interval,
        )

    def watch_until(
        self, what: str, is_over: Callable[[list[Sample]], bool], seconds: float
    ) -> list[Sample]:
        """The intervals that were measured until `is_over` holds of them."""
        samples: list[Sample] = []
        started = time.monotonic()
        while not is_over(samples):
            if time.monotonic() - started > seconds:
                last = self.weir.call("decisions", self.pipeline, "--last", "1")["decisions"]
                causes = [own["reason"] for own in last]
                causes += self.weir.status(self.pipeline)["problems"]
                raise Failure("; ".join([f"waited {seconds:.0f} s in vain for {what}", *causes]))
            time.sleep(self.weir.interval - (time.monotonic() - started) % self.weir.interval)
            self.weir.children.check()
            samples += self._sample()
            self.tell_decisions()
        return samples

    def _sample(self) -> list[Sample]:
        status = self.weir.status(self.pipeline)
        self.was_limited |= any(worker["limit_millicores"] for worker in status["workers"])
        operators = {operator["name"]: operator for operator in status["operators"]}
        if status["p95_ms"] is None or any(
            own["moving_to"] or own["processed_per_second"] is None for own in operators.values()
        ):
            return []

        def sent(own: Json) -> float:
            events = own["processed_per_second"] * (own["selectivity"] or 0)
            return float(events * (own["output_size_bytes"] or 0))

        site = {name: self._sites[own["node"]] for name, own in operators.items()}
        crossing = (start for start, end in self._streams if site[start] != site[end])
        return [Sample(status, sum(sent(operators[start]) for start in crossing))]

    def tell_decisions(self) -> None:
        self.decisions = self.weir.actions(self.pipeline)
        for decision in self.decisions:
            number, effect = decision["id"], decision["effect"]
            if self._is_news(number, "decision"):
                lines = "".join(f"\n          {action}" for action in _actions(decision))
                self.narrate(f"Decision {number}: {decision['reason']}.{lines}")
            is_known = decision["migrations"] and effect and effect["kind"] != "pending"
            if is_known and self._is_news(number, "effect"):
                kind, summary = effect["kind"], effect["summary"]
                self.narrate(f"The effect of decision {number} ({kind}): {summary}.")

    def _is_news(self, decision: int, part: str) -> bool:
        is_news = (decision, part) not in self._told
        self._told.add((decision, part))
        return is_news
