//! `simulate`.

mod plot;
mod summary;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use weir_model::{
    Problems,
    files::Document,
    pipeline::{
        priority::{self, MEDIUM, NAMES, RANKS, Scheduler},
        tuning,
    },
    suggest,
    trace::Trace,
    units::{DURATION, parse_duration},
};
use weir_proto::v1 as pb;
use weir_simulator::{Settings, Simulation, Strategy};

use crate::common::output::{Failure, Outcome, Report};

const DAY_SECONDS: f64 = 86_400.0;
const MOST_STRATEGIES: usize = 16;
const ALL_STRATEGIES: &str = "safe-bo,queueing,vrebalance,hill-climb:50,hill-climb:200,usage-percentile,autothrottle,static:400,static:4000,hindsight";

#[derive(clap::Args)]
pub struct Args {
    /// A scenario file; operators that streams join are one pipeline
    scenario: PathBuf,
    /// A CSV file of times and loads, for one source or all; it is scaled so that its mean is the source's rate
    #[arg(long, value_name = "[SOURCE=]FILE")]
    trace: Vec<String>,
    /// How long to simulate; a shorter trace repeats [default: the longest trace, up to 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// How far into the traces to start
    #[arg(long, value_name = "DURATION", value_parser = duration_or_zero)]
    skip: Option<Duration>,
    /// Hold each load until the next, in place of ramping between them
    #[arg(long)]
    steps: bool,
    /// How often the control loop decides
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "60s")]
    interval: Duration,
    /// The p95 objective of the sinks that have no `slo` or `max_latency`
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "200ms")]
    slo: Duration,
    /// The tuner's strategies to compare, with commas between them; `hindsight`; or `all`
    #[arg(long, value_name = "LIST", default_value = "safe-bo")]
    strategy: String,
    /// How many events arrive together, at random times; 0 spaces them evenly
    #[arg(long, value_name = "N", default_value_t = 1)]
    clump: u32,
    /// Multiply an operator's cost by this much, gradually, over the run
    #[arg(long, value_name = "OPERATOR=FACTOR", value_parser = named_number)]
    drift: Vec<(String, f64)>,
    /// The shares of events by priority, such as high=0.05,low=0.6; the rest is medium
    #[arg(long, value_name = "SHARES", value_parser = mix)]
    priorities: Option<[f64; RANKS]>,
    /// priority, fifo or micro-batch:SIZE
    #[arg(long, value_parser = priority::parse_scheduling, default_value = "priority")]
    scheduler: pb::Scheduling,
    /// Let the loop shed events of low priority
    #[arg(long, requires = "priorities", conflicts_with = "tuner_only")]
    shedding: bool,
    /// Agents lend no CPU between intervals
    #[arg(long)]
    no_reflex: bool,
    /// Operators stay where they start
    #[arg(long)]
    no_moves: bool,
    /// Only call `Tune`, with its required fields, and do as it says: no analyzer's rules, moves or reflex
    #[arg(long)]
    tuner_only: bool,
    /// The same seed gives the same result
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Draw load, CPU and latency over time, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Add every interval and every decision to the JSON
    #[arg(long)]
    series: bool,
}

fn duration_or_zero(text: &str) -> Result<Duration, String> {
    if DURATION.parse(text).is_ok_and(|seconds| seconds == 0.0) {
        Ok(Duration::ZERO)
    } else {
        parse_duration(text)
    }
}

fn named_number(text: &str) -> Result<(String, f64), String> {
    let (name, number) = text.rsplit_once('=').ok_or("write it as NAME=NUMBER")?;
    Ok((name.trim().to_owned(), number.trim().parse().map_err(|_| format!("`{number}` is not a number"))?))
}

fn mix(text: &str) -> Result<[f64; RANKS], String> {
    let mut shares = [0.0; RANKS];
    for part in text.split(',') {
        let (name, share) = named_number(part)?;
        shares[priority::named(&name)
            .ok_or_else(|| format!("`{name}` is not a priority; {}", suggest(&name, NAMES)))?] = share;
    }
    let rest = 1.0 - shares.iter().sum::<f64>();
    if !(rest > -1e-9 && shares.iter().all(|share| *share >= 0.0)) {
        return Err("shares are from 0 to 1, and add up to 1 at most".to_owned());
    }
    shares[MEDIUM] += if rest > 1e-9 { rest } else { 0.0 };
    Ok(shares)
}

