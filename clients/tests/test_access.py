"""Tokens in the Python client, and its client of `AccessService`."""

import pytest
import weir
from weir.v1.access_pb2 import RIGHT_VIEWER

VIEWER = {"right": "RIGHT_VIEWER", "teams": ["quality"]}


@pytest.fixture
def admin(secure_analyzer, identities):
    with weir.Access(secure_analyzer, tls_dir=identities / "admin") as admin:
        yield admin


def test_a_token_needs_only_the_authority_and_works_until_it_is_revoked(admin, identities):
    made = admin.create_token("screen", VIEWER, valid_for_seconds=3600)
    assert made.token in admin.list_access().tokens
    with weir.Analyzer(admin.address, token=made.secret, tls_ca=identities / "ca.pem") as viewer:
        assert not viewer.with_options(metadata={"note": "more"}).get_status().pipelines
        with pytest.raises(weir.errors.DeadlineExceeded):
            next(viewer.watch_decisions(timeout=0.5))
        with pytest.raises(weir.errors.PermissionDenied):
            viewer.delete_pipeline("counts")
        assert [token.id for token in admin.revoke(token="screen")] == [made.token.id]
        with pytest.raises(weir.errors.Unauthenticated):
            viewer.get_status()


def test_the_environment_gives_a_token_unless_an_identity_is_named(admin, identities, monkeypatch):
    monkeypatch.setenv("WEIR_SERVER", admin.address)
    monkeypatch.setenv("WEIR_TOKEN", admin.create_token("nightly", VIEWER).secret)
    monkeypatch.setenv("WEIR_TLS_CA", str(identities / "ca.pem"))
    with weir.Access(tls_dir=identities / "viewer") as named:
        assert named.get_identity().name == "viewer"
    with weir.Access() as access:
        identity = access.get_identity()
        assert (identity.name, identity.grants[0].right) == ("nightly", RIGHT_VIEWER)
        access.sign_out()
        with pytest.raises(weir.errors.Unauthenticated):
            access.get_identity()


def test_a_token_goes_only_to_the_analyzer_and_only_over_tls(lone_planner, identities, monkeypatch):
    with pytest.raises(ValueError, match="only over TLS"):
        weir.Analyzer(lone_planner, token="weir_secret", insecure=True)
    with pytest.raises(ValueError, match="only the analyzer"):
        weir.Planner(lone_planner, token="weir_secret", tls_ca=identities / "ca.pem")
    with pytest.raises(ValueError, match="malformed"):
        weir.Analyzer(lone_planner, token="weir_\nsecret", tls_ca=identities / "ca.pem")
    plaintext = weir.Analyzer(lone_planner, token="weir_secret", tls_ca=identities / "ca.pem")
    with plaintext, pytest.raises(weir.errors.Unavailable):
        plaintext.get_status()

    monkeypatch.setenv("WEIR_TOKEN", "weir_secret")
    with pytest.raises(ValueError, match="only over TLS"):
        weir.Analyzer(lone_planner)
    with weir.Planner(lone_planner) as planner, pytest.raises(weir.errors.InvalidArgument):
        planner.evaluate({})


def test_signing_in_needs_no_certificate_or_token(secure_analyzer, identities):
    visitor = weir.Access(secure_analyzer, tls_ca=identities / "ca.pem")
    with visitor, pytest.raises(weir.errors.FailedPrecondition):
        visitor.sign_in("code", "verifier")


def test_groups_quotas_and_keys_are_set_and_audited(admin):
    admin.set_group("devs", [VIEWER])
    admin.set_team("quality", quota_millicores=500)
    assert admin.revoke(key="ab" * 32) == []
    access = admin.list_access()
    assert [(group.name, group.grants[0].teams) for group in access.groups] == [
        ("devs", ["quality"])
    ]
    assert [(team.name, team.quota_millicores) for team in access.teams] == [("quality", 500)]
    assert access.revoked_keys == ["ab" * 32]

    admin.set_group("devs", [])
    admin.set_team("quality", quota_millicores=None)
    assert not admin.list_access().groups and not admin.list_access().teams
    assert [entry.caller for entry in admin.list_audit("devs", page_size=1)] == ["admin"] * 2
    assert list(admin.list_audit(caller="nobody")) == []
