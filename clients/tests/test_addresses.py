"""The Python client with several addresses."""

import signal
from contextlib import ExitStack

import pytest
import weir
from processes import free_address, postgres, running, service


@pytest.fixture
def analyzers(identities, tmp_path):
    """Two analyzers on one database, as processes by their address. The first leads."""
    with ExitStack() as stack:
        options = ["--store", stack.enter_context(postgres())]
        for role in ("monitor", "planner", "tuner"):
            address = stack.enter_context(service(role, "--tls-dir", identities / role))
            options += [f"--{role}", address]
        processes = {}
        for name, identity in {"a": "analyzer", "b": "service"}.items():
            address = free_address()
            own = ["--listen", address, "--advertise", address, "--data-dir", tmp_path / name]
            own += ["--tls-dir", identities / identity]
            processes[address], _ = stack.enter_context(running("analyzer", *own, *options))
            with weir.Access(address, tls_dir=identities / "admin", timeout=60) as access:
                assert access.get_identity().leader == next(iter(processes))
        yield processes


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_client_outlives_the_leader(analyzers, identities, fault, monkeypatch):
    leader, standby = analyzers
    monkeypatch.setenv("WEIR_SERVER", f"{leader},{standby}")
    with weir.Access(tls_dir=identities / "admin") as admin:
        token = admin.create_token("ci", {"right": "RIGHT_ADMIN"}).secret
    with weir.Access(token=token, tls_ca=identities / "ca.pem") as access:
        assert access.get_identity().leader == leader
        analyzers[leader].send_signal(fault)
        access.set_team("quality", quota_millicores=500)
        assert access.get_identity().leader == standby
        assert len(list(access.list_audit("quality"))) == 1
    with weir.Analyzer(token=token, tls_ca=identities / "ca.pem") as newcomer:
        assert not newcomer.get_status().pipelines


def test_a_list_may_have_names_and_addresses_that_are_down(lone_tuner):
    named = lone_tuner.replace("127.0.0.1", "localhost")
    with weir.Tuner(f"{free_address()}, {named}") as tuner, pytest.raises(weir.errors.NotFound):
        tuner.get_model("none")


def test_an_error_names_every_address_that_failed():
    addresses = [free_address(), free_address()]
    nowhere = weir.Analyzer(",".join(addresses))
    with nowhere, pytest.raises(weir.errors.Unavailable) as caught:
        nowhere.get_status()
    assert all(address in caught.value.message for address in addresses)


def test_every_address_of_a_list_is_checked(lone_tuner):
    with pytest.raises(ValueError, match="beyond loopback"):
        weir.Tuner(f"{lone_tuner},gateway.invalid:1")
    with pytest.raises(ValueError, match="HOST:PORT"):
        weir.Tuner(f"{lone_tuner},")
