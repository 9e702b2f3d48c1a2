//! Serves the pages through which a browser signs in, for itself or for `weir login`.
//!
//! The analyzer remembers nothing between the two pages, so a sign-in outlasts a change of leader. A browser keeps its
//! verifier in a cookie. `weir login` keeps its own, and gets the code through a redirect to its port on loopback.

use std::collections::HashMap;

use axum::{
    Extension, Router,
    extract::{Query, State},
    response::{AppendHeaders, IntoResponse, Redirect, Response},
    routing::get,
};
use http::{HeaderMap, header};
use openidconnect::PkceCodeChallenge;
use tonic::Status;
use weir_control::rights::tokens;
use weir_mesh::{Caller, tls::fingerprint};
use weir_proto::v1 as pb;

use super::{
    Api,
    actor::Actor,
    audit,
    dashboard::refuse,
    provider::{Provider, challenge},
};
use crate::cluster::clock::unix_time;

/// With this prefix, browsers let no other host and no plain HTTP set them.
const SESSION: &str = "__Host-weir";
const VERIFIER: &str = "__Host-weir-verifier";
const SIGN_IN_SECONDS: u64 = 900;

type Fields = Query<HashMap<String, String>>;

pub fn pages() -> Router<Api> {
    let shown = |page: Result<Response, Status>| page.unwrap_or_else(|refusal| refuse(&refusal));
    Router::new()
        .route("/login", get(async move |State(api), Query(query): Fields| shown(begin(&api, query).await)))
        .route(
            "/login/callback",
            get(async move |State(api), headers, Query(query): Fields| {
                shown(end(&api, &headers, query).await)
            }),
        )
        .route(
            "/logout",
            get(async move |State(api), caller: Option<Extension<Caller>>| {
                shown(leave(&api, caller.as_deref()))
            }),
        )
}

fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let pairs = headers
        .get_all(header::COOKIE)
        .into_iter()
        .filter_map(|line| line.to_str().ok())
        .flat_map(|line| line.split(';'));
    pairs.filter_map(|pair| pair.trim().split_once('=')).find(|(own, _)| *own == name).map(|(_, value)| value)
}

pub fn session(headers: &HeaderMap) -> Option<&str> {
    cookie(headers, SESSION)
}

fn set_cookie(name: &str, value: &str, seconds: u64) -> (header::HeaderName, String) {
    (header::SET_COOKIE, format!("{name}={value}; Max-Age={seconds}; Path=/; Secure; HttpOnly; SameSite=Lax"))
}

fn provider(api: &Api) -> Result<&Provider, Status> {
    let missing = || {
        Status::failed_precondition(
            "this analyzer has no provider to sign in with; start it with --oidc-issuer",
        )
    };
    api.setting.provider.as_deref().ok_or_else(missing)
}

pub fn new_secret() -> String {
    format!("weir_{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>())
}

async fn begin(api: &Api, mut query: HashMap<String, String>) -> Result<Response, Status> {
    let provider = provider(api)?;
    if let Some((port, challenge)) =
        query.get("port").and_then(|port| port.parse::<u16>().ok()).zip(query.remove("challenge"))
    {
        return Ok(Redirect::to(provider.page(format!("{port}.{challenge}"), challenge).await?.as_str())
            .into_response());
    }
    // The cookie must be set under the name that the provider sends the browser back to.
    if !query.contains_key("here") {
        return Ok(Redirect::to(&provider.callback.replace("/login/callback", "/login?here")).into_response());
    }
    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let page = provider.page(challenge.as_str().to_owned(), challenge.as_str().to_owned()).await?;
    Ok(([set_cookie(VERIFIER, verifier.secret(), SIGN_IN_SECONDS)], Redirect::to(page.as_str()))
        .into_response())
}

async fn end(api: &Api, headers: &HeaderMap, query: HashMap<String, String>) -> Result<Response, Status> {
    let field = |name: &str| query.get(name).map_or("", String::as_str);
    if let Some(port) = field("state").split_once('.').and_then(|(port, _)| port.parse::<u16>().ok()) {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&query).finish();
        return Ok(Redirect::to(&format!("http://127.0.0.1:{port}/?{query}")).into_response());
    }
    if !field("error").is_empty() {
        return Err(Status::unauthenticated(format!(
            "the provider refused: {} {}",
            field("error"),
            field("error_description")
        )));
    }
    let verifier = cookie(headers, VERIFIER).filter(|own| challenge(own).as_deref() == Some(field("state")));
    let verifier = verifier.ok_or_else(|| {
        Status::unauthenticated("this sign-in did not begin here, or is too old; open /login")
    })?;
    let signed_in =
        sign_in(api, pb::SignInRequest { code: field("code").to_owned(), verifier: verifier.to_owned() })
            .await?;
    let cookies = [
        set_cookie(SESSION, &signed_in.secret, provider(api)?.lifetime.as_secs()),
        set_cookie(VERIFIER, "", 0),
    ];
    Ok((AppendHeaders(cookies), Redirect::to("/")).into_response())
}

pub async fn sign_in(api: &Api, request: pb::SignInRequest) -> Result<pb::SignInResponse, Status> {
    let (provider, secret) = (provider(api)?, new_secret());
    let (person, now) = (provider.redeem(request.code, request.verifier).await?, unix_time());
    let times = (now, now.saturating_add_unsigned(provider.lifetime.as_secs()));
    let token = api
        .executor
        .desired
        .commit(|state| Ok(tokens::sign_in(state, person, &fingerprint(secret.as_bytes()), times)?))?;
    let entry =
        audit::done(&token.name, "login", &token.name, &format!("in the groups {}", token.groups.join(", ")));
    api.executor
        .journal
        .audit(&mut [pb::AuditEntry { credential: format!("token {}", token.id), ..entry }], &[])?;
    Ok(pb::SignInResponse { secret, token: Some(token) })
}

pub fn sign_out(api: &Api, actor: &Actor) -> Result<(), Status> {
    let id =
        actor.token.as_ref().ok_or_else(|| Status::failed_precondition("the call came with no token"))?;
    let entry = pb::AuditEntry { has_ended: true, ..actor.entry("logout", &actor.name, "") };
    api.executor.journal.audit(&mut [entry], &[])?;
    api.executor
        .desired
        .commit(|state| Ok(tokens::revoke(state, |token| token.id == *id, unix_time())))
        .map(drop)
}

pub fn is_signed_in(api: &Api, actor: &Actor) -> bool {
    api.executor.desired.state().access.tokens.get(&actor.key).is_some_and(|token| token.grant.is_none())
}

fn leave(api: &Api, caller: Option<&Caller>) -> Result<Response, Status> {
    // Only a sign-in is ended by a visit to a page, and one that has ended already leaves just its cookie.
    let actor = Actor::new(caller);
    if is_signed_in(api, &actor) {
        sign_out(api, &actor)?;
    }
    Ok(([set_cookie(SESSION, "", 0)], "You are signed out of Weir. Open /login to sign in again.\n")
        .into_response())
}
