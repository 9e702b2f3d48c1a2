//! An operator's clocks, and its part in the reports that keep its own and other operators' timers running.

use std::collections::BTreeMap;

use weir_operators::api::{
    LiveTime, Operator, Source,
    clock::{self, Nanos},
};

use crate::{
    plan::Plan,
    stream::{
        inbox::Inbox,
        liveness::{LiveClock, LiveInterval, interval_for},
    },
};

type Inboxes = BTreeMap<String, Inbox>;

pub struct ProgressTracker {
    /// The clock runs while all inputs are live. If the operator watches each input separately, the clock
    /// runs whenever the operator does.
    clock: LiveClock,
    running_since: Option<Nanos>,
    /// While a timer is set, the operator needs progress reports this often.
    own_interval: Option<Nanos>,
    /// This is the time that the operator can vouch for to those that it feeds.
    pub stretch: Option<LiveInterval>,
    /// This is when a source must next show that it is live.
    pub probe_at: Option<Nanos>,
}

/// Skips each instance that has left, and so has no node, once its last events are handled.
fn live_inputs(inboxes: &mut Inboxes) -> impl Iterator<Item = (&String, &mut Inbox)> {
    inboxes.iter_mut().filter(|(_, inbox)| !inbox.sender.node.is_empty() || inbox.queued_events() > 0)
}

impl ProgressTracker {
    pub fn new(stored: u64, now: Nanos) -> ProgressTracker {
        ProgressTracker {
            clock: LiveClock::new(stored, now),
            running_since: None,
            own_interval: None,
            stretch: None,
            probe_at: None,
        }
    }

    /// Returns the operator's time as of its last turn, or as of `now` if its clock runs by itself.
    pub fn time(&self, now: Nanos) -> Nanos {
        self.clock.vouched + self.running_since.map_or(0, |since| now - since)
    }

    /// Returns whether a timer falls due as time passes, and not only when a report comes.
    pub fn runs_by_itself(&self) -> bool {
        self.running_since.is_some()
    }

    pub fn pause(&mut self, now: Nanos) {
        (self.clock.vouched, self.running_since) = (self.time(now), None);
    }

    /// Advances the clocks by the time that the inputs have vouched for.
    pub fn read(
        &mut self,
        operator: &mut dyn Operator,
        inboxes: &mut Inboxes,
        plan: &Plan,
        now: Nanos,
    ) -> LiveTime {
        let interval = self.own_interval.filter(|_| !plan.quiesced);
        let of_input = |inbox: &mut Inbox| {
            let stretch = inbox.vouched();
            (stretch, inbox.clock.read(stretch, interval, now))
        };
        self.stretch = LiveInterval::common(live_inputs(inboxes).map(|(_, inbox)| of_input(inbox).0), now);
        if !operator.watches_each_input() {
            return self.clock.read(self.stretch, interval, now);
        }
        operator.on_clocks(&mut live_inputs(inboxes).map(|(name, inbox)| (name.as_str(), of_input(inbox).1)));
        self.pause(now);
        self.running_since = (!plan.quiesced).then_some(now);
        LiveTime { vouched: self.clock.vouched, now: self.clock.vouched, is_stalled: false }
    }

    /// Asks the inputs for progress reports after a turn. `downstream` is how often receivers want them.
    pub fn ask(
        &mut self,
        operator: &dyn Operator,
        inboxes: &mut Inboxes,
        plan: &Plan,
        downstream: Option<Nanos>,
        now: Nanos,
    ) {
        let timeout = plan.spec.config.timeout_seconds().filter(|_| operator.next_timer().is_some());
        self.own_interval = timeout.map(|seconds| interval_for(clock::nanos(seconds)));
        let interval = self.own_interval.into_iter().chain(downstream).min();
        inboxes.values_mut().for_each(|inbox| inbox.want_progress(interval, now));
        self.stretch.take_if(|_| !operator.is_drained());
    }

    /// Probes a source after its turn if that is due, and extends the time that it vouches for.
    pub fn probe(&mut self, source: &dyn Source, interval: Option<Nanos>, now: Nanos) {
        let Some(interval) = interval else { return self.probe_at = None };
        if self.probe_at.is_none_or(|at| at <= now) {
            source.probe();
            self.probe_at = Some(now + interval);
        }
        self.probe_at = self.probe_at.min(Some(now + interval));
        if let Some(until) = source.caught_up_until(now) {
            self.stretch.get_or_insert(LiveInterval::at(until)).extend(until, interval);
        }
    }

    /// Returns an input whose outage keeps a timer from running.
    pub fn awaited_input<'a>(&self, inboxes: &'a Inboxes, now: Nanos) -> Option<&'a String> {
        let interval = self.own_interval?;
        inboxes
            .iter()
            .find(|(_, inbox)| !inbox.sender.node.is_empty() && inbox.clock.is_stalled(interval, now))
            .map(|(name, _)| name)
    }
}
