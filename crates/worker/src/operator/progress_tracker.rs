//! An operator's clocks, and its part in the reports that keep its own and other operators' timers running.

use weir_operators::api::{
    LiveTime, Operator, Source,
    clock::{self, Nanos},
};

use super::inputs::Inputs;
use crate::{
    plan::Plan,
    stream::{
        inbox::Inbox,
        liveness::{LiveClock, LiveInterval, interval_for},
    },
};

pub struct ProgressTracker {
    /// The clock runs while all inputs are live. If the operator watches each input separately, the clock
    /// runs whenever the operator does.
    clock: LiveClock,
    running_since: Option<Nanos>,
    /// While a timer is set, the operator needs progress reports this often.
    own_interval: Option<Nanos>,
    /// The inputs were last asked for reports at this interval.
    asked: Option<Nanos>,
    /// This is the time that the operator can vouch for to those that it feeds.
    pub stretch: Option<LiveInterval>,
    /// This is when a source must next show that it is live.
    pub probe_at: Option<Nanos>,
    /// Its input has ended, and it has closed its windows since.
    pub has_closed: bool,
}

/// Skips each instance that has left, and so has no node, once its last events are handled.
fn live_inputs(inboxes: &mut Inputs) -> impl Iterator<Item = (&String, &mut Inbox)> {
    inboxes.clocks().filter(|(_, inbox)| !inbox.sender.node.is_empty() || inbox.queued_events() > 0)
}

impl ProgressTracker {
    pub fn new(stored: u64, now: Nanos) -> ProgressTracker {
        ProgressTracker {
            clock: LiveClock::new(stored, now),
            running_since: None,
            own_interval: None,
            asked: None,
            stretch: None,
            probe_at: None,
            has_closed: false,
        }
    }

    pub fn set(&mut self, time: u64, now: Nanos) {
        (self.clock, self.running_since) = (LiveClock::new(time, now), None);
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
        inboxes: &mut Inputs,
        plan: &Plan,
        now: Nanos,
    ) -> LiveTime {
        let interval = self.own_interval.filter(|_| !plan.quiesced);
        let is_free = self.own_interval.is_none() && !plan.quiesced;
        if is_free && !operator.watches_each_input() {
            self.clock.run_freely(now);
        }
        let of_input = |inbox: &mut Inbox| {
            if is_free {
                inbox.clock.run_freely(now);
            }
            let stretch = inbox.vouched();
            (stretch, inbox.clock.read(stretch, interval, now))
        };
        // What the inputs had vouched for at the last survey is still true.
        let is_survey = !inboxes.survey.is_skipped;
        if is_survey {
            self.stretch =
                LiveInterval::common(live_inputs(inboxes).map(|(_, inbox)| of_input(inbox).0), now);
        }
        // More instances may join a fleet-wide operator at any time.
        let may_end = || {
            !plan.is_first
                && plan.inputs.keys().all(|sender| !sender.contains('/'))
                && inboxes.queued_events() == 0
        };
        self.stretch.iter_mut().for_each(|own| own.has_ended = own.has_ended && is_survey && may_end());
        if !operator.watches_each_input() {
            return self.clock.read(self.stretch, interval, now);
        }
        if is_survey {
            let mut clocks = live_inputs(inboxes).map(|(name, inbox)| (name.as_str(), of_input(inbox).1));
            operator.on_clocks(self.time(now), &mut clocks);
        }
        self.pause(now);
        self.running_since = (!plan.quiesced).then_some(now);
        LiveTime { vouched: self.clock.vouched, now: self.clock.vouched, is_stalled: false }
    }

    /// Asks the inputs for progress reports after a turn. `downstream` is how often receivers want them.
    pub fn ask(
        &mut self,
        operator: &dyn Operator,
        inboxes: &mut Inputs,
        plan: &Plan,
        downstream: Option<Nanos>,
        now: Nanos,
    ) {
        let timeout = plan.spec.config.timeout_seconds().filter(|_| operator.next_timer().is_some());
        self.own_interval = timeout.map(|seconds| interval_for(clock::nanos(seconds)));
        let interval = self.own_interval.into_iter().chain(downstream).min();
        self.want(interval, inboxes, now);
        self.stretch.take_if(|_| !operator.is_drained());
        let may_emit = timeout.is_some() && !self.has_closed;
        self.stretch.iter_mut().for_each(|own| own.has_ended &= !may_emit);
    }

    /// Asks for reports at this interval, or for none. An input at rest has been asked, unless that is new.
    pub fn want(&mut self, interval: Option<Nanos>, inboxes: &mut Inputs, now: Nanos) {
        if std::mem::replace(&mut self.asked, interval) == interval {
            inboxes.for_each_active(|_, inbox| inbox.want_progress(interval, now));
        } else {
            inboxes.iter_mut().for_each(|(_, inbox)| inbox.want_progress(interval, now));
        }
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
        self.stretch.iter_mut().for_each(|own| own.has_ended = source.finished());
    }

    /// Returns an input whose outage keeps a timer from running.
    pub fn awaited_input<'a>(&self, inboxes: &'a Inputs, now: Nanos) -> Option<&'a String> {
        let interval = self.own_interval?;
        inboxes
            .iter()
            .find(|(_, inbox)| !inbox.sender.node.is_empty() && inbox.clock.is_stalled(interval, now))
            .map(|(name, _)| name)
    }
}
