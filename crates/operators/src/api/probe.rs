//! Asks an operator's server, before the operator runs, whether it could work.

use futures_util::future::BoxFuture;

pub type Probe = BoxFuture<'static, Result<(), Failure>>;

#[derive(Debug)]
pub enum Failure {
    /// The server has said no, and will again.
    Refused(anyhow::Error),
    /// The server is away, or may answer otherwise later.
    Passing(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Failure {
        Failure::Passing(error)
    }
}

impl Failure {
    pub fn into_error(self) -> anyhow::Error {
        let (Failure::Refused(error) | Failure::Passing(error)) = self;
        error
    }

    pub fn context(self, context: String) -> Failure {
        match self {
            Failure::Refused(error) => Failure::Refused(error.context(context)),
            Failure::Passing(error) => Failure::Passing(error.context(context)),
        }
    }
}

/// Gives up on `work` after this many seconds.
pub async fn within<T>(seconds: u64, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let outcome = tokio::time::timeout(std::time::Duration::from_secs(seconds), work).await;
    outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("the server has not answered in {seconds} s").into()))
}

/// Only tries whether anything listens there.
pub fn dial(host: &str, port: u16) -> Probe {
    let host = host.trim_matches(['[', ']']).to_owned();
    Box::pin(async move {
        let dialled = tokio::net::TcpStream::connect((host.as_str(), port)).await;
        Ok(anyhow::Context::with_context(dialled, || format!("cannot reach {host}:{port}")).map(drop)?)
    })
}
