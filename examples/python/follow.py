"""Runs a pipeline, follows what Weir decides for it, and asks why.

mkdir -p weir-data && cp examples/readings.jsonl weir-data/
weir up &
python examples/python/follow.py 127.0.0.1:7700
"""

import argparse

import weir
from weir.v1.analyzer_pb2 import OUTCOME_DONE, Decision, PipelineState

NAME = "hot-readings"
# A weir.v1.Pipeline in protobuf's JSON form. The filter starts on the wrong side of the WAN.
PIPELINE = {
    "name": NAME,
    "slo": {"p95_seconds": 0.5},
    "operators": [
        {
            "name": "in",
            "kind": "file-source",
            "pin": "edge-1",
            "config": {"path": "readings.jsonl", "rate": 200, "loop": True},
        },
        {"name": "hot", "kind": "filter", "config": {"expression": "temperature > 60"}},
        {"name": "out", "kind": "file-sink", "pin": "cloud-1", "config": {"path": "hot.jsonl"}},
    ],
    "streams": [{"from": "in", "to": "hot"}, {"from": "hot", "to": "out"}],
    "placement": {"hot": "cloud-1"},
}


def show_status(analyzer: weir.Analyzer) -> None:
    [pipeline] = analyzer.get_status(NAME).pipelines
    print("state:", PipelineState.Name(pipeline.state))
    for operator, owner in sorted(pipeline.deployment.operators.items()):
        print(f"  {operator} is on {owner.node}")


def follow_until_a_move(decisions: weir.DecisionWatch) -> Decision:
    """A decision comes again when it changes, as when its move ends or its effect is known."""
    while True:
        decision = next(decisions)
        print(f"decision {decision.id}: {decision.headline}")
        if decision.migrations and decision.outcome == OUTCOME_DONE:
            return decision


def explain(analyzer: weir.Analyzer, decision: Decision) -> None:
    for passage in analyzer.get_decision(decision.id).explanation.passages:
        print(passage.title)
        for sentence in passage.sentences:
            print(" ", sentence)


def main(analyzer: weir.Analyzer) -> None:
    # The watch starts first, so that it misses nothing.
    with analyzer.watch_decisions(NAME, only="actions", timeout=300) as decisions:
        print("applied revision", analyzer.apply_pipeline(PIPELINE).revision)
        try:
            show_status(analyzer)
            explain(analyzer, follow_until_a_move(decisions))
            show_status(analyzer)
        finally:
            analyzer.delete_pipeline(NAME)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs a pipeline until Weir moves a part of it.")
    parser.add_argument("address", nargs="?", help="the analyzer's HOST:PORT")
    with weir.Analyzer(parser.parse_args().address) as analyzer:
        main(analyzer)
