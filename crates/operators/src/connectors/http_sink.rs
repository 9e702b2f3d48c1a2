//! Posts records to a URL, in order, and tries again until each is taken or refused.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use weir_mesh::Backoff;
use weir_model::{
    catalog::{
        Encoding, Role, Secret, Settings, Tls,
        formats::encoding,
        network,
        network::{secret, sounds_secret, text_or_secret},
        settings::count_or,
    },
    reader::{Field, Fields},
};
use weir_proto::v1 as pb;
use weir_record::formats::encode;

use super::{
    sink_buffer::{QueuedRecord, SinkBuffer},
    tls,
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Config, Kind,
        background::Job,
        host::Host,
        probe::{self, Probe},
    },
    connectors::sink_buffer::BufferedSink,
};

pub const KIND: Kind = Kind::new("http-sink", "Posts records to a URL", read);

#[derive(Clone, Debug, PartialEq)]
pub struct HttpSink {
    pub url: Uri,
    pub tls: Option<Tls>,
    pub token: Option<Secret>,
    pub headers: BTreeMap<String, Secret>,
    /// These parameters are added to the URL's own query.
    pub query: BTreeMap<String, Secret>,
    /// One request carries at most this many records.
    pub batch: usize,
    pub encoding: Encoding,
}

fn named_value(name: &str, field: &Field) -> Option<Secret> {
    if sounds_secret(name) { secret(field) } else { text_or_secret(field) }
}

fn named_header(name: &str, field: &Field) -> Option<Secret> {
    if name.parse::<http::HeaderName>().is_err() {
        return field.fail(format!("`{name}` is not a header's name"), "write it like X-Site");
    }
    named_value(name, field)
}

fn read(fields: &Fields) -> Option<Config> {
    let address = network::url(fields, "url", ["http", "https"], "https://example.com/events");
    let token = fields.get("token").and_then(|field| secret(&field));
    let headers = fields.get("headers").and_then(|field| field.named_table(named_header)).unwrap_or_default();
    let query = fields.get("query").and_then(|field| field.named_table(named_value)).unwrap_or_default();
    let encoding = encoding(fields);
    let writes_points = matches!(encoding, Encoding::Influx(_));
    let batch = count_or(fields, "batch", 1..=10_000, if writes_points { 5000 } else { 1 }) as usize;
    let (url, tls) = address?;
    let in_url = url
        .query()
        .into_iter()
        .flat_map(|query| query.split('&'))
        .filter_map(|pair| pair.strip_prefix("precision="));
    let in_query =
        query.get("precision").map(|value| if let Secret::Plain(text) = value { text } else { "" });
    if writes_points && in_url.chain(in_query).any(|unit| !["n", "ns"].contains(&unit)) {
        fields.refuse("url", "points are written in nanoseconds", "remove `precision`");
    }
    Some(Config::of(HttpSink { url, tls, token, headers, query, batch, encoding }))
}

impl Settings for HttpSink {
    fn role(&self) -> Role {
        Role::Sink
    }

    fn anchor(&self) -> Option<String> {
        let is_local = self.url.host().is_some_and(network::is_loopback);
        is_local.then(|| format!("it reaches {} on its own node", self.url))
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.encoding.columns()
    }
}

impl Build for HttpSink {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let (config, host) = (self.clone(), args.context.host.clone());
        let start = move |buffer: &Arc<SinkBuffer>| start(&config, &host, buffer);
        Ok(BuiltOperator::operator(
            BufferedSink::start(0, args.state, args.context, start)?.stamping(&self.encoding),
        ))
    }

    fn probe(&self, _: &Host, is_for_move: bool) -> Option<Probe> {
        let port = self.url.port_u16().unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        self.url.host().filter(|_| is_for_move).map(|host| probe::dial(host, port))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        Poster::new(self, host).map(drop)
    }
}

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ANSWER_WAIT: Duration = Duration::from_secs(30);
const LONGEST_RETRY_WAIT: Duration = Duration::from_secs(10);
const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(300);
/// These statuses are about the record. Any other is about the server or the settings, and would hit all.
const REFUSALS: [StatusCode; 4] = [
    StatusCode::BAD_REQUEST,
    StatusCode::CONFLICT,
    StatusCode::PAYLOAD_TOO_LARGE,
    StatusCode::UNPROCESSABLE_ENTITY,
];

pub struct Poster {
    client: tls::HttpClient,
    url: Uri,
    headers: HeaderMap,
}

enum Failure {
    Refused(String),
    /// The duration is the wait that the server asks for.
    Retry(anyhow::Error, Option<Duration>),
}

fn url(config: &HttpSink, host: &Host) -> anyhow::Result<Uri> {
    let mut url = config.url.to_string();
    for (name, value) in &config.query {
        url.push(if url.contains('?') { '&' } else { '?' });
        url.extend(
            utf8_percent_encode(name, RESERVED)
                .chain(["="])
                .chain(utf8_percent_encode(&host.secret(value)?, RESERVED)),
        );
    }
    url.parse().context("`query` makes the URL too long")
}

