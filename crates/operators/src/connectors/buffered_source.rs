//! The operator of a network source: it makes rows of the messages in a buffer, which are its state.

use std::{fs::File, sync::Arc, thread::JoinHandle};

use anyhow::Context;
use prost::Message as _;
use weir_model::catalog::{Decoding, TimeUnit};
use weir_record::{
    Record, Value,
    formats::{BadRow, message::Message},
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    journal::{Contents, Entry, Journal},
    source_buffer::{Arrival, SourceBuffer, Subscriptions, Waiting},
};
use crate::api::{
    Condition, OperatorContext, Row, Source,
    background::{Job, JobStatus},
    clock::{self, Nanos},
};

pub const JOURNAL_ANCHOR: &str = "it keeps what it has accepted in a journal on its node";

/// Such a decoder reads a message by what earlier ones have put into the operator's store. A message is one row.
pub trait Decoder: Send {
    /// Appends the message's records, and returns why it is rejected, in whole or in part. An error means that the
    /// store cannot be read, and that nothing has changed.
    fn decode(
        &mut self,
        _: &Arrival,
        _: &SourceBuffer,
        out: &mut Vec<Record>,
    ) -> Result<Option<BadRow>, String>;
}

/// This is the stored form of the source.
#[derive(prost::Message)]
struct State {
    #[prost(message, repeated, tag = "1")]
    arrivals: Vec<Arrival>,
    /// This many rows of the first arrival have been read.
    #[prost(uint64, tag = "2")]
    rows_of_first: u64,
    #[prost(uint64, tag = "3")]
    rows: u64,
    #[prost(message, required, tag = "4")]
    subscriptions: Subscriptions,
    #[prost(fixed64, tag = "5")]
    series: u64,
    /// These are the journal's id, and the number of its first message that this state lacks.
    #[prost(fixed64, tag = "6")]
    journal: u64,
    #[prost(uint64, tag = "7")]
    accepted: u64,
    #[prost(fixed64, repeated, tag = "8")]
    dedup_keys: Vec<u64>,
    /// An earlier checkpoint names the journal too.
    #[prost(bool, tag = "9")]
    is_known: bool,
    /// This is the CSV separator, once a message has shown it.
    #[prost(uint32, optional, tag = "10")]
    separator: Option<u32>,
}

/// This holds the message whose rows are being read.
struct Reading {
    at: Nanos,
    arrival: Arrival,
    message: Message,
    rows: u64,
}

pub struct BufferedSource {
    buffer: Arc<SourceBuffer>,
    job: Option<Job>,
    journal: Journal,
    writer: Option<JoinHandle<()>>,
    /// Until a checkpoint names the journal, nobody would find it after a crash.
    is_known: bool,
    /// The source had accepted this many messages when its state last went into a checkpoint.
    cut: Option<u64>,
    /// This is that count for the last written checkpoint. The journal goes back one more, in case of damage.
    written: u64,
    separator: Option<u8>,
    decoding: Decoding,
    decoder: Option<Box<dyn Decoder>>,
    topic_field: Option<String>,
    reading: Option<Reading>,
    series: u64,
    rows: u64,
}

impl BufferedSource {
    pub fn start(
        name: &str,
        decoding: &Decoding,
        topic_field: Option<String>,
        state: &[u8],
        context: &OperatorContext,
        job: impl FnOnce(&Arc<SourceBuffer>) -> anyhow::Result<Job>,
    ) -> anyhow::Result<BufferedSource> {
        BufferedSource::start_with(name, (decoding, None), topic_field, state, context, job)
    }

