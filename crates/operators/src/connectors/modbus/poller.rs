//! Polls each line by itself, and makes one record of each device's registers.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_modbus::ExceptionCode;
use weir_model::catalog::Decoding;
use weir_proto::v1 as pb;
use weir_record::Value;

use super::{
    Device, ModbusSource, Register, Wire,
    line::Line,
    registers::{self, Request},
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator,
        background::Job,
        clock,
        host::Host,
        probe::{Failure, Probe},
    },
    connectors::{
        buffered_source::BufferedSource,
        source_buffer::{Arrival, DedupKey, SourceBuffer},
    },
};

/// On a shared line, a device that is away gets only the time that the others leave, and its whole timeout this often.
const FULL_TRY_INTERVAL: Duration = Duration::from_secs(60);
const PROBE_WAIT: Duration = Duration::from_secs(4);
const MOST_FAULTS_SHOWN: usize = 3;

impl Build for ModbusSource {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let (config, host) = (self.clone(), args.context.host.clone());
        let job = |buffer: &Arc<SourceBuffer>| {
            buffer.hear(clock::Nanos::MIN);
            let outcomes = Mutex::new(vec![None; config.devices.len()]);
            let poller = Poller { config, host, buffer: buffer.clone(), outcomes };
            Job::start(async move |stop| _ = stop.run_until_cancelled(poller.run()).await)
        };
        Ok(BuiltOperator::source(BufferedSource::start(
            &args.spec.name,
            &Decoding::default(),
            None,
            args.state,
            args.context,
            job,
        )?))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        self.devices.iter().try_for_each(|device| match &device.wire {
            Wire::Serial { path, .. } => host.paths.resolve(path).map(drop),
            _ => Ok(()),
        })
    }

    /// A shared line is left alone, since the running revision may be using it.
    fn probe(&self, host: &Host, _: bool) -> Option<Probe> {
        let (config, host) = (self.clone(), Arc::new(host.clone()));
        Some(Box::pin(async move {
            let ask = async |device: &Device| {
                let (mut line, mut polled) =
                    (Line::new(&device.wire, &host), Polled::new(device, config.max_gap));
                let (_, outcome) =
                    tokio::time::timeout(PROBE_WAIT, polled.read(&mut line, PROBE_WAIT)).await.ok()?;
                outcome.fault.filter(|_| outcome.is_lasting)
            };
            let devices = config.devices.iter().filter(|device| matches!(device.wire, Wire::Tcp(..)));
            let faults = join_all(Vec::from_iter(devices.map(ask))).await;
            faults.into_iter().flatten().next().map_or(Ok(()), |fault| Err(Failure::Refused(anyhow!(fault))))
        }))
    }
}

#[derive(Clone, Default, PartialEq)]
struct Outcome {
    is_away: bool,
    fault: Option<String>,
    /// The device does not have a register.
    is_lasting: bool,
}

struct Polled<'a> {
    device: &'a Device,
    requests: Vec<Request>,
    /// It has been away since it last had its whole timeout, at this time.
    away_since: Option<Instant>,
}

fn refusal(device: &str, register: &Register, code: ExceptionCode) -> String {
    let Register { name, address, .. } = register;
    let hint = match address {
        30_001..=49_999 if code == ExceptionCode::IllegalDataAddress => {
            "; addresses count from 0, so a manual's 40001 is 0"
        }
        _ => "",
    };
    format!("`{device}` refuses `{name}` at address {address}: {code}{hint}")
}

