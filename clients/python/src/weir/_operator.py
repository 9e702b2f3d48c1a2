"""The `operator` decorator, and what it makes of a function."""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from weir._codec import PICKLE, Codec
from weir._records import Output

P = ParamSpec("P")
R = TypeVar("R", bound=Output)

_USAGE = "an operator takes a record, then any of `state`, `settings` and `sender`"


class Servable(Generic[P, R]):
    """What operators share, keyed or not."""

    def __init__(self, function: Callable[P, R], settings: Callable[..., object]) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.make_settings = settings

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def serve(self) -> None:
        """Handles Weir's records until Weir ends the program.

        At the top level of a module that is being imported it does nothing, as if it stood under
        `if __name__ == "__main__"`, so that tests can import an operator's file.
        """
        caller = sys._getframe(1)
        if caller.f_code.co_name == "<module>" and caller.f_globals.get("__name__") != "__main__":
            return
        # Imported late, so that `import weir` does not load gRPC.
        from weir._program import run

        run(self)


class Operator(Servable[P, R]):
    """A function that Weir can run. Calling it calls the plain function."""

    def __init__(
        self,
        function: Callable[P, R],
        initial: Callable[..., object] | None,
        settings: Callable[..., object],
        codec: Codec | None,
        undo: bool,
    ) -> None:
        super().__init__(function, settings)
        self.parameters = supplied_parameters(function, ("state", "settings", "sender"), _USAGE)
        if "state" not in self.parameters and (initial is not None or codec is not None):
            raise TypeError("`initial` and `codec` need an operator with a `state` parameter")
        self.make_state: Callable[..., object] = dict if initial is None else initial
        self.codec = codec or PICKLE
        self.undo = undo


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Operator[P, R]: ...


@overload
def operator(function: Callable[P, R], /) -> Operator[P, R]: ...
@overload
def operator(
    *,
    initial: Callable[..., object] | None = None,
    settings: Callable[..., object] = dict,
    codec: Codec | None = None,
    undo: bool = True,
) -> _Decorator: ...
def operator(
    function: Callable[..., Any] | None = None,
    /,
    *,
    initial: Callable[..., object] | None = None,
    settings: Callable[..., object] = dict,
    codec: Codec | None = None,
    undo: bool = True,
) -> Operator[..., Any] | _Decorator:
    """Makes an operator of a function that returns a record, an iterable of records, or None.

    The function's first parameter is the record. After it, in any order, it may name `state`
    (change it in place), `settings`, and `sender` (the operator that the record came from).

    Args:
        initial: Makes the state when there is none to restore; an empty dict by default. It may
            have a `settings` parameter too.
        settings: Called once at start-up, with the pipeline's settings as keyword arguments. The
            operator gets the result as `settings`. A dataclass suits.
        codec: Turns the state into bytes and back; pickle by default.
        undo: Takes back what a rejected record did to the state. It costs time in proportion to
            the state's size, so a function that rejects before it changes anything may turn it off.
    """

    def decorate(function: Callable[P, R], /) -> Operator[P, R]:
        return Operator(function, initial, settings, codec, undo)

    return decorate if function is None else decorate(function)


def supplied_parameters(
    function: Callable[..., object], offered: Iterable[str], usage: str
) -> frozenset[str]:
    """Checks the signature now, since a wrong one would otherwise reject every record."""
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("an operator cannot be an async function")
    signature = inspect.signature(function)
    supplied = frozenset(signature.parameters).intersection(offered)
    try:
        signature.bind("first", **dict.fromkeys(supplied))
    except TypeError as error:
        raise TypeError(f"{usage}: {error}") from None
    return supplied
