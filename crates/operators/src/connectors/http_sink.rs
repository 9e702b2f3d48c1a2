//! Posts records to a URL, in order, and tries again until each is taken or refused.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use weir_mesh::Backoff;
use weir_model::{
    catalog::{
        Encoding, FieldUse, Role, Secret, Settings, Tls,
        formats::encoding,
        network,
        network::{secret, sounds_secret, text_or_secret},
        settings::{count_or, expression},
    },
    expression::Expression,
    reader::{Field, Fields},
};
use weir_proto::v1 as pb;
use weir_record::{Record, formats::encode};

use super::{
    sink_buffer::{QueuedRecord, SinkBuffer},
    tls,
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Config, Kind, Manual,
        background::Job,
        host::Host,
        probe::{self, Probe},
    },
    connectors::sink_buffer::BufferedSink,
    transforms::expression::{Value, evaluate, to_json},
};

pub const KIND: Kind = Kind::new("http-sink", "Posts records to a URL", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Posts records to a URL over HTTP/1.1. It makes one request at a time, so the round trip bounds \
        its rate unless you set `batch`. JSON is sent as `application/json`, or as \
        `application/x-ndjson` if `batch` is above 1. Every CSV request starts with the header.\n\n\
        A 2xx answer delivers the records. A 400, 409, 413 or 422 rejects the record, and a batch is \
        first sent again one record at a time to find the bad ones. After any other answer, including a \
        redirect, or after 30 s of silence, the sink tries again without end. Its waits grow to 10 s, \
        and it honours `Retry-After` up to 5 minutes.\n\n\
        A request with one record has the [event's id](../delivery.md#event-ids) in the header \
        `Weir-Event-Id`, which stays the same when the request is repeated. For ids in a batch, give the \
        operator an `id_field`.\n\n\
        To write to InfluxDB, set `format: influx` and use a URL such as \
        `https://HOST/api/v2/write?org=plant&bucket=raw`. Times are sent in nanoseconds, so the URL must \
        name no other `precision`.",
    example: "url: https://example.com/events\n\
        token: {file: events-token}\n\
        headers: {X-Site: plant}\n\
        batch: 100",
    settings: &[
        ("url", "The `http://` or `https://` URL to post to. It cannot hold credentials."),
        (
            "batch",
            "The most records in one request, up to 10,000; the sink sends what is waiting and never \
            waits for more. The default is 1, or 5,000 under the format `influx`.",
        ),
        ("token", "A [secret](../connectors.md#secrets) to send as `Authorization: Bearer TOKEN`."),
        (
            "headers",
            "A mapping from a header's name to text or a [secret](../connectors.md#secrets). A name that \
            contains `auth`, `cookie`, `credential`, `key`, `passw`, `secret`, `signature` or `token` \
            needs a secret.",
        ),
        (
            "query",
            "A mapping of parameters to add to the URL. The rule of `headers` says which names need a \
            secret.",
        ),
        crate::connectors::INFLUX_TIME,
        crate::connectors::INFLUX_TIME_UNIT,
        (
            "body",
            "A CEL expression whose value is sent as JSON in place of the record, such as `\"{'text': \
            sensor + ' is too warm'}\"`. A text is sent as it is only if `headers` sets a `Content-Type` \
            other than JSON.",
        ),
        (
            "list",
            "With `true`, a request has its records as one JSON list. With a name, it has an object with \
            that list under the name.",
        ),
    ],
};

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
    /// If this is set, a request has its value in place of the record.
    pub body: Option<Expression>,
    /// If this is set, a request has its records as a JSON list, between these two texts.
    pub list: Option<[String; 2]>,
}

/// Reads `list`, which is true for a bare list, or else the key of the object that has the list.
fn list(field: Field) -> Option<[String; 2]> {
    match field.text()?.as_str() {
        "false" => None,
        "true" => Some(["[".into(), "]".into()]),
        key => Some([format!("{{{}:[", serde_json::Value::from(key)), "]}".into()]),
    }
}

impl HttpSink {
    fn write(&self, record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
        let Some(body) = &self.body else { return encode::write_row(&self.encoding, record, out) };
        let shaped = evaluate(body, record).and_then(|value| match value {
            Value::String(text) if self.list.is_none() && self.is_plain_text() => Ok(text.to_string()),
            value => to_json(&value).map(|json| json.to_string()),
        });
        shaped
            .map(|text| out.extend(text.bytes()))
            .map_err(|cause| format!("cannot make the `body`: {cause}"))
    }

    /// A text is quoted unless the user has said that the body is not JSON, so that no record can forge JSON.
    fn is_plain_text(&self) -> bool {
        self.headers.iter().any(|(name, value)| {
            name.eq_ignore_ascii_case("content-type")
                && matches!(value, Secret::Plain(own) if !own.to_lowercase().contains("json"))
        })
    }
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
    let (body, list) =
        (fields.get("body").and_then(|field| expression(&field)), fields.get("list").and_then(list));
    if encoding != Encoding::Jsonl {
        ["body", "list"]
            .into_iter()
            .for_each(|key| fields.refuse(key, "this shapes JSON", "remove it, or remove `format`"));
    }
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
    Some(Config::of(HttpSink { url, tls, token, headers, query, batch, encoding, body, list }))
}

impl Settings for HttpSink {
    fn fields(&self) -> FieldUse {
        self.encoding.fields()
    }

    fn expressions(&self) -> Vec<(String, &Expression)> {
        self.body.iter().map(|body| ("body".to_owned(), body)).collect()
    }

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

    fn check_record(&self, record: &Record) -> Result<(), String> {
        self.write(record, &mut Vec::new())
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
            _ if config.list.is_some() => "application/json",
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
        body.extend(config.list.iter().flat_map(|[start, _]| start.bytes()));
        let write = |(index, queued): (usize, &QueuedRecord)| {
            config.write(&queued.record, &mut body).map_err(|reason| (index, reason))?;
            body.push(if config.list.is_some() { b',' } else { b'\n' });
            Ok(())
        };
        if let Err((index, reason)) = records.iter().enumerate().try_for_each(write) {
            records.truncate(usize::max(index, 1));
            if index == 0 {
                return Err(Failure::Refused(reason));
            }
        }
        if let Some([_, end]) = &config.list {
            body.pop();
            body.extend(end.bytes());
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
