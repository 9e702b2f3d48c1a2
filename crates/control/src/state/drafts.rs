//! Starts the records of decisions about a deployment.

use weir_model::ids::{NodeName, OperatorName};
use weir_proto::v1 as pb;

use super::deployment::Deployment;

impl Deployment {
    /// Returns the outcome that a new action of the loop starts with. The caller carries out one in progress.
    pub fn outcome_of_action(&self) -> pb::Outcome {
        if self.advises() { pb::Outcome::Advised } else { pb::Outcome::InProgress }
    }

    /// Returns a decision that names the deployment and is otherwise empty.
    pub fn decision(&self) -> pb::Decision {
        pb::Decision {
            pipeline: self.name.to_string(),
            uid: self.uid.clone(),
            team: self.pipeline.team.clone(),
            revision: self.revision,
            epoch: self.epoch().0,
            ..Default::default()
        }
    }

    /// Describes a move of the operator from wherever it is now.
    pub fn migration(&self, operator: &OperatorName, to: &NodeName) -> pb::Migration {
        pb::Migration {
            pipeline: self.name.to_string(),
            operator: operator.to_string(),
            from: self.operators.get(operator).map(|owner| owner.node.to_string()).unwrap_or_default(),
            to: to.to_string(),
            ..Default::default()
        }
    }

    /// Gathers all the inputs that it takes to make a decision again.
    pub fn decision_inputs(&self, occasion: pb::decision_inputs::Occasion) -> pb::DecisionInputs {
        pb::DecisionInputs {
            release: env!("CARGO_PKG_VERSION").to_owned(),
            deployment: Some(self.to_message()),
            occasion: Some(occasion),
        }
    }
}
