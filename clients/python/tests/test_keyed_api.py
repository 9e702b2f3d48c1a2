"""The `keyed` decorator and its harness, with no subprocess."""

import re
import sys
import threading
import types
from pathlib import Path

import pytest

import weir
from weir.testing import Harness, KeyedHarness


@weir.keyed
def alarm(record, key):
    """Sets an alarm."""
    key.state.update(record)
    yield {"left": key.timer_seconds}
    if "after" in record:
        key.set_timer(record["after"])


@alarm.on_timer
def ring(key):
    if key.state.get("broken"):
        raise weir.Reject("broken")
    yield {"rang": key.value}
    if "every" in key.state:
        key.set_timer(key.state["every"])


def alarms(**records):
    harness = KeyedHarness(alarm, key="id")
    for name, record in records.items():
        harness.send({"id": name, **record})
    return harness


def rung(records):
    return "".join(record["rang"] for record in records)


def test_timers_run_out_in_order_and_may_be_set_again():
    harness = alarms(a={"after": 5}, b={"after": 2, "every": 2}, c={"after": 60})
    assert harness.advance(1.5) == []
    assert rung(harness.advance(5.5)) == "bbab"
    assert harness.timers == {"b": 1, "c": 53}


def test_a_record_leaves_a_timer_running_or_replaces_it():
    harness = alarms(a={"after": 5})
    harness.advance(2)
    assert harness.send({"id": "a"}) == [{"left": 3}]
    assert harness.timers == {"a": 3}
    harness.send({"id": "a", "after": 10})
    assert [rung(harness.advance(seconds)) for seconds in (9, 1, 100)] == ["", "a", ""]


def test_small_steps_add_up_exactly():
    harness = alarms(a={"after": 0.8})
    assert [rung(harness.advance(0.1)) for _ in range(8)] == [""] * 7 + ["a"]


def test_a_rejected_timer_stops_the_time_and_loses_no_output():
    harness = alarms(a={"after": 1}, b={"after": 2, "broken": True}, c={"after": 3})
    with pytest.raises(weir.Reject, match="broken"):
        harness.advance(10)
    assert harness.timers == {"c": 1}
    assert harness.states["b"]["broken"]
    assert rung(harness.advance(1)) == "ac"


def test_a_timer_that_never_lets_time_pass_fails_the_test():
    with pytest.raises(RuntimeError, match="'a' is set to 0 s without end"):
        alarms(a={"after": 0, "every": 0}).advance(1)
    assert len(alarms(a={"after": 0.001, "every": 0.001}).advance(11)) == 11_000


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_time_only_advances(seconds):
    with pytest.raises(ValueError, match="cannot advance"):
        alarms().advance(seconds)


def test_keys_are_compared_as_text():
    harness = KeyedHarness(weir.keyed(lambda record, key: {"text": key.value}), key="id")
    values = [7, 7.0, "7", 0.5, 1e21, 1e-7, True, None, [1, "é"]]
    texts = ["7", "7", "7", "0.5", "1" + "0" * 21, "0.0000001", "true", "null", '[1,"é"]']
    assert [harness.send({"id": value})[0]["text"] for value in values] == texts


def test_a_key_of_several_fields_is_a_tuple():
    harness = KeyedHarness(alarm, key=["site", "id"])
    harness.send({"id": 1, "site": "lyon", "after": 2})
    assert harness.timers == {("lyon", "1"): 2}
    assert list(harness.states) == [("lyon", "1")]


def test_a_record_needs_a_usable_key():
    with pytest.raises(weir.Reject, match="no field `id`"):
        alarms().send({})
    with pytest.raises(weir.Reject, match="longer than 1024 bytes"):
        alarms().send({"id": "é" * 512})


def test_a_key_at_its_initial_state_is_not_held():
    @weir.keyed(initial=lambda settings: settings["stock"])
    def stock(record, key):
        key.state += record["add"]

    harness = KeyedHarness(stock, {"stock": 2}, key="id")
    harness.send({"id": "a", "add": -2})
    assert harness.states == {"a": 0}
    harness.send({"id": "a", "add": 2})
    assert harness.states == {}


def test_a_state_has_from_one_byte_to_a_mebibyte():
    @weir.keyed(initial=lambda: b"new", codec=weir.Codec(bytes, bytes))
    def fill(record, key):
        key.state = bytes(record["size"])

    harness = KeyedHarness(fill, key="id")
    harness.send({"id": "a", "size": 1 << 20})
    with pytest.raises(weir.Reject, match="larger than 1 MiB: it has 1,048,577 bytes"):
        harness.send({"id": "a", "size": (1 << 20) + 1})
    with pytest.raises(weir.Reject, match="made no bytes"):
        harness.send({"id": "a", "size": 0})
    assert harness.states == {"a": bytes(1 << 20)}


def test_wrong_settings_or_initial_state_fail_at_the_start():
    def function(record, key):
        return record

    with pytest.raises(TypeError, match="secnds"):
        KeyedHarness(weir.keyed(settings=lambda seconds: 0)(function), {"secnds": 1}, key="id")
    with pytest.raises(TypeError, match="cannot pickle"):
        KeyedHarness(weir.keyed(initial=threading.Lock)(function), key="id")


@pytest.mark.parametrize(
    "function",
    [lambda record: None, lambda key: None, lambda key, record: 0, lambda record, key, state: 0],
)
def test_a_wrong_signature_is_refused(function):
    with pytest.raises(TypeError, match="a keyed operator takes a record, then `key`"):
        weir.keyed(function)


@pytest.mark.parametrize("function", [lambda: 0, lambda record, key: 0, lambda key, sender: 0])
def test_a_wrong_signature_for_a_timer_is_refused(function):
    with pytest.raises(TypeError, match="a timer's function takes a key"):
        weir.keyed(lambda record, key: None).on_timer(function)


def test_there_is_one_function_for_timers():
    with pytest.raises(TypeError, match="already"):
        alarm.on_timer(lambda key: None)
    assert (alarm.__name__, alarm.__doc__, ring.__name__) == ("alarm", "Sets an alarm.", "ring")


def test_each_harness_names_the_other():
    with pytest.raises(TypeError, match="needs a KeyedHarness"):
        Harness(alarm)
    with pytest.raises(TypeError, match="needs a Harness"):
        KeyedHarness(weir.operator(lambda record: record), key="id")
    with pytest.raises(ValueError, match="at least one field"):
        KeyedHarness(alarm, key=[])


def test_the_readme_shows_the_example_and_a_test_that_passes(monkeypatch, silence_source):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert silence_source in blocks
    monkeypatch.setitem(sys.modules, "silence", module := types.ModuleType("silence"))
    exec(silence_source, vars(module))
    [test] = [block for block in blocks if "KeyedHarness" in block]
    exec(test, names := {})
    names["test_a_silent_sensor_is_reported_and_forgotten"]()
