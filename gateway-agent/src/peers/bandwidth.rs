//! Measures a link's bandwidth from when its bytes arrive. While more of them wait behind those in transit, they
//! arrive as fast as the link can carry them.

use std::collections::VecDeque;

use weir_operators::api::clock::{self, MILLISECOND, Nanos, SECOND};
use weir_proto::v1 as pb;

/// Traffic is followed by a gauge after this many bytes, so a quiet link has almost none.
const GAUGE_GAP_BYTES: u64 = 16 << 10;
/// An older agent answers no gauge.
const MOST_UNANSWERED: usize = 4096;
/// A sample covers this much time in which the link was full.
const SAMPLE_TIME: Nanos = 250 * MILLISECOND;
/// A stalled machine makes one sample slow, so the estimate is the second best of this many in a short time.
const SAMPLES: usize = 5;
const SAMPLES_SPAN: Nanos = 60 * SECOND;
/// A link that has carried this many times its estimate, for a second or more, has outgrown it.
const OUTGROWN: f64 = 1.3;

/// A probe is a burst of padded gauges, which doubles until the link takes long enough over it.
pub const PROBE_PIECE_BYTES: usize = 4096;
const FIRST_BURST: usize = 8;
const LARGEST_BURST: usize = 32;
/// A burst has filled the link if it takes this much longer than the two round trips that a transport's window may need.
const TELLING_TIME: Nanos = 30 * MILLISECOND;
/// Of a link that a burst has filled, delays at its ends hide no more than this factor.
const MOST_OVER_LEAST: f64 = 1.4;
/// Gaps that add up to less say nothing of a link's pace.
const LEAST_SPREAD: Nanos = 10 * MILLISECOND;
/// The probes of a link share a budget of this size, which refills in a day.
const DAILY_PROBE_BYTES: f64 = (1 << 20) as f64;
const PROBE_GAP: Nanos = 10 * SECOND;
/// A gap in a burst is a wait for the transport's window, and not the link's pace, if it is longer than this, than
/// half a round trip and than three of the usual gaps.
const LEAST_STALL: Nanos = 10 * MILLISECOND;

/// Pieces that follow a stall or the first piece this closely were delivered together with it.
const TOGETHER: Nanos = MILLISECOND / 5;

/// Returns the gaps between a burst's arrivals that show the link's pace.
fn paced_gaps(arrivals: &[Nanos], latency: Nanos) -> Vec<Nanos> {
    let mut gaps: Vec<Nanos> = arrivals.windows(2).map(|pair| (pair[1] - pair[0]).max(0)).collect();
    let usual = *gaps.clone().select_nth_unstable(gaps.len() / 2).1;
    let (longest, mut is_stalled) = (LEAST_STALL.max(latency).max(3 * usual), true);
    gaps.retain(|&gap| {
        is_stalled = gap > longest || (is_stalled && gap < TOGETHER);
        !is_stalled
    });
    gaps
}

/// A meter outlasts its link's connections, so that they share a budget.
#[derive(Default)]
pub struct Meter {
    /// This is a running total of bytes. A gauge's number is the total at which it was sent.
    sent: u64,
    gauged: u64,
    unanswered: VecDeque<(u64, Nanos)>,
    /// These are the last answer's number and arrival.
    last: Option<(u64, Nanos)>,
    full: (u64, Nanos),
    full_until: Option<Nanos>,
    samples: VecDeque<(f64, Nanos)>,
    estimate: Option<(pb::Bandwidth, Nanos)>,
    /// These are the total and the time at the start of a span over which arrivals are counted.
    span: Option<(u64, Nanos)>,
    sent_bps: (f64, Nanos),
    burst: Option<Burst>,
    /// Probes had used this much of the budget at this time.
    spent: Option<(f64, Nanos)>,
}

struct Burst {
    pieces: usize,
    sent_at: Nanos,
    /// These are of the pieces that have been answered.
    arrivals: Vec<Nanos>,
    /// The earlier bursts of its probe have shown that the link carries at least this.
    least_bps: f64,
}

/// The gauges of a probe have numbers from here on.
const FIRST_PROBE_NUMBER: u64 = 1 << 62;

impl Meter {
    pub fn on_connected(&mut self) {
        *self = Meter { estimate: self.estimate, spent: self.spent, ..Meter::default() };
    }

    /// Returns the number of a gauge to send behind these bytes, if one is due.
    pub fn on_sent(&mut self, bytes: usize, now: Nanos) -> Option<u64> {
        self.sent += bytes as u64;
        (self.sent - self.gauged >= GAUGE_GAP_BYTES && self.unanswered.len() < MOST_UNANSWERED).then(|| {
            self.gauged = self.sent;
            self.unanswered.push_back((self.sent, now));
            self.sent
        })
    }

