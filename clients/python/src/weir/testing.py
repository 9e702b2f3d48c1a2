"""Runs an operator in a unit test, without Weir."""

import json
from collections.abc import Mapping
from typing import Any

from weir._instance import Instance
from weir._operator import Operator
from weir._records import MAX_RESPONSE_BYTES, Record
from weir._rejections import Reject, reason_for
from weir._undo import UndoError

__all__ = ["Harness"]


class Harness:
    """Runs an operator as Weir does: records and settings pass through JSON, and state through
    its codec."""

    def __init__(
        self, operator: Operator[..., Any], settings: Mapping[str, Any] | None = None
    ) -> None:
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
