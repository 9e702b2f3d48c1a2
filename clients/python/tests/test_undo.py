"""A rejected record leaves the state as it was."""

import random

import grpc
import pytest

import weir
from weir import _undo
from weir.testing import Harness

MEAN = """
    @weir.operator(initial=lambda: {{"count": 0, "sums": [0], "ballast": bytes({ballast})}})
    def mean(record, state):
        state["count"] += 1
        state["sums"][0] += record["value"]
        print("handled", state["count"])
        yield {{"mean": state["sums"][0] / state["count"]}}
        if "reject" in record:
            raise weir.Reject("late")
        if "emit" in record:
            yield {{"bad": {{"nan": float("nan"), "large": "x" * (1 << 20)}}[record["emit"]]}}

    mean.serve()
"""


@pytest.mark.parametrize("ballast", [0, 8 << 20])
def test_no_kind_of_rejection_changes_the_state(start, ballast):
    source = MEAN.format(ballast=ballast)
    program = start(source)
    faulty = [
        {},
        {"value": "text"},
        {"value": 100, "reject": True},
        {"value": 100, "emit": "nan"},
        {"value": 100, "emit": "large"},
    ]
    first, *rejected, last = program.process({"value": 2}, *faulty, {"value": 4})
    assert (first, last) == ([{"mean": 2}], [{"mean": 3}])
    assert all(isinstance(reason, str) for reason in rejected)
    assert program.log().count("handled 1\n") == 1

    program.process({})
    moved = start(source, snapshot=program.snapshot())
    assert moved.process({}, {"value": 6})[1] == [{"mean": 4}]


@pytest.mark.parametrize("work_per_save", [0, 8, 1e9])
def test_the_state_is_that_of_the_accepted_records_alone(monkeypatch, work_per_save):
    monkeypatch.setattr(_undo, "_WORK_PER_SAVE", work_per_save)

    @weir.operator
    def collect(record, state, sender):
        state.setdefault(sender, []).append(record.pop("n"))
        if record["bad"]:
            raise weir.Reject

    harness, expected, chance = Harness(collect), {}, random.Random(1)
    for n in range(4000):
        sender, is_bad = chance.choice("abc"), chance.random() < 0.2
        if is_bad:
            with pytest.raises(weir.Reject):
                harness.send({"n": n, "bad": True}, sender)
        else:
            harness.send({"n": n, "bad": False}, sender)
            expected.setdefault(sender, []).append(n)
        assert harness.state == expected


@pytest.mark.parametrize(("undo", "kept"), [(True, [1, 2]), (False, [1, -1, 2, -2])])
def test_with_a_small_state_no_record_is_handled_twice(undo, kept):
    handled = []

    @weir.operator(initial=list, undo=undo)
    def keep(record, state):
        handled.append(record["n"])
        state.append(record["n"])
        assert record["n"] > 0

    harness = Harness(keep)
    for n in (1, 2):
        harness.send({"n": n})
        with pytest.raises(weir.Reject):
            harness.send({"n": -n})
    assert (handled, harness.state) == ([1, -1, 2, -2], kept)


def test_a_large_state_is_not_copied_for_every_record():
    copies = []

    def encode(state):
        copies.append(len(state))
        return bytes(state)

    operator = weir.operator(
        initial=lambda: bytearray(16 << 20), codec=weir.Codec(encode, bytearray)
    )
    harness = Harness(operator(lambda record, state: None))
    for _ in range(1000):
        harness.send({})
    assert len(copies) < 100


def test_state_that_cannot_be_put_back_fails_the_call(start):
    program = start("""
        import threading

        seen = set()

        @weir.operator
        def once(record, state):
            # It cannot be copied now, so the record has to be handled again.
            state["lock"] = threading.Lock()
            assert record["n"] not in seen
            seen.add(record["n"])

        once.serve()
    """)
    with pytest.raises(grpc.RpcError, match="cannot undo a rejected record: AssertionError"):
        program.process({"n": 1}, {})


def test_slow_undoing_is_explained_once(start):
    program = start("""
        import time

        codec = weir.Codec(bytes, lambda data: time.sleep(0.4) or bytearray(data))
        weir.operator(initial=bytearray, codec=codec)(lambda record, state: record["n"]).serve()
    """)
    program.process({}, {}, {}, {})
    assert program.log().count("`undo=False`") == 1
