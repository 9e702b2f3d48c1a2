//! Learns what repeats in a pipeline's demand, so that a peak is known before it comes.
//!
//! It keeps the last few hundred intervals, and the peaks of every five minutes for two weeks. In each of these series it
//! looks for the lag at which the series is most like itself, as the YIN pitch detector does.

/// A value is the logarithm of the demand in steps of this size, which makes it one byte.
const RESOLUTION: f64 = 0.04;
const LEAST_LOGARITHM: f64 = 2.9;
const INTERVALS_KEPT: usize = 600;
const SLOT_SECONDS: f64 = 300.0;
const DAY: usize = 288;
const WEEK: usize = 7 * DAY;
const SLOTS_KEPT: usize = 2 * WEEK + 12;
const SHORTEST_LAG: usize = 4;
/// A lag is a period if the series differs from itself by less than this share of what it does at shorter lags.
const ALIKE: f64 = 0.35;
/// A longer period has to do this much better than a shorter one, so that a multiple is not taken for the period.
const CLEARLY_BETTER: f64 = 0.6;
/// A lag is judged on the last period, and on at least this many values.
const LEAST_COMPARED: usize = 40;
/// The search is made again after this many values.
const SEARCH_GAP: u32 = 8;
/// A peak may come this many values earlier or later than it did.
const SLIP: usize = 1;

/// This and all that it holds are a stored format.
#[derive(Clone, prost::Message)]
pub(super) struct Season {
    #[prost(message, required, tag = "1")]
    intervals: Series,
    #[prost(message, required, tag = "2")]
    slots: Series,
    /// The last slot has been open for this long.
    #[prost(double, tag = "3")]
    slot_seconds: f64,
    /// The last interval ended this many seconds after the Unix epoch.
    #[prost(double, optional, tag = "4")]
    time: Option<f64>,
}

#[derive(Clone, prost::Message)]
struct Series {
    /// The oldest comes first.
    #[prost(bytes = "vec", tag = "1")]
    values: Vec<u8>,
    /// It is 0 while nothing repeats.
    #[prost(uint32, tag = "2")]
    period: u32,
    #[prost(uint32, tag = "3")]
    since_search: u32,
}

/// These are logarithms of the demand around this time one period ago.
#[derive(Clone, Copy)]
pub(super) struct Echo {
    /// This is the least just before, and the least and the most around the next interval.
    pub before: f64,
    pub least: f64,
    pub most: f64,
    pub period_seconds: f64,
}

impl Season {
    /// Fills in the time before an interval of so many `seconds` that no other has covered.
    pub fn catch_up(&mut self, end_time: Option<f64>, seconds: f64) {
        let Some((before, now)) = std::mem::replace(&mut self.time, end_time).zip(end_time) else { return };
        let gap =
            (now - before - seconds).clamp(-seconds.min(SLOT_SECONDS), SLOT_SECONDS * SLOTS_KEPT as f64);
        self.intervals.repeat((gap / seconds).round() as usize, INTERVALS_KEPT);
        self.slot_seconds += gap;
        let slots = (self.slot_seconds / SLOT_SECONDS) as usize;
        self.slot_seconds -= slots as f64 * SLOT_SECONDS;
        self.slots.repeat(slots, SLOTS_KEPT);
    }
    pub fn observe(&mut self, logarithm: f64, seconds: f64) {
        let value = ((logarithm - LEAST_LOGARITHM) / RESOLUTION).round() as u8;
        self.intervals.push(value, INTERVALS_KEPT, SHORTEST_LAG..=INTERVALS_KEPT / 2);
        match self.slots.values.last_mut() {
            Some(open) => *open = value.max(*open),
            None => self.slots.values.push(value),
        }
        self.slot_seconds += seconds.min(SLOT_SECONDS * DAY as f64);
        while self.slot_seconds >= SLOT_SECONDS {
            self.slot_seconds -= SLOT_SECONDS;
            let next = if self.slot_seconds > 0.0 { value } else { 0 };
            self.slots.push(next, SLOTS_KEPT, (SHORTEST_LAG..=DAY + 2).chain([WEEK]));
        }
    }

