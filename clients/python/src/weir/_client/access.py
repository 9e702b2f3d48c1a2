"""The client of `weir.v1.AccessService`."""

from collections.abc import Iterable, Iterator

from weir._client.base import CHANGE_SECONDS, Client
from weir._client.messages import Json, to_message
from weir.v1 import access_pb2 as pb


class Access(Client):
    """Says who may do what, and who has done what. Its default address is WEIR_SERVER."""

    _SERVICE = "AccessService"
    _ROLE = "analyzer"
    _DEFAULT_ADDRESS = "127.0.0.1:7700"

    def get_identity(self) -> pb.GetIdentityResponse:
        """Who the caller is, with its grants, and which analyzer leads."""
        return self._call("GetIdentity", pb.GetIdentityRequest(), pb.GetIdentityResponse)

    def sign_in(self, code: str, verifier: str) -> pb.SignInResponse:
        """Exchanges the provider's code for a token. The client needs only `tls_ca`."""
        request = pb.SignInRequest(code=code, verifier=verifier)
        return self._call("SignIn", request, pb.SignInResponse, CHANGE_SECONDS)

    def sign_out(self) -> None:
        """Revokes this client's own token."""
        self._call("SignOut", pb.SignOutRequest(), pb.SignOutResponse, CHANGE_SECONDS)

    def create_token(
        self, name: str, grant: pb.Grant | Json, *, valid_for_seconds: float | None = None
    ) -> pb.CreateTokenResponse:
        """Makes a token, by default for 30 days. Its `secret` cannot be asked for again."""
        request = pb.CreateTokenRequest(
            name=name, grant=to_message(pb.Grant, grant), valid_for_seconds=valid_for_seconds
        )
        return self._call("CreateToken", request, pb.CreateTokenResponse, CHANGE_SECONDS)

    def revoke(self, *, token: str | None = None, key: str | None = None) -> list[pb.AccessToken]:
        """Revokes tokens by their id or name, or a key by its hash. Returns the revoked tokens."""
        if (token is None) == (key is None):
            raise ValueError("pass either `token` or `key`")
        request = pb.RevokeRequest(token=token, key=key)
        return list(self._call("Revoke", request, pb.RevokeResponse, CHANGE_SECONDS).tokens)

    def set_group(self, name: str, grants: Iterable[pb.Grant | Json]) -> None:
        """Replaces the grants of one of the provider's groups. Without any, it is forgotten."""
        group = pb.Group(name=name, grants=[to_message(pb.Grant, grant) for grant in grants])
        self._call("SetGroup", pb.SetGroupRequest(group=group), pb.SetGroupResponse, CHANGE_SECONDS)

    def set_team(self, name: str, *, quota_millicores: int | None) -> None:
        """Sets a team's quota on each shared node, or with None lifts it."""
        request = pb.SetTeamRequest(team=pb.Team(name=name, quota_millicores=quota_millicores))
        self._call("SetTeam", request, pb.SetTeamResponse, CHANGE_SECONDS)

    def list_access(self) -> pb.ListAccessResponse:
        """The teams, and the groups, tokens and revoked keys that the caller may manage."""
        return self._call("ListAccess", pb.ListAccessRequest(), pb.ListAccessResponse)

    def list_audit(
        self, subject: str = "", *, caller: str = "", page_size: int | None = None
    ) -> Iterator[pb.AuditEntry]:
        """Changes, newest first. Pages are fetched as they are needed."""
        request = pb.ListAuditRequest(subject=subject, caller=caller, page_size=page_size)
        while True:
            page = self._call("ListAudit", request, pb.ListAuditResponse)
            yield from page.entries
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token
