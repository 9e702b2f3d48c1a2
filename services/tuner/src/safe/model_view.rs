//! The model as people see it: latency over the CPU limit, and what other limits would bring.

use weir_model::pipeline::lending::DANGER;
use weir_proto::v1 as pb;

use super::{Safe, choice::condition_at, latency::Condition};
use crate::proposal::Measured;

const CURVE_POINTS: u32 = 60;
/// Nearer to full, the curve says only "very late".
const BUSIEST_SHOWN: f64 = 0.98;

impl Safe {
    /// Just after it has proposed. `model` has the busiest worker, and gets a forecast for each of `limits`.
    pub fn portray(
        &self,
        measured: &Measured,
        demands: &[f64],
        learns: bool,
        limits: &[Vec<u32>],
        model: &mut pb::TunerModel,
    ) {
        let (belief, load_forecast) =
            (self.belief(measured, learns), self.forecast.load_forecast(measured.seconds));
        let demand = model.demand_millicores.max(1.0);
        let (least, most) =
            (demand / BUSIEST_SHOWN, (3.0 * demand).max(1.5 * f64::from(model.limit_millicores)));
        let condition = |limit: f64| condition_at(measured, demands, demand / limit);
        let point = |step: u32| {
            // Closer together where it is steep.
            let limit_millicores =
                least * (most / least).powf((f64::from(step) / f64::from(CURVE_POINTS - 1)).powi(2));
            let (mean, deviation) = belief.latency_ms(&condition(limit_millicores));
            let [p95_ms, low_p95_ms, high_p95_ms] =
                [0.0, -2.0, 2.0].map(|off| (mean + off * deviation).max(0.0));
            pb::CurvePoint { limit_millicores, p95_ms, low_p95_ms, high_p95_ms }
        };
        model.curve = (0..CURVE_POINTS).map(point).collect();

        let sample = |(seen, p95_ms): (Condition, f64)| {
            let is_busier = |limit: f64| condition(limit).is_busier_than(&seen);
            let narrow = |(low, high): (f64, f64), _| {
                let middle = low.midpoint(high);
                if is_busier(middle) { (middle, high) } else { (low, middle) }
            };
            let (limit_millicores, _) = (0..24).fold((least, most), narrow);
            (!is_busier(most)).then_some(pb::CurveSample { limit_millicores, p95_ms })
        };
        model.samples = self.latency.seen().filter_map(sample).collect();

        let (chooser, price) = self.chooser(measured, demands, &load_forecast, learns);
        let late_if_short = if self.loans.are_counted_on { self.loans.chance_to_fail() } else { 1.0 };
        // The model knows nothing of the loan that comes once events have waited this long.
        let most_ms = match self.loans.are_counted_on {
            true => self.floor_ms(measured).max(DANGER * measured.pipeline.slo_p95_ms),
            false => f64::INFINITY,
        };
        let forecast = |limits: &Vec<u32>| {
            let (score, chance_short) = chooser.weigh(limits, price);
            let busy =
                || demands.iter().zip(limits).map(|(demand, limit)| demand / f64::from(*limit.max(&1)));
            let total = demands.iter().sum();
            let condition = Condition::new(busy(), measured.queueing_rate(total), total);
            let nodes = measured.pipeline.workers.iter().map(|worker| worker.node.clone());
            // The model knows only queueing for CPU in an interval that starts with no backlog.
            let clears = |((worker, demand), limit): ((&pb::TuneWorker, &f64), &u32)| {
                self.demand.debt(measured, worker)
                    <= (f64::from(*limit) - demand).max(0.0) * 0.05 * measured.seconds
            };
            let stays_late = self.cpu_probe.has_verdict()
                || (measured.late()
                    && !measured.pipeline.workers.iter().zip(demands).zip(limits).all(clears));
            pb::LimitForecast {
                used_millicores: Some(
                    demands.iter().zip(limits).map(|(demand, limit)| demand.min((*limit).into())).sum(),
                ),
                limits_millicores: nodes.zip(limits.iter().copied()).collect(),
                p95_ms: (!stays_late && busy().all(|busy| busy < 1.0))
                    .then(|| belief.latency_ms(&condition).0.max(0.0).min(most_ms)),
                chance_late: if stays_late { 1.0 } else { chance_short.clamp(0.0, 1.0) * late_if_short },
                score,
            }
        };
        model.forecasts = limits.iter().map(forecast).collect();
    }
}
