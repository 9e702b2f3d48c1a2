//! Serves `SubscribeService`.

use std::{collections::HashMap, sync::Arc};

use axum::Router;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tonic::{Request, Response, Status, service::Routes};
use weir_model::{
    catalog::{Role, Settings},
    pipeline::priority::PRIORITIES,
    reader::Fields,
};
use weir_proto::v1::{
    self as pb,
    subscribe_service_server::{self, SubscribeService, SubscribeServiceServer},
};

use super::sink_buffer::{QueuedRecord, SinkBuffer};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, host::Host},
    connectors::{
        listen,
        listen::{Endpoint, ServerSettings, endpoint, grpc_router},
        sink_buffer::BufferedSink,
    },
};

pub const KIND: Kind = Kind::new("grpc-sink", "Serves weir.v1.SubscribeService", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Serves `weir.v1.SubscribeService` from [`events.proto`](../../proto/weir/v1/events.proto), with \
        reflection and health checks, on up to 256 connections at once. It streams each event to every \
        subscriber as JSON, with its sequence number, id and priority. The pipeline waits for the \
        slowest subscriber, and it also waits while there is none.\n\n\
        The sink holds the last 4 MiB that it has sent, so a subscriber that reconnects can resume with \
        `start_at`. Asking for anything older fails with `OUT_OF_RANGE`.\n\n\
        After a crash of the sink, sequence numbers jump far ahead, so that no number stands for two \
        events. A `start_at` from before the jump still works, but it may bring events again, under new \
        numbers and the same ids.",
    example: "{listen: \"127.0.0.1:9001\"}",
    settings: &[],
};

#[derive(Clone, Debug, PartialEq)]
struct GrpcSink {
    endpoint: Endpoint,
}

fn read(fields: &Fields) -> Option<Config> {
    Some(Config::of(GrpcSink { endpoint: endpoint(fields)? }))
}

impl Settings for GrpcSink {
    fn role(&self) -> Role {
        Role::Sink
    }

    fn anchor(&self) -> Option<String> {
        Some(self.endpoint.anchor())
    }
}

impl Build for GrpcSink {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let (endpoint, host) = (self.endpoint.clone(), args.context.host.clone());
        Ok(BuiltOperator::operator(BufferedSink::start(
            KEPT_BYTES,
            args.state,
            args.context,
            move |buffer| listen::start(&endpoint, &host, &buffer.notice, routes(buffer.clone())?),
        )?))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        ServerSettings::new(&self.endpoint, host).map(drop)
    }
}

/// This many bytes of delivered events are kept for a subscriber that reconnects.
const KEPT_BYTES: usize = 4 << 20;
const MOST_EVENTS_IN_A_RESPONSE: usize = 1024;

fn routes(buffer: Arc<SinkBuffer>) -> anyhow::Result<Router> {
    let service = SubscribeServiceServer::new(Subscribers { buffer, positions: Arc::default() });
    grpc_router(Routes::new(service), subscribe_service_server::SERVICE_NAME)
}

#[derive(Clone)]
struct Subscribers {
    buffer: Arc<SinkBuffer>,
    /// This maps each subscriber to the first event that it has not been sent.
    positions: Arc<Mutex<HashMap<u64, u64>>>,
}

struct Subscriber {
    id: u64,
    all: Subscribers,
}

impl Subscriber {
    /// Sets the subscriber's position, or removes the subscriber if it is `None`.
    fn stand_at(&self, position: Option<u64>) {
        let mut positions = self.all.positions.lock();
        positions.remove(&self.id);
        positions.extend(position.map(|position| (self.id, position)));
        positions.values().min().inspect(|slowest| self.all.buffer.delivered_before(**slowest));
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.stand_at(None);
    }
}

fn delivered(QueuedRecord { sequence, record, cause }: &QueuedRecord) -> pb::DeliveredEvent {
    pb::DeliveredEvent {
        sequence: *sequence,
        id: cause.id(),
        priority: PRIORITIES[cause.priority].into(),
        record: record.json(),
    }
}

#[tonic::async_trait]
impl SubscribeService for Subscribers {
    type SubscribeStream = BoxStream<'static, Result<pb::SubscribeResponse, Status>>;

    async fn subscribe(
        &self,
        request: Request<pb::SubscribeRequest>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        let (id, mut positions) = (rand::random(), self.positions.lock());
        let [first, waiting, end] = self.buffer.positions();
        let start = request.get_ref().start_at.map_or(waiting, |start| self.buffer.renumbered(start));
        if !(first..=end).contains(&start) {
            return Err(Status::out_of_range(format!("`start_at` can be from {first} to {end}")));
        }
        positions.insert(id, start);
        let responses =
            stream::unfold((Subscriber { id, all: self.clone() }, start), async |(subscriber, position)| {
                // The transport asks for more only once it has taken the last.
                subscriber.stand_at(Some(position));
                let records = subscriber.all.buffer.next(position, MOST_EVENTS_IN_A_RESPONSE, true).await;
                let response = pb::SubscribeResponse { events: records.iter().map(delivered).collect() };
                Some((Ok(response), (subscriber, records.last()?.sequence + 1)))
            });
        Ok(Response::new(responses.boxed()))
    }
}
