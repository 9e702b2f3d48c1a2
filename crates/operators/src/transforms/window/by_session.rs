//! Windows that last for as long as a key's readings follow each other closely.

use bytes::Bytes;
use prost::Message;
use weir_model::{
    catalog::{FieldUse, Settings, settings::names},
    reader::Fields,
    units::DURATION,
};
use weir_proto::v1 as pb;
use weir_record::{Record, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    panes::Layout,
    settings::{Function, WINDOW_BOUNDS, Window, window},
    summary::Summary,
    time_kind::millis,
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out,
        clock::{MILLISECOND, Nanos},
        event_time::{self, EventTime, event_time},
        state::State,
        stored_rank,
    },
    transforms::{
        keyed::{Due, Kept, Keyed, convert, write_key},
        settings::{Keys, max_keys},
    },
};

pub const KIND: Kind =
    Kind::new("session-window", "Aggregates each run of readings that has no long gap", read)
        .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "A session is a run of one key's readings in which none is more than `gap` after the one before. It ends \
        with a later reading, after that much silence, or at the end of a file that is not followed. Its record has the \
        key's fields, the aggregates, and the times of its first and last readings as `window_start` and `window_end`. \
        A reading from before the end of the last session that was emitted is rejected as late.",
    example: "{key: door, gap: 30s, aggregates: {readings: count, warmest: max(temperature)}}",
    settings: &[
        ("gap", "A longer time between two readings ends a session."),
        (
            "allowed_lateness",
            "A session stays open this much longer, for readings that come out of order. The default is 0.",
        ),
    ],
};

/// Beyond this many open sessions of one key, the first is closed.
const MOST_OPEN: usize = 64;
const LATE: &str = "it is late: its session has ended";

#[derive(Clone, Debug, PartialEq)]
struct SessionWindow {
    /// Its size is the gap.
    window: Window,
    time: EventTime,
    lateness_millis: u64,
}

fn read(fields: &Fields) -> Option<Config> {
    let keys = Keys { fields: names(fields, "key"), max: max_keys(fields), forget_after_seconds: None };
    let (gap, time) = (fields.require("gap", "30s").and_then(millis), event_time(fields));
    let lateness =
        fields.get("allowed_lateness").filter(|field| field.quantity(&DURATION).is_some_and(|s| s != 0.0));
    let (lateness_millis, window) =
        (lateness.and_then(millis).unwrap_or(0), window(fields, keys, gap, None)?);
    if window.uses(Function::Partial) {
        fields.refuse(
            "aggregates",
            "a session has no bounds that it could fall short of",
            "remove `partial`",
        );
    }
    Some(Config::of(SessionWindow { window, time, lateness_millis }))
}

impl SessionWindow {
    fn idle_seconds(&self) -> f64 {
        (self.window.size + self.lateness_millis) as f64 / 1e3
    }
}

impl Settings for SessionWindow {
    fn fields(&self) -> FieldUse {
        self.window.fields().adding(WINDOW_BOUNDS).reading("time", [&self.time.field])
    }

    fn has_state(&self) -> bool {
        true
    }

    fn uses_event_time(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.window.inputs().into_iter().map(|(name, _)| name).collect()
    }

    fn timeout_seconds(&self) -> Option<f64> {
        Some(self.idle_seconds())
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| {
            (&self.window.keys.fields, &self.time.field) == (&old.window.keys.fields, &old.time.field)
        })
    }
}

