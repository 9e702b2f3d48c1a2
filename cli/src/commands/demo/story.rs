//! Sets the demo's load and watches what the loop does about it. It asks for no move and no limit.

use std::{collections::HashSet, time::Duration};

use tokio::time::Instant;
use weir_model::units::show_number;
use weir_proto::v1 as pb;

use super::{
    figures::Sample,
    input::{Input, PIPELINE},
};
use crate::{
    commands::decisions::{actions, effect_kind, newest},
    common::{client::Client, output::Failure},
    local::LocalCluster,
};

/// The story has this many intervals, and the load surges after this many of them.
pub const INTERVALS: u32 = 40;
const CALM_INTERVALS: u32 = 18;
/// The surge ends this early, so that the pipeline is empty in time.
const CLOSING_INTERVALS: u32 = 3;
/// The operators' own work under the surge. It is above the least limit, and with the queues and
/// threads around it still fits the gateway's one core.
const SURGE_CORES: f64 = 0.2;
const HIGHEST_CALM_RATE: f64 = 4000.0;
/// A pipeline that has not moved an event for this long will not finish.
const STALL: Duration = Duration::from_secs(15);

pub struct Story<'a> {
    pub cluster: &'a LocalCluster,
    pub client: Client,
    pub say: &'a dyn Fn(&str),
    pub interval: Duration,
    pub started: Instant,
    /// By decision, and whether it is its effect that was told.
    pub told: HashSet<(u64, bool)>,
}

pub struct Ending {
    pub rows: u64,
    /// What `average` counted as its input.
    pub averaged: u64,
    /// In the cloud, after the move, and under the surge.
    pub stretches: [Vec<Sample>; 3],
    pub decisions: Vec<pb::Decision>,
}

fn totals(metrics: &pb::PipelineMetrics, operator: &str) -> pb::OperatorTotals {
    let operator = metrics.operators.iter().find(|metrics| metrics.name == operator);
    operator.and_then(|metrics| metrics.levels.clone()?.totals).unwrap_or_default()
}

