//! The shared part of the operators that keep a small state for each key and add fields to each record.

use prost::Message;
use weir_record::Record;

use super::keyed::{Keyed, state_is_in, write_key};
use crate::{
    api::{Input, Operator, Out, clock::Nanos},
    transforms::settings::Keys,
};

pub trait Step: Send {
    type State: Message + Default;
    type Reading;

    /// Everything that can fail does so here, before any state changes.
    fn read(&self, record: &Record) -> Result<Self::Reading, String>;

    fn step(&self, state: &mut Self::State, reading: Self::Reading, record: &Record, out: &mut Out);
}

pub struct PerKey<S: Step> {
    step: S,
    key_fields: Vec<String>,
    key: Vec<u8>,
    states: Keyed<S::State>,
}

impl<S: Step> PerKey<S> {
    pub fn new(keys: &Keys, step: S) -> PerKey<S> {
        let states = Keyed::new(keys.max, keys.forget_after_seconds);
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

    fn on_timer(&mut self, time: Nanos, _: &mut Out) {
        self.states.take_silent(time);
    }

    state_is_in!(states);
}
