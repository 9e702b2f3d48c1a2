//! The front of every server. It tells gRPC calls from requests for pages, and lets in only those
//! that the caller's role allows.

use std::{
    convert::Infallible,
    net::IpAddr,
    task::{Context, Poll},
};

use axum::response::IntoResponse;
use futures_util::future::{self, BoxFuture};
use http::{HeaderValue, Method, StatusCode, Version, header, uri::Authority};
use tonic::{Status, body::Body};
use tower::{Service, ServiceExt};
use tracing::Instrument;

use crate::{telemetry::Call, tls::access::Caller};

const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                              connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// All that lies behind a server's [`Front`], the gate first.
pub type Handler = tower::util::BoxCloneService<http::Request<Body>, http::Response<Body>, Infallible>;
/// It sees each request before the gate does. It may say who the caller is, or answer in the server's place.
pub type Front = std::sync::Arc<
    dyn Fn(http::Request<Body>, Handler) -> BoxFuture<'static, http::Response<Body>> + Send + Sync,
>;

/// What keeps strangers out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Guard {
    Certificates,
    Loopback,
    Nothing,
}

#[derive(Clone)]
pub(crate) struct Gate<S> {
    pub calls: S,
    pub pages: axum::Router,
    pub guard: Guard,
}

/// A web page can have a browser post to any port, but not over plain HTTP/2, nor with this content
/// type unless the server agrees.
pub fn is_grpc<B>(request: &http::Request<B>) -> bool {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    request.version() == Version::HTTP_2
        && content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// A site could otherwise point its own name at loopback, and read pages from there as its own.
fn names_this_machine<B>(request: &http::Request<B>) -> bool {
    let written = || Authority::try_from(request.headers().get(header::HOST)?.as_bytes()).ok();
    written().or_else(|| request.uri().authority().cloned()).is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    })
}

impl<S> Gate<S> {
    fn admit<B>(
        &self,
        request: &http::Request<B>,
        may: impl FnOnce(&Caller) -> Result<(), Status>,
    ) -> Result<(), Status> {
        match request.extensions().get::<Caller>() {
            _ if self.guard != Guard::Certificates => Ok(()),
            Some(caller) => may(caller),
            None => Err(Status::unauthenticated("no certificate")),
        }
    }

    fn refuse_page<B>(&self, request: &http::Request<B>) -> Option<(StatusCode, String)> {
        match self.admit(request, |caller| caller.may_view(request.uri().path())) {
            Err(refusal) => Some((StatusCode::FORBIDDEN, refusal.message().to_owned())),
            Ok(()) if self.guard == Guard::Loopback && !names_this_machine(request) => Some((
                StatusCode::FORBIDDEN,
                "without TLS or --insecure, call it localhost or by its IP address".to_owned(),
            )),
            Ok(()) if ![Method::GET, Method::HEAD].contains(request.method()) => Some((
                StatusCode::METHOD_NOT_ALLOWED,
                "pages are read-only, and calls need gRPC over HTTP/2".to_owned(),
            )),
            Ok(()) => None,
        }
    }
}

impl<S> Service<http::Request<Body>> for Gate<S>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
    S::Future: Send + 'static,
{
    type Response = S::Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<S::Response, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.calls.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        if !is_grpc(&request) {
            let (refusal, pages) = (self.refuse_page(&request), self.pages.clone());
            return Box::pin(async move {
                let mut page = match refusal {
                    Some(refusal) => refusal.into_response(),
                    None => pages.oneshot(request).await?,
                };
                let headers = [
                    (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
                    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
                    (header::CACHE_CONTROL, "no-store"),
                ];
                page.headers_mut()
                    .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
                Ok(page.map(Body::new))
            });
        }
        if let Err(refusal) = self.admit(&request, |caller| caller.may_call(request.uri().path())) {
            return Box::pin(future::ok(refusal.into_http()));
        }
        let call = Call::incoming(&request);
        let response = self.calls.call(request).instrument(call.span.clone());
        Box::pin(async move {
            let mut response = response.await?;
            call.answer(&mut response);
            Ok(response)
        })
    }
}
