"""Runs an operator in a unit test, without Weir."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from weir._instance import Instance
from weir._key import Entry
from weir._keyed import KeyedOperator
from weir._keyed_instance import KeyedInstance
from weir._operator import Operator
from weir._records import MAX_RESPONSE_BYTES, Record
from weir._rejections import Reject, reason_for
from weir._undo import UndoError

__all__ = ["Harness", "KeyedHarness"]

# Simulated time is in whole nanoseconds, so that three steps of 0.1 s reach a timer of 0.3 s.
_SECOND = 10**9
_MOST_TIMERS_AT_ONE_MOMENT = 10_000
_MAX_KEY_BYTES = 1024

_Values = tuple[str, ...]


class Harness:
    """Runs an operator as Weir does: records and settings pass through JSON, and state through
    its codec."""

    def __init__(
        self, operator: Operator[..., Any], settings: Mapping[str, Any] | None = None
    ) -> None:
        if isinstance(operator, KeyedOperator):
            raise TypeError("a keyed operator needs a KeyedHarness")
        self._operator = operator
        self._settings = json.dumps(dict(settings or {}), allow_nan=False)
        self._instance = self._start()

    @property
    def state(self) -> Any:  # noqa: ANN401 - its type is the operator's choice
        """The operator's state, or None if it has none."""
        return self._instance.state

    def send(self, record: Record, sender: str = "test") -> list[Record]:
        """The records that the operator emits. Raises `Reject` if it makes a dead letter."""
        text = json.dumps(record, allow_nan=False)
        try:
            outputs, _ = self._instance.process(text, sender, MAX_RESPONSE_BYTES)
        except UndoError:
            raise
        except Exception as error:
            raise Reject(reason_for(error)) from error
        return [json.loads(output) for output in outputs]

    def restart(self) -> None:
        """Carries the state to a new instance of the operator, as a move does."""
        successor = self._start()
        successor.restore(self._instance.snapshot())
        self._instance = successor

    def _start(self) -> Instance:
        return Instance(self._operator, json.loads(self._settings))


class KeyedHarness:
    """Runs a keyed operator as Weir does, with `key` as its `config.key`. Each input is a batch of
    its own, so state passes through the codec every time. Time passes only in `advance`."""

    def __init__(
        self,
        operator: KeyedOperator[..., Any],
        settings: Mapping[str, Any] | None = None,
        *,
        key: str | Sequence[str],
    ) -> None:
        if not isinstance(operator, KeyedOperator):
            raise TypeError("an operator that is not keyed needs a Harness")
        self._fields = (key,) if isinstance(key, str) else tuple(key)
        if not self._fields:
            raise ValueError("`key` needs at least one field")
        made = json.loads(json.dumps(dict(settings or {}), allow_nan=False))
        self._instance = KeyedInstance(operator, made)
        self._states: dict[_Values, bytes] = {}
        self._deadlines: dict[_Values, int] = {}
        self._now = 0
        self._emitted: list[Record] = []

    @property
    def states(self) -> dict[Any, Any]:
        """A copy of each state that Weir would hold, by the key's text. A key of several fields is
        a tuple."""
        decode = self._instance.format.decode
        return {_shown(values): decode(data) for values, data in self._states.items()}

    @property
    def timers(self) -> dict[Any, float]:
        """The seconds that each timer has left, by key as in `states`."""
        return {_shown(values): self._left(due) for values, due in self._deadlines.items()}

    def send(self, record: Record, sender: str = "test") -> list[Record]:
        """The records that the operator emits. Raises `Reject` if it makes a dead letter."""
        text = json.dumps(record, allow_nan=False)
        return self._run(
            _key_of(json.loads(text), self._fields),
            lambda entry, room: self._instance.process(entry, text, sender, room),
        )

    def advance(self, seconds: float) -> list[Record]:
        """Lets time pass, and returns what the timers emit, the earliest first.

        A timer that makes a dead letter stops the time there, and raises `Reject`. What the timers
        before it emitted then comes with the next call.
        """
        if not 0 <= seconds < math.inf:
            raise ValueError(f"time cannot advance by {seconds!r} seconds")
        end = self._now + round(seconds * _SECOND)
        runs: Counter[_Values] = Counter()
        while self._deadlines:
            values, due = min(self._deadlines.items(), key=lambda timer: timer[1])
            if due > end:
                break
            if due > self._now:
                runs.clear()
            runs[values] += 1
            if runs[values] > _MOST_TIMERS_AT_ONE_MOMENT:
                raise RuntimeError(f"the timer of {_shown(values)!r} is set to 0 s without end")
            self._now = due
            del self._deadlines[values]
            self._emitted += self._run(values, self._instance.process_timer)
        self._now = end
        emitted, self._emitted = self._emitted, []
        return emitted

    def _run(
        self, values: _Values, process: Callable[[Entry, int], tuple[list[str], int]]
    ) -> list[Record]:
        due = self._deadlines.get(values)
        left = None if due is None else self._left(due)
        entry = Entry(values, self._states.get(values, b""), left)
        try:
            outputs, _ = process(entry, MAX_RESPONSE_BYTES)
        except Exception as error:
            raise Reject(reason_for(error)) from error
        if entry.data:
            self._states[values] = entry.data
        else:
            self._states.pop(values, None)
        if entry.timer_has_changed:
            # Removed first, so that timers which tie run out in the order in which they were set.
            self._deadlines.pop(values, None)
            if entry.timer_seconds is not None:
                self._deadlines[values] = self._now + round(entry.timer_seconds * _SECOND)
        return [json.loads(output) for output in outputs]

    def _left(self, due: int) -> float:
        return (due - self._now) / _SECOND


def _key_of(record: Record, fields: Sequence[str]) -> _Values:
    for field in fields:
        if field not in record:
            raise Reject(f"the record has no field `{field}`")
    values = tuple(_key_text(record[field]) for field in fields)
    # Weir counts a byte after each field.
    if sum(len(value.encode()) + 1 for value in values) > _MAX_KEY_BYTES:
        raise Reject(f"its key is longer than {_MAX_KEY_BYTES} bytes")
    return values


def _key_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        # Weir writes no exponent, and takes 7.0 for the same key as 7.
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _shown(values: _Values) -> str | _Values:
    return values[0] if len(values) == 1 else values