impl Poster {
    pub fn new(config: &HttpSink, host: &Host) -> anyhow::Result<Poster> {
        let content_type = match (&config.encoding, config.batch) {
            (Encoding::Jsonl, 1) => "application/json",
            (Encoding::Senml, 1) => "application/senml+json",
            (Encoding::Jsonl | Encoding::Senml, _) => "application/x-ndjson",
            (Encoding::Csv(_), _) => "text/csv",
            (Encoding::RiotBench | Encoding::Influx(_), _) => "text/plain",
        };
        let mut headers =
            HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static(content_type))]);
        let token = config.token.iter().map(|token| ("authorization", "Bearer ", token));
        for (name, prefix, value) in
            config.headers.iter().map(|(name, value)| (name.as_str(), "", value)).chain(token)
        {
            let value = HeaderValue::try_from(format!("{prefix}{}", host.secret(value)?));
            let mut value = value.with_context(|| format!("the value for `{name}` cannot be a header's"))?;
            value.set_sensitive(true);
            headers.insert(name.parse::<HeaderName>()?, value);
        }
        let tls = config.tls.as_ref().map_or_else(tls::trusting_nobody, |files| tls::client(files, host))?;
        Ok(Poster { client: tls::http_client(tls), url: url(config, host)?, headers })
    }

    /// Leaves in `records` only those before the first that cannot be written, or else that one alone.
    async fn post(&self, config: &HttpSink, records: &mut Vec<QueuedRecord>) -> Result<(), Failure> {
        let mut body = encode::header(&config.encoding);
        let write = |(index, queued): (usize, &QueuedRecord)| {
            encode::write_row(&config.encoding, &queued.record, &mut body)
                .map_err(|reason| (index, reason))?;
            body.push(b'\n');
            Ok(())
        };
        if let Err((index, reason)) = records.iter().enumerate().try_for_each(write) {
            records.truncate(usize::max(index, 1));
            if index == 0 {
                return Err(Failure::Refused(reason));
            }
        }
        let mut request = http::Request::new(Full::from(body));
        (*request.method_mut(), *request.uri_mut()) = (http::Method::POST, self.url.clone());
        *request.headers_mut() = self.headers.clone();
        if let [only] = &records[..]
            && let Ok(id) = only.cause.id().try_into()
        {
            request.headers_mut().insert("weir-event-id", id);
        }
        let exchange = async {
            let (answer, body) = self.client.request(request).await?.into_parts();
            // Reading the body lets the connection be reused. It is not shown, since it may echo a secret.
            let _ = Limited::new(body, 1 << 20).collect().await;
            anyhow::Ok(answer)
        };
        let answer = tokio::time::timeout(ANSWER_WAIT, exchange)
            .await
            .unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        let answer = answer.map_err(|error| Failure::Retry(error, None))?;
        let asked = answer.headers.get(header::RETRY_AFTER).and_then(|wait| wait.to_str().ok()?.parse().ok());
        match answer.status {
            status if status.is_success() => Ok(()),
            status if REFUSALS.contains(&status) => {
                Err(Failure::Refused(format!("the server answered {status}")))
            }
            status => Err(Failure::Retry(anyhow!("it answers {status}"), asked.map(Duration::from_secs))),
        }
    }
}

pub fn start(config: &HttpSink, host: &Arc<Host>, buffer: &Arc<SinkBuffer>) -> anyhow::Result<Job> {
    let (mut poster, config, host, buffer) =
        (Poster::new(config, host)?, config.clone(), host.clone(), buffer.clone());
    buffer.notice.all_is_well();
    Job::start(async move |stop| {
        let mut backoff = Backoff::new(Duration::from_millis(100), LONGEST_RETRY_WAIT);
        // Records before this sequence number are sent singly, to find the one that spoilt a batch.
        let mut alone_until = 0;
        let most = |alone_until: u64| if buffer.positions()[1] < alone_until { 1 } else { config.batch };
        while let Some(mut records) = stop.run_until_cancelled(buffer.next(0, most(alone_until), false)).await
        {
            let outcome = poster.post(&config, &mut records).await;
            let end = records.last().map_or(0, |last| last.sequence + 1);
            match (outcome, &records[..]) {
                (Ok(()), _) => buffer.delivered_before(end),
                (Err(Failure::Refused(reason)), [only]) => buffer.refuse(only.clone(), reason),
                (Err(Failure::Refused(_)), _) => alone_until = end,
                (Err(Failure::Retry(error, asked)), _) => {
                    let server = config.url.authority().map_or("", |server| server.as_str());
                    buffer.notice.trouble(format!(
                        "cannot post to {server}, and trying again: {}",
                        error.root_cause()
                    ));
                    let wait = backoff.next_wait().max(asked.unwrap_or_default().min(LONGEST_ASKED_WAIT));
                    stop.run_until_cancelled(tokio::time::sleep(wait)).await;
                    // The client is rebuilt, because a secret may have been replaced.
                    poster = Poster::new(&config, &host).unwrap_or(poster);
                    continue;
                }
            }
            backoff.reset();
            buffer.notice.all_is_well();
        }
    })
}
