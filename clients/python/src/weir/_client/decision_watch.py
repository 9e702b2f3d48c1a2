"""Follows decisions across broken connections and restarts of the analyzer."""

import random
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from weir._client.base import OpenStream, api_errors
from weir.errors import ApiError, DeadlineExceeded, Unavailable
from weir.v1.analyzer_pb2 import Decision, WatchDecisionsResponse

_FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 5.0
# No attempt to connect takes this long, so a stream that did was working, however quiet.
_WORKING_SECONDS = 60.0

# From a resume token, with a timeout.
_Opener = Callable[[str, float | None], OpenStream[WatchDecisionsResponse]]


class DecisionWatch(Iterator[Decision]):
    """An iterator over decisions, from `Analyzer.watch_decisions`. A decision comes again, under
    the same id, when it changes. Keep `resume_token` to go on later from the last one returned."""

    def __init__(
        self, open_stream: _Opener, resume_token: str, retries: int, timeout: float | None
    ) -> None:
        self.resume_token = resume_token
        self._open_stream = open_stream
        self._retries = retries
        self._ends_at = None if timeout is None else time.monotonic() + timeout
        self._closed = threading.Event()
        self._stream: OpenStream[WatchDecisionsResponse] | None = None

    def __next__(self) -> Decision:
        failures, wait = 0, _FIRST_WAIT_SECONDS
        while not self._closed.is_set():
            started = time.monotonic()
            try:
                return self._receive()
            except ApiError as error:
                self._stream = None
                if self._closed.is_set():
                    break
                if time.monotonic() - started > _WORKING_SECONDS:
                    failures, wait = 0, _FIRST_WAIT_SECONDS
                if not isinstance(error, Unavailable) or failures >= self._retries:
                    raise
            # At random, so that the watchers of a restarted analyzer do not return all at once.
            pause, left = wait * random.uniform(0.8, 1.2), self._seconds_left()
            self._closed.wait(pause if left is None else min(pause, left))
            failures, wait = failures + 1, min(2 * wait, _LONGEST_WAIT_SECONDS)
        raise StopIteration

    def close(self) -> None:
        """Ends the iteration, also from another thread."""
        self._closed.set()
        if stream := self._stream:
            stream.cancel()

    def __enter__(self) -> "DecisionWatch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self) -> Decision:
        if self._stream is None:
            if self._seconds_left() == 0:
                raise DeadlineExceeded(grpc.StatusCode.DEADLINE_EXCEEDED, "the watch timed out")
            self._stream = self._open_stream(self.resume_token, self._seconds_left())
            # Another thread may have closed it before there was a stream to cancel.
            if self._closed.is_set():
                self._stream.cancel()
        with api_errors():
            response = next(self._stream, None)
        if response is None:
            raise Unavailable(grpc.StatusCode.UNAVAILABLE, "the analyzer ended the stream")
        self.resume_token = response.resume_token
        return response.decision

    def _seconds_left(self) -> float | None:
        return None if self._ends_at is None else max(0.0, self._ends_at - time.monotonic())
