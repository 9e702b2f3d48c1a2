"""A key's state and timer: as Weir holds them, and as a keyed operator sees them."""

from collections.abc import Callable, Iterable
from typing import Any

from weir._codec import Codec
from weir._rejections import Reject, reason_for

_MAX_STATE_BYTES = 1 << 20
_MAX_TIMER_SECONDS = 365 * 24 * 3600
# Stands for a state that has not been decoded, since None can be a state.
_UNREAD = object()


class StateFormat:
    """The codec, with no bytes for the initial state, so that Weir can forget such a key."""

    def __init__(self, codec: Codec, make_state: Callable[[], object]) -> None:
        self._codec = codec
        self._make_state = make_state
        # A codec that cannot carry the state should fail now, rather than reject every record.
        self._initial = bytes(codec.encode(make_state()))
        codec.decode(self._initial)

    def encode(self, state: object) -> bytes:
        try:
            data = bytes(self._codec.encode(state))
        except Exception as error:
            raise Reject(f"cannot encode the key's state: {reason_for(error)}") from error
        if data == self._initial:
            return b""
        if not data:
            raise Reject("the codec made no bytes of the key's state, which would forget the key")
        if len(data) > _MAX_STATE_BYTES:
            raise Reject(f"the key's state is larger than 1 MiB: it has {len(data):,} bytes")
        return data

    def decode(self, data: bytes) -> object:
        if not data:
            return self._make_state()
        try:
            return self._codec.decode(data)
        except Exception as error:
            raise Reject(f"cannot decode the key's state: {reason_for(error)}") from error


class Entry:
    """One key for the length of a batch, as the inputs that were accepted have left it."""

    def __init__(self, values: Iterable[str], data: bytes, timer_seconds: float | None) -> None:
        self.values = tuple(values)
        self.data = self._given_data = data
        self.state = _UNREAD
        self.timer_seconds = timer_seconds
        self.timer_was_touched = False
        self._had_timer = timer_seconds is not None

    @property
    def state_has_changed(self) -> bool:
        return self.data != self._given_data

    @property
    def timer_has_changed(self) -> bool:
        return self.timer_was_touched and (self._had_timer or self.timer_seconds is not None)

    def room_for(self, data: bytes) -> int:
        """The bytes of the response that this state would take."""
        return 0 if data == self._given_data else len(data)


class Key:
    """The key of a record or a timer, with its state and its timer. It is good for one call, and
    what is done to it counts only if that call is not rejected."""

    # A misspelt `key.state = ...` should fail, rather than be lost.
    __slots__ = (
        "_data",
        "_entry",
        "_format",
        "_has_on_timer",
        "_state",
        "_timer_seconds",
        "_timer_was_touched",
    )

    def __init__(self, entry: Entry, state_format: StateFormat, has_on_timer: bool) -> None:
        self._entry = entry
        self._format = state_format
        self._has_on_timer = has_on_timer
        self._data = entry.data
        self._state = _UNREAD
        self._timer_seconds = entry.timer_seconds
        self._timer_was_touched = entry.timer_was_touched

    def __repr__(self) -> str:
        return f"<weir.Key {', '.join(map(repr, self.values))}>"

    @property
    def values(self) -> tuple[str, ...]:
        """The text of each field of `config.key`, in that order."""
        return self._entry.values

    @property
    def value(self) -> str:
        """The text of a key that has one field."""
        if len(self.values) != 1:
            raise ValueError(f"the key has {len(self.values)} fields, so use `key.values`")
        return self.values[0]

    @property
    def state(self) -> Any:  # noqa: ANN401 - its type is the operator's choice
        """What is remembered of this key; an empty dict at first. Change it, or assign to it."""
        if self._state is _UNREAD:
            # The entry gives its object up, since a rejected call may leave that half changed.
            kept, self._entry.state = self._entry.state, _UNREAD
            self._state = self._format.decode(self._data) if kept is _UNREAD else kept
        return self._state

    @state.setter
    def state(self, state: Any) -> None:  # noqa: ANN401 - as above
        self._state = state

    @property
    def timer_seconds(self) -> float | None:
        """How long until the key's timer runs out, or None if it has none."""
        return self._timer_seconds

    def set_timer(self, seconds: float) -> None:
        """Has the `on_timer` function called after this long, in place of any timer that is set."""
        if not self._has_on_timer:
            raise TypeError("a timer needs a function: decorate one with the operator's `on_timer`")
        if not 0 <= seconds <= _MAX_TIMER_SECONDS:
            raise ValueError(f"a timer takes from 0 seconds to a year, not {seconds!r}")
        self._timer_seconds, self._timer_was_touched = float(seconds), True

    def cancel_timer(self) -> None:
        """Does nothing if the key has no timer."""
        self._timer_seconds, self._timer_was_touched = None, True

    def forget(self) -> None:
        """Drops the state and the timer, so that the key is as new."""
        self._data = b""
        self._state = self._entry.state = _UNREAD
        self.cancel_timer()

    def _commit(self, room: int) -> int:
        """Writes all to the entry, or nothing. Returns how many of the `room` bytes that leaves."""
        entry, was_used = self._entry, self._state is not _UNREAD
        data = self._format.encode(self._state) if was_used else self._data
        # Only a key's last state is sent, so the one before gives its room back.
        room += entry.room_for(entry.data) - entry.room_for(data)
        if room < 0:
            raise Reject("the key's state does not fit in the 16 MiB that a batch may produce")
        entry.data = data
        if was_used:
            entry.state = self._state
        entry.timer_seconds, entry.timer_was_touched = self._timer_seconds, self._timer_was_touched
        return room
