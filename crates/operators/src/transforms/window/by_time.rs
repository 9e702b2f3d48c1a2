//! Windows of event time. Each key has its own watermark, so a sensor whose clock is wrong makes no other
//! late, and one odd reading does not move it.

use weir_proto::v1 as pb;
use weir_record::Record;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    feed::{Clocks, Feed, Feeds, Outlier},
    panes::{Layout, Panes},
};
use crate::{
    api::{
        Cause, Input, LiveTime, Operator, Out, StoredEvent,
        clock::{self, MILLISECOND, Nanos, SECOND},
        event_time::{self},
        state::State,
    },
    transforms::{
        keyed::{Due, Kept, Keyed, write_key},
        window::settings::TimeWindow,
    },
};

const LATE: &str = "it is late: its windows have closed";
/// A key that has fallen silent remembers for at least this long which of its windows are closed.
const LEAST_MEMORY: Nanos = 60 * SECOND;
/// This many odd readings in a row show that a clock has jumped.
const CONFIRMING_READINGS: usize = 3;
/// A reading after a gap in a replay has its successors within this time, unless it is the last.
const REPLAY_WAIT: Nanos = SECOND;
/// A key that waits for another input looks again after a quarter of its age, within these bounds.
const RECHECK_WAITS: (Nanos, Nanos) = (100 * MILLISECOND, 5 * SECOND);
/// Clocks that are set correctly differ by less than this.
const SKEW_MILLIS: i64 = 10_000;
const MINUTE_MILLIS: i64 = 60_000;
const DAY_MILLIS: i64 = 86_400_000;
/// A machine whose clock is before 2025 has not been told the time, and knows nothing of the future.
const FIRST_SET_CLOCK_MILLIS: i64 = 1_735_689_600_000;

pub struct ByTime {
    rules: Rules,
    key: Vec<u8>,
    open: Keyed<Panes>,
}

struct Rules {
    config: TimeWindow,
    layout: Layout,
    idle: Nanos,
    clocks: Clocks,
}

/// This is a record with its reading of each aggregated field.
type Read<'a> = (&'a Record, &'a [Option<super::summary::Reading<'a>>]);

/// This holds what is needed to work on one key at one moment.
struct Key<'a> {
    rules: &'a Rules,
    panes: &'a mut Panes,
    feeds: Box<Feeds>,
    time: Nanos,
    out: &'a mut Out,
}

impl ByTime {
    pub(super) fn new(config: &TimeWindow, store: &State) -> ByTime {
        let (layout, idle) = (Layout::new(&config.window, true), clock::nanos(config.idle_seconds));
        let mut clocks = Clocks::default();
        clocks.keys_are_shared = config.window.keys.fields.is_empty();
        ByTime {
            rules: Rules { config: config.clone(), layout, idle, clocks },
            key: Vec::new(),
            open: Keyed::new(store, 0, config.window.keys.max, Some(config.idle_seconds)),
        }
    }
}

fn wall_millis() -> Option<i64> {
    Some(clock::wall_millis()).filter(|now| *now > FIRST_SET_CLOCK_MILLIS)
}

impl Rules {
    fn with_key<T>(
        &self,
        panes: &mut Panes,
        time: Nanos,
        out: &mut Out,
        work: impl FnOnce(&mut Key) -> T,
    ) -> T {
        let feeds = panes.feeds.take().unwrap_or_else(|| {
            panes.assume_emitted();
            Box::new(Feeds { is_idle: panes.is_empty(), ..Feeds::default() })
        });
        let mut key = Key { rules: self, panes, feeds, time, out };
        let outcome = work(&mut key);
        key.panes.feeds = Some(key.feeds);
        outcome
    }

    fn lateness(&self) -> i64 {
        self.config.lateness_millis as i64
    }

    /// Returns how far a reading may be from the last without being odd, if no time has passed.
    fn tolerance(&self) -> i64 {
        self.lateness() + self.layout.size.saturating_mul(10).clamp(1000, MINUTE_MILLIS)
    }
}

