"""Keyed operators, as a worker sees them: states come with a batch, and changes go back."""

import json
import pickle

import grpc
import pytest

from weir.v1 import operator_pb2 as pb

# A record holds the code to run. A timer runs the code in its key's state.
SCRIPTED = """
    import pickle, threading

    def decode(data):
        print("decoded")
        return pickle.loads(data)

    def run(code, **names):
        exec(code, globals(), names)
        return names.get("out")

    @weir.keyed(codec=weir.Codec(pickle.dumps, decode))
    def scripted(record, key, sender, settings):
        return run(record["code"], key=key, sender=sender, settings=settings)

    @scripted.on_timer
    def ring(key, settings):
        return run(key.state["code"], key=key, settings=settings)

    scripted.serve()
"""

COUNT = "key.state['n'] = key.state.get('n', 0) + 1; out = key.state"
TIMER = object()


def held(*key, state=None, timer=None):
    value = b"" if state is None else pickle.dumps(state)
    return pb.KeyState(key=key, value=value, timer_seconds=timer)


def exchange(program, states, *inputs):
    """Sends pairs of a key's index and code, a record or TIMER. Returns results, and changes by
    index with their states decoded."""
    request = pb.ProcessRequest(states=states)
    for index, what in inputs:
        if what is TIMER:
            request.inputs.add(state=index, is_timer=True)
        else:
            record = {"code": what} if isinstance(what, str) else what
            request.inputs.add(state=index, record=json.dumps(record), sender="in")
    response = program.exchange(request)
    changes = {}
    for change in response.changes:
        assert change.state not in changes
        fields = {field.name: value for field, value in change.ListFields()}
        fields.pop("state", None)
        if fields.get("value"):
            fields["value"] = pickle.loads(fields["value"])
        changes[change.state] = fields
    return program.outcomes(response), changes


@pytest.fixture
def program(start):
    return start(SCRIPTED, settings={"unit": "C"})


def test_inputs_of_one_key_see_each_others_changes(program):
    states = [held("a", state={"n": 10}), held("b")]
    results, changes = exchange(program, states, (0, COUNT), (1, COUNT), (0, COUNT), (1, COUNT))
    assert results == [[{"n": 11}], [{"n": 1}], [{"n": 12}], [{"n": 2}]]
    assert changes == {0: {"value": {"n": 12}}, 1: {"value": {"n": 2}}}


def test_nothing_is_remembered_between_batches(program):
    for _ in range(2):
        assert exchange(program, [held("a")], (0, COUNT))[0] == [[{"n": 1}]]
    assert program.snapshot() == []


def test_a_state_is_decoded_once_in_a_batch_and_only_if_it_is_used(program):
    before = program.log().count("decoded")
    states = [held("a", state={"n": 1}), held("b", state={"n": 1})]
    exchange(program, states, *[(0, COUNT), (0, "pass"), (1, "key.set_timer(1)")] * 5)
    assert program.log().count("decoded") == before + 1


def test_the_function_sees_its_key_settings_and_sender(program):
    code = "out = {'key': key.values, 'left': key.timer_seconds, 'from': sender, **settings}"
    states = [held("a", "", timer=0), held("☃")]
    inputs = (0, code), (1, code), (1, "out = {'key': key.value}"), (0, "key.value")
    assert exchange(program, states, *inputs)[0] == [
        [{"key": ["a", ""], "left": 0, "from": "in", "unit": "C"}],
        [{"key": ["☃"], "left": None, "from": "in", "unit": "C"}],
        [{"key": "☃"}],
        "ValueError: the key has 2 fields, so use `key.values`",
    ]


def test_only_what_has_changed_is_sent(program):
    old, new = held("old", state={"n": 1}, timer=9), held("new")
    cases = [
        (old, ["out = key.state"], None),
        (new, ["out = key.state"], None),
        (old, [COUNT, "key.state['n'] -= 1"], None),
        (old, [COUNT], {"value": {"n": 2}}),
        (old, ["key.state = None"], {"value": None}),
        (old, ["key.state.clear()"], {"value": b""}),
        (old, ["key.set_timer(9)"], {"timer_seconds": 9}),
        (new, ["key.set_timer(5)", "key.set_timer(0)", "pass"], {"timer_seconds": 0}),
        (old, ["key.cancel_timer()"], {"cancel_timer": True}),
        (new, ["key.cancel_timer()"], None),
        (new, ["key.set_timer(1)", "key.cancel_timer()"], None),
        (old, [COUNT, "key.forget()"], {"value": b"", "cancel_timer": True}),
        (new, [COUNT, "key.forget()"], None),
        (old, [COUNT, "key.forget()", COUNT, COUNT, COUNT], {"value": {"n": 3}, "cancel_timer": 1}),
        (old, [COUNT, "key.forget(); key.state['m'] = 1"], {"value": {"m": 1}, "cancel_timer": 1}),
        (old, ["key.forget(); key.set_timer(2)"], {"value": b"", "timer_seconds": 2}),
    ]
    for state, codes, change in cases:
        results, changes = exchange(program, [state], *((0, code) for code in codes))
        assert all(isinstance(result, list) for result in results), results
        assert changes.get(0) == change, codes


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("raise weir.Reject('no')", "no"),
        ("key.forget(); 1 / 0", "ZeroDivisionError: division by zero"),
        ("out = {'x': {1}}", "the output is not JSON"),
        ("key.state['x'] = threading.Lock()", "cannot encode the key's state: TypeError: cannot"),
        ("key.state['x'] = bytes(1 << 20)", "the key's state is larger than 1 MiB"),
        ("key.stat = {}", "AttributeError"),
    ],
)
def test_a_rejected_record_leaves_the_state_and_the_timer(program, code, reason):
    spoil = f"key.state['n'] += 100; key.set_timer(100); {code}"
    states = [held("a", state={"n": 1}, timer=9), held("b", state={"n": 1}, timer=9)]
    inputs = (0, spoil), (1, f"{COUNT}; key.set_timer(2)"), (1, spoil), (1, COUNT)
    (first, _, third, last), changes = exchange(program, states, *inputs)
    assert first.startswith(reason) and third.startswith(reason)
    assert last == [{"n": 3}]
    assert changes == {1: {"value": {"n": 3}, "timer_seconds": 2}}


