//! Windows of a number of records.

use weir_model::{
    catalog::{Settings, settings::count},
    reader::Fields,
};

use weir_proto::v1 as pb;

use super::panes::carry_over;
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Operator, Out, clock::Nanos, state::State},
    transforms::{
        keyed::{Keyed, convert, state_is_in, write_key},
        settings::keys,
        window::{
            panes::{Layout, Panes},
            settings::{Window, window},
        },
    },
};

pub const KIND: Kind = Kind::new("count-window", "Aggregates tumbling or sliding windows of records", read);

#[derive(Clone, Debug, PartialEq)]
pub struct CountWindow {
    pub window: Window,
}

fn read(fields: &Fields) -> Option<Config> {
    Some(Config::of(CountWindow { window: window(fields, keys(fields), "10", count)? }))
}

impl Settings for CountWindow {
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

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.open.show(query, |panes| panes.describe(&self.layout))
    }

    state_is_in!(open);
}
