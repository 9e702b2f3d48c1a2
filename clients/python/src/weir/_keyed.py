"""The `keyed` decorator, and what it makes of a function."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

from weir._codec import PICKLE, Codec
from weir._operator import P, R, Servable, supplied_parameters
from weir._records import Output

_OnTimer = TypeVar("_OnTimer", bound=Callable[..., Output])

_USAGE = "a keyed operator takes a record, then `key`, and any of `settings` and `sender`"
_TIMER_USAGE = "a timer's function takes a key, then perhaps `settings`"


class KeyedOperator(Servable[P, R]):
    """A function for which Weir holds a state and a timer by key. Calling it calls the plain
    function."""

    def __init__(
        self,
        function: Callable[P, R],
        initial: Callable[..., object],
        settings: Callable[..., object],
        codec: Codec | None,
    ) -> None:
        super().__init__(function, settings)
        self.parameters = supplied_parameters(function, ("key", "settings", "sender"), _USAGE)
        if "key" not in self.parameters:
            raise TypeError(f"{_USAGE}: it has no `key`")
        self.make_state = initial
        self.codec = codec or PICKLE
        self.timer_function: Callable[..., Output] | None = None
        self.timer_parameters: frozenset[str] = frozenset()

    def on_timer(self, function: _OnTimer, /) -> _OnTimer:
        """Registers the function to call when a key's timer runs out.

        Its first parameter is the key, and it may name `settings`. It emits and rejects as the
        operator's own function does.
        """
        if self.timer_function is not None:
            raise TypeError("the operator has an `on_timer` function already")
        self.timer_parameters = supplied_parameters(function, ("settings",), _TIMER_USAGE)
        self.timer_function = function
        return function


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> KeyedOperator[P, R]: ...


@overload
def keyed(function: Callable[P, R], /) -> KeyedOperator[P, R]: ...
@overload
def keyed(
    *,
    initial: Callable[..., object] = dict,
    settings: Callable[..., object] = dict,
    codec: Codec | None = None,
) -> _Decorator: ...
def keyed(
    function: Callable[..., Any] | None = None,
    /,
    *,
    initial: Callable[..., object] = dict,
    settings: Callable[..., object] = dict,
    codec: Codec | None = None,
) -> KeyedOperator[..., Any] | _Decorator:
    """Makes an operator that has a state and a timer for each value of its `config.key`. Weir holds
    them, so the operator can have replicas.

    The function's first parameter is the record. After it, in any order, it names `key` (a
    `weir.Key`), and may name `settings` and `sender`. It returns what `weir.operator`'s does.

    Args:
        initial: Makes the state of a new key. It may have a `settings` parameter.
        settings: Called once at start-up, with the pipeline's settings as keyword arguments. The
            operator gets the result as `settings`. A dataclass suits.
        codec: Turns one key's state into at most 1 MiB and back; pickle by default.
    """

    def decorate(function: Callable[P, R], /) -> KeyedOperator[P, R]:
        return KeyedOperator(function, initial, settings, codec)

    return decorate if function is None else decorate(function)
