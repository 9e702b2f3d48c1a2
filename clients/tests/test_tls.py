"""The Python client under mutual TLS."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from itertools import cycle
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
import weir
from processes import WEIR, free_address, run, service, started


def test_a_viewer_reads_and_may_not_change(secure_analyzer, identities):
    with weir.Analyzer(secure_analyzer, tls_dir=identities / "viewer") as viewer:
        assert not viewer.get_status().pipelines
        assert [*viewer.list_nodes(), *viewer.list_pipelines(), *viewer.list_decisions()] == []
        with pytest.raises(weir.errors.NotFound):
            viewer.get_decision(1)
        with pytest.raises(weir.errors.DeadlineExceeded):
            next(viewer.watch_decisions(timeout=0.5))
        with pytest.raises(weir.errors.PermissionDenied, match="viewer"):
            viewer.delete_pipeline("counts")
        with pytest.raises(weir.errors.PermissionDenied):
            viewer.approve_decision(1)


def test_the_environment_gives_the_address_and_the_identity(
    secure_analyzer, identities, monkeypatch
):
    monkeypatch.setenv("WEIR_SERVER", secure_analyzer)
    monkeypatch.setenv("WEIR_TLS_DIR", str(identities / "viewer"))
    with weir.Analyzer() as viewer, pytest.raises(weir.errors.PermissionDenied):
        viewer.delete_pipeline("counts")

    monkeypatch.setenv("WEIR_TLS_CERT", str(identities / "admin/cert.pem"))
    monkeypatch.setenv("WEIR_TLS_KEY", str(identities / "admin/key.pem"))
    with weir.Analyzer() as admin, pytest.raises(weir.errors.NotFound):
        admin.delete_pipeline("counts")
    named = weir.Analyzer(tls_dir=identities / "viewer")
    with named as viewer, pytest.raises(weir.errors.PermissionDenied):
        viewer.delete_pipeline("counts")


def test_the_servers_certificate_must_have_the_name(secure_analyzer, identities):
    def status(server_name):
        options = {"tls_dir": identities / "viewer", "server_name": server_name}
        with weir.Analyzer(secure_analyzer, **options) as analyzer:
            return analyzer.get_status()

    assert not status("control.test").nodes
    with pytest.raises(weir.errors.Unavailable):
        status("other.test")


def test_plaintext_and_another_authority_get_no_connection(secure_analyzer, tmp_path):
    run(WEIR, "certs", "init", "--dir", tmp_path)
    run(WEIR, "certs", "issue", "admin", "stranger", "--dir", tmp_path)
    for tls_dir in (None, tmp_path / "stranger"):
        stranger = weir.Analyzer(secure_analyzer, tls_dir=tls_dir)
        with stranger, pytest.raises(weir.errors.Unavailable):
            stranger.get_status()


CALLS = {
    weir.Access: lambda client: client.get_identity(),
    weir.Analyzer: lambda client: client.get_status(),
    weir.Monitor: lambda client: client.get_snapshot(),
    weir.Planner: lambda client: client.evaluate({}),
    weir.Tuner: lambda client: client.get_model("none"),
}


def answers(client):
    with suppress(weir.errors.InvalidArgument, weir.errors.NotFound):
        CALLS[type(client)](client)
    return True


@pytest.mark.parametrize("role", ["analyzer", "monitor", "planner", "tuner"])
def test_each_client_takes_only_its_own_service(identities, role, tmp_path):
    options = ["--tls-dir", identities / role]
    if role == "analyzer":
        options += [f"--{other}={free_address()}" for other in ("monitor", "planner", "tuner")]
        options += ["--data-dir", tmp_path]
    with service(role, *options) as address:
        for kind in CALLS:
            with kind(address, tls_dir=identities / "admin") as client:
                if kind.__name__.lower().replace("access", "analyzer") == role:
                    assert answers(client)
                else:
                    with pytest.raises(weir.errors.Unavailable, match=f"is {role}, and not"):
                        answers(client)


def test_a_client_follows_a_new_certificate_but_not_another_role(identities):
    address = free_address()

    def serving(role, identity):
        return started(role, "--listen", address, "--tls-dir", identities / identity)

    with weir.Planner(address, tls_dir=identities / "admin") as planner:
        for identity in ("planner", "service"):
            with serving("planner", identity):
                assert answers(planner)
        with serving("tuner", "tuner"), pytest.raises(weir.errors.Unavailable, match="is tuner"):
            answers(planner)


@contextmanager
def relay(addresses, is_proxy=False):
    """Gives an address whose connections go to each of `addresses` in turn."""
    turns = cycle(addresses)

    class Handler(BaseRequestHandler):
        def handle(self):
            if is_proxy:
                assert self.request.recv(4096).startswith(b"CONNECT control.test:7700 ")
                self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            with socket.create_connection(next(turns).split(":")) as far, suppress(OSError):
                other = {far: self.request, self.request: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def test_a_load_balancer_may_have_several_certificates_behind_it(identities):
    with (
        service("planner", "--tls-dir", identities / "planner") as one,
        service("planner", "--tls-dir", identities / "service") as other,
        relay([one, other]) as address,
        weir.Planner(address, tls_dir=identities / "admin") as planner,
    ):
        assert answers(planner)


def test_the_role_is_checked_through_a_proxy(secure_analyzer, identities, monkeypatch):
    with relay([secure_analyzer], is_proxy=True) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://{proxy}")
        monkeypatch.setenv("no_grpc_proxy", "other.test")
        with weir.Analyzer("control.test:7700", tls_dir=identities / "viewer") as analyzer:
            assert answers(analyzer)
