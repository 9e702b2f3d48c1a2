//! Bounded HTTP calls to one server.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use serde_json::Value;
use weir_model::catalog::Server;
use weir_operators::{api::host::Host, connectors::tls};

pub const ANSWER_WAIT: Duration = Duration::from_secs(10);
const LARGEST_ANSWER: usize = 32 << 20;

pub struct Http {
    client: tls::HttpClient,
}

pub struct Call<'a> {
    pub method: Method,
    pub url: String,
    pub token: Option<String>,
    /// The body comes with its content type.
    pub body: Option<(&'a str, Vec<u8>)>,
    pub accept: &'a str,
    pub wait: Duration,
}

pub struct Answer {
    pub status: StatusCode,
    pub body: Bytes,
}

impl Call<'_> {
    pub fn get(url: String, token: Option<String>) -> Self {
        Call { method: Method::GET, url, token, body: None, accept: "application/json", wait: ANSWER_WAIT }
    }
}

impl Answer {
    pub fn json(&self) -> anyhow::Result<Value> {
        serde_json::from_slice(&self.body)
            .with_context(|| format!("its answer ({}) is not JSON", self.status))
    }
}

impl Http {
    pub fn new(trust: Option<rustls::ClientConfig>) -> anyhow::Result<Http> {
        Ok(Http { client: tls::http_client(trust.map_or_else(tls::trusting_nobody, Ok)?) })
    }

    pub fn to(server: &Server, host: &Host) -> anyhow::Result<Http> {
        Http::new(server.tls.as_ref().map(|files| tls::client(files, host)).transpose()?)
    }

    /// An error means that there was no answer.
    pub async fn call(&self, call: Call<'_>) -> anyhow::Result<Answer> {
        let mut request =
            http::Request::builder().method(call.method).uri(&call.url).header(header::ACCEPT, call.accept);
        if let Some(token) = call.token {
            let mut value =
                HeaderValue::try_from(format!("Bearer {token}")).context("the token cannot be a header's")?;
            value.set_sensitive(true);
            request = request.header(header::AUTHORIZATION, value);
        }
        let request = match call.body {
            Some((kind, body)) => request.header(header::CONTENT_TYPE, kind).body(Full::from(body)),
            None => request.body(Full::default()),
        }?;
        let server = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let exchange = async {
            let (answer, body) = self.client.request(request).await?.into_parts();
            let body =
                Limited::new(body, LARGEST_ANSWER).collect().await.map_err(|error| anyhow!("{error}"))?;
            anyhow::Ok(Answer { status: answer.status, body: body.to_bytes() })
        };
        let answer = tokio::time::timeout(call.wait, exchange)
            .await
            .unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        answer.map_err(|error| anyhow!("cannot reach {server}: {}", error.root_cause()))
    }

    /// Fetches a Prometheus page. The body of an error is not shown, since it may be anything.
    pub async fn scrape(&self, url: String, token: Option<String>) -> anyhow::Result<String> {
        let answer =
            self.call(Call { accept: "text/plain;version=0.0.4", ..Call::get(url.clone(), token) }).await?;
        ensure!(answer.status.is_success(), "{url} answers {}", answer.status);
        Ok(String::from_utf8_lossy(&answer.body).into_owned())
    }
}

/// Reads the server's token. It is read for each call, since it may have been replaced.
pub fn token(server: &Server, host: &Host) -> anyhow::Result<Option<String>> {
    server.token.as_ref().map(|token| host.secret(token)).transpose()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
