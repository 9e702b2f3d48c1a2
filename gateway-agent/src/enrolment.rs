//! Gets this node its certificate from the analyzer, and keeps it fresh.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tonic::{Code, Status};
use weir_mesh::{
    Backoff, Dialer, Usage,
    tls::{CA_FILE, CERT_FILE, KEY_FILE, Token, authority},
};
use weir_proto::v1::{self as pb, enrolment_service_client::EnrolmentServiceClient};

pub const DIRECTORY: &str = "identity";
const FORMAT: u32 = 1;
const RECORD_FILE: &str = "enrolment.json";
/// The new key is kept until it is certified, so that a lost answer can be asked for again.
const NEXT_KEY_FILE: &str = "next-key.pem";
/// A new gateway waits this long for an analyzer that is away at its first start.
const JOIN_WAIT: Duration = Duration::from_secs(600);
/// Sleeps are bounded because the clock may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct Record {
    format_version: u32,
    token_sha256: String,
    monitor: String,
    /// The time is in seconds since 1970.
    renew_at: f64,
}

/// This is the identity of a node that has joined with a token.
pub struct Enrolment {
    pub directory: PathBuf,
    analyzer: String,
    record: Record,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Enrolment {
    /// Returns `None` if the node has not joined and has no token. One that has joined needs no analyzer.
    pub async fn open(
        data_dir: &Path,
        analyzer: &str,
        token: Option<&str>,
    ) -> anyhow::Result<Option<Enrolment>> {
        let directory = data_dir.join(DIRECTORY);
        weir_mesh::private::restrict(&directory);
        let known = read_record(&directory)?;
        let malformed = || Usage("--join: this is not a whole token from `weir node invite`".to_owned());
        let token = token.map(|token| Token::parse(token).ok_or_else(malformed)).transpose()?;
        let new = token.filter(|token| known.as_ref().is_none_or(|known| known.token_sha256 != token.hash()));
        let record = match (new, known) {
            (None, known) => known,
            (Some(token), None) => Some(keep_trying_to_join(&directory, analyzer, &token).await?),
            (Some(token), Some(known)) => {
                Some(join(&directory, analyzer, &token).await.unwrap_or_else(|error| {
                    tracing::warn!(
                        "it keeps the identity that it has, since the new token gave it none: {error:#}"
                    );
                    known
                }))
            }
        };
        Ok(record.map(|record| Enrolment { directory, analyzer: analyzer.to_owned(), record }))
    }

    pub fn monitor(&self) -> String {
        let is_loopback = |host: &str| {
            host == "localhost"
                || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        };
        fn split(address: &str) -> Option<(&str, &str)> {
            weir_mesh::authority_of(address).rsplit_once(':')
        }
        let beside = weir_mesh::addresses(&self.analyzer).next().and_then(split);
        let reached =
            weir_mesh::addresses(&self.record.monitor).map(|address| match split(address).zip(beside) {
                Some(((host, port), (beside, _))) if is_loopback(host) => format!("{beside}:{port}"),
                _ => address.to_owned(),
            });
        reached.collect::<Vec<_>>().join(",")
    }

    /// Renews the certificate for ever. The new files take effect without a restart.
    pub async fn keep_renewing(mut self) {
        let mut backoff = Backoff::new(Duration::from_secs(1), LONGEST_SLEEP);
        loop {
            let left = self.record.renew_at - now();
            if left > 0.0 {
                tokio::time::sleep(Duration::from_secs_f64(left.min(LONGEST_SLEEP.as_secs_f64()))).await;
            } else if let Err(error) = self.renew().await {
                tracing::warn!("cannot renew its certificate, and will try again: {error:#}");
                tokio::time::sleep(backoff.next_wait()).await;
            } else {
                tracing::info!("renewed its certificate");
                backoff.reset();
            }
        }
    }

