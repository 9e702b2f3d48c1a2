//! The shared part of the operators that keep a small state for each key and add fields to each record.

use weir_proto::v1 as pb;
use weir_record::Record;

use super::keyed::{Kept, Keyed, state_is_in, write_key};
use crate::{
    api::{BuildArgs, Input, Operator, Out, clock::Nanos},
    transforms::settings::Keys,
};

pub trait Step: Send {
    type State: Kept;
    type Reading;

    /// Everything that can fail does so here, before any state changes.
    fn read(&self, record: &Record) -> Result<Self::Reading, String>;

    fn step(&self, state: &mut Self::State, reading: Self::Reading, record: &Record, out: &mut Out);

    fn describe(&self, state: &Self::State) -> serde_json::Value;
}

pub struct PerKey<S: Step> {
    step: S,
    key_fields: Vec<String>,
    key: Vec<u8>,
    states: Keyed<S::State>,
}

impl<S: Step> PerKey<S> {
    pub fn new(keys: &Keys, step: S, args: &BuildArgs) -> PerKey<S> {
        let states = Keyed::new(&args.context.store, 0, keys.max, keys.forget_after_seconds);
        PerKey { step, key_fields: keys.fields.clone(), key: Vec::new(), states }
    }
}

impl<S: Step> Operator for PerKey<S> {
    fn process(&mut self, Input { record, time, .. }: &Input, out: &mut Out) -> Result<(), String> {
        write_key(&self.key_fields, record, &mut self.key)?;
        let reading = self.step.read(record)?;
        let state = self.states.touch(&self.key, *time)?;
        self.step.step(state, reading, record, out);
        Ok(())
    }

    fn on_timer(&mut self, time: Nanos, _: &mut Out) -> bool {
        self.states.take_silent(time).is_some()
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.states.show(query, |state| self.step.describe(state))
    }

    state_is_in!(states);
}
