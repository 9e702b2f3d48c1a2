//! Carries keys from an operator's old replicas to its new ones. An old one offers its state in rounds for as long as
//! it runs, and a last time once it has retired for good.

use std::collections::BTreeMap;

use weir_model::pipeline::replicas;
use weir_operators::api::{
    BuiltOperator,
    clock::{MILLISECOND, Nanos},
};
use weir_proto::v1::{self as pb, frame::Body};

use super::{Sender, Task, intake::Intake, offering::Offering};
use crate::{
    plan::{Rescale, Side},
    state,
};

const ROUND_INTERVAL: Nanos = 200 * MILLISECOND;
/// A new replica says this often that it is waiting, in case either end has restarted.
const REPEAT: Nanos = 500 * MILLISECOND;
/// The first round carries the state, and the second what changed meanwhile.
const ROUNDS_TO_CATCH_UP: u64 = 2;

/// The key of both maps is the replica on the other side.
#[derive(Default)]
pub struct Exchange {
    id: u64,
    offerings: BTreeMap<String, Offering>,
    intakes: BTreeMap<String, Intake>,
    announce_at: Nanos,
    /// This says why the keys cannot be carried.
    pub error: String,
}

impl Exchange {
    pub fn intakes(&self) -> impl Iterator<Item = &Intake> {
        self.intakes.values()
    }

    pub fn has_caught_up(&self) -> bool {
        self.intakes().all(|intake| intake.is_last || intake.whole_rounds >= ROUNDS_TO_CATCH_UP)
    }
}

impl Task {
    fn new_intake(&self, rescale: &Rescale, peer: &str) -> Intake {
        let groups = replicas::common(&replicas::groups(&self.name), &replicas::groups(peer));
        let mut intake = Intake::new(rescale.id, self.context.files.clone(), groups);
        intake.is_local = rescale.peers.get(peer).is_some_and(|peer| peer.node == self.context.node);
        intake
    }

    /// Returns whether it is a new replica that does not have its keys in a safe checkpoint.
    pub(super) fn awaits_keys(&self) -> bool {
        let is_new = self.plan.rescale.as_ref().is_some_and(|rescale| rescale.side == Some(Side::New));
        is_new
            && self
                .running
                .iter()
                .any(|running| running.rescaling.safe.is_none_or(|safe| safe.awaits_keys_in > 0))
    }

    pub(super) fn on_rescale_frame(
        &mut self,
        node: &str,
        from: &str,
        body: &Body,
        sent_at: Nanos,
        now: Nanos,
    ) {
        let Some(rescale) = self
            .plan
            .rescale
            .as_ref()
            .filter(|own| own.peers.get(from).is_some_and(|peer| peer.node == node))
        else {
            return;
        };
        self.exchange.offerings.get_mut(from).into_iter().for_each(|offering| offering.on_frame(body, now));
        if let Some(Err(error)) =
            self.exchange.intakes.get_mut(from).map(|intake| intake.on_frame(body, sent_at, now))
        {
            tracing::warn!(operator = &*self.name, "it asks `{from}` for its keys again: {error}");
            self.exchange.intakes.insert(from.to_owned(), self.new_intake(rescale, from));
            self.exchange.error = error;
        }
    }

