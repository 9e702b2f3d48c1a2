//! A load that changes over time.

/// Each point holds a time in seconds since the first point, and its load. The points are in order.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace(Vec<(f64, f64)>);

impl Trace {
    /// Points may come in any order. Points with the same time, as when clocks go back, are averaged.
    pub fn new(mut points: Vec<(f64, f64)>) -> Result<Trace, String> {
        if let Some((_, load)) = points.iter().find(|(_, load)| !(0.0..1e18).contains(load)) {
            return Err(format!("{load} is not a load; use numbers from 0 up"));
        }
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let start = points.first().map_or(0.0, |(at, _)| *at);
        let mean = |same: &[(f64, f64)]| {
            (same[0].0 - start, same.iter().map(|(_, load)| load).sum::<f64>() / same.len() as f64)
        };
        let trace = Trace(points.chunk_by(|a, b| a.0 == b.0).map(mean).collect());
        match trace.0.last() {
            Some((end, _)) if *end > 0.0 && end.is_finite() => Ok(trace),
            _ => Err("a trace needs rows for two different times or more".to_owned()),
        }
    }

    /// Returns the trace's length, in which the last point lasts as long as the one before it.
    pub fn seconds(&self) -> f64 {
        let [.., (before, _), (last, _)] = self.0[..] else { return 0.0 };
        2.0 * last - before
    }

    /// Returns the load at a time. The trace repeats, and ramps between points unless `steps` is set.
    pub fn at(&self, seconds: f64, steps: bool) -> f64 {
        let seconds = seconds.rem_euclid(self.seconds());
        let next = self.0.partition_point(|(at, _)| *at <= seconds).max(1);
        let (from, load) = self.0[next - 1];
        match self.0.get(next) {
            Some((to, then)) if !steps => load + (then - load) * (seconds - from) / (to - from),
            _ => load,
        }
    }
}

/// A schedule says when each row is due, under a rate that ramps between points and repeats.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(Vec<Milestone>);

#[derive(Clone, Copy, Debug, PartialEq)]
struct Milestone {
    seconds: f64,
    rate: f64,
    rows: f64,
}

impl Schedule {
    pub fn steady(rate: f64) -> Schedule {
        Schedule::through([(0.0, rate), (1.0, rate)].into_iter())
    }

    /// Plays the trace `speed` times as fast, scaled so that its highest load is `peak`.
    pub fn new(trace: &Trace, speed: f64, peak: Option<f64>) -> Result<Schedule, String> {
        let highest = trace.0.iter().map(|(_, load)| *load).fold(0.0, f64::max);
        if highest == 0.0 {
            return Err("all of its loads are 0".to_owned());
        }
        let scale = peak.map_or(1.0, |peak| peak / highest);
        let end = trace.0.last().map(|(_, load)| (trace.seconds(), *load));
        Ok(Schedule::through(trace.0.iter().copied().chain(end).map(|(at, load)| (at / speed, load * scale))))
    }

    fn through(points: impl Iterator<Item = (f64, f64)>) -> Schedule {
        let start = Milestone { seconds: 0.0, rate: 0.0, rows: 0.0 };
        let next = |last: &mut Milestone, (seconds, rate): (f64, f64)| {
            let rows = last.rows + (seconds - last.seconds) * (rate + last.rate) / 2.0;
            *last = Milestone { seconds, rate, rows };
            Some(*last)
        };
        Schedule(points.scan(start, next).collect())
    }

    /// Returns the start of the segment in which `measure` reaches `value`, the rate's rise per second there,
    /// and what is left of `value`.
    fn locate(&self, value: f64, measure: fn(&Milestone) -> f64) -> (Milestone, f64, f64) {
        let end = self.0[self.0.len() - 1];
        let laps = (value / measure(&end)).floor();
        let within = (value - laps * measure(&end)).max(0.0);
        let next = self.0.partition_point(|at| measure(at) <= within).clamp(1, self.0.len() - 1);
        let (from, to) = (self.0[next - 1], self.0[next]);
        let (seconds, rows) = (from.seconds + laps * end.seconds, from.rows + laps * end.rows);
        let slope = (to.rate - from.rate) / (to.seconds - from.seconds);
        (Milestone { seconds, rows, ..from }, slope, within - measure(&from))
    }

    pub fn seconds_until(&self, row: f64) -> f64 {
        let (from, slope, rows) = self.locate(row, |at| at.rows);
        let final_rate = (from.rate * from.rate + 2.0 * slope * rows).max(0.0).sqrt();
        from.seconds + if from.rate + final_rate > 0.0 { 2.0 * rows / (from.rate + final_rate) } else { 0.0 }
    }

    pub fn rows_within(&self, seconds: f64) -> f64 {
        let (from, slope, seconds) = self.locate(seconds, |at| at.seconds);
        from.rows + seconds * (from.rate + slope * seconds / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_follows_ramps_waits_out_silence_and_repeats() {
        let trace = Trace::new(vec![(0.0, 0.0), (20.0, 4.0), (40.0, 0.0), (60.0, 0.0)]).unwrap();
        let schedule = Schedule::new(&trace, 2.0, Some(20.0)).unwrap();
        assert_eq!([5.0, 10.0, 35.0, 45.0].map(|at| schedule.rows_within(at)), [25.0, 100.0, 200.0, 225.0]);
        assert_eq!(
            [25.0, 175.0, 200.0, 225.0].map(|row| schedule.seconds_until(row)),
            [5.0, 15.0, 40.0, 45.0]
        );
        assert_eq!(Schedule::steady(4.0).seconds_until(10.0), 2.5);
        assert!(Schedule::new(&Trace::new(vec![(0.0, 0.0), (1.0, 0.0)]).unwrap(), 1.0, None).is_err());
    }

    #[test]
    fn it_ramps_or_steps_between_sorted_points_and_repeats() {
        let trace = Trace::new(vec![(160.0, 30.0), (100.0, 10.0), (160.0, 50.0)]).unwrap();
        assert_eq!(trace.seconds(), 120.0);
        assert_eq!([0.0, 30.0, 90.0, 150.0].map(|at| trace.at(at, false)), [10.0, 25.0, 40.0, 25.0]);
        assert_eq!(trace.at(30.0, true), 10.0);
        assert!(Trace::new(vec![(5.0, 1.0)]).is_err() && Trace::new(vec![(0.0, 1.0), (1.0, -1.0)]).is_err());
    }
}
