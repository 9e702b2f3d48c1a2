"""Takes back what a rejected record has done to the state."""

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from weir._codec import Codec

# Up to this size, the state is saved before every record, so none is ever handled twice.
_SMALL_STATE_BYTES = 4096
# A larger one is saved once the records since have taken this many times as long as saving it.
_WORK_PER_SAVE = 8


class UndoError(Exception):
    """The state is now unknown, so Weir must restore it."""


class Undo:
    """The state as it was a little while ago, and the records that were accepted since.

    State can be any object, so its changes cannot be watched, and only the codec can copy it.
    """

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._saved = b""
        self._save_seconds = 0.0
        self._since: list[tuple[str, str]] = []
        self._work_seconds = 0.0

    def save(self, state: object) -> None:
        began = perf_counter()
        self._work_seconds = 0.0
        self._saved = bytes(self._codec.encode(state))
        self._save_seconds = perf_counter() - began
        self._since.clear()

    def accept(self, record: str, sender: str, seconds: float, state: object) -> None:
        """Notes a record that took `seconds` to handle, and has left `state`."""
        self._since.append((record, sender))
        self._work_seconds += seconds
        is_due = self._work_seconds >= _WORK_PER_SAVE * self._save_seconds
        if is_due or len(self._saved) <= _SMALL_STATE_BYTES:
            # The next snapshot reports state that cannot be encoded. The last save holds till then.
            with suppress(Exception):
                self.save(state)

    def rebuild(self, replay: Callable[[object, str, str], None]) -> object:
        """The state as the last accepted record left it."""
        state = self._codec.decode(self._saved)
        for record, sender in self._since:
            replay(state, record, sender)
        if self._since:
            # Or a run of rejections would handle these records again each time.
            with suppress(Exception):
                self.save(state)
        return state