impl Story<'_> {
    pub async fn tell(mut self, input: &Input, seconds_per_row: f64) -> Result<Ending, Failure> {
        let surge_rate = (SURGE_CORES / seconds_per_row).round().max(10.0);
        let calm_rate = (surge_rate / 10.0).round().min(HIGHEST_CALM_RATE);
        self.apply(input.pipeline(calm_rate, None)?).await?;
        self.narrate(&format!(
            "edge-1 reads {} events/s and sends them all to cloud-1, where the pipeline runs.",
            show_number(calm_rate)
        ));
        let calm = self.watch(CALM_INTERVALS).await?;

        let read = calm.last().map_or(0, |(_, sample)| totals(&sample.metrics, "read").events_in);
        let surge_intervals = INTERVALS - CALM_INTERVALS - CLOSING_INTERVALS;
        let rows = read + (surge_rate * (self.interval * surge_intervals).as_secs_f64()) as u64;
        self.apply(input.pipeline(surge_rate, Some(rows))?).await?;
        self.narrate(&format!("The load surges to {} events/s.", show_number(surge_rate)));
        let surge = self.watch(surge_intervals - 1).await?;
        let averaged = self.wait_until_empty().await?;

        let decisions = newest(&mut self.client, PIPELINE, pb::DecisionFilter::Actions, usize::MAX).await?.0;
        self.tell_decisions(&decisions);
        // The first sample is of the pipeline starting.
        let mut stretches = [Vec::new(), Vec::new(), surge.into_iter().map(|(_, sample)| sample).collect()];
        calm.into_iter().skip(1).for_each(|(moved, sample)| stretches[usize::from(moved)].push(sample));
        Ok(Ending { rows, averaged, stretches, decisions })
    }

    fn narrate(&self, text: &str) {
        (self.say)(&format!("{:>5.1}s  {text}", self.started.elapsed().as_secs_f64()));
    }

    async fn apply(&mut self, pipeline: pb::Pipeline) -> Result<(), Failure> {
        self.client
            .apply_pipeline(pb::ApplyPipelineRequest { pipeline: Some(pipeline), ..Default::default() })
            .await?;
        Ok(())
    }

    async fn status(&mut self) -> Result<pb::PipelineStatus, Failure> {
        Ok(self
            .client
            .get_status(pb::GetStatusRequest::default())
            .await?
            .into_inner()
            .pipelines
            .pop()
            .unwrap_or_default())
    }

    /// A sample for each interval, with whether any operator had begun to move by its end.
    async fn watch(&mut self, intervals: u32) -> Result<Vec<(bool, Sample)>, Failure> {
        let (mut samples, mut ticks) = (Vec::new(), tokio::time::interval(self.interval));
        let mut counted = (ticks.tick().await, self.cluster.emulator.wan_bytes());
        for _ in 0..intervals {
            ticks.tick().await;
            let now = (Instant::now(), self.cluster.emulator.wan_bytes());
            let (then, bytes_then) = std::mem::replace(&mut counted, now);
            let wan_bytes_per_second = (now.1 - bytes_then) as f64 / (now.0 - then).as_secs_f64();
            let status = self.status().await?;
            let mut owners = status.deployment.iter().flat_map(|deployment| deployment.operators.values());
            let moved = owners.any(|owner| owner.r#move.is_some() || owner.epoch != owner.instance);
            samples.extend(status.metrics.map(|metrics| (moved, Sample { metrics, wan_bytes_per_second })));
            let decisions = newest(&mut self.client, PIPELINE, pb::DecisionFilter::Actions, 20).await?.0;
            self.tell_decisions(&decisions);
        }
        Ok(samples)
    }

    fn tell_decisions(&mut self, decisions: &[pb::Decision]) {
        for decision in decisions
            .iter()
            .filter(|decision| matches!(decision.outcome(), pb::Outcome::Done | pb::Outcome::Failed))
        {
            if self.told.insert((decision.id, false)) {
                let lines: String =
                    actions(decision).iter().map(|action| format!("\n          {action}")).collect();
                self.narrate(&format!("Decision {}: {}.{lines}", decision.id, decision.reason));
            }
            let is_known = |effect: &&pb::Effect| {
                effect.kind() != pb::EffectKind::Pending && !decision.migrations.is_empty()
            };
            if let Some(effect) =
                decision.effect.as_ref().filter(is_known).filter(|_| self.told.insert((decision.id, true)))
            {
                let (id, dashboard) = (decision.id, self.cluster.dashboard());
                self.narrate(&format!(
                    "The effect of decision {id} ({}): {}.\n          See {dashboard}#pipeline={PIPELINE}&decision={id}",
                    effect_kind(effect),
                    effect.summary
                ));
            }
        }
    }

    /// Until the source has ended and each operator has taken all that the one before it gave. If
    /// that never comes, the check says what is missing.
    async fn wait_until_empty(&mut self) -> Result<u64, Failure> {
        let mut progress = (Instant::now(), Vec::new());
        loop {
            let status = self.status().await?;
            let metrics = status.metrics.unwrap_or_default();
            let chain =
                status.deployment.and_then(|deployment| deployment.pipeline).unwrap_or_default().operators;
            let counts: Vec<_> = chain.iter().map(|operator| totals(&metrics, &operator.name)).collect();
            let finished = metrics
                .operators
                .iter()
                .any(|operator| operator.levels.as_ref().is_some_and(|levels| levels.finished));
            let empty = finished && counts.windows(2).all(|pair| pair[0].events_out == pair[1].events_in);
            if counts != progress.1 {
                progress = (Instant::now(), counts);
            }
            if empty || progress.0.elapsed() > STALL {
                return Ok(totals(&metrics, "average").events_in);
            }
            tokio::time::sleep(self.interval / 4).await;
        }
    }
}