    pub fn start_with(
        name: &str,
        (decoding, decoder): (&Decoding, Option<Box<dyn Decoder>>),
        topic_field: Option<String>,
        state: &[u8],
        context: &OperatorContext,
        job: impl FnOnce(&Arc<SourceBuffer>) -> anyhow::Result<Job>,
    ) -> anyhow::Result<BufferedSource> {
        let State {
            mut arrivals,
            rows_of_first,
            rows,
            subscriptions,
            series,
            journal,
            accepted,
            dedup_keys,
            is_known,
            separator,
        } = State::decode(state).context("its state cannot be read")?;
        let mut journal =
            Journal { directory: context.host.scratch.join(format!("{name}.journal")), id: journal };
        let is_found = journal.exists();
        if !is_found {
            // The rows get a new series, since a lost disk may already have given out their numbers.
            journal.id = rand::random();
            arrivals.push(Arrival { new_series: Some(rand::random()), ..Arrival::default() });
        }
        let (mut waiting, now) = (Waiting::default(), clock::now());
        let notice = JobStatus::new(context.wake.clone());
        if !is_found && is_known {
            notice.loss(0, "its journal is gone, with any messages since its last checkpoint".to_owned());
        }
        waiting.add(Entry { arrivals, dedup_keys, goes_on: false }, now);
        let unusable = || format!("cannot use {}", journal.directory.display());
        let Contents { entries, next, lost } = journal.read(accepted).with_context(unusable)?;
        entries.into_iter().for_each(|entry| waiting.add(entry, now));
        waiting.accepted = next;
        if lost > 0 {
            notice.loss(lost, "its journal is damaged".to_owned());
        }
        let writer = journal.writer(waiting.accepted).with_context(unusable)?;
        let buffer = SourceBuffer::new(waiting, notice, subscriptions);
        let writing = buffer.clone();
        let mut source = BufferedSource {
            writer: Some(std::thread::Builder::new().spawn(move || writing.keep_writing(writer))?),
            buffer,
            job: None,
            journal,
            is_known: is_known && is_found,
            cut: None,
            written: 0,
            separator: separator.map(|separator| separator as u8),
            decoding: decoding.clone(),
            decoder,
            topic_field,
            reading: None,
            series,
            rows,
        };
        if source.decoder.is_none()
            && let Some(mut reading) = source.open_next()
        {
            reading.rows =
                (0..rows_of_first).map_while(|_| reading.message.next(&mut Vec::new())).count() as u64;
            source.reading = Some(reading);
        }
        source.job = Some(job(&source.buffer)?);
        source.buffer.notice.wait_for_first_word();
        Ok(source)
    }

    fn take_next(&mut self) -> Option<(Nanos, Arrival)> {
        let (mut at, mut arrival) = self.buffer.take()?;
        while let Some(series) = arrival.new_series {
            self.series = series;
            (at, arrival) = self.buffer.take()?;
        }
        Some((at, arrival))
    }

    fn open_next(&mut self) -> Option<Reading> {
        let (at, arrival) = self.take_next()?;
        let mut units = TimeUnit::NAMES.into_iter().map(|(_, unit)| unit);
        let named = units.find(|unit| Some(*unit as u32) == arrival.time_unit);
        let named = named.map(|unit| Decoding { time_unit: Some(unit), ..self.decoding.clone() });
        let decoding = named.as_ref().unwrap_or(&self.decoding);
        let message = match arrival.too_large {
            true => Message::One(Some(Err(too_large(&arrival)))),
            false => Message::new(
                arrival.payload.clone(),
                decoding,
                Some(arrival.unix_millis),
                &mut self.separator,
            ),
        };
        Some(Reading { at, arrival, message, rows: 0 })
    }

    /// Completes the records of a message's row with this index.
    fn row(
        &mut self,
        (at, arrival): (Nanos, &Arrival),
        index: u64,
        records: &mut [Record],
        mut bad: Option<BadRow>,
    ) -> Row {
        let Arrival { payload, topic, unix_millis, .. } = arrival;
        let extras = [
            (&self.topic_field, Value::Text(topic)),
            (&self.decoding.arrival_field, Value::Integer(*unix_millis)),
        ];
        if let Some(bad) = &mut bad {
            bad.context().added =
                Some(extras.iter().filter_map(|(name, value)| Some((name.as_deref()?, *value))).collect());
        }
        for (name, value) in extras {
            let Some(name) = name else { continue };
            records.iter_mut().for_each(|record| *record = record.with(&[(name, value)]));
        }
        let rejection = bad.map(|bad| if topic.is_empty() { bad } else { bad.at(topic) });
        let bytes = if index == 0 { payload.len() as u64 } else { 0 };
        // A message's ids do not depend on earlier messages, since damage may destroy one of those.
        let (series, number) = match arrival.number {
            Some(number) => (xxh3_64_with_seed(&index.to_le_bytes(), self.series), number),
            None => (self.series, self.rows),
        };
        self.rows += 1;
        Row { series, number, due: at, bytes, rejection }
    }

    fn decode_next(&mut self, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        let Some((at, arrival)) = self.take_next() else { return Ok(None) };
        let before = out.len();
        let decoded = match self.decoder.as_mut().filter(|_| !arrival.too_large) {
            Some(decoder) => decoder.decode(&arrival, &self.buffer, out),
            None => Ok(Some(too_large(&arrival))),
        };
        match decoded {
            Ok(bad) => Ok(Some(self.row((at, &arrival), 0, &mut out[before..], bad))),
            Err(failure) => {
                self.buffer.put_back(at, arrival);
                anyhow::bail!(failure)
            }
        }
    }
}