    /// Begins a probe if the budget allows one. Returns the numbers of the padded gauges to send.
    pub fn probe(&mut self, now: Nanos) -> std::ops::Range<u64> {
        let (spent, at) = self.spent.unwrap_or((0.0, now - PROBE_GAP));
        let spent = (spent - DAILY_PROBE_BYTES * clock::seconds(now - at) / 86_400.0).max(0.0);
        let most = ((2 * LARGEST_BURST - FIRST_BURST) * PROBE_PIECE_BYTES) as f64;
        if now - at < PROBE_GAP || spent + most > DAILY_PROBE_BYTES {
            return 0..0;
        }
        self.spent = Some((spent, now));
        self.begin_burst(FIRST_BURST, now, 0.0)
    }

    fn begin_burst(&mut self, pieces: usize, sent_at: Nanos, least_bps: f64) -> std::ops::Range<u64> {
        self.spent.iter_mut().for_each(|(spent, _)| *spent += (pieces * PROBE_PIECE_BYTES) as f64);
        self.burst = Some(Burst { pieces, sent_at, arrivals: Vec::new(), least_bps });
        FIRST_PROBE_NUMBER..FIRST_PROBE_NUMBER + pieces as u64
    }

    /// Takes in a gauge's arrival, on this machine's clock. `latency` is that of the idle link. Returns the numbers
    /// of further padded gauges to send.
    pub fn on_answer(&mut self, number: u64, arrived_at: Nanos, latency: Nanos) -> std::ops::Range<u64> {
        if number >= FIRST_PROBE_NUMBER {
            return self.on_piece(number - FIRST_PROBE_NUMBER, arrived_at, latency);
        }
        let answered = std::iter::from_fn(|| self.unanswered.pop_front_if(|(own, _)| *own <= number));
        let Some((number, sent_at)) = answered.last() else { return 0..0 };
        if let Some((before, then)) =
            self.last.replace((number, arrived_at)).filter(|(_, then)| sent_at + latency <= *then)
        {
            self.full = (self.full.0 + number - before, self.full.1 + (arrived_at - then).max(0));
        }
        if self.full.1 >= SAMPLE_TIME {
            let (bytes, nanos) = std::mem::take(&mut self.full);
            self.add_sample(8.0 * bytes as f64 / clock::seconds(nanos), arrived_at);
        }
        if arrived_at - sent_at > latency + SAMPLE_TIME / 10 {
            self.full_until = Some(arrived_at + SECOND);
        }
        let (before, since) = *self.span.get_or_insert((number, arrived_at));
        if arrived_at - since >= SECOND {
            let bps = 8.0 * (number - before) as f64 / clock::seconds(arrived_at - since);
            (self.span, self.sent_bps) = (Some((number, arrived_at)), (bps, arrived_at));
            self.estimate.take_if(|(own, _)| !own.at_least && bps > OUTGROWN * own.bps);
        }
        0..0
    }

    fn add_sample(&mut self, bps: f64, now: Nanos) {
        self.samples.push_front((bps, now));
        self.samples.truncate(SAMPLES);
        self.samples.retain(|(_, at)| now - at <= SAMPLES_SPAN);
        let mut rates: Vec<f64> = self.samples.iter().map(|(bps, _)| *bps).collect();
        rates.sort_by(|a, b| b.total_cmp(a));
        if rates.len() == SAMPLES {
            self.estimate = Some((pb::Bandwidth { bps: rates[1], ..Default::default() }, now));
        }
    }

    fn on_piece(&mut self, index: u64, arrived_at: Nanos, latency: Nanos) -> std::ops::Range<u64> {
        let Some(burst) = self.burst.as_mut().filter(|own| own.arrivals.len() as u64 == index) else {
            return 0..0;
        };
        burst.arrivals.push(arrived_at);
        let Some(burst) = self.burst.take_if(|own| own.arrivals.len() == own.pieces) else { return 0..0 };
        let bits = |pieces: usize| (8 * pieces * PROBE_PIECE_BYTES) as f64;
        // Stalls and pieces that are delivered together can only lower this, so the best burst counts.
        let taken = clock::seconds((arrived_at - burst.sent_at - latency).max(MILLISECOND));
        let least_bps = burst.least_bps.max(bits(burst.pieces) / taken);
        let is_full = burst.pieces > FIRST_BURST
            && bits(burst.pieces) / least_bps > clock::seconds(4 * latency + TELLING_TIME);
        if !is_full && burst.pieces < LARGEST_BURST {
            return self.begin_burst(2 * burst.pieces, arrived_at + latency, least_bps);
        }
        let gaps = paced_gaps(&burst.arrivals, latency);
        let spread: Nanos = gaps.iter().sum();
        let paced = (spread >= LEAST_SPREAD).then(|| bits(gaps.len()) / clock::seconds(spread));
        let most_bps = if is_full { MOST_OVER_LEAST * least_bps } else { f64::INFINITY };
        let bps = least_bps.max(paced.unwrap_or_default()).min(most_bps);
        let at_least = !is_full && paced.is_none();
        self.estimate = Some((pb::Bandwidth { bps, at_least, age_seconds: 0.0 }, arrived_at));
        0..0
    }

