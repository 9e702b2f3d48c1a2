//! The distribution of the next interval's CPU demand.
//!
//! Several smoothers compete to give its centre, and several more its spread. Its tail is that of
//! the rises that really came, each measured in the spread of its own time.

use super::season::{Echo, Season};

/// Keeps the noise of a worker that is all but idle from counting as large rises.
const OFFSET_MILLICORES: f64 = 20.0;
/// The share of an error that goes into the level, and into the trend.
const SMOOTHERS: [(f64, f64); 9] = [
    (0.02, 0.0),
    (0.1, 0.0),
    (0.1, 0.003),
    (0.3, 0.0),
    (0.3, 0.03),
    (0.6, 0.06),
    (1.0, 0.0),
    (1.0, 0.3),
    (1.0, 1.0),
];
/// The share of an error that goes into each estimate of the spread.
const SPREAD_RATES: [f64; 3] = [0.01, 0.06, 0.25];
/// How fast the record of each competitor fades.
const RECORD_RATE: f64 = 0.02;
const HANDICAP: f64 = 0.015;
const FIRST_SPREAD: f64 = 0.04;
const LEAST_SPREAD: f64 = 0.002;
/// In spreads. An error beyond it is a new level, not noise.
const JUMP: f64 = 4.5;
/// The most that a trend adds or takes in one interval.
const STEEPEST: f64 = 0.4;
const RISES_KEPT: usize = 720;
/// A heavy tail stands in for rises that have not been seen yet, and weighs as much as this many.
const UNSEEN_RISES: f64 = 30.0;
/// In spreads: how far each remembered rise is smeared.
const SMEAR: f64 = 0.8;
/// A change that came one period ago is expected again if it was larger than this, and than so many spreads.
const LEAST_ECHO: (f64, f64) = (0.15, 5.0);

#[derive(Clone, prost::Message)]
pub(super) struct Forecast {
    #[prost(uint64, tag = "1")]
    pub intervals: u64,
    #[prost(message, repeated, tag = "2")]
    smoothers: Vec<Smoother>,
    #[prost(message, repeated, tag = "3")]
    spreads: Vec<Spread>,
    /// Errors over the spread that was forecast with them, oldest first.
    #[prost(float, repeated, tag = "4")]
    rises: Vec<f32>,
    /// The size of recent errors, with no prior in it.
    #[prost(double, tag = "5")]
    pub unrest: f64,
    #[prost(message, required, tag = "6")]
    season: Season,
}

/// Levels, trends, errors and spreads are all in logarithms.
#[derive(Clone, prost::Message)]
struct Smoother {
    #[prost(double, tag = "1")]
    level: f64,
    #[prost(double, tag = "2")]
    trend: f64,
    #[prost(double, tag = "3")]
    loss: f64,
}

#[derive(Clone, prost::Message)]
struct Spread {
    /// The mean size of an error.
    #[prost(double, tag = "1")]
    size: f64,
    #[prost(double, tag = "2")]
    loss: f64,
}

pub(super) struct LoadForecast {
    centre: f64,
    spread: f64,
    /// Highest first.
    rises: Vec<f64>,
}

fn fade(mean: &mut f64, value: f64, rate: f64) {
    *mean += rate * (value - *mean);
}

/// Competitors are listed steadiest first, and a livelier one has to be clearly better.
fn leader<T>(competitors: &[T], loss: impl Fn(&T) -> f64) -> Option<&T> {
    let handicapped =
        competitors.iter().enumerate().map(|(place, one)| (loss(one) + HANDICAP * place as f64, one));
    handicapped.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, one)| one)
}

impl Forecast {
    fn centre(&self) -> f64 {
        let best = leader(&self.smoothers, |smoother| smoother.loss.ln());
        best.map_or(0.0, |best| best.level + best.trend)
    }

    fn spread(&self) -> f64 {
        leader(&self.spreads, |spread| spread.loss / 3.0).map_or(FIRST_SPREAD, |best| best.size)
    }

    /// Yields the echoes of the changes that came around this time one period ago.
    fn echoes(&self, seconds: f64) -> impl Iterator<Item = Echo> {
        let least = LEAST_ECHO.0.max(LEAST_ECHO.1 * self.spread());
        self.season.echoes(seconds).filter(move |echo| echo.most - echo.before.min(echo.least) > least)
    }