    async fn renew(&mut self) -> anyhow::Result<()> {
        let [key, trusted] = [KEY_FILE, CA_FILE].map(|name| read(&self.directory.join(name)));
        let key = key?;
        let answer = enrol(&self.analyzer, &trusted?, &key, "").await?;
        self.record = keep(&self.directory, &key, answer, self.record.token_sha256.clone())?;
        Ok(())
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn read_record(directory: &Path) -> anyhow::Result<Option<Record>> {
    let path = directory.join(RECORD_FILE);
    if !path.exists() {
        return Ok(None);
    }
    let damaged = || format!("{} is damaged; remove it, and join with a new token", path.display());
    let stored: serde_json::Value = serde_json::from_str(&read(&path)?).with_context(damaged)?;
    weir_mesh::versioned::check(stored["format_version"].as_u64().unwrap_or_default(), FORMAT)
        .map_err(|newer| anyhow::anyhow!("cannot use {}: {newer}", path.display()))?;
    serde_json::from_value(stored).map(Some).with_context(damaged)
}

async fn keep_trying_to_join(directory: &Path, analyzer: &str, token: &Token<'_>) -> anyhow::Result<Record> {
    let (give_up, mut backoff) = (
        tokio::time::Instant::now() + JOIN_WAIT,
        Backoff::new(Duration::from_millis(500), Duration::from_secs(10)),
    );
    loop {
        match join(directory, analyzer, token).await {
            Err(error) if error.is::<AnalyzerUnreachable>() && tokio::time::Instant::now() < give_up => {
                tracing::warn!("cannot join yet, and will try again: {error:#}");
                tokio::time::sleep(backoff.next_wait()).await;
            }
            outcome => return outcome.context("cannot join"),
        }
    }
}

async fn join(directory: &Path, analyzer: &str, token: &Token<'_>) -> anyhow::Result<Record> {
    let ask = |unknown| async {
        EnrolmentServiceClient::new(unknown).get_authorities(pb::GetAuthoritiesRequest {}).await
    };
    let trusted = Dialer::visit(analyzer, None)?
        .until_answered(ask)
        .await
        .map_err(explain)?
        .into_inner()
        .authorities_pem;
    anyhow::ensure!(
        token.vouches_for(&trusted),
        "the token is not for the fleet at {analyzer}, or its authorities have changed since; check --analyzer, or invite the node again"
    );
    let next = directory.join(NEXT_KEY_FILE);
    let key = read(&next)
        .ok()
        .filter(|key| authority::signing_request(key).is_ok())
        .map_or_else(authority::new_key, Ok)?;
    authority::write_files(directory, &[(NEXT_KEY_FILE, &key)])?;
    let record = keep(directory, &key, enrol(analyzer, &trusted, &key, token.text()).await?, token.hash())?;
    let _ = fs::remove_file(next);
    tracing::info!("joined the fleet");
    Ok(record)
}

async fn enrol(analyzer: &str, trusted: &str, key: &str, token: &str) -> anyhow::Result<pb::EnrolResponse> {
    let request =
        pb::EnrolRequest { token: token.to_owned(), signing_request_pem: authority::signing_request(key)? };
    let ask = |known| async { EnrolmentServiceClient::new(known).enrol(request.clone()).await };
    Ok(Dialer::visit(analyzer, Some(trusted))?.until_answered(ask).await.map_err(explain)?.into_inner())
}

/// Writes the identity's files. The record goes last, so that a crash before it leads to asking again.
fn keep(
    directory: &Path,
    key: &str,
    answer: pb::EnrolResponse,
    token_sha256: String,
) -> anyhow::Result<Record> {
    // The time has jitter, so that gateways which joined together do not renew together.
    let renew_at = now() + answer.valid_for_seconds.max(1.0) * rand::random_range(0.5..0.66);
    let record = Record { format_version: FORMAT, token_sha256, monitor: answer.monitor, renew_at };
    let files = [
        (CA_FILE, &*answer.authorities_pem),
        (CERT_FILE, &answer.certificate_pem),
        (KEY_FILE, key),
        (RECORD_FILE, &serde_json::to_string(&record)?),
    ];
    authority::write_files(directory, &files).map(|()| record)
}

#[derive(Debug)]
struct AnalyzerUnreachable;

impl std::fmt::Display for AnalyzerUnreachable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("no analyzer with TLS and --ca-dir answers")
    }
}

fn explain(status: Status) -> anyhow::Error {
    let cause = anyhow::anyhow!("{}", weir_mesh::describe(&status));
    match status.code() {
        Code::PermissionDenied | Code::InvalidArgument | Code::AlreadyExists | Code::Unimplemented => cause,
        _ => cause.context(AnalyzerUnreachable),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_releases_record_opens_whole() {
        let record = super::read_record(&crate::stored::unpack().path().join("enrolled")).unwrap().unwrap();
        assert_eq!((record.token_sha256.len(), record.monitor.ends_with(":7701")), (64, true));
        assert!(record.renew_at > 1.79e9);
    }
}
