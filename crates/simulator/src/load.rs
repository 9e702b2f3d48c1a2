//! The events that sources make.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::Poisson;
use weir_model::{graph::OperatorIndex, trace::Trace};

use crate::Settings;

/// The events of one tick travel together. They are timed as if spread over it, so its length
/// adds nothing to their latency.
pub(crate) const TICK: f64 = 0.02;
/// Rates follow their traces this closely.
pub(crate) const TICKS_PER_RATE: u64 = 50;

#[derive(Clone)]
pub(crate) struct Source<'a> {
    pub operator: OperatorIndex,
    settings: &'a Settings,
    trace: Option<&'a Trace>,
    /// The rate, or what the trace's values are multiplied by.
    scale: f64,
    pub rate: f64,
    clumps: Option<Poisson<f64>>,
    random: ChaCha8Rng,
    /// Evenly spaced: the part of an event that is due. Micro-batches: what is held, and since when.
    due: f64,
    pub held: (f64, f64),
}

pub(crate) fn mean(trace: &Trace, settings: &Settings) -> f64 {
    let moments = settings.duration.ceil().min(1e6);
    let load = |moment| {
        trace.at(settings.skip + (f64::from(moment) + 0.5) * settings.duration / moments, settings.steps)
    };
    (0..moments as u32).map(load).sum::<f64>() / moments
}

impl<'a> Source<'a> {
    pub fn new(operator: OperatorIndex, name: &str, mean_rate: f64, settings: &'a Settings) -> Source<'a> {
        let trace = settings.traces.get(name).or(settings.traces.get(""));
        let mut random = ChaCha8Rng::seed_from_u64(settings.seed);
        random.set_stream(operator as u64);
        let scale = mean_rate / trace.map_or(1.0, |trace| mean(trace, settings));
        Source {
            operator,
            settings,
            trace,
            scale,
            rate: 0.0,
            clumps: None,
            random,
            due: 0.0,
            held: (0.0, 0.0),
        }
    }

    pub fn follow_trace(&mut self, now: f64) {
        let middle = self.settings.skip + now + TICKS_PER_RATE as f64 * TICK / 2.0;
        self.rate = self.scale * self.trace.map_or(1.0, |trace| trace.at(middle, self.settings.steps));
        self.clumps = Poisson::new(self.rate * TICK / f64::from(self.settings.clump)).ok();
    }

    /// How many events the next tick brings.
    pub fn tick(&mut self) -> f64 {
        if let Some(clumps) = self.clumps {
            return self.random.sample(clumps) * f64::from(self.settings.clump);
        }
        let due = self.due + self.rate * TICK;
        self.due = due.fract();
        due.trunc()
    }
}