impl<'a> Polled<'a> {
    fn new(device: &'a Device, max_gap: u16) -> Polled<'a> {
        Polled { device, requests: registers::join(&device.registers, max_gap), away_since: None }
    }

    /// Returns the words of each register that could be read.
    async fn read(&mut self, line: &mut Line, wait: Duration) -> (Vec<Option<Vec<u16>>>, Outcome) {
        let Device { name, unit, registers: map, .. } = self.device;
        let (mut values, mut outcome, mut next) = (vec![None; map.len()], Outcome::default(), 0);
        while let Some(request) = self.requests.get(next) {
            use ExceptionCode::{IllegalDataAddress, IllegalDataValue, IllegalFunction};
            match (line.ask(*unit, request, wait).await, &request.registers[..]) {
                (Ok(Ok(words)), members) => members.iter().for_each(|index| {
                    let own = words.iter().skip((map[*index].address - request.address).into());
                    values[*index] = Some(own.take(map[*index].words.into()).copied().collect());
                }),
                // Some devices refuse a request that spans two of their blocks, and one wrong address must cost no other.
                (Ok(Err(IllegalDataAddress | IllegalDataValue)), members @ [_, _, ..]) => {
                    let singles = Vec::from_iter(members.iter().map(|index| Request::of_one(map, *index)));
                    self.requests.splice(next..=next, singles);
                    continue;
                }
                (Ok(Err(code)), members) => {
                    outcome.fault = members.first().map(|index| refusal(name, &map[*index], code));
                    outcome.is_lasting = matches!(code, IllegalDataAddress | IllegalFunction);
                }
                (Err(error), _) => {
                    let fault = Some(format!("cannot read `{name}`: {error:#}"));
                    return (values, Outcome { is_away: true, fault, is_lasting: false });
                }
            }
            next += 1;
        }
        (values, outcome)
    }

    /// A register that could not be read is null.
    fn arrival(&self, values: &[Option<Vec<u16>>], unix_millis: i64) -> Arrival {
        let mut text = b"{\"device\":".to_vec();
        Value::Text(&self.device.name).write_json(&mut text);
        text.extend(format!(",\"timestamp\":{unix_millis}").bytes());
        for (register, words) in self.device.registers.iter().zip(values) {
            text.push(b',');
            Value::Text(&register.name).write_json(&mut text);
            text.push(b':');
            match words {
                Some(words) => register.write(words, &mut text),
                None => Value::Null.write_json(&mut text),
            }
        }
        text.push(b'}');
        Arrival::new(&text, String::new())
    }
}

struct Poller {
    config: ModbusSource,
    host: Arc<Host>,
    buffer: Arc<SourceBuffer>,
    /// This has each device's last outcome.
    outcomes: Mutex<Vec<Option<Outcome>>>,
}

impl Poller {
    async fn run(&self) {
        let (devices, mut lines) = (&self.config.devices, Vec::<Vec<usize>>::new());
        for (index, device) in devices.iter().enumerate() {
            match lines.iter_mut().find(|line| devices[line[0]].wire.is_shared_with(&device.wire)) {
                Some(line) => line.push(index),
                None => lines.push(vec![index]),
            }
        }
        let polling = join_all(Vec::from_iter(lines.iter().map(|members| self.poll_line(members))));
        futures_util::future::join(polling, self.keep_hearing()).await;
    }

    /// Timers downstream wait only while no device answers, so that one which is away holds up no other.
    async fn keep_hearing(&self) {
        loop {
            self.buffer.doubted.notified().await;
            let is_heard = self.outcomes.lock().iter().flatten().any(|outcome| !outcome.is_away);
            self.buffer.hear(if is_heard { clock::now() } else { clock::Nanos::MIN });
        }
    }

    async fn poll_line(&self, members: &[usize]) {
        let ModbusSource { devices, interval_seconds, timeout_seconds, max_gap } = &self.config;
        let [interval, timeout] = [*interval_seconds, *timeout_seconds].map(Duration::from_secs_f64);
        let mut line = Line::new(&devices[members[0]].wire, &self.host);
        let mut all =
            Vec::from_iter(members.iter().map(|index| (*index, Polled::new(&devices[*index], *max_gap))));
        let mut ticks = tokio::time::interval(interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            let next_tick = ticks.tick().await + interval;
            all.sort_by_key(|(index, polled)| (polled.away_since, *index));
            let (mut away, has_others) = (
                all.iter().filter(|(_, own)| own.away_since.is_some()).count(),
                all[0].1.away_since.is_none(),
            );
            let mut pending = Vec::new();
            for (index, polled) in &mut all {
                let is_rationed =
                    has_others && polled.away_since.is_some_and(|since| since.elapsed() < FULL_TRY_INTERVAL);
                // A share of the time is left over, so that a late answer is gone before the next round.
                let share = next_tick.saturating_duration_since(Instant::now()) / (away as u32 + 1);
                away -= usize::from(polled.away_since.is_some());
                let at = jiff::Timestamp::now().as_millisecond();
                let (values, outcome) =
                    polled.read(&mut line, if is_rationed { timeout.min(share) } else { timeout }).await;
                polled.away_since = polled
                    .away_since
                    .filter(|_| is_rationed)
                    .or(Some(Instant::now()))
                    .filter(|_| outcome.is_away);
                if self.note(*index, outcome) {
                    self.tell();
                }
                pending.push(self.buffer.offer(vec![polled.arrival(&values, at)], DedupKey::None).await);
            }
            for mut offer in pending {
                offer.accepted().await.unwrap_or_else(|why| {
                    self.buffer.notice.loss(1, format!("a reading is dropped, since {why}"))
                });
            }
        }
    }

    /// Returns whether the outcome differs from the device's last.
    fn note(&self, device: usize, outcome: Outcome) -> bool {
        self.outcomes.lock()[device].replace(outcome.clone()) != Some(outcome)
    }

    fn tell(&self) {
        let outcomes = self.outcomes.lock();
        let faults = Vec::from_iter(outcomes.iter().flatten().filter_map(|outcome| outcome.fault.as_deref()));
        let more =
            faults.len().checked_sub(MOST_FAULTS_SHOWN + 1).map(|more| format!("and {} more", more + 1));
        let shown = Vec::from_iter(faults.into_iter().take(MOST_FAULTS_SHOWN).chain(more.as_deref()));
        self.buffer.notice.trouble(shown.join("; "));
    }
}
