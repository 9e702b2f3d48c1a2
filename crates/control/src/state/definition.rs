//! Holds a pipeline as users have applied it, revision by revision. These are stored formats.

use std::{collections::BTreeMap, sync::Arc};

use imbl::OrdMap;

use weir_proto::v1::{self as pb, RevisionState};

const REVISIONS_KEPT: usize = 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Definition {
    /// The oldest revision comes first.
    pub revisions: Vec<pb::Revision>,
    /// Each failed instance maps to the reason why it could not be given the newest revision.
    pub failures: OrdMap<String, String>,
    /// Each instance on trial maps to what it goes back to if it fails.
    pub trials: OrdMap<String, Arc<Fallback>>,
    /// This says why the rollout has halted, if it has.
    pub halt: Option<String>,
    /// The round rises whenever a user gives the rollout a new start.
    pub round: u64,
    /// These instances run the newest revision and have yet to handle events well with it. Each maps to what
    /// it rejects, or to an empty string. One that also has a trial can still go back.
    pub watches: OrdMap<String, String>,
    /// A user has paused these instances, or the whole pipeline if this has its name.
    pub paused: imbl::OrdSet<String>,
}

/// No checked pipeline holds a NaN. With these, two `Arc`s of one value are equal without a look inside.
impl Eq for Definition {}
impl Eq for Fallback {}

/// A definition is stored as one of these for its revisions, and one for each instance, so that an instance's
/// change writes only its own.
#[derive(Clone, PartialEq, prost::Message)]
pub struct StoredDefinition {
    #[prost(message, repeated, tag = "1")]
    revisions: Vec<pb::Revision>,
    #[prost(btree_map = "string, string", tag = "2")]
    failures: BTreeMap<String, String>,
    #[prost(btree_map = "string, message", tag = "3")]
    trials: BTreeMap<String, Fallback>,
    #[prost(string, optional, tag = "4")]
    halt: Option<String>,
    #[prost(uint64, tag = "5")]
    round: u64,
    #[prost(btree_map = "string, string", tag = "6")]
    watches: BTreeMap<String, String>,
    #[prost(string, repeated, tag = "7")]
    paused: Vec<String>,
}

impl Definition {
    pub fn stored_head(&self) -> StoredDefinition {
        let Definition { revisions, halt, round, paused, .. } = self.clone();
        StoredDefinition {
            revisions,
            halt,
            round,
            paused: paused.into_iter().collect(),
            ..Default::default()
        }
    }

    pub fn stored_instance(&self, name: &str) -> StoredDefinition {
        let own = |all: &OrdMap<String, String>| all.get(name).map(|text| (name.to_owned(), text.clone()));
        let trial = self.trials.get(name).map(|back| (name.to_owned(), Fallback::clone(back)));
        StoredDefinition {
            failures: own(&self.failures).into_iter().collect(),
            trials: trial.into_iter().collect(),
            watches: own(&self.watches).into_iter().collect(),
            ..Default::default()
        }
    }

    /// Takes in one of the stored parts. They may come in any order.
    pub fn add_stored(&mut self, part: StoredDefinition) {
        self.revisions.extend(part.revisions);
        self.failures.extend(part.failures);
        self.trials.extend(part.trials.into_iter().map(|(name, back)| (name, Arc::new(back))));
        self.watches.extend(part.watches);
        self.paused.extend(part.paused);
        (self.halt, self.round) = (self.halt.take().or(part.halt), self.round.max(part.round));
    }

    /// Yields the instances about which the two say different things, some of them more than once.
    pub fn changed_instances<'a>(&'a self, new: &'a Definition) -> impl Iterator<Item = &'a String> {
        let texts =
            super::changes(&self.failures, &new.failures).chain(super::changes(&self.watches, &new.watches));
        texts.map(|change| change.0).chain(super::changes(&self.trials, &new.trials).map(|change| change.0))
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Fallback {
    #[prost(message, required, tag = "1")]
    pub pipeline: pb::Pipeline,
    #[prost(uint64, tag = "2")]
    pub revision: u64,
    /// This is how the instance fared before the update.
    #[prost(message, required, tag = "3")]
    pub record: TrialStats,
}

/// These statistics say how an instance's operators have fared. The keys of the maps are their names.
#[derive(Clone, PartialEq, prost::Message)]
pub struct TrialStats {
    #[prost(btree_map = "string, string", tag = "1")]
    pub errors: BTreeMap<String, String>,
    #[prost(btree_map = "string, message", tag = "2")]
    pub totals: BTreeMap<String, pb::OperatorTotals>,
    /// Each item is an operator's name, a slash, and a field that none of its records has had.
    #[prost(string, repeated, tag = "3")]
    pub absent_fields: Vec<String>,
}

pub fn written(revision: &pb::Revision) -> &pb::Pipeline {
    revision.pipeline.as_ref().unwrap_or(&super::NO_PIPELINE)
}

impl Definition {
    pub fn number(&self) -> u64 {
        self.revisions.last().map_or(0, |newest| newest.number)
    }

    pub fn pipeline(&self) -> &pb::Pipeline {
        self.revisions.last().map_or(&super::NO_PIPELINE, written)
    }

    pub fn last_good(&self) -> Option<&pb::Revision> {
        self.revisions.iter().rfind(|revision| revision.state() == RevisionState::Good)
    }

    pub fn drops_state(&self) -> bool {
        self.revisions.last().is_some_and(|newest| newest.drops_state)
    }

    /// Lets the newest revision drop state, and gives failed instances another try.
    pub fn allow_dropping_state(&mut self) {
        self.revisions.last_mut().into_iter().for_each(|newest| newest.drops_state = true);
        self.resume();
    }

    /// Returns whether an instance is in its soak, or on its way back from one.
    pub fn is_soaking(&self, instance: &str) -> bool {
        self.trials.contains_key(instance) && !self.watches.contains_key(instance)
    }

    /// Returns whether the newest revision restores a good one. That is urgent, and needs no trial.
    pub fn is_rolling_back(&self) -> bool {
        self.revisions
            .last()
            .is_some_and(|newest| newest.restores > 0 && newest.state() == RevisionState::Good)
    }

    /// Adds a revision and gives it the next number, unless it has a higher one.
    pub fn add(&mut self, revision: pb::Revision) {
        let number = revision.number.max(self.number() + 1);
        self.revisions.push(pb::Revision { number, ..revision });
        std::mem::take(&mut self.watches).keys().for_each(|instance| _ = self.trials.remove(instance));
        self.resume();
        let good = self.last_good().map(|good| good.number);
        let oldest_kept = self.revisions[self.revisions.len().saturating_sub(REVISIONS_KEPT)].number;
        self.revisions.retain(|revision| revision.number >= oldest_kept || Some(revision.number) == good);
    }

    /// Changes the newest revision's state, if it is `from`.
    pub fn advance(&mut self, from: RevisionState, to: RevisionState) {
        self.revisions
            .last_mut()
            .filter(|newest| newest.state() == from)
            .into_iter()
            .for_each(|newest| newest.set_state(to));
    }

    pub fn stop(&mut self, why: String) {
        self.halt = Some(why);
        self.advance(RevisionState::OnTrial, RevisionState::Halted);
    }

    pub fn resume(&mut self) {
        (self.failures, self.halt, self.round) = (OrdMap::new(), None, self.round + 1);
        self.advance(RevisionState::Halted, RevisionState::OnTrial);
    }
}