impl Key<'_> {
    /// Notes that a feed has brought a reading, and returns the feed's index.
    fn hear(&mut self, sender: u64, branch: u32) -> usize {
        let (Rules { clocks, idle, .. }, time) = (self.rules, self.time);
        if std::mem::take(&mut self.feeds.is_idle) {
            (self.feeds.all, self.feeds.born_at) = (Vec::new(), time);
        }
        let is_it = |feed: &Feed| (feed.sender, feed.branch) == (sender, branch);
        if !self.feeds.all.iter().all(is_it) {
            self.feeds
                .all
                .retain(|feed| is_it(feed) || !feed.odd.is_empty() || clocks.silence(feed, time) < *idle);
        }
        let feed = self.feeds.find(sender, branch, time);
        self.feeds.all[feed].heard_at = clocks.of(sender, time).map_or(time, |live| live.now);
        feed
    }

    /// Returns `None` for a reading in line with those before it. Otherwise it says whether the reading is
    /// ahead of them, and whether it may be believed by itself.
    fn oddness(&self, feed: usize, millis: i64, since_last: Nanos) -> Option<(bool, bool)> {
        let (Rules { layout, .. }, feed) = (self.rules, &self.feeds.all[feed]);
        let is_borne_out = self.feeds.last_odd.is_some_and(|odd| (1..DAY_MILLIS).contains(&(millis - odd)));
        let Some(latest) = feed.latest.or(self.panes.latest) else {
            return (!is_borne_out && millis > wall_millis()? + DAY_MILLIS).then_some((true, false));
        };
        let (jump, lateness) = (millis - latest, self.rules.lateness());
        if jump.abs() <= self.rules.tolerance() {
            return None;
        }
        if jump < 0 {
            // Going back into windows that were emitted would emit them twice.
            let may_follow = self.feeds.all.len() == 1 && !self.panes.has_emitted(millis, millis + 1);
            return (may_follow && self.panes.is_too_late(layout, millis)).then_some((false, false));
        }
        let is_explained = jump <= lateness + 2 * since_last / MILLISECOND;
        if is_explained
            || is_borne_out
            || layout.end_of(layout.first_start(latest - lateness)) > millis - lateness
        {
            return None;
        }
        // If the clock was well ahead already, being in the future is no evidence against a reading.
        let is_future = wall_millis().is_some_and(|now| {
            millis > now + SKEW_MILLIS && (latest <= now + 5 * MINUTE_MILLIS || jump > 366 * DAY_MILLIS)
        });
        (is_future || jump > layout.size + lateness).then_some((true, !is_future))
    }

    fn offer(
        &mut self,
        feed: usize,
        (record, readings): Read,
        millis: i64,
        cause: Cause,
    ) -> Result<(), String> {
        // In a replay no time passes between readings, so one that only the time since the last explains is in doubt.
        let (in_replay, own) = (self.oddness(feed, millis, 0), &self.feeds.all[feed]);
        if in_replay.is_some() || !own.odd.is_empty() || self.feeds.went_back_at.is_some() {
            self.out.depends_on_time();
        }
        let oddness = in_replay.and_then(|_| self.oddness(feed, millis, self.time - own.taken_at));
        let Some((is_ahead, is_likely)) = oddness else {
            self.take(feed, (record, readings), millis, cause)?;
            self.set_aside(feed, |_| true);
            return Ok(());
        };
        let reach = millis + self.rules.tolerance().max(self.rules.layout.size);
        self.set_aside(feed, |odd| odd.is_ahead != is_ahead || odd.millis > reach);
        let (event, believed_at) =
            (StoredEvent::new(record, cause), is_likely.then_some(self.time + REPLAY_WAIT));
        self.feeds.all[feed].odd.push(Outlier { event, millis, is_ahead, believed_at });
        if self.feeds.all[feed].odd.len() >= CONFIRMING_READINGS {
            self.believe(feed);
        }
        Ok(())
    }

    fn take(
        &mut self,
        feed: usize,
        (record, readings): Read,
        millis: i64,
        cause: Cause,
    ) -> Result<(), String> {
        let layout = &self.rules.layout;
        if self.panes.is_too_late(layout, millis) {
            return Err(LATE.to_owned());
        }
        self.panes.add(layout, millis, record, readings, cause);
        let feed = &mut self.feeds.all[feed];
        (feed.latest, feed.taken_at, self.feeds.last_odd) = (feed.latest.max(Some(millis)), self.time, None);
        self.advance();
        if self.feeds.went_back_at.take_if(|at| self.time - *at >= self.rules.idle).is_some() {
            self.panes.close_beyond(layout, self.panes.latest.unwrap_or(millis), self.out);
        }
        Ok(())
    }

    /// Emits the windows that every feed has passed, unless that feed has fallen silent.
    fn advance(&mut self) {
        let Rules { layout, clocks, idle, .. } = self.rules;
        if clocks.awaits_other(&self.feeds) {
            let wait = ((self.time - self.feeds.born_at) / 4).clamp(RECHECK_WAITS.0, RECHECK_WAITS.1);
            self.feeds.recheck_at.get_or_insert(self.time + wait);
            return;
        }
        let mut slowest = None;
        for feed in &self.feeds.all {
            let is_slower = slowest.is_none_or(|slowest| feed.latest < slowest);
            if is_slower && (self.feeds.all.len() == 1 || clocks.silence(feed, self.time) < *idle) {
                slowest = Some(feed.latest);
            }
        }
        if let Some(watermark) = slowest.flatten().map(|latest| latest - self.rules.lateness()) {
            self.panes.close(layout, watermark, self.out);
            self.panes.closed_until = self.panes.closed_until.max(Some(watermark));
        }
    }

    /// Follows the clock to the feed's first odd reading, and judges the others from there.
    fn believe(&mut self, feed: usize) {
        for (index, odd) in std::mem::take(&mut self.feeds.all[feed].odd).into_iter().enumerate() {
            let (record, cause) = odd.event.into_parts();
            if index == 0 && !odd.is_ahead {
                (self.panes.latest, self.panes.closed_until, self.feeds.all[feed].latest) =
                    (None, None, None);
                self.feeds.went_back_at = Some(self.time);
            }
            let judge = if index == 0 { Key::take } else { Key::offer };
            let readings = self.rules.layout.read(&record);
            if let Err(reason) =
                readings.and_then(|own| judge(self, feed, (&record, &own), odd.millis, cause))
            {
                self.reject(reason, record, cause);
            }
            self.panes.has_jumped |= index == 0;
        }
    }

    fn set_aside(&mut self, feed: usize, is_belied: impl Fn(&Outlier) -> bool) {
        if self.feeds.all[feed].odd.is_empty() {
            return;
        }
        let belied: Vec<Outlier> = self.feeds.all[feed].odd.extract_if(.., |odd| is_belied(odd)).collect();
        for Outlier { event, millis, is_ahead, .. } in belied {
            let time = jiff::Timestamp::from_millisecond(millis).unwrap_or_default();
            let ahead =
                || format!("its time, {time}, is far ahead, and the readings around it do not bear that out");
            let (record, cause) = event.into_parts();
            self.reject(if is_ahead { ahead() } else { LATE.to_owned() }, record, cause);
        }
    }

    /// Rejects a record other than the one that is being processed.
    fn reject(&mut self, reason: String, record: Record, cause: Cause) {
        let at_hand = self.out.cause;
        self.out.caused_by(cause);
        self.out.reject(reason, record);
        self.out.caused_by(at_hand);
    }

    fn review(&mut self) {
        if self.feeds.recheck_at.take_if(|at| *at <= self.time).is_some() {
            self.advance();
        }
        for feed in 0..self.feeds.all.len() {
            while self.feeds.all[feed]
                .odd
                .first()
                .and_then(|odd| odd.believed_at)
                .is_some_and(|at| at <= self.time)
            {
                self.believe(feed);
            }
        }
    }

    /// Settles a feed's odd readings, since no others will bear them out.
    fn settle(&mut self, feed: usize) {
        while let Some(first) = self.feeds.all[feed].odd.first() {
            if first.believed_at.is_some() || self.feeds.all[feed].odd.len() > 1 {
                self.believe(feed);
            } else {
                self.feeds.last_odd = first.is_ahead.then_some(first.millis);
                self.set_aside(feed, |_| true);
            }
        }
    }

    fn on_end(&mut self) {
        (0..self.feeds.all.len()).for_each(|feed| self.settle(feed));
        self.panes.close(&self.rules.layout, i64::MAX, self.out);
    }

    /// Handles a key that no event has touched for long. Returns how long to wait before looking at it again,
    /// or `None` if it can be forgotten.
    fn on_silence(&mut self) -> Option<Nanos> {
        let (Rules { layout, clocks, idle, .. }, time) = (self.rules, self.time);
        let is_silent = |feed: &Feed| clocks.silence(feed, time) >= *idle;
        for feed in 0..self.feeds.all.len() {
            if is_silent(&self.feeds.all[feed]) {
                self.settle(feed);
            }
        }
        let waits = self
            .feeds
            .all
            .iter()
            .filter(|feed| !is_silent(feed))
            .map(|feed| idle - clocks.silence(feed, time));
        if let Some(wait) = waits.min() {
            self.feeds.all.retain(|feed| !is_silent(feed));
            self.advance();
            return Some(wait.max(idle / 20));
        }
        if !self.feeds.is_idle && clocks.awaits_other(&self.feeds) {
            return Some((idle / 20).max(RECHECK_WAITS.0));
        }
        if std::mem::replace(&mut self.feeds.is_idle, true) {
            return None;
        }
        self.panes.close(layout, i64::MAX, self.out);
        self.feeds.went_back_at = None;
        // A slow sensor whose clock has jumped needs its next reading to show that.
        let millis =
            if self.feeds.last_odd.is_some() { DAY_MILLIS } else { layout.size + self.rules.lateness() };
        let memory = (millis * MILLISECOND).max(LEAST_MEMORY);
        for feed in &mut self.feeds.all {
            feed.heard_at = clocks.of(feed.sender, time).map_or(time, |live| live.vouched) + memory - idle;
        }
        Some(memory)
    }
}

