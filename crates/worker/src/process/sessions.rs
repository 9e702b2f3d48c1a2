//! Ends the sessions that a worker's sources have at brokers, which would otherwise go on queueing messages
//! for nobody. A source that has only gone to another node takes its session with it.

use std::{collections::BTreeMap, sync::Arc, thread::JoinHandle};

use weir_operators::{CATALOG, api::host::Host, connectors::mqtt::Dialer};
use weir_proto::v1 as pb;

use crate::plan::Plan;

/// The key is the broker's host and port, and the client's id.
#[derive(Default)]
pub struct Sessions(BTreeMap<(String, u16, String), Dialer>);

impl Sessions {
    /// Records the sessions in use. Returns a thread that ends those which an update has left behind.
    pub fn follow(
        &mut self,
        deployment: &pb::Deployment,
        plans: &[(String, Plan)],
        host: &Arc<Host>,
    ) -> Option<JoinHandle<()>> {
        for (name, Plan { spec, .. }) in plans {
            if let Some((session, broker)) =
                spec.config.settings().session(&deployment.uid, name).zip(spec.config.broker())
            {
                self.0.insert(session, Dialer::of(broker, spec, host));
            }
        }
        if self.0.is_empty() || deployment.previous.is_some() {
            return None;
        }
        let operators = deployment.pipeline.iter().flat_map(|pipeline| &pipeline.operators);
        let used: Vec<_> =
            operators.filter_map(|own| CATALOG.settings(own)?.session(&deployment.uid, &own.name)).collect();
        // Two addresses may name one broker, so a session stays while its client id is in use at any.
        let left = Sessions(
            self.0.extract_if(.., |(_, _, id), _| used.iter().all(|(_, _, own)| own != id)).collect(),
        );
        (!left.0.is_empty()).then(|| std::thread::Builder::new().spawn(|| left.end_all()).ok())?
    }

    pub fn end_all(self) {
        self.0.into_values().for_each(Dialer::end_session);
    }
}
