//! Takes the body of any POST or PUT as one message.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::{Method, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::{sync::Semaphore, time::timeout};
use weir_model::{
    catalog::{Decoding, Role, Settings, formats::message_decoding},
    reader::Fields,
};
use weir_proto::v1 as pb;

use super::source_buffer::{Arrival, DedupKey, LARGEST_MESSAGE, ROOM_WAIT, SourceBuffer};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, host::Host},
    connectors::{
        buffered_source::BufferedSource,
        listen,
        listen::{Endpoint, ServerSettings, endpoint},
    },
};

pub const KIND: Kind = Kind::new("http-source", "Takes what is posted to it", read);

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
                listen::start(&self.endpoint, &args.context.host, &buffer.notice, routes(buffer.clone()))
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

pub fn routes(buffer: Arc<SourceBuffer>) -> Router {
    Router::new().fallback(receive).with_state((buffer, Arc::new(Semaphore::new(MOST_BYTES_IN_HAND))))
}

async fn receive(
    State((buffer, in_hand)): State<(Arc<SourceBuffer>, Arc<Semaphore>)>,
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
    if request.headers().get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return (StatusCode::UNSUPPORTED_MEDIA_TYPE, "send it uncompressed\n").into_response();
    }
    let length =
        request.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let length = length.unwrap_or(LARGEST_MESSAGE);
    if length > LARGEST_MESSAGE {
        return too_large();
    }
    let Ok(Ok(_share)) = timeout(ROOM_WAIT, in_hand.acquire_many(length as u32)).await else {
        return busy("the pipeline has no room");
    };
    let dedup_key = DedupKey::of_key(request.headers().get("idempotency-key").map(|key| key.as_bytes()));
    let arrival = match timeout(BODY_WAIT, Limited::new(request.into_body(), LARGEST_MESSAGE).collect()).await
    {
        Ok(Ok(body)) => Arrival::new(&body.to_bytes(), String::new()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => return too_large(),
        _ => return (StatusCode::BAD_REQUEST, "the body did not arrive whole\n").into_response(),
    };
    buffer
        .accept(vec![arrival], dedup_key)
        .await
        .map_or_else(|why| busy(&why), |()| StatusCode::ACCEPTED.into_response())
}
