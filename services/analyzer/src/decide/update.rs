//! What replacing one revision with another does to what is running.

use weir_model::catalog::Config;
use weir_proto::v1 as pb;

use crate::state;

#[derive(Debug, Default)]
pub struct Update {
    /// Events on those streams would be lost, so the pipeline has to be emptied first.
    pub removes_streams: bool,
    /// The operators whose state is not kept.
    pub reset_operators: Vec<String>,
}

impl Update {
    pub fn between(old: &pb::Deployment, new: &pb::Deployment) -> Update {
        let instance = |deployment: &pb::Deployment, name: &str| {
            deployment.operators.get(name).map(|owner| owner.instance)
        };
        let survives = |name: &str| instance(old, name) == instance(new, name);
        let stream_survives = |stream: &pb::Stream| {
            let same = |other: &pb::Stream| (&other.from, &other.to) == (&stream.from, &stream.to);
            survives(&stream.from) && survives(&stream.to) && state::pipeline(new).streams.iter().any(same)
        };
        let loses_state = |operator: &&pb::Operator| {
            let successor = state::pipeline(new)
                .operators
                .iter()
                .find(|other| other.name == operator.name && survives(&other.name));
            let successor = successor.and_then(|successor| Config::new("", successor).ok());
            Config::new("", operator).is_ok_and(|config| {
                config.has_state() && successor.is_none_or(|next| !next.continues(&config))
            })
        };
        let pb::Pipeline { operators, streams, .. } = state::pipeline(old);
        Update {
            removes_streams: !streams.iter().all(stream_survives),
            reset_operators: operators
                .iter()
                .filter(loses_state)
                .map(|operator| operator.name.clone())
                .collect(),
        }
    }
}
