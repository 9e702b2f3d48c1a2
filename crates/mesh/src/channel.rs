//! The stack under every outgoing call: trace context, a deadline, and the choice among replicas.

use std::{
    error::Error,
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{HeaderValue, header};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Code, Status, body::Body};
use tower::{Service, ServiceExt};

use crate::{client::Connector, settings::Usage, telemetry::Call};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(10);

/// A lazy connection for generated clients. Its server need not be up yet. Of several replicas it stays with one,
/// and goes on to the next after a call that got no answer.
#[derive(Clone)]
pub struct Channel {
    servers: Arc<[Arc<Server>]>,
    current: Arc<AtomicUsize>,
    deadline: Duration,
    streaming: bool,
    authorization: Option<HeaderValue>,
}

struct Server {
    connector: Arc<Connector>,
    transport: Mutex<tonic::transport::Channel>,
}

impl Server {
    /// A connection whose peer has vanished looks well until it is probed. Calls that are open keep it.
    fn reconnect(&self) {
        *self.transport.lock() = self.connector.transport();
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a channel to {}", self.address())
    }
}

fn is_unanswered(code: Code) -> bool {
    matches!(code, Code::Unavailable | Code::DeadlineExceeded)
}

impl Channel {
    pub(crate) fn new(connectors: Vec<Connector>) -> Channel {
        let server = |connector: Arc<Connector>| {
            Arc::new(Server { transport: connector.transport().into(), connector })
        };
        Channel {
            servers: connectors.into_iter().map(Arc::new).map(server).collect(),
            current: Arc::default(),
            deadline: DEFAULT_DEADLINE,
            streaming: false,
            authorization: None,
        }
    }

    /// The same connection, with another deadline on each call.
    pub fn with_deadline(&self, deadline: Duration) -> Channel {
        Channel { deadline, ..self.clone() }
    }

    /// The same connection, for calls that stay open: the deadline bounds only their opening.
    pub fn for_streams(&self) -> Channel {
        Channel { streaming: true, ..self.clone() }
    }

    /// The same connection, with a bearer token on each call.
    pub fn with_token(&self, token: &str) -> Result<Channel, Usage> {
        let value = HeaderValue::try_from(format!("Bearer {}", token.trim()));
        let mut value =
            value.map_err(|_| Usage("the token is not one from `weir token create`".to_owned()))?;
        value.set_sensitive(true);
        Ok(Channel { authorization: Some(value), ..self.clone() })
    }

    /// Returns a channel to each replica alone. They share their connections with this one.
    pub fn replicas(&self) -> Vec<Channel> {
        let alone = |server: &Arc<Server>| Channel {
            servers: [server.clone()].into(),
            current: Arc::default(),
            ..self.clone()
        };
        self.servers.iter().map(alone).collect()
    }

    /// Returns the index of the replica that gets the next call.
    pub fn current(&self) -> usize {
        self.current.load(Relaxed)
    }

    pub fn address(&self) -> &str {
        &self.servers[self.current()].connector.authority
    }

    pub fn prefer(&self, replica: usize) {
        self.current.store(replica % self.servers.len(), Relaxed);
    }

    /// Makes the next call on a new connection.
    pub fn reconnect(&self) {
        self.servers[self.current()].reconnect();
    }

    /// Makes a call that is harmless to repeat, at one replica after another until one answers.
    pub async fn until_answered<T, F>(&self, call: impl Fn(Channel) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        for _ in 1..self.servers.len() {
            match call(self.clone()).await {
                Err(status) if is_unanswered(status.code()) => {}
                answer => return answer,
            }
        }
        call(self.clone()).await
    }

    /// Sends a request as it is, with no deadline and no trace of its own.
    pub async fn pass_on(&self, request: http::Request<Body>) -> Result<http::Response<Body>, Status> {
        let transport = self.servers[self.current()].transport.lock().clone();
        transport.oneshot(request).await.map_err(|error| {
            let mut status = Status::unavailable(format!("the connection failed: {}", root_cause(&error)));
            status.set_source(Arc::new(error));
            status
        })
    }
}

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Self::Response, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        // The wait for the transport happens inside the call, where the deadline covers it.
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        let (channel, index, deadline) = (self.clone(), self.current(), self.deadline);
        let call = Call::outgoing(&mut request, self.servers[index].connector.endpoint.uri());
        // The header takes eight digits at most.
        if !self.streaming
            && let Ok(value) = format!("{}m", deadline.as_millis().min(99_999_999)).parse()
        {
            request.headers_mut().insert("grpc-timeout", value);
        }
        request.headers_mut().extend(self.authorization.clone().map(|value| (header::AUTHORIZATION, value)));
        Box::pin(async move {
            let expires = Instant::now() + deadline;
            let outcome = match tokio::time::timeout_at(expires, channel.pass_on(request)).await {
                Ok(outcome) if outcome.is_ok() || Instant::now() < expires => outcome,
                _ => {
                    channel.servers[index].reconnect();
                    Err(Status::deadline_exceeded(format!("no answer within {deadline:?}")))
                }
            };
            let code = |response: &http::Response<Body>| {
                Some(Code::from_bytes(response.headers().get("grpc-status")?.as_bytes()))
            };
            if outcome.as_ref().map_or(true, |response| code(response).is_some_and(is_unanswered)) {
                let _ = channel.current.compare_exchange(
                    index,
                    (index + 1) % channel.servers.len(),
                    Relaxed,
                    Relaxed,
                );
            }
            call.conclude(&outcome);
            outcome
        })
    }
}

/// Whether a call failed because nothing listens at the address.
pub fn is_connection_refused(status: &Status) -> bool {
    let mut causes = std::iter::successors(status.source(), |cause| (*cause).source());
    causes.any(|cause| cause.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::ConnectionRefused))
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}

/// A status as a person should read it.
pub fn describe(status: &Status) -> &str {
    if status.message().is_empty() { status.code().description() } else { status.message() }
}

#[cfg(test)]
mod tests {
    use weir_proto::v1::{TuneRequest, tuner_service_client::TunerServiceClient};

    use super::*;
    use crate::Dialer;

    #[tokio::test]
    async fn a_replica_that_never_answers_meets_the_deadline_and_the_next_is_asked() {
        let silent = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let [first, second] = silent.each_ref().map(|own| own.local_addr().unwrap().to_string());
        let channel = Dialer::default().channel(&format!("{first},{second}")).unwrap();
        let mut client = TunerServiceClient::new(channel.with_deadline(Duration::from_millis(50)));
        let status = client.tune(TuneRequest::default()).await.unwrap_err();
        assert_eq!((status.code(), channel.address()), (Code::DeadlineExceeded, &*second), "{status}");
    }
}
