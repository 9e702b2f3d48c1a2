"""Runs the real `weir` program, on ports that the system picks."""

import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
WEIR = os.environ["WEIR_BINARY"]
ANY_PORT = "127.0.0.1:0"
# Only something that hangs should ever reach this.
PATIENCE_SECONDS = 120


def run(*command, **options):
    """Its standard output. It must succeed."""
    options = {"text": True, "timeout": PATIENCE_SECONDS, **options}
    return subprocess.check_output(command, **options)


@contextmanager
def started(*arguments):
    """Gives the line that `weir` prints when it is ready, and stops it afterwards."""
    with running(*arguments) as (_, line):
        yield line


@contextmanager
def running(*arguments):
    """Gives the process too, for a test that kills or freezes it."""
    with subprocess.Popen([WEIR, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert select.select([process.stdout], [], [], PATIENCE_SECONDS)[0]
            line = process.stdout.readline()
            assert line, f"weir {arguments[0]} ended with {process.wait()}"
            yield process, line
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            finally:
                process.kill()


@contextmanager
def service(role, *arguments):
    """Gives its address."""
    with started(role, "--listen", ANY_PORT, *arguments) as line:
        yield line.removeprefix("listening on ").strip()


@contextmanager
def secure_services(identity, *options):
    """The four services under mutual TLS. `options` are the analyzer's, whose address it gives."""
    tls = ["--tls-dir", identity]
    with ExitStack() as services:
        for role in ("monitor", "planner", "tuner"):
            options += (f"--{role}", services.enter_context(service(role, *tls)))
        yield services.enter_context(service("analyzer", *tls, *options))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def postgres():
    """Gives the URL of a server of its own."""
    # Debian keeps the server's programs off the PATH.
    initdb = next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None) or shutil.which("initdb")
    assert initdb, "this test needs PostgreSQL's `initdb`"
    programs, address = Path(initdb).resolve().parent, free_address()
    url = f"postgres://weir@{address}/postgres"
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory}
        # The server refuses to run as root.
        if os.geteuid() == 0:
            options["user"] = "nobody"
            shutil.chown(directory, "nobody")
        run(initdb, "--no-sync", "--auth=trust", "--username=weir", "data", **options)
        settings = ["-F", "-h", "127.0.0.1", "-k", "", "-p", address.partition(":")[2]]
        with subprocess.Popen(
            [programs / "postgres", "-D", "data", *settings], **options
        ) as server:
            try:
                eventually(lambda: not subprocess.call([programs / "pg_isready", "-qd", url]))
                yield url
            finally:
                server.send_signal(signal.SIGQUIT)


def eventually(condition):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value
