"""A running keyed operator, with no transport. It remembers nothing between batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from weir._instance import bind_settings
from weir._key import Entry, Key, StateFormat
from weir._keyed import KeyedOperator
from weir._records import decode_input, encode_output
from weir._rejections import Reject


class KeyedInstance:
    def __init__(self, operator: KeyedOperator[..., Any], settings: Mapping[str, Any]) -> None:
        self._operator = operator
        made = operator.make_settings(**settings)
        self.format = StateFormat(operator.codec, bind_settings(operator.make_state, made))
        self._wants_sender = "sender" in operator.parameters
        self._arguments = {"settings": made} if "settings" in operator.parameters else {}
        self._timer_arguments = dict.fromkeys(operator.timer_parameters, made)

    def process(self, entry: Entry, record: str, sender: str, room: int) -> tuple[list[str], int]:
        """The output as JSON, and how many of the `room` bytes it and the key's state leave.

        If it raises, the record is rejected and the entry is as before.
        """
        if self._wants_sender:
            self._arguments["sender"] = sender
        key = Key(entry, self.format, self._operator.timer_function is not None)
        output = self._operator.function(decode_input(record), key=key, **self._arguments)
        return _finish(key, output, room)

    def process_timer(self, entry: Entry, room: int) -> tuple[list[str], int]:
        """As `process`, for a timer that has run out."""
        function = self._operator.timer_function
        if function is None:
            # Timers outlive an update, so an earlier version may have set this one.
            raise Reject("a timer ran out, and the operator has no `on_timer` function")
        key = Key(entry, self.format, has_on_timer=True)
        return _finish(key, function(key, **self._timer_arguments), room)

    def snapshot(self) -> Iterator[bytes]:
        # Weir gives replicas only to a program whose snapshot is empty.
        return iter(())

    def restore(self, pieces: Iterable[bytes]) -> None:
        # To ignore the snapshot would lose its state without a word.
        if any(pieces):
            raise ValueError(
                "a keyed operator cannot take over state that is not by key; to start afresh,"
                " rename the operator and apply with --drop-state"
            )


def _finish(key: Key, output: object, room: int) -> tuple[list[str], int]:
    # The output comes first, since a generator changes the key only as it is read.
    records, room = encode_output(output, room)
    return records, key._commit(room)
