"""State, carried from one process to another."""

import re
from pathlib import Path

import grpc
import pytest


def test_the_example_keeps_its_peaks_across_a_move(start, peak_source):
    first = start(peak_source)
    first.process({"sensor": 1, "value": 9}, {"sensor": "1", "value": -3})
    second = start(peak_source, snapshot=first.snapshot())
    assert second.process({"sensor": 1, "value": 2}, {"sensor": "1", "value": -5}) == [
        [{"sensor": 1, "value": 2, "peak": 9}],
        [{"sensor": "1", "value": -5, "peak": -3}],
    ]


@pytest.mark.parametrize(("window", "means"), [(1, [10, 20]), (4, [5, 8.75])])
def test_the_readmes_example_follows_a_new_window(start, window, means):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    [source] = [block for block in blocks if "def smooth" in block]
    first = start(source, settings={"field": "v", "window": 2})
    first.process({"v": 1}, {"v": 2}, {"v": 3})
    second = start(source, settings={"field": "v", "window": window}, snapshot=first.snapshot())
    assert [output["mean"] for [output] in second.process({"v": 10}, {"v": 20})] == means


def test_state_keeps_its_types(start):
    source = """
        from collections import Counter, deque
        from dataclasses import dataclass

        @dataclass
        class Window:
            values: deque

        @weir.operator
        def remember(record, state):
            if record:
                state[1] = (2, {3}, b"4", float("nan"), -0.0, 10**30)
                state[5, 6] = [Window(deque([7], maxlen=2)), Counter("aa")]
            return {"state": repr(state)}

        remember.serve()
    """
    first = start(source)
    before = first.process({"fill": True})
    assert "Window(values=deque([7], maxlen=2))" in before[0][0]["state"]
    assert start(source, snapshot=first.snapshot()).process({}) == before


def test_large_state_travels_in_pieces_that_may_be_cut_anew(start):
    source = """
        import hashlib, os

        @weir.operator(initial=bytearray)
        def hoard(record, state):
            state += os.urandom(record["add"])
            return {"size": len(state), "hash": hashlib.sha256(state).hexdigest()}

        hoard.serve()
    """
    first = start(source)
    before = first.process({"add": 20 << 20})
    assert before[0][0]["size"] == 20 << 20
    pieces = first.snapshot()
    assert max(map(len, pieces)) <= 1 << 20
    data = b"".join(pieces)
    recut = [b"", *(data[at : at + 999_999] for at in range(0, len(data), 999_999))]
    assert start(source, snapshot=recut).process({"add": 0}) == before


@pytest.mark.parametrize("pieces", [[], [b""], [b"", b""]])
def test_restoring_no_bytes_starts_afresh(start, peak_source, pieces):
    program = start(peak_source)
    program.process({"sensor": "a", "value": 9})
    program.restore(pieces)
    assert program.process({"sensor": "a", "value": 1})[0][0]["peak"] == 1


def test_an_operator_without_state_sends_no_snapshot(start):
    assert start("weir.operator(lambda record: record).serve()").snapshot() == []


def test_a_codec_may_encode_state_as_no_bytes(start):
    source = """
        @weir.operator(initial=lambda: bytearray(b"ab"), codec=weir.Codec(bytes, bytearray))
        def take(record, state):
            return {"taken": chr(state.pop())} if state else None

        take.serve()
    """
    program = start(source)
    assert program.process({}) == [[{"taken": "b"}]]
    assert b"".join(program.snapshot()).endswith(b"a")
    assert program.process({}) == [[{"taken": "a"}]]
    assert start(source, snapshot=program.snapshot()).process({}) == [[]]


def test_a_damaged_snapshot_fails_the_restore(start, peak_source):
    program = start(peak_source)
    truncated = b"".join(program.snapshot())[:-1]
    for data in (truncated, b"{}"):
        with pytest.raises(grpc.RpcError, match="cannot restore the state"):
            program.restore([data])


def test_state_that_cannot_be_encoded_fails_the_snapshot(start):
    program = start("""
        import threading

        @weir.operator
        def spoil(record, state):
            state["lock"] = threading.Lock()

        spoil.serve()
    """)
    program.process({})
    with pytest.raises(grpc.RpcError, match="cannot encode the state: TypeError: cannot pickle"):
        program.snapshot()


def test_initial_state_that_cannot_be_encoded_stops_the_program(launch):
    program = launch("""
        import threading

        weir.operator(initial=threading.Lock)(lambda record, state: record).serve()
    """)
    assert program.exit_status() == 1
    assert "cannot pickle" in program.log()
