"""The life of an operator's process, from its environment to its end."""

import io
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, cast
from urllib.parse import quote

import grpc

from weir._executor import CallerThreadExecutor
from weir._instance import Instance
from weir._keyed import KeyedOperator
from weir._keyed_instance import KeyedInstance
from weir._operator import Operator, Servable
from weir._records import MAX_RESPONSE_BYTES
from weir._service import OperatorService

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_SERVER_OPTIONS = [
    # Requests are at most 3 MiB.
    ("grpc.max_receive_message_length", 4 << 20),
    ("grpc.max_send_message_length", MAX_RESPONSE_BYTES),
    # The only client is the worker, which may ping as often as it likes.
    ("grpc.http2.max_ping_strikes", 0),
]


def run(operator: Servable[..., Any]) -> NoReturn:
    """Serves until standard input closes. SIGTERM keeps its default action, which ends the
    process at once even inside native code, where a Python handler would have to wait."""
    socket = os.environ.get("WEIR_SOCKET")
    if not socket:
        sys.exit(
            "This program is a Weir operator, and WEIR_SOCKET is not set. Run it as the `command`"
            " of an `external` operator in a pipeline, or try it with weir.testing."
        )
    _log_by_line()
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    service = OperatorService(_start(operator, _read_settings()))

    executor = CallerThreadExecutor()
    # gRPC asks for a thread pool, but needs only `submit`.
    pool = cast("ThreadPoolExecutor", executor)
    server = grpc.server(pool, handlers=[service.handler()], options=_SERVER_OPTIONS)
    try:
        server.add_insecure_port(f"unix:{quote(os.fsencode(socket))}")
    except RuntimeError:
        sys.exit(f"Cannot listen on WEIR_SOCKET, which is {socket}.")
    server.start()
    try:
        executor.run_forever()
    except KeyboardInterrupt:
        # Ctrl-C in Weir's terminal may reach its operators too, and is no cause for a traceback.
        sys.exit(128 + signal.SIGINT)


def _start(operator: Servable[..., Any], settings: dict[str, Any]) -> Instance | KeyedInstance:
    if isinstance(operator, KeyedOperator):
        return KeyedInstance(operator, settings)
    assert isinstance(operator, Operator)
    return Instance(operator, settings)


def _read_settings() -> dict[str, Any]:
    with suppress(ValueError):
        settings = json.loads(os.environ.get("WEIR_SETTINGS") or "{}")
        if isinstance(settings, dict):
            return settings
    sys.exit("WEIR_SETTINGS is not a JSON object.")


def _log_by_line() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Whatever the locale, printing a record must not reject it.
            stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")


def _exit_when_stdin_closes() -> None:
    with suppress(OSError):
        while os.read(0, 4096):
            pass
    # An orderly exit would wait for the operator, which may be stuck, and nobody is listening.
    os._exit(0)