fn strategies(list: &str) -> Result<Vec<(String, Strategy)>, Failure> {
    let strategy = |name: &str| match name.trim() {
        "hindsight" => Ok(("hindsight".to_owned(), Strategy::Hindsight)),
        name => tuning::parse(name).map(|tuning| (tuning::show(&tuning), Strategy::Tuner(tuning))),
    };
    let parsed: Result<Vec<_>, _> =
        if list == "all" { ALL_STRATEGIES } else { list }.split(',').map(strategy).collect();
    let bounded = |all: Vec<_>| {
        if all.len() > MOST_STRATEGIES { Err(format!("name {MOST_STRATEGIES} at most")) } else { Ok(all) }
    };
    parsed.and_then(bounded).map_err(|error| Failure::BadInput(format!("--strategy: {error}")))
}

impl Args {
    pub fn run(self) -> Outcome {
        let (document, strategies) = (Document::open(&self.scenario)?, strategies(&self.strategy)?);
        let refusal =
            |problems: Problems| match problems.0.iter().any(|problem| problem.path.starts_with("--")) {
                true => Failure::BadInput(problems.to_string()),
                false => document.explain(problems).into(),
            };
        let simulation = Simulation::new(document.scenario_message()?, self.settings()?).map_err(refusal)?;
        let outcomes = std::thread::scope(|scope| {
            let running: Vec<_> =
                strategies.iter().map(|(_, strategy)| scope.spawn(|| simulation.run(*strategy))).collect();
            let outcome = |thread: std::thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            running.into_iter().map(outcome).collect::<Result<Vec<_>, Problems>>()
        });
        let outcomes = outcomes.map_err(|problems| {
            Failure::BadInput(format!("the scenario's figures are too extreme to simulate: {problems}"))
        })?;
        let runs: Vec<_> = strategies.into_iter().map(|(name, _)| name).zip(outcomes).collect();
        let mut text = summary::text(&simulation.settings, &runs);
        if let Some(path) = &self.plot {
            let written = std::fs::write(path, plot::draw(&simulation.settings, &runs));
            written.map_err(|error| Failure::Failed(format!("cannot write {}: {error}", path.display())))?;
            text += &format!("\nThe plot is in {}.", path.display());
        }
        Report::done(text, summary::json(&simulation.settings, &runs, self.series))
    }

    fn settings(&self) -> Result<Settings, Failure> {
        let mut traces = BTreeMap::new();
        for given in &self.trace {
            let (source, path) =
                given.split_once('=').filter(|_| !Path::new(given).exists()).unwrap_or(("", given));
            let trace = weir_operators::connectors::file::load_trace::read(Path::new(path))
                .map_err(|error| Failure::BadInput(format!("{error:#}")))?;
            if traces.insert(source.to_owned(), trace).is_some() {
                return Err(Failure::BadInput(
                    "two traces are for the same source; write each as SOURCE=FILE".to_owned(),
                ));
            }
        }
        let scheduler =
            Scheduler::of(&pb::Pipeline { scheduling: Some(self.scheduler), ..Default::default() });
        if self.shedding && scheduler != Scheduler::Priority {
            return Err(Failure::BadInput("--shedding needs the priority scheduler".to_owned()));
        }
        if self.shedding && self.priorities.is_some_and(|shares| shares[priority::LOW] == 0.0) {
            return Err(Failure::BadInput(
                "--shedding drops `low` events, and --priorities has none".to_owned(),
            ));
        }
        if self
            .plot
            .as_ref()
            .and_then(|path| path.extension())
            .is_some_and(|ending| !ending.eq_ignore_ascii_case("svg"))
        {
            return Err(Failure::BadInput("--plot draws SVG, so its file must end in .svg".to_owned()));
        }
        let longest = traces
            .values()
            .map(Trace::seconds)
            .reduce(f64::max)
            .map_or(DAY_SECONDS, |seconds| seconds.min(DAY_SECONDS));
        Ok(Settings {
            duration: self.duration.map_or(longest, |duration| duration.as_secs_f64()),
            interval: self.interval.as_secs_f64(),
            slo: self.slo.as_secs_f64(),
            seed: self.seed,
            traces,
            skip: self.skip.unwrap_or_default().as_secs_f64(),
            steps: self.steps,
            clump: self.clump,
            drifts: self.drift.iter().cloned().collect(),
            mix: self.priorities.unwrap_or([0.0, 1.0, 0.0]),
            scheduling: self.scheduler,
            shedding: self.shedding,
            reflex: !self.no_reflex && !self.tuner_only,
            moves: !self.no_moves && !self.tuner_only,
            tuner_only: self.tuner_only,
        })
    }
}

/// Hours and minutes, with seconds where there are any.
fn clock(seconds: f64) -> String {
    let (hours, minutes, seconds) = (seconds as u64 / 3600, seconds as u64 / 60 % 60, seconds as u64 % 60);
    if seconds == 0 { format!("{hours}:{minutes:02}") } else { format!("{hours}:{minutes:02}:{seconds:02}") }
}
