"""How an operator's process starts, logs and ends."""

import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

ECHO = "weir.operator(lambda record: record).serve()"

STUCK = """
    @weir.operator
    def spin(record):
        print("spinning")
        while True:
            pass

    spin.serve()
"""

ENDINGS = pytest.mark.parametrize(
    ("end", "status"),
    [
        pytest.param(lambda child: child.stdin.close(), 0, id="stdin"),
        pytest.param(lambda child: child.terminate(), -signal.SIGTERM, id="sigterm"),
    ],
)


@ENDINGS
def test_an_idle_program_ends_quietly(start, end, status):
    program = start(ECHO)
    end(program.child)
    assert program.exit_status() == status
    assert program.log() == ""


@ENDINGS
def test_a_program_that_is_stuck_in_a_record_ends(start, end, status):
    program = start(STUCK)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(program.process, {})
        program.wait_until(lambda: "spinning" in program.log())
        end(program.child)
        assert program.exit_status() == status
        assert isinstance(call.exception(), grpc.RpcError)


def test_ctrl_c_leaves_no_traceback(start):
    # A test run in the background would pass on an ignored SIGINT.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program = start(listen + ECHO)
    program.child.send_signal(signal.SIGINT)
    assert program.exit_status() == 130
    assert "Traceback" not in program.log()


def test_an_operator_may_exit(start):
    program = start("import sys; weir.operator(lambda record: sys.exit(7)).serve()")
    with pytest.raises(grpc.RpcError):
        program.process({})
    assert program.exit_status() == 7


def test_an_operator_may_use_objects_that_are_bound_to_the_main_thread(start):
    program = start("""
        import sqlite3

        database = sqlite3.connect(":memory:")
        weir.operator(lambda record: {"row": database.execute("select 1").fetchone()}).serve()
    """)
    assert program.process({}) == [[{"row": [1]}]]


def test_the_sockets_path_is_not_read_as_a_url(launch):
    program = launch(ECHO, WEIR_SOCKET="é %20?#")
    socket = program.directory / "é %20?#"
    program.wait_until(socket.exists)
    assert socket.is_socket()


def test_printed_lines_are_logged_at_once_in_any_locale(start):
    source = "weir.operator(lambda record: print(record['text'])).serve()"
    program = start(source, LC_ALL="C", PYTHONUTF8="0")
    assert program.process({"text": "☃"}) == [[]]
    assert program.log() == "☃\n"


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WEIR_SOCKET": None}, "This program is a Weir operator, and WEIR_SOCKET is not set"),
        ({"WEIR_SOCKET": "absent/socket"}, "Cannot listen on WEIR_SOCKET"),
        ({"WEIR_SETTINGS": "[]"}, "WEIR_SETTINGS is not a JSON object"),
        ({"WEIR_SETTINGS": "{"}, "WEIR_SETTINGS is not a JSON object"),
    ],
)
def test_a_wrong_environment_is_explained(launch, environment, message):
    program = launch(ECHO, **environment)
    assert program.exit_status() == 1
    assert message in program.log()
    assert "Traceback" not in program.log()


def test_importing_the_package_loads_neither_grpc_nor_protobuf(launch):
    program = launch(
        "import sys, weir.testing; print({'grpc', 'google.protobuf'} & {*sys.modules})"
    )
    assert program.exit_status() == 0
    assert program.log() == "set()\n"