impl Operator for ByTime {
    fn process(&mut self, &Input { record, time, sender }: &Input, out: &mut Out) -> Result<(), String> {
        let ByTime { rules, key, open } = self;
        write_key(&rules.layout.window.keys.fields, record, key)?;
        let millis = event_time::read(&rules.config.time, record, || open.get(key).ok()??.earliest_next())?;
        // Its window may have been emitted by a key that has been forgotten since.
        if out.cause.redriven_from().is_some()
            && rules.clocks.forgotten_until > Some(millis)
            && !open.get(key)?.is_some_and(|own| own.is_open_at(&rules.layout, millis))
        {
            return Err(LATE.to_owned());
        }
        let readings = rules.layout.read(record)?;
        // A record that is plainly late does not keep its key from being forgotten.
        let is_late = |panes: &Panes| {
            let is_near = || panes.latest.is_some_and(|latest| latest - millis <= rules.tolerance());
            panes.is_too_late(&rules.layout, millis) && (is_near() || panes.has_emitted(millis, millis + 1))
        };
        let check = |panes: &Panes| if is_late(panes) { Err(LATE.to_owned()) } else { Ok(()) };
        let (touched, made) = (open.touch_if(key, time, check), out.items.len());
        if touched.is_err() && rules.clocks.has_several_feeds(out.cause.branch) {
            out.depends_on_time();
        }
        let (panes, cause) = (touched?, out.cause);
        let (due, sender) = (panes.alarm(), xxh3_64(sender.as_bytes()));
        let (feed, is_new) = rules.with_key(panes, time, out, |own| {
            let feed = own.hear(sender, cause.branch);
            (feed, own.feeds.all[feed].latest.is_none())
        });
        panes.feeds.iter().filter(|_| is_new).for_each(|feeds| rules.clocks.learn_from(feeds));
        let outcome =
            rules.with_key(panes, time, out, |own| own.offer(feed, (record, &readings), millis, cause));
        let alarm = panes.alarm();
        open.move_alarm(key, due, alarm);
        if (out.items.len() > made || outcome.is_err()) && rules.clocks.has_several_feeds(out.cause.branch) {
            out.depends_on_time();
        }
        outcome
    }