fn too_large(arrival: &Arrival) -> BadRow {
    BadRow::new("the message is larger than 4 MiB".to_owned(), &arrival.payload)
}

impl Source for BufferedSource {
    fn next(&mut self, _: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        if self.decoder.is_some() {
            self.reading = None;
            return self.decode_next(out);
        }
        while let Some(mut reading) = self.reading.take().or_else(|| self.open_next()) {
            let before = out.len();
            let Some(row) = reading.message.next(out) else { continue };
            let row = self.row((reading.at, &reading.arrival), reading.rows, &mut out[before..], row.err());
            reading.rows += 1;
            self.reading = Some(reading);
            return Ok(Some(row));
        }
        Ok(None)
    }

    fn next_due(&self, now: Nanos) -> Option<Nanos> {
        (self.reading.is_some() || self.overdue_rows(now) > 0).then_some(now)
    }

    fn overdue_rows(&self, _: Nanos) -> u64 {
        self.buffer.waiting.lock().arrivals.len() as u64
    }

    fn caught_up_until(&self, now: Nanos) -> Option<Nanos> {
        let until = self.buffer.caught_up_until(now)?;
        Some(self.reading.as_ref().map_or(until, |reading| reading.at.min(until)))
    }

    fn probe(&self) {
        self.buffer.doubted.notify_one();
    }

    fn take_loss(&mut self) -> Option<(u64, String)> {
        self.buffer.notice.loss.lock().take()
    }

    fn quiesce(&mut self, quiesced: bool) {
        self.buffer.set_shut(quiesced || !self.is_known);
    }

    fn is_drained(&self) -> bool {
        self.reading.is_none() && self.buffer.waiting.lock().bytes == 0
    }

    fn condition(&self) -> Condition {
        self.buffer.notice.condition()
    }

    fn on_cut(&mut self) -> Option<File> {
        self.cut = Some(self.buffer.waiting.lock().accepted);
        None
    }

    fn on_written(&mut self) {
        if let Some(accepted) = self.cut.take() {
            self.is_known = true;
            self.journal.forget_before(std::mem::replace(&mut self.written, accepted));
        }
    }

    fn awaits_checkpoint(&self) -> bool {
        !self.is_known && self.cut.is_none()
    }

    fn close(&mut self) {
        self.buffer.close();
        self.writer.take().into_iter().for_each(|writer| drop(writer.join()));
        self.job = None;
    }

    fn state(&self, _: Nanos) -> Vec<u8> {
        let waiting = self.buffer.waiting.lock();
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
            journal: self.journal.id,
            accepted: waiting.accepted,
            dedup_keys: waiting.dedup_keys.iter().copied().collect(),
            is_known: self.is_known,
            separator: self.separator.map(u32::from),
            subscriptions: self.buffer.subscriptions.lock().clone(),
        }
        .encode_to_vec()
    }
}

impl Drop for BufferedSource {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tempfile::TempDir;

    use super::*;
    use crate::{
        api::{background::runtime, host::Host},
        connectors::source_buffer::DedupKey,
    };

    fn start(directory: &TempDir, state: &[u8]) -> BufferedSource {
        let context = OperatorContext::alone(Host { scratch: directory.path().into(), ..Host::default() });
        let job = |buffer: &Arc<SourceBuffer>| (buffer.notice.all_is_well(), Job::start(async |_| {})).1;
        BufferedSource::start("in", &Decoding::default(), Some("from".into()), state, &context, job).unwrap()
    }

    fn checkpoint(source: &mut BufferedSource) -> Vec<u8> {
        source.on_cut();
        let state = source.state(0);
        source.on_written();
        source.quiesce(false);
        state
    }

    fn offer_as(source: &BufferedSource, payload: &str, dedup_key: impl Fn(&Arrival) -> DedupKey) -> bool {
        let arrival = Arrival::new(payload.as_bytes(), "t".into());
        let pending = source.buffer.offer(vec![arrival.clone()], dedup_key(&arrival)).now_or_never();
        pending.is_some_and(|mut pending| runtime().unwrap().block_on(pending.accepted()).is_ok())
    }

    fn offer(source: &BufferedSource, payload: &str) -> bool {
        offer_as(source, payload, |_| DedupKey::None)
    }

    fn ids(source: &mut BufferedSource) -> Vec<(u64, u64)> {
        std::iter::from_fn(|| source.next(0, &mut Vec::new()).unwrap())
            .map(|row| (row.series, row.number))
            .collect()
    }

