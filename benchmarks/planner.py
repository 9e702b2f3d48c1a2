#!/usr/bin/env python3
"""Measures the default planner against the best known answers. Exits 1 if it misses a target.

SCENARIO_DIR holds FAMILY-N.json files, each with its best known answer in FAMILY-N.expected.json.
The answers are proven for the families `paper` and `tight`. Each figure is the worst of 3 seeds.
HiGHS solves the same problem in the same run, but cannot price `contended` scenarios, whose
operators share queues. Times leave out the scenarios that start at their best answer.
"""

import sys
import time

import optimality
import scale
import scenarios
import weir

SMALL = "paper", "tight", "contended"
LARGE = "backbone", "fleet"
SOLVER_SECONDS = 20.0
# Keeps the whole run under four minutes even if every solve would reach its limit.
DEADLINE_SECONDS = 210.0


def main() -> int:
    parser = weir.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--no-solver", action="store_true", help="leave HiGHS out")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    cases = {family: scenarios.cases(args.scenarios, f"{family}-*") for family in SMALL + LARGE}
    if not any(cases.values()):
        parser.error(f"no scenario in {args.scenarios} has a NAME.expected.json beside it")

    # Large scenarios go first: once HiGHS has run, this script's size would hide Weir's.
    large: list[scale.Result] = []
    started = time.monotonic()
    for family in filter(cases.get, LARGE):
        fleets = [scale.measure(args.weir, case, args.seeds) for case in cases[family]]
        print(f"### {family}\n\n{scale.table(fleets)}", flush=True)
        large += fleets

    # The deadline is for the default three seeds; more must not eat the solver's time.
    deadline = started + DEADLINE_SECONDS * max(1, args.seeds / 3)
    small: list[optimality.Result] = []
    for family in filter(cases.get, SMALL):
        results = []
        for case in cases[family]:
            search = optimality.search(args.weir, case, args.seeds)
            limit = min(SOLVER_SECONDS, deadline - time.monotonic())
            skip = args.no_solver or limit <= 0
            exact = None if skip else optimality.exact(args.weir, case, limit)
            results.append(optimality.Result(case, search, exact))
        print(f"### {family}\n\n{optimality.table(results)}", flush=True)
        small += results

    lines = (optimality.summary(small) if small else []) + (scale.summary(large) if large else [])
    misses = [miss for result in small + large for miss in result.misses()]
    lines += [f"MISSED {miss}." for miss in misses] or ["Every target is met."]
    print("### Summary\n", *(f"- {line}" for line in lines), sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