    fn watches_each_input(&self) -> bool {
        true
    }

    fn on_clocks(&mut self, time: Nanos, clocks: &mut dyn Iterator<Item = (&str, LiveTime)>) {
        self.rules.clocks.set(time, clocks);
    }

    fn next_timer(&self) -> Option<Nanos> {
        self.open.next_timer()
    }

    fn on_timer(&mut self, time: Nanos, out: &mut Out) -> bool {
        let Some((key, due)) = self.open.next_due(time) else { return false };
        let alarm = match due {
            Due::Alarm => self.open.get_mut(&key).ok().flatten().and_then(|panes| {
                self.rules.with_key(panes, time, out, |own| own.review());
                panes.alarm()
            }),
            Due::Silence => self.open.take(&key).ok().flatten().and_then(|mut panes| {
                let wait = self.rules.with_key(&mut panes, time, out, |own| own.on_silence());
                let forgotten_until = &mut self.rules.clocks.forgotten_until;
                *forgotten_until = (*forgotten_until).max(panes.closed_until.filter(|_| wait.is_none()));
                let wait = wait?;
                let alarm = panes.alarm();
                self.open.put(&key, panes, time + wait - self.rules.idle);
                alarm
            }),
        };
        self.open.move_alarm(&key, None, alarm);
        true
    }

    fn on_end(&mut self, out: &mut Out) -> bool {
        let Some(key) = self.open.next_of_all() else { return false };
        if let Ok(Some(panes)) = self.open.get_mut(&key) {
            let due = panes.alarm();
            self.rules.with_key(panes, self.rules.clocks.read_at, out, |own| own.on_end());
            let alarm = panes.alarm();
            self.open.move_alarm(&key, due, alarm);
        }
        true
    }

    fn state(&mut self) -> Vec<u8> {
        self.open.save();
        self.rules.clocks.state()
    }

    fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        self.open.reload(true);
        self.rules.clocks.restore(state)
    }

    fn tend(&mut self) -> u64 {
        self.open.tend()
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.open.show(query, |panes| panes.describe(&self.rules.layout))
    }
}
