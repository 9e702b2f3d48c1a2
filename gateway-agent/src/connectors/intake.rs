//! Messages that a network source has accepted, on their way to its operator. They are its state.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::Notify;
use weir_model::catalog::Decoding;

use crate::{
    background::{Job, Notice},
    clock::{self, Nanos},
    formats::{BadRow, message::Message},
    logic::{Condition, Row, Source, Surroundings},
    record::{Record, Value},
};

pub const LARGEST_MESSAGE: usize = 4 << 20;
/// Beyond this, senders wait.
const FULL_BYTES: usize = 4 << 20;
/// How long a caller waits for room before it is told to try again.
pub const ROOM_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, prost::Message)]
pub struct Arrival {
    #[prost(bytes = "bytes", tag = "1")]
    payload: Bytes,
    #[prost(string, tag = "2")]
    topic: String,
    #[prost(int64, tag = "3")]
    unix_millis: i64,
    /// Only the start of the payload is kept.
    #[prost(bool, tag = "4")]
    too_large: bool,
}

/// The topic filters that a broker remembers for a source.
#[derive(Clone, prost::Message)]
pub struct Subscriptions {
    /// The broker, and the client's id.
    #[prost(string, tag = "1")]
    pub session: String,
    #[prost(string, repeated, tag = "2")]
    pub filters: Vec<String>,
}

/// The stored form.
#[derive(prost::Message)]
struct State {
    #[prost(message, repeated, tag = "1")]
    arrivals: Vec<Arrival>,
    /// How many rows of the first of them have been read.
    #[prost(uint64, tag = "2")]
    rows_of_first: u64,
    #[prost(uint64, tag = "3")]
    rows: u64,
    #[prost(message, required, tag = "4")]
    subscriptions: Subscriptions,
    /// Drawn at random when it starts afresh, since its rows are then new ones.
    #[prost(fixed64, tag = "5")]
    series: u64,
}

pub struct Intake {
    waiting: Mutex<Waiting>,
    room: Notify,
    pub notice: Notice,
    pub subscriptions: Mutex<Subscriptions>,
}

#[derive(Default)]
struct Waiting {
    arrivals: VecDeque<(Nanos, Arrival)>,
    bytes: usize,
    shut: bool,
}

impl Arrival {
    pub fn new(payload: &[u8], topic: String) -> Arrival {
        let too_large = payload.len() > LARGEST_MESSAGE;
        // A copy, so that it does not keep a whole read buffer alive.
        let payload = Bytes::copy_from_slice(if too_large { &payload[..1024] } else { payload });
        Arrival { payload, topic, unix_millis: jiff::Timestamp::now().as_millisecond(), too_large }
    }

    fn weight(&self) -> usize {
        self.payload.len() + self.topic.len() + 128
    }
}

impl Waiting {
    fn add(&mut self, arrivals: Vec<Arrival>, at: Nanos) {
        self.bytes += arrivals.iter().map(Arrival::weight).sum::<usize>();
        self.arrivals.extend(arrivals.into_iter().map(|arrival| (at, arrival)));
    }
}

impl Intake {
    /// Takes them all, once there is room. If it is cancelled, it has taken none.
    pub async fn accept(&self, arrivals: Vec<Arrival>) {
        let at = clock::now();
        loop {
            let room = self.room.notified();
            {
                let mut waiting = self.waiting.lock();
                if !waiting.shut && waiting.bytes < FULL_BYTES {
                    let was_empty = waiting.arrivals.is_empty();
                    waiting.add(arrivals, at);
                    drop(waiting);
                    if was_empty {
                        (self.notice.wake)();
                    }
                    return;
                }
            }
            room.await;
        }
    }

    fn take(&self) -> Option<(Nanos, Arrival)> {
        let mut waiting = self.waiting.lock();
        let (at, arrival) = waiting.arrivals.pop_front()?;
        waiting.bytes -= arrival.weight();
        if (waiting.bytes..waiting.bytes + arrival.weight()).contains(&(FULL_BYTES - 1)) {
            self.room.notify_waiters();
        }
        Some((at, arrival))
    }

    fn set_shut(&self, shut: bool) {
        if std::mem::replace(&mut self.waiting.lock().shut, shut) && !shut {
            self.room.notify_waiters();
        }
    }
}

/// The message whose rows are being read.
struct Reading {
    at: Nanos,
    arrival: Arrival,
    message: Message,
    rows: u64,
}

pub struct IntakeSource {
    intake: Arc<Intake>,
    job: Option<Job>,
    decoding: Decoding,
    topic_field: Option<String>,
    reading: Option<Reading>,
    series: u64,
    rows: u64,
}

impl IntakeSource {
    pub fn start(
        decoding: &Decoding,
        topic_field: Option<String>,
        state: &[u8],
        around: &Surroundings,
        job: impl FnOnce(&Arc<Intake>) -> anyhow::Result<Job>,
    ) -> anyhow::Result<IntakeSource> {
        let State { arrivals, rows_of_first, rows, subscriptions, series } =
            State::decode(state).context("its state cannot be read")?;
        let (notice, subscriptions) = (Notice::new(around.wake.clone()), Mutex::new(subscriptions));
        let intake =
            Arc::new(Intake { waiting: Mutex::default(), room: Notify::new(), notice, subscriptions });
        intake.waiting.lock().add(arrivals, clock::now());
        let series = if state.is_empty() { rand::random() } else { series };
        let mut source = IntakeSource {
            intake,
            job: None,
            decoding: decoding.clone(),
            topic_field,
            reading: None,
            series,
            rows,
        };
        if let Some(mut reading) = source.open_next() {
            reading.rows =
                (0..rows_of_first).map_while(|_| reading.message.next(&mut Vec::new())).count() as u64;
            source.reading = Some(reading);
        }
        source.job = Some(job(&source.intake)?);
        source.intake.notice.wait_for_first_word();
        Ok(source)
    }

