//! Windows of a number of records.

use weir_model::{
    catalog::{FieldUse, Settings, settings::count},
    reader::Fields,
};

use weir_proto::v1 as pb;

use super::panes::carry_over;
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out, clock::Nanos,
        state::State,
    },
    transforms::{
        keyed::{Keyed, convert, state_is_in, write_key},
        settings::keys,
        window::{
            panes::{Layout, Panes},
            settings::{Function, Window, window},
        },
    },
};

pub const KIND: Kind = Kind::new("count-window", "Aggregates tumbling or sliding windows of records", read)
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Aggregates each key's records in windows of a fixed number of records. For each full window it \
        emits a new record with the key's fields and the aggregates. It holds only running summaries, \
        and not the records. `weir run` also emits the last window of each key when its input ends, and \
        the aggregate `partial` marks that.\n\n\
        Plain `count` counts records, while the other aggregates pass over null and missing values. With \
        no values they are null, or 0 for a count. `variance` and `stddev` are those of a sample, so \
        they are null for one reading.\n\n\
        An update of `key`, `size` or `slide` drops the state. An update of `aggregates` keeps it, but \
        an aggregate of a new field is null in the windows that were open.",
    example: "key: sensor\n\
        size: 100\n\
        aggregates: {mean: mean(temperature), peak: max(temperature)}",
    settings: &[
        ("size", "The number of records in a window."),
        (
            "slide",
            "How far apart windows start; the default is `size`, so that they do not overlap. It can be \
            at most `size`, and `size` can be at most 10,000 times their greatest common divisor.",
        ),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct CountWindow {
    pub window: Window,
}

fn read(fields: &Fields) -> Option<Config> {
    let (keys, size) = (keys(fields), fields.require("size", "10").and_then(count));
    let window = window(fields, keys, size, fields.get("slide").and_then(count))?;
    if window.uses(Function::TimeMean) {
        fields.refuse(
            "aggregates",
            "a window of records has no times for `time_mean`",
            "use a `time-window`",
        );
    }
    Some(Config::of(CountWindow { window }))
}

impl Settings for CountWindow {
    fn fields(&self) -> FieldUse {
        self.window.fields()
    }

    fn has_state(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.window.inputs().into_iter().map(|(name, _)| name).collect()
    }

    fn timeout_seconds(&self) -> Option<f64> {
        self.window.keys.forget_after_seconds
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.window.continues(&old.window))
    }
}

impl Build for CountWindow {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let (window, keys) = (&self.window, &self.window.keys);
        let open = Keyed::new(&args.context.store, 0, keys.max, keys.forget_after_seconds);
        Ok(BuiltOperator::operator(ByCount { layout: Layout::new(window, false), key: Vec::new(), open }))
    }

    fn carry_over(&self, old: &dyn Settings, stores: [&State; 2]) -> Option<anyhow::Result<()>> {
        carry_over(&old.get::<Self>()?.window, &self.window, stores)
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        convert::upgrade::<Panes>(state, store, 0, |_| {}).map(|()| Vec::new())
    }
}

pub struct ByCount {
    layout: Layout,
    key: Vec<u8>,
    open: Keyed<Panes>,
}

impl Operator for ByCount {
    fn process(&mut self, Input { record, time, .. }: &Input, out: &mut Out) -> Result<(), String> {
        write_key(&self.layout.window.keys.fields, record, &mut self.key)?;
        let readings = self.layout.read(record)?;
        let panes = self.open.touch(&self.key, *time)?;
        // No window starts before the first record.
        panes.closed_until.get_or_insert(self.layout.size - 1);
        let position = panes.latest.map_or(0, |latest| latest + 1);
        panes.add(&self.layout, position, record, &readings, out.cause);
        panes.close(&self.layout, position + 1, out);
        if panes.is_empty() {
            self.open.take(&self.key)?;
        }
        Ok(())
    }

    fn on_timer(&mut self, time: Nanos, _: &mut Out) -> bool {
        self.open.take_silent(time).is_some()
    }

    /// Of windows that overlap, only the first that is not full has records which no other has shown.
    fn on_end(&mut self, out: &mut Out) -> bool {
        let Some(key) = self.open.next_of_all() else { return false };
        if let Ok(Some(mut panes)) = self.open.take(&key)
            && let Some((closed, latest)) = panes.closed_until.zip(panes.latest)
            && (closed <= latest || closed < self.layout.size)
        {
            panes.close(&self.layout, self.layout.first_start(closed) + self.layout.size, out);
        }
        true
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.open.show(query, |panes| panes.describe(&self.layout))
    }

    state_is_in!(open);
}
