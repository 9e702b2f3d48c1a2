//! Raises an alarm for a key that has fallen silent. Silence is measured on the live clock of the input that last
//! brought the key, so neither its outage counts, nor does that of another input hold the alarm up.

use prost::Message;
use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{duration, names, optional_text},
    },
    reader::Fields,
};
use weir_proto::v1 as pb;
use weir_record::Record;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    alarm::{FIELDS, name_or_own, notice},
    keyed::{Kept, Keyed, state_is_in, write_key},
    settings::max_keys,
    timeline::millis,
    window::feed::Clocks,
};
use crate::api::{
    Build, BuildArgs, BuiltOperator, Config, Input, Kind, LiveTime, Manual, Operator, Out, StoredEvent,
    clock::{self, Nanos},
    event_time::{EventTime, event_time},
};

pub const KIND: Kind =
    Kind::new("silence", "Raises an alarm for a key that has fallen silent, and clears it", read)
        .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "It raises an alarm when a key has sent nothing for `after`, and clears it with the key's next reading. The \
        records are those of [`alarm`](#alarm), and `alarm_since` is the time of the last reading.\n\n\
        An outage is not silence. Time counts only while the source has its broker, has read all that there is, and \
        can reach this operator. A key is watched from its first reading on, and a dead letter that is sent again is \
        no sign of life.",
    example: "{key: sensor, after: 10min}",
    settings: &[
        (
            "after",
            "A key is silent once it has sent nothing for this long. The alarm can come a fifth of that later.",
        ),
        ("name", "This goes into the field `alarm`. The default is the operator's name."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
struct SilenceSettings {
    key: Vec<String>,
    max_keys: u64,
    time: EventTime,
    name: Option<String>,
    seconds: f64,
}

fn read(fields: &Fields) -> Option<Config> {
    let (seconds, name) =
        (fields.require("after", "10min").and_then(duration), optional_text(fields, "name"));
    let (key, max_keys, time) = (names(fields, "key"), max_keys(fields), event_time(fields));
    Some(Config::of(SilenceSettings { key, max_keys, time, name, seconds: seconds? }))
}

impl Settings for SilenceSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().adding(FIELDS).reading("key", &self.key).reading("time", self.time.named())
    }

    fn has_state(&self) -> bool {
        true
    }

    fn timeout_seconds(&self) -> Option<f64> {
        Some(self.seconds)
    }

    fn uses_event_time(&self) -> bool {
        true
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.key == old.key)
    }
}

impl Build for SilenceSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(Silence {
            config: self.clone(),
            name: name_or_own(&self.name, args),
            after: clock::nanos(self.seconds),
            clocks: Clocks::default(),
            key: Vec::new(),
            heard: Keyed::new(&args.context.store, 0, self.max_keys, None),
        }))
    }

    fn event_time(&self) -> Option<&EventTime> {
        Some(&self.time)
    }
}

/// This is a stored format.
#[derive(Message)]
struct Heard {
    /// This is the key's last reading, until the alarm is raised.
    #[prost(message, optional, tag = "1")]
    last: Option<StoredEvent>,
    #[prost(sint64, tag = "2")]
    millis: i64,
    /// It came from the sender with this hash, at this time on that input's live clock and on the operator's own.
    #[prost(fixed64, tag = "3")]
    sender: u64,
    #[prost(int64, tag = "4")]
    live_at: Nanos,
    #[prost(int64, tag = "5")]
    at: Nanos,
    /// This is when to look at the key next. A reading does not put it off, which spares the timers a change.
    #[prost(int64, optional, tag = "6")]
    due: Option<Nanos>,
}

impl Kept for Heard {
    fn alarm(&self) -> Option<Nanos> {
        self.due
    }
}

struct Silence {
    config: SilenceSettings,
    name: String,
    after: Nanos,
    clocks: Clocks,
    key: Vec<u8>,
    heard: Keyed<Heard>,
}

impl Silence {
    /// Returns the reading's time, and that of the one before if the key's alarm is raised.
    fn time_of(&mut self, record: &Record, out: &mut Out) -> Result<(i64, Option<i64>), String> {
        let known = self.heard.get(&self.key)?;
        let (latest, silent_since) =
            (known.map(|own| own.millis), known.filter(|own| own.last.is_none()).map(|own| own.millis));
        let arrival = || {
            out.depends_on_time();
            clock::wall_millis()
        };
        Ok((self.config.time.read_if_there(record, latest)?.unwrap_or_else(arrival), silent_since))
    }
}

impl Operator for Silence {
    fn process(&mut self, &Input { record, sender, time }: &Input, out: &mut Out) -> Result<(), String> {
        if out.cause.redriven_from().is_some() {
            return Ok(());
        }
        write_key(&self.config.key, record, &mut self.key)?;
        let (millis, silent_since) = self.time_of(record, out)?;
        let (heard, sender) = (self.heard.touch(&self.key, time)?, xxh3_64(sender.as_bytes()));
        if let Some(since) = silent_since {
            out.push(notice(record, &self.name, false, [since, millis]));
        }
        // An update may have shortened `after`.
        let (was_due, latest) = (heard.due, time.saturating_add(self.after));
        let (due, live_at) = (
            Some(was_due.map_or(latest, |due| due.min(latest))),
            self.clocks.of(sender, time).map_or(time, |live| live.now),
        );
        *heard =
            Heard { last: Some(StoredEvent::new(record, out.cause)), millis, sender, live_at, at: time, due };
        self.heard.move_alarm(&self.key, was_due, due);
        Ok(())
    }

    fn watches_each_input(&self) -> bool {
        true
    }

    fn on_clocks(&mut self, time: Nanos, clocks: &mut dyn Iterator<Item = (&str, LiveTime)>) {
        self.clocks.set(time, clocks);
    }

    fn on_timer(&mut self, time: Nanos, out: &mut Out) -> bool {
        let Some((key, _)) = self.heard.next_due(time) else { return false };
        let Ok(Some(heard)) = self.heard.get_mut(&key) else { return false };
        // After a rescale or an update its sender is gone, and any input may bring the key.
        let silence = match self.clocks.of(heard.sender, time) {
            Some(live) => live.vouched.saturating_sub(heard.live_at),
            None => {
                heard.at = if self.clocks.is_any_stalled() { time } else { heard.at };
                time - heard.at
            }
        };
        let due = (silence < self.after).then(|| time + (self.after - silence.max(0)).max(self.after / 20));
        heard.due = due;
        if let Some(last) = heard.last.take_if(|_| due.is_none()) {
            let (record, times) =
                (out.timed_out(last), [heard.millis, heard.millis + millis(self.config.seconds)]);
            out.push(notice(&record, &self.name, true, times));
        }
        self.heard.move_alarm(&key, None, due);
        true
    }

    state_is_in!(heard, with_alarms);

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.heard.show(
            query,
            |heard| serde_json::json!({"raised": heard.last.is_none(), "last_heard": heard.millis}),
        )
    }
}
