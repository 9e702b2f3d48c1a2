"""Starts operators as a worker does: in a subprocess, spoken to over a Unix socket."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

from weir.v1 import operator_pb2 as pb

# Only a hung program should ever reach this.
PATIENCE_SECONDS = 120


class Program:
    def __init__(self, cleanup, source, environment):
        # pytest's own directories can be too long for a socket's address.
        self.directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        (self.directory / "main.py").write_text("import weir\n" + textwrap.dedent(source))
        self._cleanup = cleanup
        self._socket = self.directory / "socket"
        self._log = self.directory / "log"
        environment = {"PATH": os.environ["PATH"], "WEIR_SOCKET": str(self._socket), **environment}
        with self._log.open("w") as log:
            self.child = subprocess.Popen(
                [sys.executable, "main.py"],
                cwd=self.directory,
                env={name: value for name, value in environment.items() if value is not None},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        cleanup.enter_context(self.child)
        cleanup.callback(self.child.kill)

    def connect(self):
        self.wait_until(self._socket.exists)
        options = [
            ("grpc.default_authority", "localhost"),
            ("grpc.max_receive_message_length", 16 << 20),
        ]
        channel = grpc.insecure_channel(f"unix:{self._socket}", options)
        self._channel = self._cleanup.enter_context(channel)
        grpc.channel_ready_future(channel).result(PATIENCE_SECONDS)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert self.child.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.01)

    def log(self):
        return self._log.read_text(encoding="utf-8")

    def exit_status(self):
        return self.child.wait(PATIENCE_SECONDS)

    def process(self, *records, sender="in"):
        """For each record (a string is sent as it is), its outputs or the reason it was refused."""
        texts = [record if isinstance(record, str) else json.dumps(record) for record in records]
        request = pb.ProcessRequest(inputs=[{"record": text, "sender": sender} for text in texts])
        return self.outcomes(self.exchange(request))

    def exchange(self, request):
        return self._call("unary_unary", "Process", request)

    @staticmethod
    def outcomes(response):
        return [
            result.rejection or [json.loads(text) for text in result.records]
            for result in response.results
        ]

    def snapshot(self):
        return [
            piece.data for piece in self._call("unary_stream", "Snapshot", pb.SnapshotRequest())
        ]

    def restore(self, pieces):
        self._call("stream_unary", "Restore", (pb.RestoreRequest(data=piece) for piece in pieces))

    def _call(self, shape, name, request):
        method = getattr(self._channel, shape)(
            f"/weir.v1.OperatorService/{name}",
            getattr(pb, f"{name}Request").SerializeToString,
            getattr(pb, f"{name}Response").FromString,
        )
        return method(request, timeout=PATIENCE_SECONDS)


@pytest.fixture
def launch():
    """Runs source code as a program. A variable that is None is left out of its environment."""
    with ExitStack() as cleanup:
        yield lambda source, **environment: Program(cleanup, source, environment)


@pytest.fixture
def start(launch):
    """Launches a program, connects, and restores it."""

    def start(source, *, settings=None, snapshot=(), **environment):
        program = launch(source, WEIR_SETTINGS=json.dumps(settings or {}), **environment)
        program.connect()
        program.restore(snapshot)
        return program

    return start


@pytest.fixture
def peak_source():
    return (Path(__file__).parents[3] / "examples/python/peak.py").read_text()


@pytest.fixture
def silence_source():
    return (Path(__file__).parents[3] / "examples/python/silence.py").read_text()
