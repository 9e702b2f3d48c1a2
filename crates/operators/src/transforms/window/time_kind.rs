//! The kind `time-window`: its manual, and how its settings are read.

use jiff::tz::TimeZone;
use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{duration, names},
    },
    reader::{Field, Fields},
    units::DURATION,
};

use super::{
    by_time::ByTime,
    calendar::{self, Period, calendar},
    feed::Clocks,
    panes::{Panes, carry_over},
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Config, Kind, Manual,
        event_time::{EventTime, event_time},
        state::State,
    },
    transforms::{
        keyed::convert,
        settings::{Keys, max_keys},
        window::settings::{TimeWindow, WINDOW_BOUNDS, Window, window},
    },
};

pub const KIND: Kind = Kind::new("time-window", "Aggregates tumbling or sliding windows of event time", read)
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Aggregates each key's records in windows of event time. For each window that has records, it \
        emits the key's fields, `window_start` and `window_end` in Unix milliseconds, and the same \
        aggregates as a [`count-window`](#count-window). Windows start at multiples of `slide` in UTC, \
        or follow a calendar, whose days have 23 or 25 hours when the clocks change. They include their \
        start but not their end. An update of `key`, `size`, `slide` or `time` drops the state.\n\n\
        The aggregate `partial` is true for a window that the key's readings do not cover: they begin or \
        stop within it, or have a gap of more than a tenth of the window and twice their usual spacing. \
        `time_mean` weighs each reading by how long it held, from the value that the key had in the \
        window before until the window's end. It leaves out a reading that more than 128 others have \
        overtaken.\n\n\
        Each key has its own watermark, which is its latest time less `allowed_lateness`, so a sensor \
        with a wrong clock makes no other sensor late. A window is emitted once, when the watermark \
        reaches its end or the key has been silent for `idle_timeout`, or all the files that feed it \
        have ended and are not followed. A record whose windows have all closed is rejected as late, as \
        are the rows of a looped file after its first pass. An idle key remembers what it has closed for \
        `size` plus `allowed_lateness`, and at least a minute, and counts towards `max_keys` until then.\n\n\
        If several streams feed a key, the one that is furthest behind counts, until it has been silent \
        for `idle_timeout`. Once the window has seen any key come from two streams, an input that is cut \
        off holds up every key. Until then, an instance that is cut off holds up only its own keys.\n\n\
        A reading whose time is far from its key's last one waits for the next readings. It is rejected \
        if the next one is back in line. If three in a row agree, the window follows the jump of the \
        clock, though it goes back only for a key with one stream and never into windows that it has \
        emitted. A leap ahead that does not reach the future, as after a gap in an old file, is also \
        believed if nothing contradicts it within a second.",
    example: "key: sensor\n\
        size: 1min\n\
        slide: 10s\n\
        allowed_lateness: 5s\n\
        aggregates: {n: count, mean: mean(temperature), peak: max(temperature)}",
    settings: &[
        (
            "size",
            "The duration of a window, or `day`, `week` or `month` for those of the calendar in \
            `time_zone`. With a `time_zone` and no `slide`, `1d` and `7d` mean the same as `day` and \
            `week`.",
        ),
        (
            "slide",
            "How far apart windows start; the default is `size`, so that they do not overlap. It can be \
            at most `size`, and `size` can be at most 10,000 times their greatest common divisor.",
        ),
        (
            "time_zone",
            "The zone of the calendar, and of text that has no offset, such as `Europe/Berlin`; the \
            default is UTC. In the hour that comes twice, the key's earlier readings tell which is \
            meant.",
        ),
        (
            "allowed_lateness",
            "How far out of order a key's records may come; the default is 0. Priorities reorder events, \
            so allow for that too.",
        ),
        (
            "idle_timeout",
            "A [timer](../pipelines.md#timers) for the silence after which all of a key's open windows \
            are emitted. The default is `size` plus `allowed_lateness`, and at least 5 s.",
        ),
        (
            "starts_at",
            "The local time at which a window of the calendar starts; the default is midnight. With \
            `size: day`, a list such as `[\"06:00\", \"14:00\", \"22:00\"]` makes shifts. A time that \
            the clocks skip comes as much later as they jump, and one that they show twice counts the \
            first time.",
        ),
        ("week_starts", "The day on which `size: week` starts. The default is `monday`."),
        (
            "max_gap",
            "With this, a window is `partial` exactly if it has a longer stretch without readings, also \
            at its start or its end.",
        ),
    ],
};

