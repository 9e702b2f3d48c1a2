//! Handles the calls about tokens, groups, teams and the audit log.

use std::collections::BTreeSet;

use tonic::{Request, Response, Status};
use weir_control::{
    membership,
    rights::{describe_grant, tokens},
    state::State,
};
use weir_mesh::tls::fingerprint;
use weir_model::{pipeline, refusal};
use weir_proto::v1::{self as pb, Right, access_service_server::AccessService, revoke_request::Subject};

use super::{Api, Reply, actor::Actor, audit, sign_in};
use crate::cluster::clock::unix_time;

impl Api {
    async fn change<T: Send + 'static>(
        &self,
        entry: pb::AuditEntry,
        change: impl FnOnce(&mut State) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let desired = self.executor.desired.clone();
        self.audited(vec![entry], audit::as_asked, async move { desired.commit(change) }).await
    }

    fn check_key(&self, actor: &Actor, key: &str) -> Result<(), Status> {
        let is_analyzers = self.services.tls.as_ref().is_some_and(|own| own.holder().key == key);
        match () {
            () if !actor.rights.over_fleet(Right::Admin) => Err(Status::permission_denied(
                "a role that is limited to teams or sites may not revoke certificates",
            )),
            () if key.len() != 64 || !key.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
                Err(refusal::bad_field("key", "a key's hash is 64 hex digits"))
            }
            () if key == actor.key || is_analyzers => Err(Status::failed_precondition(
                "this call depends on that key; first give its holder another certificate",
            )),
            () => Ok(()),
        }
    }
}

#[tonic::async_trait]
impl AccessService for Api {
    async fn get_identity(&self, request: Request<pb::GetIdentityRequest>) -> Reply<pb::GetIdentityResponse> {
        let signed_in = sign_in::is_signed_in(self, &Actor::of(&request));
        let Actor { name, rights, expires_at, .. } = Actor::of(&request);
        let expires_at = expires_at.map(|seconds| prost_types::Timestamp { seconds, nanos: 0 });
        Ok(Response::new(pb::GetIdentityResponse {
            name,
            grants: rights.0,
            leader: self.leader(),
            signed_in,
            expires_at,
        }))
    }

    async fn sign_in(&self, request: Request<pb::SignInRequest>) -> Reply<pb::SignInResponse> {
        sign_in::sign_in(self, request.into_inner()).await.map(Response::new)
    }

    async fn sign_out(&self, request: Request<pb::SignOutRequest>) -> Reply<pb::SignOutResponse> {
        sign_in::sign_out(self, &Actor::of(&request)).map(|()| Response::new(pb::SignOutResponse {}))
    }

    async fn create_token(&self, request: Request<pb::CreateTokenRequest>) -> Reply<pb::CreateTokenResponse> {
        let (actor, request, secret) = (Actor::of(&request), request.into_inner(), sign_in::new_secret());
        if self.services.tls.is_none() {
            return Err(Status::failed_precondition(
                "without TLS there are no roles; start the analyzer with --tls-dir",
            ));
        }
        // A token that could make tokens would never have to expire.
        if self.executor.desired.state().access.tokens.get(&actor.key).is_some_and(|own| own.grant.is_some())
        {
            return Err(Status::permission_denied(
                "a token for automation may not make another; sign in, or use a certificate",
            ));
        }
        let (grant, hash) = (request.grant.clone().unwrap_or_default(), fingerprint(secret.as_bytes()));
        let is_one_teams = grant.teams.len() == 1 && actor.rights.covers(&grant);
        let team = grant.teams.first().filter(|_| is_one_teams).cloned().unwrap_or_default();
        let entry =
            pb::AuditEntry { team, ..actor.entry("token create", &request.name, &describe_grant(&grant)) };
        let create = move |state: &mut State| {
            Ok(tokens::create(state, request, &hash, (&actor.name, &actor.rights), unix_time())?)
        };
        Ok(Response::new(pb::CreateTokenResponse { secret, token: Some(self.change(entry, create).await?) }))
    }

