"""Records, and the JSON that carries them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from weir._rejections import Reject

Record: TypeAlias = dict[str, Any]
"""A JSON object."""

Output: TypeAlias = Record | Iterable[Record] | None
"""What an operator makes of a record: one record, any number of them, or none."""

MAX_RESPONSE_BYTES = 16 << 20
_MAX_RECORD_BYTES = 1 << 20
# A protobuf field's tag and length, at the sizes that fit in a response.
FIELD_OVERHEAD_BYTES = 5

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_from_json = json.JSONDecoder().decode


def decode_input(text: str) -> Record:
    try:
        record = _from_json(text)
    except ValueError as error:
        raise Reject(f"the input is not JSON: {error}") from None
    if not isinstance(record, dict):
        raise Reject("the input is not a JSON object")
    return record


def encode_output(output: object, room: int) -> tuple[list[str], int]:
    """The records in `output` as JSON, and how many of the `room` bytes they leave."""
    texts = []
    for record in _records_in(output):
        if not isinstance(record, dict):
            raise Reject(f"an output record must be a dict, not {type(record).__name__}")
        try:
            text = _to_json(record)
            # Encoding also finds lone surrogates, which protobuf would refuse.
            size = len(text.encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise Reject(f"the output is not JSON: {error}") from None
        # The worker would reject it too, but too late for the state to be put back.
        if size > _MAX_RECORD_BYTES:
            raise Reject("an output record is larger than 1 MiB")
        room -= size + FIELD_OVERHEAD_BYTES
        # An oversized response would fail the call, and again after every restart.
        if room < 0:
            raise Reject("the output does not fit in the 16 MiB that a batch may produce")
        texts.append(text)
    return texts, room


def _records_in(output: object) -> Iterable[object]:
    if output is None:
        return ()
    # Strings and mappings can be iterated, but were meant as one record.
    if isinstance(output, (dict, str, bytes, Mapping)) or not isinstance(output, Iterable):
        return (output,)
    return output
