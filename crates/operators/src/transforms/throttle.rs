//! Passes each key's latest record, at most every so often.

use prost::Message;
use weir_model::{
    catalog::{FieldUse, Settings, settings::duration},
    reader::Fields,
};
use weir_record::Record;

use super::{
    keyed::Kept,
    timeline::{Moment, Rule, Timeline, millis, timeline},
};
use crate::api::{
    Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Out, StoredEvent, clock::Nanos,
    event_time::EventTime,
};

pub const KIND: Kind = Kind::new("throttle", "Passes each key's latest record, at most every so often", read)
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "A key's first record passes at once. Of those that follow within `every`, the latest is sent when that time \
        is over, so the last value is never lost. A reading that is older than the key's latest is rejected.",
    example: "{key: sensor, every: 1min}",
    settings: &[("every", "Each key gives at most one record in this much time.")],
};

#[derive(Clone, Debug, PartialEq)]
struct Throttle {
    timeline: Timeline,
    seconds: f64,
}

fn read(fields: &Fields) -> Option<Config> {
    let (seconds, timeline) = (fields.require("every", "1min").and_then(duration), timeline(fields));
    Some(Config::of(Throttle { timeline, seconds: seconds? }))
}

impl Settings for Throttle {
    fn fields(&self) -> FieldUse {
        self.timeline.fields()
    }

    fn has_state(&self) -> bool {
        true
    }

    fn timeout_seconds(&self) -> Option<f64> {
        self.timeline.timeout_seconds(&[self.seconds])
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.timeline.continues(&old.timeline))
    }
}

impl Build for Throttle {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        self.timeline.build(self.clone(), args)
    }

    fn event_time(&self) -> Option<&EventTime> {
        Some(&self.timeline.time)
    }
}

#[derive(Message)]
struct Turn {
    /// The key's last record was sent for this time of its readings.
    #[prost(sint64, optional, tag = "1")]
    sent_at: Option<i64>,
    #[prost(message, optional, tag = "2")]
    held: Option<StoredEvent>,
    #[prost(int64, tag = "3")]
    due: Nanos,
}

impl Kept for Turn {
    fn alarm(&self) -> Option<Nanos> {
        self.held.as_ref().map(|_| self.due)
    }
}

impl Rule for Throttle {
    type State = Turn;
    type Reading = ();

    fn read(&self, _: &Record) -> Result<(), String> {
        Ok(())
    }

    fn step(&self, turn: &mut Turn, (): (), at: Moment, record: &Record, out: &mut Out) {
        let (every, cause) = (millis(self.seconds), out.cause);
        // In a backlog no timer runs, so the readings' own times must lead to the same result.
        if turn.sent_at.is_some_and(|sent_at| at.millis > sent_at + every) {
            self.on_alarm(turn, out);
            out.caused_by(cause);
        }
        match turn.sent_at.filter(|sent_at| (-every..every).contains(&(at.millis - sent_at))) {
            Some(sent_at) => {
                (turn.held, turn.due) = (Some(StoredEvent::new(record, cause)), at.clock_at(sent_at + every))
            }
            None => {
                (turn.sent_at, turn.held) = (Some(at.millis), None);
                out.push(record.clone());
            }
        }
    }

    fn on_alarm(&self, turn: &mut Turn, out: &mut Out) {
        if let Some(held) = turn.held.take() {
            turn.sent_at = turn.sent_at.map(|sent_at| sent_at + millis(self.seconds));
            let record = out.timed_out(held);
            out.push(record);
        }
    }

    fn on_end(&self, turn: &mut Turn, out: &mut Out) {
        self.on_alarm(turn, out);
    }

    fn describe(&self, turn: &Turn) -> serde_json::Value {
        serde_json::json!({"sent_at": turn.sent_at, "holds_a_record": turn.held.is_some()})
    }
}