    async fn revoke(&self, request: Request<pb::RevokeRequest>) -> Reply<pb::RevokeResponse> {
        let (actor, now) = (Actor::of(&request), unix_time());
        let tokens = match request.into_inner().subject {
            None => return Err(refusal::bad_field("subject", "name a key or a token")),
            Some(Subject::Key(key)) => {
                let key = key.to_ascii_lowercase();
                self.check_key(&actor, &key)?;
                let entry = actor.entry("revoke", &key, "a certificate");
                let revoke = move |state: &mut State| {
                    membership::revoke_keys(state, [(key.as_str(), None)].into_iter(), now);
                    let full =
                        || Status::resource_exhausted("no more keys can be revoked; replace the authority");
                    state.access.is_revoked(&key).then(Vec::new).ok_or_else(full)
                };
                self.change(entry, revoke).await?
            }
            Some(Subject::Token(name)) => {
                let entry = actor.entry("revoke", &name, "a token");
                let revoke = move |state: &mut State| {
                    let is_meant = |own: &pb::AccessToken| {
                        [&own.id, &own.name].contains(&&name) && tokens::may_manage(&actor.rights, own)
                    };
                    let none = || {
                        refusal::not_found(
                            "token",
                            &name,
                            format!("no token is called `{name:.63}`; `weir token list` has them"),
                        )
                    };
                    Some(tokens::revoke(state, is_meant, now))
                        .filter(|revoked| !revoked.is_empty())
                        .ok_or_else(none)
                };
                self.change(entry, revoke).await?
            }
        };
        self.services.revoke(&self.executor.desired.state().access).await;
        Ok(Response::new(pb::RevokeResponse { tokens }))
    }

    async fn set_group(&self, request: Request<pb::SetGroupRequest>) -> Reply<pb::SetGroupResponse> {
        let (actor, group) = (Actor::of(&request), request.into_inner().group.unwrap_or_default());
        let roles = group.grants.iter().map(describe_grant).reduce(|all, own| format!("{all}; {own}"));
        let entry = actor.entry("group", &group.name, roles.as_deref().unwrap_or("no role"));
        self.change(entry, |state| Ok(tokens::set_group(state, group)?)).await?;
        Ok(Response::new(pb::SetGroupResponse {}))
    }

    async fn set_team(&self, request: Request<pb::SetTeamRequest>) -> Reply<pb::SetTeamResponse> {
        let (actor, team) = (Actor::of(&request), request.into_inner().team.unwrap_or_default());
        let quota = team
            .quota_millicores
            .map_or("no quota".to_owned(), |quota| format!("{quota}m on each shared node"));
        let entry = pb::AuditEntry {
            team: format!("{:.63}", team.name),
            ..actor.entry("team quota", &team.name, &quota)
        };
        self.change(entry, |state| Ok(tokens::set_team(state, team)?)).await?;
        Ok(Response::new(pb::SetTeamResponse {}))
    }

    async fn list_access(&self, request: Request<pb::ListAccessRequest>) -> Reply<pb::ListAccessResponse> {
        let (rights, state) = (Actor::of(&request).rights, self.executor.desired.state());
        let (access, own, is_admin) = (&state.access, rights.teams(), rights.over_fleet(Right::Admin));
        let with_pipelines =
            state.definitions.values().map(|definition| pipeline::team(definition.pipeline()));
        let mut names: BTreeSet<&str> =
            with_pipelines.chain(access.quotas.keys().map(String::as_str)).collect();
        names.retain(|name| own.as_ref().is_none_or(|own| own.iter().any(|team| team == name)));
        let team = |name: &str| pb::Team {
            name: name.to_owned(),
            quota_millicores: access.quotas.get(name).copied(),
        };
        let good = access
            .tokens
            .keys()
            .filter_map(|hash| tokens::find(access, hash, unix_time()))
            .map(|(token, _)| token);
        Ok(Response::new(pb::ListAccessResponse {
            teams: names.into_iter().map(team).collect(),
            groups: access.groups.values().filter(|_| is_admin).cloned().collect(),
            tokens: good.filter(|token| tokens::may_manage(&rights, token)).cloned().collect(),
            revoked_keys: if is_admin { access.revoked_keys() } else { Vec::new() },
        }))
    }

    async fn list_audit(&self, request: Request<pb::ListAuditRequest>) -> Reply<pb::ListAuditResponse> {
        audit::list(self, &Actor::of(&request), request.into_inner()).map(Response::new)
    }
}
