//! Makes rows of the messages that the fetcher brings. Its state is only where it stands in each partition.

use std::{collections::BTreeMap, fs::File, sync::Arc};

use anyhow::Context;
use krafka::ConsumerRecord;
use prost::Message as _;
use weir_proto::v1 as pb;
use weir_record::{Record, Value, formats::message::Message};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Extras, KafkaSource, client,
    fetcher::{Fetched, Fetcher, Item, Position},
};
use crate::api::{
    Build, BuildArgs, BuiltOperator, Condition, Row, Source,
    background::Job,
    clock::Nanos,
    host::Host,
    probe::{Failure, Probe},
};

impl Build for KafkaSource {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let State { positions, separator } = State::decode(args.state).context("its state cannot be read")?;

        let (spec, context) = (args.spec, args.context);
        let group = self.group.clone().unwrap_or_else(|| format!("weir/{}/{}", spec.pipeline, spec.name));
        let fetched = Fetched::new(context.wake.clone());
        let fetcher = Fetcher::new(self.clone(), context.host.clone(), group, &positions, fetched.clone());
        let job = Job::start(async |stop| _ = stop.run_until_cancelled_owned(fetcher.run()).await)?;
        if context.is_standby {
            fetched.notice.all_is_well();
        } else {
            fetched.begin();
            fetched.notice.wait_for_first_word();
        }
        let mut source = Reader {
            config: self.clone(),
            fetched,
            job: Some(job),
            positions: BTreeMap::new(),
            reading: None,
            separator: separator.map(|separator| separator as u8),
            is_quiesced: true,
            has_jumped: false,
            cut: None,
        };
        positions.into_iter().for_each(|position| source.set(position));
        Ok(BuiltOperator::source(source))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        self.cluster.credentials(host).map(drop)
    }

    fn probe(&self, host: &Host, _: bool) -> Option<Probe> {
        let (config, host) = (self.clone(), host.clone());
        Some(Box::pin(async move {
            let asked = async {
                let admin = client::admin(&config.cluster.connect(&host, false).await?);
                for topic in &config.topics {
                    client::describe(&admin, topic).await?.ok_or_else(|| client::no_such_topic(topic))?;
                }
                Ok(())
            };
            asked.await.map_err(|failure: Failure| {
                failure.context(format!("cannot read from {}", config.cluster.shown()))
            })
        }))
    }
}

/// This is the stored form of the source.
#[derive(prost::Message)]
struct State {
    #[prost(message, repeated, tag = "1")]
    positions: Vec<Position>,
    /// This is the CSV separator, once a message has shown it.
    #[prost(uint32, optional, tag = "2")]
    separator: Option<u32>,
}

struct Reading {
    at: Nanos,
    arrived: ConsumerRecord,
    message: Message,
    extras: Option<Record>,
    rows: u64,
}

struct Reader {
    config: KafkaSource,
    fetched: Arc<Fetched>,
    job: Option<Job>,
    /// The keys are a topic, and then a partition. Topics that it no longer reads stay, since an update may be undone.
    positions: BTreeMap<String, BTreeMap<i32, Position>>,
    reading: Option<Reading>,
    separator: Option<u8>,
    is_quiesced: bool,
    /// A position has changed without a row, which alone would cause no checkpoint.
    has_jumped: bool,
    cut: Option<Vec<Position>>,
}

/// Bytes that are not UTF-8 are shown in hex, so that two keys stay two.
fn text(bytes: &[u8]) -> String {
    let in_hex = |_| format!("0x{}", String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))));
    std::str::from_utf8(bytes).map_or_else(in_hex, str::to_owned)
}

impl Extras {
    fn of(&self, message: &ConsumerRecord) -> Option<Record> {
        let key = self.key.as_ref().and(message.key.as_deref()).map(text);
        let header =
            |(name, value): &(String, Option<bytes::Bytes>)| (name.clone(), value.as_deref().map(text));
        let headers = self
            .headers
            .as_ref()
            .map(|_| serde_json::Value::from_iter(message.headers.iter().map(header)).to_string());
        let all = [
            (&self.key, key.as_deref().map_or(Value::Null, Value::Text)),
            (&self.headers, headers.as_deref().map_or(Value::Null, Value::Json)),
            (&self.topic, Value::Text(&message.topic)),
            (&self.partition, Value::Integer(message.partition.into())),
            (&self.offset, Value::Integer(message.offset)),
            (&self.time, Value::Integer(message.timestamp)),
        ];
        let mut wanted =
            all.into_iter().filter_map(|(name, value)| Some((name.as_deref()?, value))).peekable();
        wanted.peek().is_some().then(|| wanted.collect())
    }
}

