"""Runs gRPC's calls on the thread that called `serve`."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class CallerThreadExecutor(Executor):
    """On a pool's thread, an operator could not use thread-bound objects that its module made,
    such as an SQLite connection, and `sys.exit` would leave the call hanging."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put(lambda: future.set_result(function(*args, **kwargs)))
        return future

    def run_forever(self) -> NoReturn:
        while True:
            self._calls.get()()
