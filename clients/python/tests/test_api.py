"""The decorator and the harness, with no subprocess."""

import runpy
from collections import deque
from dataclasses import dataclass

import pytest

import weir
from weir.testing import Harness


@dataclass
class Settings:
    window: int


@weir.operator(settings=Settings, initial=lambda settings: deque(maxlen=settings.window))
def recent(record, state, sender):
    """Lists the latest values."""
    state.append(record["value"])
    return {sender: tuple(state)}


def test_the_harness_carries_state_through_a_restart():
    harness = Harness(recent, {"window": 2})
    assert harness.send({"value": 1}) == [{"test": [1]}]
    harness.send({"value": 2})
    before = harness.state
    harness.restart()
    assert harness.state == before and harness.state is not before
    assert harness.send({"value": 3}, sender="in") == [{"in": [2, 3]}]


def test_the_harness_raises_the_reason_that_weir_would_get():
    with pytest.raises(weir.Reject, match=r"^KeyError: 'value'$") as rejection:
        Harness(recent, {"window": 2}).send({})
    assert isinstance(rejection.value.__cause__, KeyError)


def test_a_misspelt_setting_fails_at_the_start():
    with pytest.raises(TypeError, match="windw"):
        Harness(recent, {"windw": 2})


def test_an_operator_is_still_its_function():
    assert recent({"value": 2}, [1], "in") == {"in": (1, 2)}
    assert (recent.__name__, recent.__doc__) == ("recent", "Lists the latest values.")


def test_importing_an_operators_file_does_not_serve(tmp_path, peak_source):
    (tmp_path / "peak.py").write_text(peak_source)
    peak = runpy.run_path(str(tmp_path / "peak.py"), run_name="peak")["peak"]
    assert Harness(peak).send({"sensor": "a", "value": 1})[0]["peak"] == 1


def test_a_function_in_an_imported_module_does_serve(monkeypatch):
    monkeypatch.delenv("WEIR_SOCKET", raising=False)
    with pytest.raises(SystemExit, match="WEIR_SOCKET is not set"):
        recent.serve()


@pytest.mark.parametrize(
    "function",
    [lambda: None, lambda record, stat: None, lambda state, record: None, lambda state: None],
)
def test_a_wrong_signature_is_refused(function):
    with pytest.raises(TypeError, match="an operator takes a record, then"):
        weir.operator(function)


def test_an_async_function_is_refused():
    async def fetch(record):
        return record

    with pytest.raises(TypeError, match="async"):
        weir.operator(fetch)


def test_initial_state_needs_a_state_parameter():
    with pytest.raises(TypeError, match="`state` parameter"):
        weir.operator(initial=list)(lambda record: record)


def test_state_that_cannot_change_is_refused():
    with pytest.raises(TypeError, match="changed in place, which int does not allow"):
        Harness(weir.operator(initial=int)(lambda record, state: record))
