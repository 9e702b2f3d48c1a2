"""Runs the real `weir` program, on ports that the system picks."""

import os
import select
import subprocess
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
    with subprocess.Popen([WEIR, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert select.select([process.stdout], [], [], PATIENCE_SECONDS)[0]
            line = process.stdout.readline()
            assert line, f"weir {arguments[0]} ended with {process.wait()}"
            yield line
        finally:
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


def eventually(condition):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value