    /// Returns whether what is sent now waits behind earlier bytes.
    pub fn is_queued(&self, now: Nanos) -> bool {
        self.full_until.is_some_and(|until| now < until)
    }

    pub fn bandwidth(&self, now: Nanos) -> Option<pb::Bandwidth> {
        self.estimate.map(|(own, at)| pb::Bandwidth { age_seconds: clock::seconds((now - at).max(0)), ..own })
    }

    pub fn sent_bps(&self, now: Nanos) -> f64 {
        let (bps, at) = self.sent_bps;
        if now - at < 10 * SECOND { bps } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LATENCY: Nanos = 20 * MILLISECOND;

    /// A link whose sender waits while half a second of bytes is on its way.
    #[derive(Default)]
    struct Link {
        meter: Meter,
        now: Nanos,
        free_at: Nanos,
        /// The receiver reads nothing in this time.
        stall: std::ops::Range<Nanos>,
        /// It reads only at multiples of this.
        read_every: Nanos,
    }

    impl Link {
        fn carry(&mut self, bytes: usize, bps: f64) -> Nanos {
            self.free_at = self.free_at.max(self.now) + clock::nanos(8.0 * bytes as f64 / bps);
            let arrival =
                ((self.free_at + LATENCY) as u64).next_multiple_of(self.read_every.max(1) as u64) as Nanos;
            if self.stall.contains(&arrival) { self.stall.end } else { arrival }
        }

        fn run(&mut self, seconds: i64, offered_bps: f64, bps: f64) -> Option<f64> {
            let end = self.now + seconds * SECOND;
            while self.now < end {
                let arrival = self.carry(1000, bps);
                self.meter
                    .on_sent(1000, self.now)
                    .map(|number| self.meter.on_answer(number, arrival, LATENCY));
                self.now = (self.now + clock::nanos(8000.0 / offered_bps)).max(self.free_at - SECOND / 2);
            }
            self.meter.bandwidth(self.now).map(|own| (own.bps / 1e5).round() / 10.0)
        }

        fn probe(&mut self, bps: f64) -> usize {
            let (mut waiting, mut bytes) = (VecDeque::from_iter(self.meter.probe(self.now)), 0);
            while let Some(number) = waiting.pop_front() {
                let arrival = self.carry(PROBE_PIECE_BYTES, bps);
                if waiting.is_empty() {
                    self.now = arrival + LATENCY;
                }
                waiting.extend(self.meter.on_answer(number, arrival, LATENCY));
                bytes += PROBE_PIECE_BYTES;
            }
            bytes
        }
    }

    #[test]
    fn traffic_measures_a_link_only_while_it_fills_it() {
        let mut link = Link::default();
        assert_eq!(link.run(20, 8e6, 100e6), None);
        assert_eq!(link.run(3, 8e6, 4e6), Some(4.0));
        assert!(link.meter.is_queued(link.now));
        assert_eq!(link.run(20, 1e6, 4e6), Some(4.0));
        assert_eq!(link.run(3, 8e6, 2e6), Some(2.0));
        assert_eq!(link.run(5, 8e6, 100e6), None);
    }

    #[test]
    fn a_receiver_that_stalls_for_50_ms_does_not_make_a_link_seem_much_faster() {
        for (start, megabits) in
            (0..200).step_by(5).flat_map(|millis| [4.0, 20.0].map(|own| (millis * MILLISECOND, own)))
        {
            let mut link = Link { stall: start..start + 50 * MILLISECOND, ..Link::default() };
            link.probe(1e6 * megabits);
            let found = link.meter.bandwidth(link.now).unwrap();
            assert!(
                found.at_least || (0.8..1.5).contains(&(found.bps / 1e6 / megabits)),
                "{found:?} after a stall at {start}"
            );
            assert!(!found.at_least || megabits > 4.0);
        }
    }

    #[test]
    fn pieces_that_are_delivered_together_do_not_make_a_slow_link_seem_fast() {
        for millis in [15, 30, 65] {
            let mut link = Link { read_every: millis * MILLISECOND, ..Link::default() };
            link.probe(4e6);
            let found = link.meter.bandwidth(link.now).unwrap();
            assert!(
                !found.at_least && (2.7e6..4.5e6).contains(&found.bps),
                "{found:?} in steps of {millis} ms"
            );
        }
    }

    #[test]
    fn a_probe_sends_no_more_than_the_link_needs_and_the_budget_allows() {
        let mut link = Link::default();
        assert_eq!((link.probe(4e6), link.run(0, 1.0, 1.0)), (96 << 10, Some(4.0)));
        assert_eq!(link.probe(4e6), 0);
        link.now += 60 * SECOND;
        assert_eq!(link.probe(1e9), 224 << 10);
        assert!(link.meter.bandwidth(link.now).unwrap().at_least);
        let hour: usize = (0..60).map(|_| (link.now += 60 * SECOND, link.probe(1e9)).1).sum();
        assert_eq!(hour, 3 * (224 << 10));
    }
}