    /// Returns the echo of a rise that is due.
    fn peak(&self, seconds: f64) -> Option<Echo> {
        let is_rise = |echo: &Echo| echo.most - echo.before > LEAST_ECHO.0 && echo.most > self.centre();
        self.echoes(seconds).filter(is_rise).max_by(|a, b| a.most.total_cmp(&b.most))
    }

    /// Returns the demand of a peak that is due, and the seconds after which it repeats.
    pub fn coming_peak(&self, seconds: f64) -> Option<(f64, f64)> {
        self.peak(seconds).map(|echo| (echo.most.exp() - OFFSET_MILLICORES, echo.period_seconds))
    }

    pub fn observe(&mut self, millicores: f64, seconds: f64, end_time: Option<f64>) {
        self.season.catch_up(end_time, seconds);
        let value = (millicores + OFFSET_MILLICORES).ln();
        let (centre, peak) = (self.centre(), self.peak(seconds));
        // What was foretold is no surprise, and must not widen the spread between the peaks.
        let least = self.echoes(seconds).map(|echo| echo.least).fold(centre, f64::min);
        let most = peak.map_or(centre, |echo| echo.most);
        self.season.observe(value, seconds);
        self.intervals += 1;
        if self.smoothers.is_empty() {
            self.smoothers = vec![Smoother { level: value, ..Smoother::default() }; SMOOTHERS.len()];
            self.spreads = vec![Spread { size: FIRST_SPREAD, loss: 0.0 }; SPREAD_RATES.len()];
            return;
        }
        let (error, spread) = (value - value.max(least).min(most), self.spread());
        let is_foretold = least < most && error == 0.0;
        self.rises.extend((!is_foretold).then_some((error / spread) as f32));
        self.rises.drain(..self.rises.len().saturating_sub(RISES_KEPT));
        self.unrest = error.abs().max(0.98 * self.unrest);
        // At first, everything is a plain mean.
        let young = 1.0 / self.intervals as f64;
        for (estimate, rate) in self.spreads.iter_mut().zip(SPREAD_RATES).filter(|_| !is_foretold) {
            // Under a t distribution, so that one jump does not decide.
            let surprise = estimate.size.ln() + 2.5 * (error / estimate.size / 2.0).powi(2).ln_1p();
            fade(&mut estimate.loss, surprise, RECORD_RATE.max(young));
            let size = error.abs().min(JUMP * estimate.size);
            fade(&mut estimate.size, size, rate.max(young));
            estimate.size = estimate.size.max(LEAST_SPREAD);
        }
        for (smoother, (to_level, to_trend)) in self.smoothers.iter_mut().zip(SMOOTHERS) {
            let own_error = value - smoother.level - smoother.trend;
            fade(&mut smoother.loss, own_error.abs().min(1.0), RECORD_RATE.max(young));
            let jumped = to_level < 1.0 && own_error.abs() > JUMP * spread;
            smoother.level += smoother.trend + own_error * if jumped { 1.0 } else { to_level.max(young) };
            smoother.trend =
                if jumped { 0.0 } else { (smoother.trend + to_trend * own_error).clamp(-STEEPEST, STEEPEST) };
        }
    }

    pub fn load_forecast(&self, seconds: f64) -> LoadForecast {
        let mut rises: Vec<f64> = self.rises.iter().copied().map(f64::from).collect();
        rises.sort_unstable_by(|a, b| b.total_cmp(a));
        LoadForecast {
            centre: self.peak(seconds).map_or(self.centre(), |echo| echo.most),
            spread: self.spread(),
            rises,
        }
    }
}

impl LoadForecast {
    pub fn millicores(&self) -> f64 {
        (self.centre.exp() - OFFSET_MILLICORES).max(0.0)
    }

    pub fn chance_above(&self, millicores: f64) -> f64 {
        let rise = ((millicores + OFFSET_MILLICORES).ln() - self.centre) / self.spread;
        let beyond = self.rises.partition_point(|seen| *seen >= rise + SMEAR);
        let near = self.rises[beyond..].iter().take_while(|seen| **seen > rise - SMEAR);
        let seen = beyond as f64 + near.map(|seen| 0.5 + (seen - rise) / (2.0 * SMEAR)).sum::<f64>();
        // Student's t with four degrees of freedom, whose mean size is 1.
        let bounded = rise / (4.0 + rise * rise).sqrt();
        let unseen = 0.5 - 0.25 * bounded * (3.0 - bounded * bounded);
        (seen + UNSEEN_RISES * unseen) / (self.rises.len() as f64 + UNSEEN_RISES)
    }
}