const LEAST_DEFAULT_IDLE_SECONDS: f64 = 5.0;

fn read(fields: &Fields) -> Option<Config> {
    let keys = Keys { fields: names(fields, "key"), max: max_keys(fields), forget_after_seconds: None };
    let (size, slide) = (fields.require("size", "1min").and_then(size), fields.get("slide").and_then(millis));
    let (time, max_gap) = (event_time(fields), fields.get("max_gap").and_then(millis));
    // A day in a named zone is that zone's day, however its length is written.
    let is_local = slide.is_none()
        && (time.zone != TimeZone::UTC || fields.has("starts_at") || fields.has("week_starts"));
    let period = match size {
        Some(Err(period)) => Some(period),
        Some(Ok(calendar::DAY_MILLIS)) if is_local => Some(Period::Day),
        Some(Ok(millis)) if is_local && millis == 7 * calendar::DAY_MILLIS => Some(Period::Week),
        _ => None,
    };
    let calendar = calendar(fields, period, &time.zone);
    if calendar.is_some() {
        fields.refuse("slide", "windows of the calendar do not slide", "remove it, or write `size` like 24h");
    }
    let size = calendar.as_ref().map(calendar::Calendar::longest_millis).or(size.and_then(Result::ok));
    let window = window(fields, keys, size, slide.filter(|_| calendar.is_none()));
    let lateness =
        fields.get("allowed_lateness").filter(|field| field.quantity(&DURATION).is_some_and(|s| s != 0.0));
    let (lateness_millis, idle) =
        (lateness.and_then(millis).unwrap_or(0), fields.get("idle_timeout").and_then(duration));
    let window = Window { calendar, max_gap, ..window? };
    // With live data, this default idle timeout never cuts a window short.
    let whole = ((window.size + lateness_millis) as f64 / 1e3).max(LEAST_DEFAULT_IDLE_SECONDS);
    let idle_seconds = idle.unwrap_or(whole);
    Some(Config::of(TimeWindow { window, time, lateness_millis, idle_seconds }))
}

/// Reads a length in milliseconds, or else a period of the calendar.
fn size(field: Field) -> Option<Result<u64, Period>> {
    let period = field.json().as_str().and_then(calendar::period);
    field.also_takes(&["day", "week", "month"]);
    period.map(Err).or_else(|| millis(field).map(Ok))
}

pub(super) fn millis(field: Field) -> Option<u64> {
    duration(field).map(|seconds| (seconds * 1e3).round() as u64)
}

impl Settings for TimeWindow {
    fn fields(&self) -> FieldUse {
        self.window.fields().reading("time", [&self.time.field]).adding(WINDOW_BOUNDS)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.window.inputs().into_iter().map(|(name, _)| name).collect()
    }

    fn timeout_seconds(&self) -> Option<f64> {
        Some(self.idle_seconds)
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>()
            .is_some_and(|old| self.window.continues(&old.window) && self.time.field == old.time.field)
    }

    fn uses_event_time(&self) -> bool {
        true
    }
}

impl Build for TimeWindow {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(ByTime::new(self, &args.context.store)))
    }

    fn event_time(&self) -> Option<&EventTime> {
        Some(&self.time)
    }

    fn carry_over(&self, old: &dyn Settings, stores: [&State; 2]) -> Option<anyhow::Result<()>> {
        carry_over(&old.get::<Self>()?.window, &self.window, stores)
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        let mut clocks = Clocks::default();
        convert::upgrade(state, store, 0, |panes: &Panes| {
            panes.feeds.iter().for_each(|own| clocks.learn_from(own))
        })?;
        Ok(clocks.state())
    }
}