impl Reader {
    fn set(&mut self, position: Position) {
        self.positions.entry(position.topic.clone()).or_default().insert(position.partition, position);
    }

    fn all_positions(&self) -> Vec<Position> {
        self.positions.values().flat_map(BTreeMap::values).cloned().collect()
    }

    fn open_next(&mut self) -> Option<Reading> {
        loop {
            let (at, arrived) = match self.fetched.take()? {
                (at, Item::Message(arrived)) => (at, arrived),
                (_, Item::Jump(position)) => {
                    self.has_jumped = true;
                    self.set(position);
                    continue;
                }
            };
            let message = match arrived.value.clone() {
                Some(value) => {
                    Message::new(value, &self.config.decoding, Some(arrived.timestamp), &mut self.separator)
                }
                // A tombstone says nothing but its key.
                None => {
                    Message::One(self.config.extras.key.as_ref().map(|_| Ok(vec![Record::from_iter([])])))
                }
            };
            return Some(Reading { at, extras: self.config.extras.of(&arrived), arrived, message, rows: 0 });
        }
    }
}

impl Source for Reader {
    fn next(&mut self, _: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        while !self.is_quiesced
            && let Some(mut reading) = self.reading.take().or_else(|| self.open_next())
        {
            let ConsumerRecord { topic, partition, offset, .. } = &reading.arrived;
            let position = self.positions.get_mut(&**topic).and_then(|own| own.get_mut(partition));
            let position = position.context("a message has come from a partition that it does not read")?;
            let before = out.len();
            let Some(row) = reading.message.next(out) else {
                (position.offset, position.rows) = (offset + 1, 0);
                continue;
            };
            reading.rows += 1;
            // The checkpoint was made in the middle of this message.
            if position.offset == *offset && reading.rows <= position.rows {
                out.truncate(before);
                self.reading = Some(reading);
                continue;
            }
            (position.offset, position.rows) = (*offset, reading.rows);
            if let Some(extras) = &reading.extras {
                let changes = Vec::from_iter(extras.fields());
                out[before..].iter_mut().for_each(|record| *record = record.with(&changes));
            }
            let row = Row {
                series: xxh3_64_with_seed(
                    &(reading.rows << 32 | *partition as u64).to_le_bytes(),
                    position.topic_id,
                ),
                number: *offset as u64,
                due: reading.at,
                bytes: reading
                    .arrived
                    .value
                    .as_ref()
                    .filter(|_| reading.rows == 1)
                    .map_or(0, |value| value.len() as u64),
                rejection: row.err().map(|mut bad| {
                    bad.context().added = reading.extras.clone();
                    bad.at(format_args!("{topic}, partition {partition}, offset {offset}"))
                }),
            };
            self.reading = Some(reading);
            return Ok(Some(row));
        }
        Ok(None)
    }

    fn next_due(&self, now: Nanos) -> Option<Nanos> {
        (!self.is_quiesced && (self.reading.is_some() || self.fetched.waiting() > 0)).then_some(now)
    }

    fn overdue_rows(&self, _: Nanos) -> u64 {
        if self.is_quiesced { 0 } else { self.fetched.waiting() + self.fetched.lag() }
    }

    fn caught_up_until(&self, _: Nanos) -> Option<Nanos> {
        let until = self.fetched.caught_up_until().filter(|_| !self.is_quiesced)?;
        Some(self.reading.as_ref().map_or(until, |reading| reading.at.min(until)))
    }

    fn probe(&self) {
        self.fetched.doubt();
    }

    fn interleaves(&self) -> bool {
        self.positions.values().map(BTreeMap::len).sum::<usize>() > 1
    }

    fn take_loss(&mut self) -> Option<(u64, String)> {
        self.fetched.notice.loss.lock().take()
    }

    fn quiesce(&mut self, quiesced: bool) {
        if std::mem::replace(&mut self.is_quiesced, quiesced) && !quiesced {
            self.fetched.begin();
        }
    }

    fn condition(&self) -> Condition {
        self.fetched.notice.condition()
    }

    fn on_cut(&mut self) -> Option<File> {
        (self.cut, self.has_jumped) = (Some(self.all_positions()), false);
        None
    }

    fn on_written(&mut self) {
        self.cut.take().into_iter().for_each(|positions| self.fetched.commit(positions));
    }

    fn awaits_checkpoint(&self) -> bool {
        self.has_jumped
    }

    fn close(&mut self) {
        self.job = None;
    }

    fn state(&self, _: Nanos) -> Vec<u8> {
        State { positions: self.all_positions(), separator: self.separator.map(u32::from) }.encode_to_vec()
    }
}
