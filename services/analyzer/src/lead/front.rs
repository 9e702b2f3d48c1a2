//! Takes every request to an analyzer. It finds out who is calling, and has the present term answer, or the leader.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::response::{IntoResponse, Redirect};
use futures_util::FutureExt;
use http::{Method, Request, Response, header};
use tokio::time::{Instant, timeout};
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;
use weir_control::{rights::tokens, state::Access};
use weir_mesh::{
    Caller, Handler, Listener, MAX_MESSAGE_BYTES, is_grpc,
    tls::{Holder, fingerprint},
};
use weir_proto::v1::{
    access_service_server, analyzer_service_server,
    control_service_server::{self, ControlServiceServer},
    enrolment_service_server, file_service_server,
};

use super::{Seat, Seats, Setting, Term, forward};
use crate::{
    api::{agents::Control, dashboard, metrics, sign_in},
    cluster::clock::unix_time,
};

/// A call waits this long for some analyzer to take the lead.
const ELECTION_WAIT: Duration = Duration::from_secs(8);
/// For this long after that, a user's call waits until the agents have come over.
const AGENTS_WAIT: Duration = Duration::from_secs(2);
const TOKEN_CHECK: Duration = Duration::from_secs(1);
/// These need no store, so an analyzer that has lost it answers them from what it last knew.
const FROM_MEMORY: [&str; 5] = ["GetIdentity", "GetStatus", "ListNodes", "ListPipelines", "GetRollout"];

pub async fn serve(listener: Listener, setting: &Arc<Setting>, seats: &Seats) -> anyhow::Result<()> {
    let in_term = |has_pages: bool| {
        axum::Router::new().fallback_service(tower::service_fn(
            move |request: Request<axum::body::Body>| async move {
                Ok::<_, Infallible>(match request.extensions().get::<Arc<Term>>().cloned() {
                    Some(term) if has_pages => term.pages.clone().oneshot(request).await?,
                    Some(term) => term.calls.clone().oneshot(request).await?.into_response(),
                    None => Status::unimplemented("").into_http(),
                })
            },
        ))
    };
    let control =
        ControlServiceServer::new(Control { seats: seats.clone(), shutdown: setting.shutdown.clone() });
    let routes =
        Routes::from(in_term(false)).add_service(control.max_decoding_message_size(MAX_MESSAGE_BYTES));
    let (front, scraped) =
        (Arc::new(Front { setting: setting.clone(), seats: seats.clone() }), seats.clone());
    let listener = listener
        .with_pages(in_term(true))
        .with_readings(move |readings| {
            let term = scraped.borrow().leading().cloned();
            readings.add(
                "weir_analyzer_leading",
                "Whether this analyzer leads",
                &[],
                f64::from(term.is_some()),
            );
            term.iter().for_each(|term| metrics::read(&term.api, readings));
        })
        .with_front(Arc::new(move |request, next| front.clone().answer(request, next).boxed()));
    let names = [
        access_service_server::SERVICE_NAME,
        analyzer_service_server::SERVICE_NAME,
        control_service_server::SERVICE_NAME,
        file_service_server::SERVICE_NAME,
        enrolment_service_server::SERVICE_NAME,
    ];
    listener.serve_routes(routes, &names, setting.shutdown.clone()).await
}

struct Front {
    setting: Arc<Setting>,
    seats: Seats,
}

fn holder(access: &Access, hash: &str) -> Option<Holder> {
    let (token, grants) = tokens::find(access, hash, unix_time())?;
    let (name, id, expires_at) = (token.name.clone(), token.id.clone(), token.expires_at?.seconds);
    Some(Holder { name, grants, token: Some(id), key: hash.to_owned(), expires_at, ..Holder::default() })
}

fn no_such_token() -> Status {
    Status::unauthenticated(
        "the token is unknown, has expired or is revoked; run `weir login`, or get another",
    )
}