    fn open_next(&self) -> Option<Reading> {
        let (at, arrival) = self.intake.take()?;
        let message = if arrival.too_large {
            Message::One(Some(Err(BadRow::new(
                "the message is larger than 4 MiB".to_owned(),
                &arrival.payload,
            ))))
        } else {
            Message::new(arrival.payload.clone(), &self.decoding, Some(arrival.unix_millis))
        };
        Some(Reading { at, arrival, message, rows: 0 })
    }
}

impl Source for IntakeSource {
    fn next(&mut self, _: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        while let Some(mut reading) = self.reading.take().or_else(|| self.open_next()) {
            let before = out.len();
            let Some(row) = reading.message.next(out) else { continue };
            let Arrival { payload, topic, unix_millis, .. } = &reading.arrival;
            let extras = [
                (&self.topic_field, Value::Text(topic)),
                (&self.decoding.arrival_field, Value::Integer(*unix_millis)),
            ];
            for (name, value) in extras {
                let Some(name) = name else { continue };
                out[before..].iter_mut().for_each(|record| *record = record.with(&[(name, value)]));
            }
            let rejection = row.err().map(|bad| if topic.is_empty() { bad } else { bad.at(topic) });
            let bytes = if reading.rows == 0 { payload.len() as u64 } else { 0 };
            let row = Row { series: self.series, number: self.rows, due: reading.at, bytes, rejection };
            (self.rows, reading.rows) = (self.rows + 1, reading.rows + 1);
            self.reading = Some(reading);
            return Ok(Some(row));
        }
        Ok(None)
    }

    fn next_due(&self, now: Nanos) -> Option<Nanos> {
        (!self.is_drained()).then_some(now)
    }

    fn overdue_rows(&self, _: Nanos) -> u64 {
        self.intake.waiting.lock().arrivals.len() as u64
    }

    fn quiesce(&mut self, quiesced: bool) {
        self.intake.set_shut(quiesced);
    }

    fn is_drained(&self) -> bool {
        self.reading.is_none() && self.intake.waiting.lock().arrivals.is_empty()
    }

    fn condition(&self) -> Condition {
        self.intake.notice.condition()
    }

    fn close(&mut self) {
        self.intake.set_shut(true);
        self.job = None;
    }

    fn state(&self, _: Nanos) -> Vec<u8> {
        let waiting = self.intake.waiting.lock();
        let arrivals = self
            .reading
            .iter()
            .map(|reading| &reading.arrival)
            .chain(waiting.arrivals.iter().map(|(_, arrival)| arrival));
        State {
            arrivals: arrivals.cloned().collect(),
            rows_of_first: self.reading.as_ref().map_or(0, |reading| reading.rows),
            rows: self.rows,
            series: self.series,
            subscriptions: self.intake.subscriptions.lock().clone(),
        }
        .encode_to_vec()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn start(state: &[u8]) -> IntakeSource {
        let around = Surroundings::alone(Default::default());
        let job = |intake: &Arc<Intake>| (intake.notice.all_is_well(), Job::start(async |_| {})).1;
        IntakeSource::start(&Decoding::default(), Some("from".into()), state, &around, job).unwrap()
    }

    fn offer(source: &IntakeSource, payload: &str) -> bool {
        source.intake.accept(vec![Arrival::new(payload.as_bytes(), "t".into())]).now_or_never().is_some()
    }

    #[test]
    fn a_stop_in_the_middle_of_a_message_loses_and_repeats_no_row() {
        let (mut source, mut seen) = (start(&[]), Vec::new());
        assert!(
            offer(&source, r#"[{"a":1},2,{"a":3}]"#)
                && offer(&source, "")
                && offer(&source, "{\"a\":4}\n{\"a\":5}")
        );
        let mut out = Vec::new();
        while let Some(row) = source.next(0, &mut out).unwrap() {
            seen.push((row.number, row.rejection.map_or_else(|| out.remove(0).json(), |bad| bad.text)));
            source = start(&source.state(0));
        }
        let record = |a| format!(r#"{{"a":{a},"from":"t"}}"#);
        assert_eq!(seen, [(0, record(1)), (1, "2".into()), (2, record(3)), (3, record(4)), (4, record(5))]);
    }

    #[test]
    fn senders_wait_while_it_is_full_or_quiesced() {
        let (mut source, megabyte) = (start(&[]), format!("{{\"a\":\"{}\"}}", "x".repeat(1_000_000)));
        assert_eq!((0..9).filter(|_| offer(&source, &megabyte)).count(), 5);
        let intake = source.intake.clone();
        let mut blocked = Box::pin(intake.accept(vec![Arrival::default()]));
        assert!((&mut blocked).now_or_never().is_none());
        source.next(0, &mut Vec::new()).unwrap();
        assert!(blocked.now_or_never().is_some());
        source.quiesce(true);
        assert!(!offer(&source, "{}") && !source.is_drained());
    }
}
