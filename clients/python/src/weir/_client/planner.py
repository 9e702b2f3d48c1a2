"""The client of `weir.v1.PlannerService`."""

from weir._client.base import READ_SECONDS, Client
from weir._client.messages import Json, to_message
from weir.v1 import planner_pb2 as pb
from weir.v1.scenario_pb2 import Evaluation, Scenario

# The planner's own bounds on a search: with no bound given, and with only `iterations`.
_DEFAULT_SEARCH_SECONDS = 60.0
_LONGEST_SEARCH_SECONDS = 3600.0


class Planner(Client):
    """Prices placements and searches for cheaper ones. It needs no other service."""

    _SERVICE = "PlannerService"
    _ROLE = "planner"
    _DEFAULT_ADDRESS = "127.0.0.1:7702"

    def evaluate(self, scenario: Scenario | Json) -> Evaluation:
        """Prices the scenario's own placement. An infeasible one is an answer, not an error."""
        request = pb.EvaluateRequest(scenario=to_message(Scenario, scenario))
        return self._call("Evaluate", request, pb.EvaluateResponse).evaluation

    def plan(
        self,
        scenario: Scenario | Json,
        *,
        algorithm: pb.Algorithm | str | None = None,
        iterations: int | None = None,
        time_limit_seconds: float | None = None,
        seed: int = 0,
        pareto: bool = False,
        exploration: float | None = None,
        gamma: float | None = None,
        lambda_: float | None = None,
    ) -> pb.PlanResponse:
        """The best placement found; check its `verdict`. The deadline allows for the search."""
        request = pb.PlanRequest(
            scenario=to_message(Scenario, scenario),
            algorithm=algorithm,
            iterations=iterations,
            time_limit_seconds=time_limit_seconds,
            seed=seed,
            pareto=pareto,
            exploration=exploration,
            gamma=gamma,
            **{"lambda": lambda_},
        )
        # A time limit that is out of range is for the planner to refuse.
        if time_limit_seconds is not None and 0 <= time_limit_seconds <= _LONGEST_SEARCH_SECONDS:
            search = time_limit_seconds
        else:
            search = _DEFAULT_SEARCH_SECONDS if iterations is None else _LONGEST_SEARCH_SECONDS
        return self._call("Plan", request, pb.PlanResponse, search + READ_SECONDS)