    /// Sets up its side of the plan's rescale, or ends that of an earlier one.
    pub(super) fn follow_rescale(&mut self, before: Option<&Rescale>) {
        let (rescale, Some(running)) = (self.plan.rescale.as_ref(), &self.running) else { return };
        let id = rescale.map_or(0, |rescale| rescale.id);
        if self.exchange.id != id {
            self.exchange = Exchange { id, ..Exchange::default() };
            let mut store = running.slot.store.lock();
            store.hold_runs(false);
            if let Some(Rescale { side: Some(Side::Old), peers, .. }) = rescale
                && peers.values().any(|peer| peer.node != self.context.node)
            {
                store.split(
                    peers
                        .keys()
                        .map(|peer| replicas::common(&replicas::groups(&self.name), &replicas::groups(peer)))
                        .collect(),
                );
            }
        }
        let Some(rescale) = rescale else { return };
        for (name, peer) in &rescale.peers {
            // A replica that has been restored elsewhere has other files, and remembers no rounds.
            if before.and_then(|before| before.peers.get(name)).is_some_and(|old| old.epoch != peer.epoch) {
                self.exchange.offerings.remove(name);
                self.exchange.intakes.remove(name);
            }
            if rescale.side == Some(Side::Old) {
                self.exchange
                    .offerings
                    .entry(name.clone())
                    .or_insert_with(|| Offering::new(id, self.context.files.clone()));
            } else if running.rescaling.steps.awaits_keys_in == id
                && !self.exchange.intakes.contains_key(name)
            {
                self.exchange.intakes.insert(name.clone(), self.new_intake(rescale, name));
            }
        }
    }

    /// Takes the exchange's next step, and returns when there is another.
    pub(super) fn step_rescale(&mut self, now: Nanos, out: &mut Sender) -> Option<Nanos> {
        let (rescale, running, exchange) =
            (self.plan.rescale.as_ref()?, self.running.as_mut()?, &mut self.exchange);
        let mut send = |to: &str, body: Body| {
            rescale
                .peers
                .get(to)
                .into_iter()
                .zip([body])
                .for_each(|(peer, body)| out.send(self.plan.epoch, to, &peer.node, body.into()))
        };
        let (mut wake_at, has_retired) =
            (Nanos::MAX, running.rescaling.safe.is_some_and(|safe| safe.retired_in == rescale.id));
        if !exchange.offerings.is_empty()
            && running.slot.logic().map(BuiltOperator::condition).is_some_and(|own| own.is_indivisible)
        {
            exchange.error = "its program keeps state of its own, which cannot be divided by key; to start afresh, rename the operator and apply with --drop-state".to_owned();
        }
        for (name, offering) in &mut exchange.offerings {
            let next_at = if has_retired || offering.rounds() < ROUNDS_TO_CATCH_UP {
                now
            } else {
                offering.began_at + ROUND_INTERVAL
            };
            let is_ready =
                offering.is_done() && !offering.is_last && !running.slot.store.lock().is_splitting();
            if is_ready && next_at <= now {
                offering.forget_snapshot();
                let whole = running.bequest(now);
                let keyed = whole.keyed.as_ref().map(|keyed| state::restrict(keyed, &replicas::groups(name)));
                let draft = offering.draft(pb::OperatorSnapshot { keyed, ..whole }, now);

                running.slot.store.lock().hold_runs(true);
                offering.send(draft, has_retired, now);
            } else if is_ready {
                wake_at = wake_at.min(next_at);
            }
            wake_at = wake_at.min(offering.flush(now, |body| send(name, body)).unwrap_or(Nanos::MAX));
        }
        let announces = !exchange.intakes.is_empty() && exchange.announce_at <= now;
        for (name, intake) in &mut exchange.intakes {
            announces.then(|| intake.announce());
            exchange.announce_at = if announces { now + REPEAT } else { exchange.announce_at };
            wake_at = wake_at
                .min(intake.flush(now, |body| send(name, body)).unwrap_or(Nanos::MAX))
                .min(exchange.announce_at);
        }
        if running.rescaling.steps.awaits_keys_in > 0
            && exchange.intakes.values().all(|intake| intake.is_last)
        {
            let own = replicas::groups(&self.name);
            let bequest = |(name, intake): (&String, &mut Intake)| {
                (
                    intake.snapshot.take().unwrap_or_default(),
                    intake.take_store(),
                    own.contains(&replicas::groups(name).start),
                )
            };
            running.inherit(exchange.intakes.iter_mut().map(bequest).collect(), now);
            exchange.error.clear();
            return Some(now);
        }
        Some(wake_at).filter(|at| *at < Nanos::MAX)
    }
}
