//! A span for each phase of a move that this node takes part in, inside the decision's trace.

use std::collections::HashMap;

use tracing::{Span, info_span};
use weir_mesh::telemetry;
use weir_proto::v1::{self as pb, MovePhase, OperatorState};

#[derive(Default)]
pub struct MoveSpans {
    /// The key is the operator's name.
    phases: HashMap<String, Phase>,
}

struct Phase {
    key: (u64, MovePhase),
    /// The span ends when the operator reaches `ends_at`, or else with the phase.
    span: Option<Span>,
    ends_at: Option<OperatorState>,
}

impl MoveSpans {
    pub fn on_deployment(&mut self, deployment: &pb::Deployment, node: &str) {
        let mut before = std::mem::take(&mut self.phases);
        for (operator, pending) in
            deployment.operators.iter().filter_map(|(name, owner)| Some((name, owner.r#move.as_ref()?)))
        {
            let (name, ends_at) = match pending.phase() {
                MovePhase::Prepare if pending.to == node => ("agent.prepare", Some(OperatorState::Prepared)),
                MovePhase::Copy if pending.from == node => ("agent.pause_and_send", None),
                MovePhase::Copy if pending.to == node => ("agent.restore", Some(OperatorState::Running)),
                MovePhase::Committed if pending.to == node => ("agent.resume", Some(OperatorState::Running)),
                _ => continue,
            };
            let key = (pending.id, pending.phase());
            let phase = before.remove(operator).filter(|phase| phase.key == key).unwrap_or_else(|| {
                let span = info_span!(parent: None, "move", otel.name = name, node, operator);
                Phase { key, span: Some(telemetry::child_of(span, &pending.traceparent)), ends_at }
            });
            self.phases.insert(operator.clone(), phase);
        }
    }

    pub fn on_status(&mut self, operator: &str, status: &pb::OperatorStatus) {
        if let Some(phase) = self.phases.get_mut(operator) {
            phase.span.take_if(|_| phase.ends_at == Some(status.state()));
        }
    }
}
