//! Brings the files that this node's operators carry, from the node that an operator is leaving, or else
//! from the analyzer. What is here already is not fetched again.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::StreamExt;
use tokio::sync::watch;
use tonic::Status;
use weir_mesh::{Backoff, Channel, file_store::FileStore};
use weir_proto::v1::{self as pb, file_service_client::FileServiceClient};
use weir_worker::plan::MoveRole;

use crate::peers::Peers;

/// The analyzer is waiting, and gives a move that shows no progress only a little longer.
const PEER_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq)]
pub struct Wanted {
    file: pb::CarriedFile,
    /// These are the name and address of a node that has the file.
    holder: Option<(String, String)>,
}

/// Returns the files that this node's operators need, keyed by their SHA-256.
pub fn wanted(assignment: &pb::Assignment, node: &str) -> BTreeMap<String, Wanted> {
    let mut wanted = BTreeMap::new();
    for deployment in &assignment.deployments {
        for operator in deployment.pipeline.iter().flat_map(|pipeline| &pipeline.operators) {
            let holder = match deployment
                .operators
                .get(&operator.name)
                .and_then(|ownership| MoveRole::of(ownership, node))
            {
                Some(MoveRole::Arrive(pb::Move { from, .. })) => {
                    assignment.peers.get(&from).map(|address| (from, address.clone()))
                }
                Some(_) => None,
                None => continue,
            };
            let entry = |file: &pb::CarriedFile| {
                (file.sha256.clone(), Wanted { file: file.clone(), holder: holder.clone() })
            };
            wanted.extend(operator.files.values().map(entry));
        }
    }
    wanted
}

pub struct Fetcher {
    pub node: String,
    pub files: FileStore,
    pub peers: Arc<Peers>,
    pub wanted: watch::Sender<BTreeMap<String, Wanted>>,
}

impl Fetcher {
    /// Fetches the missing files for ever.
    pub async fn run(&self, analyzer: Channel) {
        let (mut wanted, mut backoff) =
            (self.wanted.subscribe(), Backoff::new(Duration::from_millis(100), Duration::from_secs(10)));
        loop {
            let missing: Vec<Wanted> = wanted
                .borrow_and_update()
                .values()
                .filter(|wanted| !self.files.has(&wanted.file))
                .cloned()
                .collect();
            if missing.is_empty() {
                backoff.reset();
                let _ = wanted.changed().await;
                continue;
            }
            for Wanted { file, holder } in missing {
                let mut still_wanted = wanted.clone();
                tokio::select! {
                    _ = still_wanted.wait_for(|wanted| !wanted.contains_key(&file.sha256)) => {}
                    outcome = self.fetch(&file, holder, &analyzer) => match outcome {
                        Ok(from) => tracing::info!("fetched the file {} from {from}", file.sha256),
                        Err(status) => tracing::warn!("cannot fetch the file {}: {}", file.sha256, weir_mesh::describe(&status)),
                    },
                }
            }
            let _ = tokio::time::timeout(backoff.next_wait(), wanted.changed()).await;
        }
    }

    /// Fetches a file, and returns where it came from.
    async fn fetch(
        &self,
        file: &pb::CarriedFile,
        holder: Option<(String, String)>,
        analyzer: &Channel,
    ) -> Result<String, Status> {
        let from = async |channel: Channel| {
            let request = pb::GetFileRequest { sha256: file.sha256.clone() };
            let pieces = FileServiceClient::new(channel.for_streams()).get_file(request).await?.into_inner();
            self.files.receive(Some(&file.sha256), pieces.map(|piece| Ok(piece?.data))).await
        };
        if let Some((name, address)) = holder
            && let Ok(channel) = self.peers.channel(&self.node, &name, &address)
            && from(channel.with_deadline(PEER_WAIT)).await.is_ok()
        {
            return Ok(name);
        }
        from(analyzer.clone()).await.map(|_| "the analyzer".to_owned())
    }
}