    #[test]
    fn a_stop_in_the_middle_of_a_message_loses_and_repeats_no_row() {
        let directory = TempDir::new().unwrap();
        let (mut source, mut seen) = (start(&directory, &[]), Vec::new());
        checkpoint(&mut source);
        assert!(
            [r#"[{"a":1},2,{"a":3}]"#, "", "{\"a\":4}\n{\"a\":5}"]
                .iter()
                .all(|payload| offer(&source, payload))
        );
        let (mut out, mut ids) = (Vec::new(), std::collections::HashSet::new());
        while let Some(row) = source.next(0, &mut out).unwrap() {
            assert!(ids.insert((row.series, row.number)));
            seen.push(row.rejection.map_or_else(|| out.remove(0).json(), |bad| bad.text));
            source = start(&directory, &source.state(0));
        }
        let record = |a| format!(r#"{{"a":{a},"from":"t"}}"#);
        assert_eq!(seen, [record(1), "2".into(), record(3), record(4), record(5)]);
    }

    #[test]
    fn what_was_accepted_after_a_checkpoint_comes_back_under_the_same_ids() {
        let directory = TempDir::new().unwrap();
        let mut source = start(&directory, &[]);
        assert!(!offer(&source, "{}"), "no checkpoint names its journal yet");
        let state = checkpoint(&mut source);
        let large = format!("{{\"a\":\"{}\"}}", "x".repeat(600_000));
        assert!((0..5).all(|_| offer(&source, &large)));
        let before = ids(&mut source);
        let files =
            || directory.path().join("in.journal").read_dir().unwrap().map(|file| file.unwrap().path());
        let last = files().max().unwrap();
        std::fs::write(&last, [std::fs::read(&last).unwrap(), b"\x09\0\0\0torn".into()].concat()).unwrap();
        source = start(&directory, &state);
        assert_eq!((ids(&mut source), before.len()), (before.clone(), 5));
        checkpoint(&mut source);
        assert!(files().count() > 1, "the checkpoint before may still be needed");
        checkpoint(&mut source);
        assert_eq!(files().count(), 1);

        let mut elsewhere = start(&TempDir::new().unwrap(), &state);
        checkpoint(&mut elsewhere);
        assert!(offer(&elsewhere, "{}") && ids(&mut elsewhere)[0].0 != before[0].0);
    }

    #[test]
    fn a_message_whose_acknowledgement_was_lost_is_taken_once() {
        let directory = TempDir::new().unwrap();
        let mut source = start(&directory, &[]);
        let state = checkpoint(&mut source);
        let send = |source: &BufferedSource, id, is_resent| {
            assert!(offer_as(source, "{}", |arrival| DedupKey::of_packet(id, is_resent, arrival)))
        };
        let post =
            |source: &BufferedSource| assert!(offer_as(source, "{}", |_| DedupKey::of_key(Some(b"k"))));
        [7, 1, 1].into_iter().for_each(|id| send(&source, id, false));
        post(&source);
        source = start(&directory, &state);
        checkpoint(&mut source);
        assert_eq!(ids(&mut source).len(), 4);
        send(&source, 7, true);
        post(&source);
        assert_eq!(ids(&mut source).len(), 0);
        // Packet 8 never came before, and id 1 was reused, so neither counts as a duplicate.
        [8, 1].into_iter().for_each(|id| send(&source, id, true));
        assert_eq!(ids(&mut source).len(), 2);
        // In a new session, an old id belongs to a new message.
        source.buffer.forget_receipts();
        send(&source, 7, true);
        assert_eq!(ids(&mut source).len(), 1);
    }

    #[test]
    fn senders_wait_while_it_is_full_or_quiesced() {
        let directory = TempDir::new().unwrap();
        let (mut source, megabyte) =
            (start(&directory, &[]), format!("{{\"a\":\"{}\"}}", "x".repeat(1_000_000)));
        checkpoint(&mut source);
        assert_eq!((0..9).filter(|_| offer(&source, &megabyte)).count(), 5);
        let buffer = source.buffer.clone();
        let mut blocked = Box::pin(buffer.offer(vec![Arrival::default()], DedupKey::None));
        assert!((&mut blocked).now_or_never().is_none());
        source.next(0, &mut Vec::new()).unwrap();
        assert!(blocked.now_or_never().is_some());
        source.quiesce(true);
        assert!(!offer(&source, "{}") && !source.is_drained());
    }
}
