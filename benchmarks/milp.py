"""The exact placement problem as a mixed-integer program, solved by HiGHS.

A binary x[i,k] puts operator i on node k. A stream from i to j has a continuous y[k,l] for each
pair of nodes, whose rows sum to x[i,k] and whose columns sum to x[j,l]. That relaxation is far
tighter than y >= x + x - 1, which would make the solver look slower than it is.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from typing import Any

import highspy
import numpy as np

from costs import Choice, Costs, Resource
from flows import Operator, Stream

# Limits are strict, and HiGHS may overstep a row by 1e-6.
_FULL = 1 - 2e-6

Row = dict[int, float]


@dataclass(frozen=True)
class Solution:
    cost: float
    downtime_cost: float
    placement: dict[str, str]


@dataclass(frozen=True)
class Solve:
    seconds: float
    finished: bool
    improvements: list[tuple[float, float]]  # seconds, cost
    solution: Solution | None


class Program:
    def __init__(self, scenario: dict[str, Any]) -> None:
        self._costs = Costs(scenario)
        self._highs = highspy.Highs()  # type: ignore[no-untyped-call]
        self._highs.setOptionValue("output_flag", False)
        self._uses: dict[Resource, Row] = defaultdict(dict)
        self._worst_use: dict[Resource, float] = defaultdict(float)
        self._downtime = self._column(self._costs.per_unit["downtime"], highspy.kHighsInf)
        self._x = {op.name: self._place(op) for op in self._costs.flows.operators}
        for stream in self._costs.flows.streams:
            self._carry(stream)
        for resource, row in self._uses.items():
            # Rows that can never bind would only slow the solver down.
            if self._worst_use[resource] > _FULL:
                self._row(-highspy.kHighsInf, row, _FULL)

    def solve(self, time_limit: float, gap: float) -> Solve:
        """Only the solver's own run is timed: building the program in Python is not its fault."""
        highs = self._highs
        highs.setOptionValue("time_limit", time_limit)
        highs.setOptionValue("mip_rel_gap", gap)
        # Presolve gains little on this program, and can triple the time.
        highs.setOptionValue("presolve", "off")
        improvements: list[tuple[float, float]] = []
        highs.cbMipImprovingSolution.subscribe(
            lambda event: improvements.append(
                (event.data_out.running_time, event.data_out.objective_function_value)
            )
        )
        highs.run()
        seconds = highs.getRunTime()
        finished = highs.getModelStatus() != highspy.HighsModelStatus.kTimeLimit
        if highs.getInfo().primal_solution_status != int(highspy.kSolutionStatusFeasible):
            return Solve(seconds, finished, improvements, None)

        values = highs.getSolution().col_value
        placement = {op: node for op, x in self._x.items() for node in x if values[x[node]] > 0.5}
        cost = highs.getObjectiveValue()
        downtime_cost = self._costs.per_unit["downtime"] * values[self._downtime]
        improvements.append((seconds, cost))
        return Solve(seconds, finished, improvements, Solution(cost, downtime_cost, placement))

    def _place(self, op: Operator) -> dict[str, int]:
        choices = {
            node: choice
            for node in self._costs.network.nodes
            if (choice := self._costs.operator(op, node))
        }
        x = dict(zip(choices, self._alternatives(list(choices.values())), strict=True))
        for column in x.values():
            self._highs.changeColIntegrality(column, highspy.HighsVarType.kInteger)
        self._row(1, dict.fromkeys(x.values(), 1.0), 1)
        if self._costs.per_unit["downtime"]:
            pauses = {x[node]: choice.pause for node, choice in choices.items() if choice.pause}
            self._row(-highspy.kHighsInf, pauses | {self._downtime: -1.0}, 0)
        return x

    def _carry(self, stream: Stream) -> None:
        leaving = {node: {column: -1.0} for node, column in self._x[stream.sender].items()}
        arriving = {node: {column: -1.0} for node, column in self._x[stream.receiver].items()}
        choices = {
            ends: choice
            for ends in product(leaving, arriving)
            if (choice := self._costs.stream(stream, *ends))
        }
        columns = self._alternatives(list(choices.values()))
        for (sender, receiver), column in zip(choices, columns, strict=True):
            leaving[sender][column] = arriving[receiver][column] = 1.0
        for row in (*leaving.values(), *arriving.values()):
            self._row(0, row, 0)

    def _alternatives(self, choices: list[Choice]) -> list[int]:
        """A column for each of some choices, of which a plan takes exactly one."""
        columns = [self._column(choice.cost, 1) for choice in choices]
        worst: dict[Resource, float] = defaultdict(float)
        for column, choice in zip(columns, choices, strict=True):
            for resource, share in choice.uses.items():
                self._uses[resource][column] = share
                worst[resource] = max(worst[resource], share)
        for resource, share in worst.items():
            self._worst_use[resource] += share
        return columns

    def _column(self, cost: float, upper: float) -> int:
        column = self._highs.getNumCol()
        self._highs.addVar(0, upper)
        self._highs.changeColCost(column, cost)
        return column

    def _row(self, lower: float, row: Row, upper: float) -> None:
        columns = np.array(list(row), dtype=np.int32)
        self._highs.addRow(lower, upper, len(row), columns, np.array(list(row.values())))
