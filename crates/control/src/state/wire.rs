//! Converts deployments from and to the messages that the store, the agents and the API use.
//!
//! Each conversion names every field, so that one which is added to a message cannot be forgotten.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use weir_model::ids::{Epoch, Millicores};
use weir_proto::v1 as pb;

use super::deployment::{Deployment, Move, Ownership, Partner, Recovery};

fn from_message<K: From<String> + Ord, V, W>(
    map: BTreeMap<String, V>,
    value: impl Fn(V) -> W,
) -> BTreeMap<K, W> {
    map.into_iter().map(|(key, own)| (key.into(), value(own))).collect()
}

/// Converts a map with typed keys for a message.
pub fn to_message<K: ToString, V, W>(map: &BTreeMap<K, V>, value: impl Fn(&V) -> W) -> BTreeMap<String, W> {
    map.iter().map(|(key, own)| (key.to_string(), value(own))).collect()
}

impl From<pb::Deployment> for Deployment {
    fn from(message: pb::Deployment) -> Deployment {
        let pipeline = Arc::new(message.pipeline.unwrap_or_default());
        Deployment {
            name: pipeline.name.as_str().into(),
            uid: message.uid,
            pipeline,
            revision: message.revision,
            generation: message.generation,
            operators: from_message(message.operators, Ownership::from),
            limits: from_message(message.limits_millicores, Millicores),
            wanted_limits: from_message(message.wanted_millicores, Millicores),
            traceparent: message.traceparent,
            quiesce_round: message.quiesce_round,
            shedding: message.shedding,
            paused: message.paused,
            copy_holders: from_message(message.copy_holders, Into::into),
            withheld_from: message.withheld_from.into_iter().map(Into::into).collect(),
            replaced_at: from_message(message.replaced_at, Epoch),
            partners: message.partners.into_iter().map(|(uid, own)| (uid, Partner::from(own))).collect(),
            quotas: from_message(message.quota_millicores, Millicores),
            applied_revision: message.applied_revision,
            steered_at: message.steered_at,
            limited_nodes: message.limited_nodes.into_iter().map(Into::into).collect(),
            previous: message.previous.map(|previous| Box::new((*previous).into())),
        }
    }
}

impl Deployment {
    pub fn to_message(&self) -> pb::Deployment {
        pb::Deployment {
            uid: self.uid.clone(),
            pipeline: Some(pb::Pipeline::clone(&self.pipeline)),
            revision: self.revision,
            generation: self.generation,
            operators: to_message(&self.operators, Ownership::to_message),
            limits_millicores: to_message(&self.limits, |limit| limit.0),
            wanted_millicores: to_message(&self.wanted_limits, |limit| limit.0),
            traceparent: self.traceparent.clone(),
            quiesce_round: self.quiesce_round,
            shedding: self.shedding,
            paused: self.paused,
            copy_holders: to_message(&self.copy_holders, ToString::to_string),
            withheld_from: self.withheld_from.iter().map(ToString::to_string).collect(),
            replaced_at: to_message(&self.replaced_at, |epoch| epoch.0),
            partners: self.partners.iter().map(|(uid, own)| (uid.clone(), own.to_message())).collect(),
            quota_millicores: to_message(&self.quotas, |quota| quota.0),
            applied_revision: self.applied_revision,
            steered_at: self.steered_at,
            limited_nodes: self.limited_nodes.iter().map(ToString::to_string).collect(),
            previous: self.previous.as_ref().map(|previous| Box::new(previous.to_message())),
        }
    }
}

impl From<pb::Partner> for Partner {
    fn from(pb::Partner { pipeline, operators, crossings }: pb::Partner) -> Partner {
        Partner { pipeline: pipeline.into(), operators: from_message(operators, Ownership::from), crossings }
    }
}

impl Partner {
    fn to_message(&self) -> pb::Partner {
        pb::Partner {
            pipeline: self.pipeline.to_string(),
            operators: to_message(&self.operators, Ownership::to_message),
            crossings: self.crossings.clone(),
        }
    }
}

impl From<pb::Ownership> for Ownership {
    fn from(message: pb::Ownership) -> Ownership {
        Ownership {
            node: message.node.into(),
            epoch: Epoch(message.epoch),
            incarnation: message.instance,
            held: message.held,
            first_node: Some(message.first_node).filter(|node| !node.is_empty()).map(Into::into),
            moving: message.r#move.map(|pending| Move {
                id: pending.id,
                phase: pending.phase(),
                from: pending.from.into(),
                to: pending.to.into(),
                traceparent: pending.traceparent,
                holds: pending.holds,
            }),
            copied: message.copied,
            recovery: message.recovery.map(|pb::Recovery { from, holder, optional }| Recovery {
                from: from.into(),
                holder: holder.into(),
                optional,
            }),
            avoids: from_message(message.avoids, |until| until.try_into().unwrap_or(SystemTime::UNIX_EPOCH)),
        }
    }
}

impl Ownership {
    pub fn to_message(&self) -> pb::Ownership {
        pb::Ownership {
            node: self.node.to_string(),
            epoch: self.epoch.0,
            instance: self.incarnation,
            held: self.held,
            first_node: self.first_node.as_ref().map(ToString::to_string).unwrap_or_default(),
            r#move: self.moving.clone().map(|Move { id, from, to, phase, traceparent, holds }| pb::Move {
                id,
                from: from.into(),
                to: to.into(),
                phase: phase.into(),
                traceparent,
                holds,
            }),
            copied: self.copied,
            recovery: self.recovery.clone().map(|Recovery { from, holder, optional }| pb::Recovery {
                from: from.into(),
                holder: holder.into(),
                optional,
            }),
            avoids: to_message(&self.avoids, |until| (*until).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deployment_comes_back_from_its_message_whole() {
        let owner = pb::Ownership {
            first_node: "first".into(),
            node: "a".into(),
            epoch: 1,
            instance: 2,
            held: true,
            r#move: Some(pb::Move {
                id: 3,
                from: "b".into(),
                to: "c".into(),
                phase: 2,
                traceparent: "t".into(),
                holds: true,
            }),
            copied: false,
            recovery: Some(pb::Recovery { from: "d".into(), holder: "e".into(), optional: true }),
            avoids: [("f".into(), prost_types::Timestamp { seconds: 4, nanos: 5 })].into(),
        };
        let operators = BTreeMap::from([("count".to_owned(), owner)]);
        let crossings = vec![pb::Stream { from: "count".into(), ..Default::default() }];
        let partner = pb::Partner { pipeline: "q".into(), operators: operators.clone(), crossings };
        let mut message = pb::Deployment {
            uid: "u".into(),
            pipeline: Some(pb::Pipeline { name: "p@lyon".into(), ..Default::default() }),
            revision: 6,
            generation: 7,
            operators,
            limits_millicores: [("g".into(), 8)].into(),
            traceparent: "s".into(),
            wanted_millicores: [("h".into(), 9)].into(),
            quiesce_round: 10,
            shedding: true,
            paused: true,
            copy_holders: [("i".into(), "j".into())].into(),
            withheld_from: vec!["k".into()],
            replaced_at: [("l".into(), 11)].into(),
            partners: [("v".into(), partner)].into(),
            applied_revision: 12,
            steered_at: 13,
            limited_nodes: vec!["m".into()],
            previous: None,
            quota_millicores: [("n".into(), 14)].into(),
        };
        message.previous = Some(message.clone().into());
        let deployment = Deployment::from(message.clone());
        assert_eq!((deployment.name.as_str(), deployment.to_message()), ("p@lyon", message));
    }
}