/// Puts the holder of the request's token in the place of the connection's caller. A cookie counts only for pages.
fn identify(request: &mut Request<Body>, access: &Access) -> Result<(), Status> {
    let Some(caller) = request.extensions().get::<Caller>() else { return Ok(()) };
    let bearer =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, secret)| secret.trim());
    let cookie = sign_in::session(request.headers()).filter(|_| !is_grpc(request));
    match bearer.or(cookie).and_then(|secret| holder(access, &fingerprint(secret.as_bytes()))) {
        Some(holder) => {
            let caller = caller.with_token(holder);
            request.extensions_mut().insert(caller);
            Ok(())
        }
        None if bearer.is_some() => Err(no_such_token()),
        None => Ok(()),
    }
}

impl Front {
    async fn answer(self: Arc<Self>, request: Request<Body>, next: Handler) -> Response<Body> {
        let is_call = is_grpc(&request);
        self.route(request, next).await.unwrap_or_else(|refusal| match is_call {
            true => refusal.into_http(),
            false => dashboard::refuse(&refusal).map(Body::new),
        })
    }

    async fn seat(&self) -> Seat {
        let is_decided =
            |seat: &Seat| seat.leading().is_some() || seat.leader.is_some() || seat.trouble.is_some();
        let _ = timeout(ELECTION_WAIT, self.seats.subscribe().wait_for(is_decided)).await;
        self.seats.borrow().clone()
    }

    async fn route(&self, mut request: Request<Body>, next: Handler) -> Result<Response<Body>, Status> {
        let (path, is_call) = (request.uri().path().to_owned(), is_grpc(&request));
        let is_local = match is_call {
            true => !path.starts_with("/weir.") || path == "/weir.v1.ControlService/WatchLead",
            false => path == "/metrics" || ![Method::GET, Method::HEAD].contains(request.method()),
        };
        let seat = if is_local { self.seats.borrow().clone() } else { self.seat().await };
        if forward::is_passed_on(&request) {
            let own = seat.term.as_ref().and_then(|term| term.holder.as_ref());
            let caller = forward::first_caller(&request, own, self.setting.services.tls.as_deref())?;
            caller.map(|caller| request.extensions_mut().insert(caller));
        }
        let identified = identify(&mut request, &seat.access());
        if !is_local {
            let is_remembered = path
                .rsplit_once('/')
                .is_some_and(|(before, method)| before.is_empty() || FROM_MEMORY.contains(&method));
            let trouble = || seat.trouble.clone().unwrap_or("no analyzer leads yet; try again".to_owned());
            match (seat.leading().or(seat.term.as_ref().filter(|_| is_remembered)), &seat.leader) {
                (Some(term), _) => {
                    if path.starts_with("/weir.v1.AnalyzerService/") && term.holder.is_some() {
                        wait_for_agents(term).await;
                    }
                    request.extensions_mut().insert(term.clone());
                }
                // The leader may know a token that this analyzer has yet to read.
                (None, Some(leader)) => {
                    let with_cause =
                        |status: Status| seat.trouble.clone().map_or(status, Status::unavailable);
                    return leader.ask(request, &self.seats).await.map_err(with_cause);
                }
                (None, None) => return Err(Status::unavailable(trouble())),
            }
        }
        identified?;
        let caller = request.extensions().get::<Caller>().cloned();
        if path == "/"
            && self.setting.provider.is_some()
            && caller.as_ref().is_some_and(|own| own.role.is_err())
        {
            return Ok(Redirect::to("/login").into_response().map(Body::new));
        }
        let Ok(response) = next.oneshot(request).await;
        Ok(match caller.map(|own| own.holder).filter(|own| is_call && own.token.is_some()) {
            Some(known) => forward::until(response, lapse(self.seats.clone(), known)),
            None => response,
        })
    }
}

async fn wait_for_agents(term: &Term) {
    let (ends, mut states) = (term.began + AGENTS_WAIT, term.api.executor.desired.watch_state());
    if Instant::now() < ends {
        let are_back = states.wait_for(|state| state.nodes.values().all(|node| !node.is_silent()));
        let _ = tokio::time::timeout_at(ends, are_back).await;
    }
}

/// Returns once a token has lost any of the rights with which a call began.
async fn lapse(seats: Seats, known: Holder) -> Status {
    loop {
        tokio::time::sleep(TOKEN_CHECK).await;
        let access = seats.borrow().access();
        if holder(&access, &known.key)
            .is_none_or(|now| known.grants.iter().any(|grant| !now.grants.contains(grant)))
        {
            return no_such_token();
        }
    }
}