impl Build for SessionWindow {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        // A key is remembered for a while after its last session, to tell the readings that are late for that.
        let forget_after = 2.0 * self.idle_seconds() + 60.0;
        let open = Keyed::new(&args.context.store, 0, self.window.keys.max, Some(forget_after));
        Ok(BuiltOperator::operator(BySession {
            config: self.clone(),
            layout: Layout::new(&self.window, true),
            key: Vec::new(),
            forgotten: Forgotten::default(),
            open,
        }))
    }

    fn event_time(&self) -> Option<&EventTime> {
        Some(&self.time)
    }

    /// Each field keeps its summary. A new field is null in open sessions, since it saw only part of them.
    fn carry_over(&self, old: &dyn Settings, stores: [&State; 2]) -> Option<anyhow::Result<()>> {
        let (before, after) = (old.get::<Self>()?.window.inputs(), self.window.inputs());
        let rearrange = |session: &mut Session| {
            let carried = |(field, _): &(&str, bool)| match before
                .iter()
                .zip(&session.summaries)
                .find(|((old, _), _)| old == field)
            {
                Some(((_, was_numeric), summary)) => summary.clone().lacking(false, !was_numeric),
                None => Summary::default().lacking(true, true),
            };
            session.summaries = after.iter().map(carried).collect();
        };
        (before != after).then(|| {
            convert::rewrite(stores, |sessions: &mut Sessions| sessions.open.iter_mut().for_each(rearrange))
        })
    }
}

/// This is a stored format.
#[derive(Message)]
struct Sessions {
    /// This is a record that holds the key's fields.
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    /// They are sorted, and more than a gap apart.
    #[prost(message, repeated, tag = "2")]
    open: Vec<Session>,
    /// This is the end of the last session that was emitted.
    #[prost(sint64, optional, tag = "3")]
    emitted_until: Option<i64>,
    /// If no reading comes by this time on the operator's clock, the open sessions end.
    #[prost(int64, optional, tag = "4")]
    due: Option<Nanos>,
}

#[derive(Message)]
struct Session {
    #[prost(sint64, tag = "1")]
    first: i64,
    #[prost(sint64, tag = "2")]
    last: i64,
    #[prost(int64, tag = "3")]
    records: i64,
    #[prost(uint32, tag = "4")]
    priority: u32,
    #[prost(message, repeated, tag = "5")]
    summaries: Vec<Summary>,
    /// These are the id of the event that opened it.
    #[prost(fixed64, tag = "6")]
    origin: u64,
    #[prost(uint64, tag = "7")]
    offset: u64,
}

impl Kept for Sessions {
    fn alarm(&self) -> Option<Nanos> {
        self.due
    }
}

impl Session {
    fn absorb(&mut self, later: Session) {
        (self.last, self.records, self.priority) =
            (later.last, self.records + later.records, self.priority.min(later.priority));
        self.summaries.iter_mut().zip(&later.summaries).for_each(|(whole, part)| whole.merge(part));
    }

    fn result(&self, key: &[u8], layout: &Layout) -> Record {
        let bounds = (self.first, self.last);
        let of_input = |function, input| {
            self.summaries.get(input).map_or(Value::Null, |own: &Summary| own.value(function, bounds, None))
        };
        layout.result((key, bounds), of_input, |_| Value::Integer(self.records))
    }
}

impl Sessions {
    fn close(&mut self, count: usize, layout: &Layout, out: &mut Out) {
        for session in self.open.drain(..count) {
            let origin =
                xxh3_64_with_seed(&[&self.key[..], &session.first.to_le_bytes()].concat(), session.origin);
            out.push_with_id(
                (origin, session.offset),
                stored_rank(session.priority),
                session.result(&self.key, layout),
            );
            self.emitted_until = Some(session.last);
        }
    }
}

/// This is a stored format.
#[derive(Message)]
struct Forgotten {
    /// Keys that are forgotten have had sessions up to this time.
    #[prost(sint64, optional, tag = "1")]
    until: Option<i64>,
}

struct BySession {
    forgotten: Forgotten,
    config: SessionWindow,
    layout: Layout,
    key: Vec<u8>,
    open: Keyed<Sessions>,
}

impl BySession {
    fn close_all(&mut self, key: &[u8], out: &mut Out) {
        let Ok(Some(sessions)) = self.open.get_mut(key) else { return };
        sessions.close(sessions.open.len(), &self.layout, out);
        let due = sessions.due.take();
        self.open.move_alarm(key, due, None);
    }
}