    /// Yields what each series foretells. `seconds` is the length of an interval.
    pub fn echoes(&self, seconds: f64) -> impl Iterator<Item = Echo> {
        // Slots are for periods that the intervals are too few to show.
        let is_long = |echo: &Echo| {
            self.intervals.period == 0 || echo.period_seconds > seconds * (INTERVALS_KEPT / 2) as f64
        };
        let slot = self.slots.echo(self.slots.values.len().saturating_sub(1), SLOT_SECONDS).filter(is_long);
        self.intervals.echo(self.intervals.values.len(), seconds).into_iter().chain(slot)
    }
}

impl Series {
    /// Adds values that were not measured, each as it was one period before.
    fn repeat(&mut self, count: usize, most: usize) {
        for _ in 0..count.min(most) {
            let then = self.values.len().checked_sub(self.period.max(1) as usize);
            self.values.extend(then.map(|index| self.values[index]));
        }
        self.values.drain(..self.values.len().saturating_sub(most));
    }
    fn push(&mut self, value: u8, most: usize, lags: impl Iterator<Item = usize>) {
        self.since_search += 1;
        if self.since_search >= SEARCH_GAP {
            (self.period, self.since_search) = (self.search(lags).unwrap_or_default() as u32, 0);
        }
        self.values.push(value);
        self.values.drain(..self.values.len().saturating_sub(most));
    }

    /// Returns the mean square of the difference from `lag` values before, over the last `count` values at most.
    fn difference(&self, lag: usize, count: usize) -> f64 {
        let pairs = self.values.iter().rev().zip(self.values.iter().rev().skip(lag)).take(count);
        let compared = pairs.len();
        f64::from(pairs.map(|(now, then)| u32::from(now.abs_diff(*then)).pow(2)).sum::<u32>())
            / compared.max(1) as f64
    }

    fn search(&self, lags: impl Iterator<Item = usize>) -> Option<usize> {
        let length = self.values.len();
        // Half a period is enough to judge by, so the third peak is foretold even if the first came late.
        let lags: Vec<usize> = lags.filter(|lag| lag + (lag / 2).max(2 * SHORTEST_LAG) <= length).collect();
        // All lags are judged on the same values, or a quiet stretch would make any short one seem a period.
        let count = lags.last()?.max(&LEAST_COMPARED).to_owned();
        let (mut sum, mut best) = (0.0, None::<(usize, f64)>);
        for (index, &lag) in lags.iter().enumerate() {
            let difference = self.difference(lag, count) + 1.0;
            sum += difference;
            let is_run = |(known, _): (usize, f64)| lag <= known + 1 + known / 8;
            let bar =
                best.map_or(f64::INFINITY, |own| own.1 * if is_run(own) { 1.0 } else { CLEARLY_BETTER });
            if difference < bar
                && difference < ALIKE * sum / (index + 1) as f64
                && self.has_peak(lag, count, difference)
            {
                best = Some((lag, difference));
            }
        }
        best.map(|(lag, _)| lag)
    }

    /// Returns whether the values that were compared vary by more than they differ, since flat ones match at any lag.
    fn has_peak(&self, lag: usize, count: usize, difference: f64) -> bool {
        let compared = &self.values[self.values.len().saturating_sub(count).max(lag)..];
        let mean = compared.iter().copied().map(f64::from).sum::<f64>() / compared.len() as f64;
        let variance = compared.iter().map(|value| (f64::from(*value) - mean).powi(2)).sum::<f64>()
            / compared.len() as f64;
        difference < 2.0 * ALIKE * variance
    }

    /// `next` is the place of the value that the next interval falls into.
    fn echo(&self, next: usize, seconds: f64) -> Option<Echo> {
        let then = next.checked_sub(self.period as usize).filter(|_| self.period > 0)?;
        let around = self.values.get(then.saturating_sub(SLIP)..=then + SLIP)?;
        let before = self.values.get(then.saturating_sub(SLIP + 1)..=then)?;
        let logarithm = |value: &u8| LEAST_LOGARITHM + RESOLUTION * f64::from(*value);
        Some(Echo {
            before: logarithm(before.iter().min()?),
            least: logarithm(around.iter().min()?),
            most: logarithm(around.iter().max()?),
            period_seconds: f64::from(self.period) * seconds,
        })
    }
}
