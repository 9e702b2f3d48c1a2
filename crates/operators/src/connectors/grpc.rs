//! `PublishService` and `SubscribeService`.

use std::{collections::HashMap, sync::Arc};

use axum::Router;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tonic::{Request, Response, Status, service::Routes};
use weir_model::pipeline::priority::PRIORITIES;
use weir_proto::v1::{
    self as pb,
    publish_service_server::{self, PublishService, PublishServiceServer},
    subscribe_service_server::{self, SubscribeService, SubscribeServiceServer},
};

use super::{
    intake::{Arrival, DedupKey, Intake, LARGEST_MESSAGE},
    outlet::{Outlet, QueuedRecord},
};
use crate::api::background::runtime;

/// This many bytes of delivered events are kept for a subscriber that reconnects.
pub const KEPT_BYTES: usize = 4 << 20;
const MOST_MESSAGES: usize = 100_000;
const MOST_EVENTS_IN_A_RESPONSE: usize = 1024;

fn router(routes: Routes, name: &str) -> anyhow::Result<Router> {
    Ok(runtime()?.block_on(weir_mesh::with_health_and_reflection(routes, &[name]))?.0.into_axum_router())
}

pub fn publish_routes(intake: Arc<Intake>) -> anyhow::Result<Router> {
    let service = PublishServiceServer::from_arc(intake).max_decoding_message_size(LARGEST_MESSAGE);
    router(Routes::new(service), publish_service_server::SERVICE_NAME)
}

pub fn subscribe_routes(outlet: Arc<Outlet>) -> anyhow::Result<Router> {
    let service = SubscribeServiceServer::new(Subscribers { outlet, positions: Arc::default() });
    router(Routes::new(service), subscribe_service_server::SERVICE_NAME)
}

#[tonic::async_trait]
impl PublishService for Intake {
    async fn publish(
        &self,
        request: Request<pb::PublishRequest>,
    ) -> Result<Response<pb::PublishResponse>, Status> {
        let receipt = DedupKey::of_key(request.metadata().get("idempotency-key").map(|key| key.as_bytes()));
        let messages = request.into_inner().messages;
        if messages.len() > MOST_MESSAGES {
            return Err(weir_model::refusal::bad_field(
                "messages",
                format!("a call may have at most {MOST_MESSAGES} messages"),
            ));
        }
        let arrivals =
            messages.into_iter().map(|message| Arrival::new(message.as_bytes(), String::new())).collect();
        self.accept(arrivals, receipt)
            .await
            .map_err(|why| Status::unavailable(format!("{why}; send them again")))?;
        Ok(Response::new(pb::PublishResponse {}))
    }
}

#[derive(Clone)]
struct Subscribers {
    outlet: Arc<Outlet>,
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
        positions.values().min().inspect(|slowest| self.all.outlet.delivered_before(**slowest));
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
        let [first, waiting, end] = self.outlet.positions();
        let start = request.get_ref().start_at.map_or(waiting, |start| self.outlet.renumbered(start));
        if !(first..=end).contains(&start) {
            return Err(Status::out_of_range(format!("`start_at` can be from {first} to {end}")));
        }
        positions.insert(id, start);
        let responses =
            stream::unfold((Subscriber { id, all: self.clone() }, start), async |(subscriber, position)| {
                // The transport asks for more only once it has taken the last.
                subscriber.stand_at(Some(position));
                let parcels = subscriber.all.outlet.next(position, MOST_EVENTS_IN_A_RESPONSE, true).await;
                let response = pb::SubscribeResponse { events: parcels.iter().map(delivered).collect() };
                Some((Ok(response), (subscriber, parcels.last()?.sequence + 1)))
            });
        Ok(Response::new(responses.boxed()))
    }
}
