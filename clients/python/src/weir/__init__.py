"""Weir in Python. To write an operator, start at `weir.operator` or `weir.keyed`; to call the
API, at `weir.Analyzer`."""

from importlib import import_module
from typing import TYPE_CHECKING

from weir._codec import Codec
from weir._key import Key
from weir._keyed import KeyedOperator, keyed
from weir._operator import Operator, operator
from weir._records import Output, Record
from weir._rejections import Reject

__all__ = [
    "Access",
    "Analyzer",
    "Codec",
    "DecisionWatch",
    "Key",
    "KeyedOperator",
    "Monitor",
    "Operator",
    "Output",
    "Planner",
    "Record",
    "Reject",
    "Tuner",
    "errors",
    "keyed",
    "operator",
]

if TYPE_CHECKING:
    from weir import errors
    from weir._client import Access, Analyzer, DecisionWatch, Monitor, Planner, Tuner
else:
    # An operator has no use for the clients, so they are loaded when first named.
    def __getattr__(name: str) -> object:
        if name == "errors":
            return import_module("weir.errors")
        if name in __all__:
            return getattr(import_module("weir._client"), name)
        raise AttributeError(f"module 'weir' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