impl Operator for BySession {
    fn process(&mut self, &Input { record, time, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let BySession { config, layout, key, open, forgotten } = self;
        write_key(&config.window.keys.fields, record, key)?;
        let millis = event_time::read(&config.time, record, || Some(open.get(key).ok()??.open.last()?.last))?;
        let (readings, gap, cause) = (layout.read(record)?, layout.size, out.cause);
        let is_near = |first: i64, last: i64| (first - gap..=last + gap).contains(&millis);
        let check = |sessions: &Sessions| match sessions.emitted_until {
            Some(last) if millis <= last => Err(LATE.to_owned()),
            _ => Ok(()),
        };
        // Its session may have been emitted by a key that has been forgotten since.
        let is_open = |sessions: &Sessions| sessions.open.iter().any(|own| is_near(own.first, own.last));
        if cause.redriven_from().is_some()
            && forgotten.until >= Some(millis - gap)
            && !open.get(key)?.is_some_and(is_open)
        {
            return Err(LATE.to_owned());
        }
        let sessions = open.touch_if(key, time, check)?;
        if sessions.key.is_empty() {
            sessions.key = record.only(&config.window.keys.fields).to_shared();
        }
        let index = sessions.open.partition_point(|session| session.last + gap < millis);
        if !sessions.open.get(index).is_some_and(|session| is_near(session.first, session.last)) {
            let (summaries, priority) = (vec![Summary::default(); readings.len()], cause.priority as u32);
            let (origin, offset) = (cause.origin, cause.offset);
            sessions.open.insert(
                index,
                Session { first: millis, last: millis, records: 0, priority, summaries, origin, offset },
            );
        }
        let bridged = sessions.open.get(index + 1).is_some_and(|next| is_near(next.first, next.last));
        let (next, session) = (bridged.then(|| sessions.open.remove(index + 1)), &mut sessions.open[index]);
        (session.first, session.last) = (session.first.min(millis), session.last.max(millis));
        (session.records, session.priority) =
            (session.records + 1, session.priority.min(cause.priority as u32));
        for (summary, reading) in session.summaries.iter_mut().zip(&readings) {
            reading.iter().for_each(|reading| summary.add(millis, reading));
        }
        next.into_iter().for_each(|next| session.absorb(next));

        let wait = gap + config.lateness_millis as i64;
        let ended = sessions.open.partition_point(|session| session.last + wait < millis);
        sessions.close(ended.max(sessions.open.len().saturating_sub(MOST_OPEN)), layout, out);
        // The timer waits a little longer, so that a reading which is due at the end of the gap decides.
        let due = Some(time.saturating_add((wait + wait / 10) * MILLISECOND));
        let was_due = std::mem::replace(&mut sessions.due, due);
        open.move_alarm(key, was_due, due);
        Ok(())
    }

    fn on_timer(&mut self, time: Nanos, out: &mut Out) -> bool {
        let Some((key, due)) = self.open.next_due(time) else { return false };
        self.close_all(&key, out);
        if matches!(due, Due::Silence) {
            let sessions = self.open.take(&key).ok().flatten();
            self.forgotten.until = self.forgotten.until.max(sessions.and_then(|own| own.emitted_until));
        }
        true
    }

    fn on_end(&mut self, out: &mut Out) -> bool {
        self.open.next_of_all().map(|key| self.close_all(&key, out)).is_some()
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.open.show(query, |sessions| {
            let shown = |session: &Session| serde_json::from_str(&session.result(&sessions.key, &self.layout).json()).ok();
            serde_json::json!({"open_windows": sessions.open.iter().filter_map(shown).collect::<Vec<serde_json::Value>>()})
        })
    }

    fn next_timer(&self) -> Option<Nanos> {
        self.open.next_timer()
    }

    fn state(&mut self) -> Vec<u8> {
        self.open.save();
        self.forgotten.encode_to_vec()
    }

    fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        self.open.reload(true);
        Ok(self.forgotten.merge(state)?)
    }

    fn tend(&mut self) -> u64 {
        self.open.tend()
    }
}
