//! Serves `PublishService`.

use std::sync::Arc;

use axum::Router;
use tonic::{Request, Response, Status, service::Routes};
use weir_model::{
    catalog::{Decoding, FieldUse, Role, Settings, formats::message_decoding},
    reader::Fields,
};
use weir_proto::{
    v1 as pb,
    v1::{
        publish_service_server,
        publish_service_server::{PublishService, PublishServiceServer},
    },
};

use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, host::Host},
    connectors::{
        buffered_source::BufferedSource,
        listen,
        listen::{Endpoint, ServerSettings, endpoint, grpc_router},
        source_buffer::{Arrival, DedupKey, LARGEST_MESSAGE, SourceBuffer},
    },
};

pub const KIND: Kind = Kind::new("grpc-source", "Serves weir.v1.PublishService", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Serves `weir.v1.PublishService` from [`events.proto`](../../proto/weir/v1/events.proto), with \
        reflection and health checks, on up to 256 connections at once.\n\n\
        A `Publish` call may carry up to 100,000 messages and 4 MiB. It is accepted whole or not at all, \
        and succeeds once the messages are on disk. It fails with `UNAVAILABLE` if the pipeline had no \
        room for 5 s or the disk did not take the messages, and the caller should then try again.\n\n\
        To make retries safe, send `idempotency-key` metadata. A call with one of the last 2,048 keys is \
        acknowledged and dropped, also after a crash.",
    example: "{listen: \"127.0.0.1:9000\"}",
    settings: &[(
        "time_unit",
        "The unit of numeric times under the format `influx`: `s`, `ms`, `us` or `ns`. By default it \
            is [inferred from the number's size](../connectors.md#times).",
    )],
};

#[derive(Clone, Debug, PartialEq)]
struct GrpcSource {
    endpoint: Endpoint,
    decoding: Decoding,
}

fn read(fields: &Fields) -> Option<Config> {
    let decoding = message_decoding(fields);
    Some(Config::of(GrpcSource { endpoint: endpoint(fields)?, decoding }))
}

impl Settings for GrpcSource {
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

impl Build for GrpcSource {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::source(BufferedSource::start(
            &args.spec.name,
            &self.decoding,
            None,
            args.state,
            args.context,
            |buffer| {
                listen::start(&self.endpoint, &args.context.host, &buffer.notice, routes(buffer.clone())?)
            },
        )?))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        ServerSettings::new(&self.endpoint, host).map(drop)
    }
}

const MOST_MESSAGES: usize = 100_000;

fn routes(buffer: Arc<SourceBuffer>) -> anyhow::Result<Router> {
    let service = PublishServiceServer::from_arc(buffer).max_decoding_message_size(LARGEST_MESSAGE);
    grpc_router(Routes::new(service), publish_service_server::SERVICE_NAME)
}

#[tonic::async_trait]
impl PublishService for SourceBuffer {
    async fn publish(
        &self,
        request: Request<pb::PublishRequest>,
    ) -> Result<Response<pb::PublishResponse>, Status> {
        let dedup_key = DedupKey::of_key(request.metadata().get("idempotency-key").map(|key| key.as_bytes()));
        let messages = request.into_inner().messages;
        if messages.len() > MOST_MESSAGES {
            return Err(weir_model::refusal::bad_field(
                "messages",
                format!("a call may have at most {MOST_MESSAGES} messages"),
            ));
        }
        let arrivals =
            messages.into_iter().map(|message| Arrival::new(message.as_bytes(), String::new())).collect();
        self.accept(arrivals, dedup_key)
            .await
            .map_err(|why| Status::unavailable(format!("{why}; send them again")))?;
        Ok(Response::new(pb::PublishResponse {}))
    }
}
