//! Keeps the tuner's replicas in step. Each gets every request, and the same requests teach them the same.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{Semaphore, mpsc},
    time::{Instant, timeout_at},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};
use tracing::Instrument;
use weir_mesh::{Channel, MAX_MESSAGE_BYTES};
use weir_proto::v1::{self as pb, tuner_service_client::TunerServiceClient};

/// After the first answer, the other replicas get this long, or as long again as that took.
const LEAST_GRACE: Duration = Duration::from_millis(200);
/// A replica that has missed more calls than this gets the models of the best.
const MOST_MISSED: u64 = 3;
const COPY_WAIT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Tuners {
    channel: Channel,
    /// One copy is made at a time.
    copying: Arc<Semaphore>,
}

fn client(channel: Channel) -> TunerServiceClient<Channel> {
    TunerServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

async fn copy(from: Channel, to: Channel) -> Result<(), Status> {
    let mut models = client(from.for_streams()).export_models(pb::ExportModelsRequest {}).await?.into_inner();
    let ((sender, imported), mut target) = (mpsc::channel(4), client(to.with_deadline(COPY_WAIT)));
    let send = async move {
        while let Some(pb::ExportModelsResponse { pipeline, model }) = models.message().await? {
            let _ = sender.send(pb::ImportModelsRequest { pipeline, model }).await;
        }
        Ok(())
    };
    tokio::try_join!(send, target.import_models(ReceiverStream::new(imported))).map(drop)
}

impl Tuners {
    pub fn new(channel: Channel) -> Tuners {
        Tuners { channel, copying: Semaphore::new(1).into() }
    }

    /// Its next call goes to the replica whose answer was last taken.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Returns the answer of the replica that has learned from the most calls.
    pub async fn tune(
        &self,
        request: pb::TuneRequest,
        deadline: Duration,
    ) -> Result<Response<pb::TuneResponse>, Status> {
        let (replicas, started) = (self.channel.replicas(), Instant::now());
        // Each call is a task, so that a replica that is slow still learns from it.
        let ask = |(index, replica): (usize, &Channel)| {
            let (mut tuner, request) = (client(replica.with_deadline(deadline)), request.clone());
            tokio::spawn(async move { (index, tuner.tune(request).await) }.in_current_span())
        };
        let mut calls: FuturesUnordered<_> = replicas.iter().enumerate().map(ask).collect();
        let (mut answers, mut failure, mut ends) =
            (Vec::new(), Status::unavailable("no replica answers"), started + 2 * deadline);
        while let Ok(Some(Ok((index, outcome)))) = timeout_at(ends, calls.next()).await {
            match outcome {
                Ok(answer) => {
                    ends = ends.min(Instant::now() + started.elapsed().max(LEAST_GRACE));
                    answers.push((index, answer.into_inner()));
                }
                Err(status) => failure = status,
            }
        }
        answers.sort_by_key(|(index, answer)| (answer.calls, std::cmp::Reverse(*index)));
        let (best, answer) = answers.pop().ok_or(failure)?;
        self.channel.prefer(best);
        if let Some((behind, _)) = answers.first().filter(|(_, own)| own.calls + MOST_MISSED < answer.calls)
            && let Ok(turn) = self.copying.clone().try_acquire_owned()
        {
            let (from, to) = (replicas[best].clone(), replicas[*behind].clone());
            tokio::spawn(async move {
                let (_turn, address) = (turn, to.address().to_owned());
                match tokio::time::timeout(COPY_WAIT, copy(from, to)).await {
                    Ok(Ok(())) => tracing::info!("the tuner at {address} has caught up"),
                    failure => tracing::warn!("the tuner at {address} cannot catch up: {failure:?}"),
                }
            });
        }
        Ok(Response::new(answer))
    }
}
