//! Takes the body of any POST or PUT as one message.

use std::{io::Read, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::{Method, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::{sync::Semaphore, time::timeout};
use weir_model::{
    catalog::{Decoding, FieldUse, Format, Role, Settings, TimeUnit, formats::message_decoding},
    reader::Fields,
};
use weir_proto::v1 as pb;

use super::source_buffer::{Arrival, DedupKey, LARGEST_MESSAGE, ROOM_WAIT, SourceBuffer};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, host::Host},
    connectors::{
        buffered_source::BufferedSource,
        listen,
        listen::{Endpoint, ServerSettings, endpoint},
    },
};

pub const KIND: Kind = Kind::new("http-source", "Takes what is posted to it", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Takes the body of a POST or PUT to any path as one message, over HTTP/1.1 or HTTP/2. It ignores \
        `Content-Type`, accepts gzip, and serves 256 connections at once.\n\n\
        It answers 202 once the message is on disk, even if the message does not parse and becomes a \
        dead letter. It answers 503 with `Retry-After` if the pipeline had no room for 5 s or the disk \
        did not take the message, and the caller should then send it again. It answers 400 if the body \
        does not arrive whole within 30 s, 401 for a wrong token, 405 for another method, 413 for a body \
        over 4 MiB once unpacked, and 415 for another compression.\n\n\
        To make retries safe, send an `Idempotency-Key` header. A request with one of the last 2,048 \
        keys is acknowledged and dropped, also after a crash, and its body is not compared.\n\n\
        With `format: influx`, the source answers 204 as InfluxDB does, so clients such as Telegraf can \
        write to it. A request's `precision` then takes precedence over `time_unit`.",
    example: "{listen: \"127.0.0.1:8080\", token: {env: WEIR_SECRET_INGEST}}",
    settings: &[(
        "time_unit",
        "The unit of numeric times under the format `influx`: `s`, `ms`, `us` or `ns`. By default it \
            is [inferred from the number's size](../connectors.md#times).",
    )],
};

#[derive(Clone, Debug, PartialEq)]
struct HttpSource {
    endpoint: Endpoint,
    decoding: Decoding,
}

fn read(fields: &Fields) -> Option<Config> {
    let decoding = message_decoding(fields);
    Some(Config::of(HttpSource { endpoint: endpoint(fields)?, decoding }))
}

impl Settings for HttpSource {
    fn fields(&self) -> FieldUse {
        self.decoding.fields()
    }

    fn decoding(&self) -> Option<&Decoding> {
        Some(&self.decoding)
    }

    fn role(&self) -> Role {
        Role::Source
    }

    fn anchor(&self) -> Option<String> {
        Some(self.endpoint.anchor())
    }
}

impl Build for HttpSource {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::source(BufferedSource::start(
            &args.spec.name,
            &self.decoding,
            None,
            args.state,
            args.context,
            |buffer| {
                listen::start(
                    &self.endpoint,
                    &args.context.host,
                    &buffer.notice,
                    routes(buffer.clone(), self.decoding.format),
                )
            },
        )?))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        ServerSettings::new(&self.endpoint, host).map(drop)
    }
}

/// This bounds the total size of all bodies that are being read or are waiting for room.
const MOST_BYTES_IN_HAND: usize = 4 * LARGEST_MESSAGE;
const BODY_WAIT: Duration = Duration::from_secs(30);

