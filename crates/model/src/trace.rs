//! A load that changes over time.

/// Moments in seconds from the first, in order, each with its load.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace(Vec<(f64, f64)>);

impl Trace {
    /// Points may come in any order. Those of one moment, as when clocks go back, are averaged.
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

    /// The last point lasts as long as the one before it.
    pub fn seconds(&self) -> f64 {
        let [.., (before, _), (last, _)] = self.0[..] else { return 0.0 };
        2.0 * last - before
    }

    /// It starts again when it ends. Between two points it ramps, or with `steps` it holds.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ramps_or_steps_between_sorted_points_and_repeats() {
        let trace = Trace::new(vec![(160.0, 30.0), (100.0, 10.0), (160.0, 50.0)]).unwrap();
        assert_eq!(trace.seconds(), 120.0);
        assert_eq!([0.0, 30.0, 90.0, 150.0].map(|at| trace.at(at, false)), [10.0, 25.0, 40.0, 25.0]);
        assert_eq!(trace.at(30.0, true), 10.0);
        assert!(Trace::new(vec![(5.0, 1.0)]).is_err() && Trace::new(vec![(0.0, 1.0), (1.0, -1.0)]).is_err());
    }
}