def test_a_timer_takes_from_no_time_to_a_year(program):
    year = 365 * 24 * 3600
    wrong = ["-1", "float('nan')", "float('inf')", f"{year} + 1"]
    inputs = [(0, f"key.set_timer({seconds})") for seconds in [year, *wrong]]
    (first, *reasons), changes = exchange(program, [held("a")], *inputs)
    assert first == []
    assert all("a timer takes from 0 seconds to a year" in reason for reason in reasons)
    assert changes == {0: {"timer_seconds": year}}


def test_a_timer_emits_changes_and_rejects_as_a_record_does(program):
    codes = [
        "out = [{'key': key.value}, settings]; key.forget()",
        "key.set_timer(3)",
        "key.set_timer(3); key.state.clear(); 1 / 0",
    ]
    states = [held(name, state={"code": code}) for name, code in zip("abc", codes, strict=True)]
    results, changes = exchange(program, states, (0, TIMER), (1, TIMER), (2, TIMER), (0, COUNT))
    assert results == [
        [{"key": "a"}, {"unit": "C"}],
        [],
        "ZeroDivisionError: division by zero",
        [{"n": 1}],
    ]
    assert changes == {0: {"value": {"n": 1}}, 1: {"timer_seconds": 3}}
    assert program.log().count("Traceback") == 1


def test_timers_need_a_function(start):
    program = start("weir.keyed(lambda record, key: key.set_timer(1)).serve()")
    (timer, record), changes = exchange(program, [held("a")], (0, TIMER), (0, {}))
    assert timer == "a timer ran out, and the operator has no `on_timer` function"
    assert record.startswith("TypeError: a timer needs a function")
    assert changes == {}


def test_a_state_that_cannot_be_decoded_rejects_until_it_is_forgotten(program):
    states = [pb.KeyState(key=["a"], value=b"{}")]
    (reason, *rest), _ = exchange(program, states, (0, COUNT), (0, "key.forget()"), (0, COUNT))
    assert reason.startswith("cannot decode the key's state: UnpicklingError")
    assert rest == [[], [{"n": 1}]]


def test_states_and_outputs_share_the_response(program):
    grow = "key.state['x'] = bytes(1_000_000)"
    emit = "key.set_timer(1); out = {'x': 'x' * 1_000_000}"
    refuse = "raise weir.Reject('x' * 5000)"
    states = [held(str(index)) for index in range(1024)]
    inputs = [(index, grow if index < 20 else emit) for index in range(21)]
    results, changes = exchange(program, states, *inputs, *((n, refuse) for n in range(21, 1024)))
    assert results[:15] == [[]] * 15
    assert {*results[15:20]} == {
        "the key's state does not fit in the 16 MiB that a batch may produce"
    }
    assert results[20] == "the output does not fit in the 16 MiB that a batch may produce"
    assert results[21:] == ["x" * 1000] * 1003
    assert list(changes) == list(range(15))


def test_a_key_takes_room_for_its_last_state_only(program):
    inputs = [(0, f"key.state = bytes([{n}]) * 1_000_000") for n in range(40)]
    results, changes = exchange(program, [held("a")], *inputs)
    assert results == [[]] * 40
    assert changes == {0: {"value": bytes([39]) * 1_000_000}}


def test_a_pipeline_without_a_key_is_told_to_set_one(program):
    first, second = program.process({"code": "pass"}, {"code": "pass"})
    assert first == second and "set `config.key`" in first


def test_state_that_is_not_by_key_is_not_dropped_silently(program, start, peak_source):
    program.restore([b"", b""])
    with pytest.raises(grpc.RpcError, match="cannot take over state that is not by key"):
        program.restore(start(peak_source).snapshot())


def test_an_operator_that_is_not_keyed_ignores_states_and_timers(start, peak_source):
    states = [held("a", state={"n": 1}, timer=3), held("b")]
    reading = {"sensor": "a", "value": 9}
    results, changes = exchange(start(peak_source), states, (1, TIMER), (0, reading))
    assert (results, changes) == ([[], [{**reading, "peak": 9}]], {})


def test_the_example_counts_and_reports_silence(start, silence_source):
    program = start(silence_source, settings={"seconds": 5})
    states = [held("dock", state={"n": 3}), held("office")]
    results, changes = exchange(program, states, (0, TIMER), (1, {"sensor": "office"}))
    assert results == [[{"sensor": "dock", "silent": True, "n": 3}], [{"sensor": "office", "n": 1}]]
    assert changes == {0: {"value": b""}, 1: {"value": {"n": 1}, "timer_seconds": 5}}
