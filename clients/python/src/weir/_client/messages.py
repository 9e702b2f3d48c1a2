"""Lets callers write a message as a dict."""

from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

# A message in protobuf's JSON form, with field names in either case.
Json = Mapping[str, Any]
AnyMessage = TypeVar("AnyMessage", bound=Message)


def to_message(kind: type[AnyMessage], value: AnyMessage | Json) -> AnyMessage:
    """Always a new message, so that the caller's own is never changed."""
    message = kind()
    if isinstance(value, kind):
        message.CopyFrom(value)
    elif isinstance(value, Mapping):
        try:
            json_format.ParseDict(dict(value), message)
        except json_format.ParseError as error:
            raise ValueError(f"not a {kind.__name__}: {error}") from None
    else:
        raise TypeError(f"expected a {kind.__name__} or a dict, not {type(value).__name__}")
    return message
