"""Picks the address that gets a call, so that a change is sent once, to a server that answers."""

import threading
import time
from queue import Empty, SimpleQueue

import grpc

from weir._client.channel import Endpoint, seconds_until
from weir.errors import DeadlineExceeded, Unavailable
from weir.v1.access_pb2 import GetIdentityRequest, GetIdentityResponse

# An analyzer that answers, but has no leader to ask, will have one by then.
_SEARCH_SECONDS = 20.0
# The last choice is asked this much earlier, since a tuner learns only from its calls.
_HEAD_START_SECONDS = 1.0
# After an analyzer has said that none leads, the others get this long to know better.
_SECOND_OPINION_SECONDS = 1.5

Metadata = tuple[tuple[str, str], ...]
# An address with its channel and whether it is fit for the call, or why it has not answered.
_Answer = tuple[Endpoint, grpc.Channel, bool] | Exception


class Replicas:
    """gRPC's own lists take only IP addresses, and stay with a server that is frozen."""

    def __init__(self, endpoints: list[Endpoint], has_leader: bool) -> None:
        self._endpoints, self._chosen = endpoints, endpoints[0]
        self._seeks_leader = has_leader and len(endpoints) > 1
        # One address in plaintext leaves nothing to choose or to check.
        self._only = endpoints[0].channel if len(endpoints) == 1 else None
        self._is_closed = False

    def choose(
        self, timeout: float | None, metadata: Metadata
    ) -> tuple[grpc.Channel, float | None]:
        """Returns a channel, and what is left of `timeout`."""
        if self._is_closed:
            raise ValueError("the client is closed")
        if self._only:
            return self._only, timeout
        started = time.monotonic()
        patience = _SEARCH_SECONDS if timeout is None else min(timeout, _SEARCH_SECONDS)
        try:
            channel = self._search(started + patience, metadata)
        except Unavailable as error:
            if timeout is not None and time.monotonic() >= started + timeout:
                raise DeadlineExceeded(grpc.StatusCode.DEADLINE_EXCEEDED, error.message) from None
            raise
        return channel, None if timeout is None else seconds_until(started + timeout)

    def close(self) -> None:
        self._is_closed = True
        for endpoint in self._endpoints:
            endpoint.close()

    def _search(self, ends_at: float, metadata: Metadata) -> grpc.Channel:
        answers: SimpleQueue[_Answer] = SimpleQueue()
        first, first_is_done, is_over = self._chosen, threading.Event(), threading.Event()
        head_start = min(_HEAD_START_SECONDS, seconds_until(ends_at) / 4)

        def ask(endpoint: Endpoint) -> None:
            if endpoint is not first:
                first_is_done.wait(head_start)
            try:
                while not is_over.is_set():
                    channel = endpoint.reach(ends_at)
                    is_fit = (
                        _knows_leader(channel, ends_at, metadata) if self._seeks_leader else True
                    )
                    if is_fit is not None:
                        answers.put((endpoint, channel, is_fit))
                        return
                    is_over.wait(0.1)
            except Exception as error:
                answers.put(error)

        # As daemons, threads that wait for a frozen server do not keep the program from ending.
        for endpoint in self._endpoints:
            threading.Thread(target=ask, args=[endpoint], daemon=True).start()
        found, failures, wait_until = None, [], ends_at
        try:
            for _ in self._endpoints:
                answer = answers.get(timeout=seconds_until(wait_until))
                if isinstance(answer, Exception):
                    failures.append(getattr(answer, "message", str(answer)))
                else:
                    self._chosen, found, is_fit = answer
                    if is_fit:
                        break
                    wait_until = min(wait_until, time.monotonic() + _SECOND_OPINION_SECONDS)
                first_is_done.set()
        except Empty:
            failures.append("no answer in time")
        finally:
            is_over.set()
            first_is_done.set()
        if found is None:
            raise Unavailable(grpc.StatusCode.UNAVAILABLE, "; ".join(failures))
        return found


def _knows_leader(channel: grpc.Channel, ends_at: float, metadata: Metadata) -> bool | None:
    """Returns None if it is too early to tell, as between two leaders."""
    call = channel.unary_unary(
        "/weir.v1.AccessService/GetIdentity",
        GetIdentityRequest.SerializeToString,
        GetIdentityResponse.FromString,
    )
    try:
        answer = call(GetIdentityRequest(), seconds_until(ends_at), metadata)
    except grpc.RpcError as error:
        # Any other refusal is left to the call itself, which may need no right.
        silent = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
        return None if error.code() in silent else True
    return bool(answer.leader)
