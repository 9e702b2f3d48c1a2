"""The Python client under mutual TLS."""

import pytest
import weir
from processes import WEIR, run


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
