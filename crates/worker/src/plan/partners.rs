//! Streams between an instance and the fleet-wide operators, whose ends are in two deployments.

use std::collections::{BTreeMap, HashMap};

use weir_model::pipeline::template::{self, far_name, split_far_name};
use weir_proto::v1 as pb;

use super::Neighbour;

/// The buffer is small because the receiver has one for each instance.
const DEFAULT_BUFFER_BYTES: f64 = (256 << 10) as f64;

#[derive(Default)]
pub struct Partners {
    own_name: String,
    /// The key is the partner's pipeline name.
    uids: HashMap<String, String>,
}

impl Partners {
    pub fn of(deployment: &pb::Deployment) -> Partners {
        Partners {
            own_name: deployment.pipeline.as_ref().map(|pipeline| pipeline.name.clone()).unwrap_or_default(),
            uids: deployment
                .partners
                .iter()
                .map(|(uid, partner)| (partner.pipeline.clone(), uid.clone()))
                .collect(),
        }
    }

    /// Gives a frame the names that its receiver knows, and returns the uid that it goes to: empty for
    /// this deployment, and `None` for one that is not there.
    pub fn readdress(&self, frame: &mut pb::Frame) -> Option<String> {
        let Some((pipeline, operator)) = split_far_name(&frame.to) else { return Some(String::new()) };
        let uid = self.uids.get(pipeline)?.clone();
        (frame.from, frame.to) = (far_name(&self.own_name, &frame.from), operator.to_owned());
        Some(uid)
    }
}

fn neighbour(stream: &pb::Stream, owner: Option<&pb::Ownership>) -> Neighbour {
    let buffer_bytes = stream.buffer_bytes.unwrap_or(DEFAULT_BUFFER_BYTES) as u64;
    Neighbour { buffer_bytes, is_remote: true, ..owner.map(Neighbour::of).unwrap_or_default() }
}

/// Returns the instances' operators that feed a fleet-wide operator.
pub fn senders(deployment: &pb::Deployment, operator: &str) -> BTreeMap<String, Neighbour> {
    let streams = deployment
        .partners
        .values()
        .flat_map(|partner| partner.crossings.iter().map(move |stream| (partner, stream)));
    let sender = |(partner, stream): (&pb::Partner, &pb::Stream)| {
        let owner = partner.operators.get(&stream.from).filter(|_| stream.to == operator)?;
        Some((far_name(&partner.pipeline, &stream.from), neighbour(stream, Some(owner))))
    };
    streams.filter_map(sender).collect()
}

/// Returns the fleet-wide operators that an instance's operator feeds. One that does not run yet has no node,
/// so its events wait as they do for any receiver that is away.
pub fn receivers<'a>(
    deployment: &'a pb::Deployment,
    operator: &str,
) -> Vec<(&'a pb::Stream, String, Neighbour)> {
    let Some(pipeline @ pb::Pipeline { part: Some(part), .. }) = &deployment.pipeline else {
        return Vec::new();
    };
    let receiver = |stream: &'a pb::Stream| {
        let owner = deployment.partners.values().find_map(|partner| partner.operators.get(&stream.to));
        (stream, far_name(&part.of, &stream.to), neighbour(stream, owner))
    };
    let leaving = template::crossings(pipeline)
        .iter()
        .filter(|stream| !part.site.is_empty() && stream.from == operator);
    leaving.map(receiver).collect()
}
