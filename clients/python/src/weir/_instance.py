"""A running operator: its function, settings and state, with no transport."""

import inspect
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import partial
from time import perf_counter
from typing import Any

from weir._operator import Operator
from weir._records import MAX_RESPONSE_BYTES, decode_input, encode_output
from weir._rejections import reason_for
from weir._undo import Undo, UndoError

_PIECE_BYTES = 1 << 20
# To Weir, no bytes mean no state, yet a codec may well encode some state as no bytes.
_SNAPSHOT_PREFIX = b"\x01"
_IMMUTABLE = (type(None), int, float, complex, str, bytes, frozenset)


class Instance:
    def __init__(self, operator: Operator[..., Any], settings: Mapping[str, Any]) -> None:
        self._operator = operator
        self._settings = operator.make_settings(**settings)
        self._stateful = "state" in operator.parameters
        self._wants_sender = "sender" in operator.parameters
        self._arguments: dict[str, object] = {}
        if "settings" in operator.parameters:
            self._arguments["settings"] = self._settings
        self._undo = Undo(operator.codec) if self._stateful and operator.undo else None
        self.undo_seconds = 0.0
        self.restore([])
        # State that the codec cannot carry should fail now, rather than at the first move.
        self.restore(self.snapshot())

    @property
    def state(self) -> object:
        return self._arguments.get("state")

    def process(self, record: str, sender: str, room: int) -> tuple[list[str], int]:
        """The output as JSON, and how many of the `room` bytes it leaves.

        If it raises anything but `UndoError`, the record is rejected and the state is as before.
        """
        if self._undo is None:
            return self._handle(record, sender, room)
        began = perf_counter()
        try:
            result = self._handle(record, sender, room)
        except Exception:
            self._take_back(self._undo)
            raise
        self._undo.accept(record, sender, perf_counter() - began, self.state)
        return result

    def snapshot(self) -> Iterator[bytes]:
        if not self._stateful:
            return
        data = memoryview(self._operator.codec.encode(self.state))
        yield _SNAPSHOT_PREFIX
        for start in range(0, len(data), _PIECE_BYTES):
            yield bytes(data[start : start + _PIECE_BYTES])

    def restore(self, pieces: Iterable[bytes]) -> None:
        data = _join_snapshot(pieces)
        if self._stateful:
            codec = self._operator.codec
            self._arguments["state"] = self._initial() if data is None else codec.decode(data)
        if self._undo is not None:
            self._undo.save(self.state)

    def _handle(self, record: str, sender: str, room: int) -> tuple[list[str], int]:
        if self._wants_sender:
            self._arguments["sender"] = sender
        output = self._operator.function(decode_input(record), **self._arguments)
        return encode_output(output, room)

    def _take_back(self, undo: Undo) -> None:
        began = perf_counter()
        try:
            self._arguments["state"] = undo.rebuild(self._replay)
        except Exception as error:
            raise UndoError(f"cannot undo a rejected record: {reason_for(error)}") from error
        self.undo_seconds += perf_counter() - began

    def _replay(self, state: object, record: str, sender: str) -> None:
        self._arguments["state"] = state
        # What it prints is in the log already.
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace")):
            self._handle(record, sender, MAX_RESPONSE_BYTES)

    def _initial(self) -> object:
        state = bind_settings(self._operator.make_state, self._settings)()
        if isinstance(state, _IMMUTABLE):
            raise TypeError(
                f"state is changed in place, which {type(state).__name__} does not allow:"
                " keep it in a dict or a dataclass"
            )
        return state


def _join_snapshot(pieces: Iterable[bytes]) -> bytes | None:
    """The codec's bytes, if there is a snapshot. Unlike `join`, it holds one copy of them."""
    pieces = filter(None, pieces)
    first = next(pieces, None)
    if first is None:
        return None
    if not first.startswith(_SNAPSHOT_PREFIX):
        raise ValueError("the snapshot was taken by another kind of program")
    data = io.BytesIO()
    data.write(first.removeprefix(_SNAPSHOT_PREFIX))
    data.writelines(pieces)
    return data.getvalue()


def bind_settings(function: Callable[..., object], settings: object) -> Callable[[], object]:
    """Gives the function `settings`, if it has that parameter."""
    try:
        takes_settings = "settings" in inspect.signature(function).parameters
    except ValueError:  # Built-in types such as dict have no signature.
        return function
    return partial(function, settings=settings) if takes_settings else function