fn routes(buffer: Arc<SourceBuffer>, format: Format) -> Router {
    // Clients of InfluxDB 1 first ask for their database to be made.
    let nothing_to_do = async || ([(header::CONTENT_TYPE, "application/json")], r#"{"results":[{}]}"#);
    let router = match format {
        Format::Influx => Router::new().route("/query", axum::routing::any(nothing_to_do)),
        _ => Router::new(),
    };
    router.fallback(receive).with_state((buffer, Arc::new(Semaphore::new(MOST_BYTES_IN_HAND)), format))
}

/// Returns the unit that a client of InfluxDB names for its times. The error is for one that is unknown.
fn precision(request: &Request) -> Result<Option<u32>, ()> {
    let mut pairs = request.uri().query().unwrap_or_default().split('&');
    let Some(name) = pairs.find_map(|pair| pair.strip_prefix("precision=")).filter(|name| !name.is_empty())
    else {
        return Ok(None);
    };
    let mut units = TimeUnit::NAMES.into_iter().chain([("n", TimeUnit::Nanos), ("u", TimeUnit::Micros)]);
    units.find(|(known, _)| *known == name).map(|(_, unit)| Some(unit as u32)).ok_or(())
}

/// Stops one byte past the limit, so that a small body cannot fill the memory.
fn unpack(body: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut text = Vec::new();
    flate2::read::MultiGzDecoder::new(body).take(LARGEST_MESSAGE as u64 + 1).read_to_end(&mut text)?;
    Ok(text)
}

async fn receive(
    State((buffer, in_hand, format)): State<(Arc<SourceBuffer>, Arc<Semaphore>, Format)>,
    request: Request,
) -> Response {
    let busy = |why: &str| {
        (StatusCode::SERVICE_UNAVAILABLE, [(header::RETRY_AFTER, "1")], format!("{why}; send it again\n"))
            .into_response()
    };
    let too_large = || (StatusCode::PAYLOAD_TOO_LARGE, "a body may be at most 4 MiB\n").into_response();
    if ![Method::POST, Method::PUT].contains(request.method()) {
        return (StatusCode::METHOD_NOT_ALLOWED, [(header::ALLOW, "POST, PUT")], "send records with POST\n")
            .into_response();
    }
    let is_packed = match request.headers().get(header::CONTENT_ENCODING).map(|name| name.as_bytes()) {
        None | Some(b"identity") => false,
        Some(b"gzip") => true,
        Some(_) => {
            return (StatusCode::UNSUPPORTED_MEDIA_TYPE, "send it uncompressed, or with gzip\n")
                .into_response();
        }
    };
    let takes_points = format == Format::Influx;
    let Ok(time_unit) = (if takes_points { precision(&request) } else { Ok(None) }) else {
        return (StatusCode::BAD_REQUEST, "`precision` must be s, ms, us or ns\n").into_response();
    };
    let length =
        request.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let length = length.unwrap_or(LARGEST_MESSAGE);
    if length > LARGEST_MESSAGE {
        return too_large();
    }
    let share = if is_packed { LARGEST_MESSAGE } else { length };
    let Ok(Ok(_share)) = timeout(ROOM_WAIT, in_hand.acquire_many(share as u32)).await else {
        return busy("the pipeline has no room");
    };
    let dedup_key = DedupKey::of_key(request.headers().get("idempotency-key").map(|key| key.as_bytes()));
    let arrival = match timeout(BODY_WAIT, Limited::new(request.into_body(), LARGEST_MESSAGE).collect()).await
    {
        Ok(Ok(body)) if is_packed => match unpack(&body.to_bytes()) {
            Ok(text) if text.len() > LARGEST_MESSAGE => return too_large(),
            Ok(text) => Arrival::new(&text, String::new()),
            Err(_) => return (StatusCode::BAD_REQUEST, "the body is not gzip\n").into_response(),
        },
        Ok(Ok(body)) => Arrival::new(&body.to_bytes(), String::new()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => return too_large(),
        _ => return (StatusCode::BAD_REQUEST, "the body did not arrive whole\n").into_response(),
    };
    // Clients of InfluxDB take only this status for a success.
    let success = if takes_points { StatusCode::NO_CONTENT } else { StatusCode::ACCEPTED };
    let accepted = buffer.accept(vec![Arrival { time_unit, ..arrival }], dedup_key).await;
    accepted.map_or_else(|why| busy(&why), |()| success.into_response())
}
