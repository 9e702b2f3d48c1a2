//! Tumbling and sliding windows, by count and by event time.

mod by_time;
mod event_time;
mod feed;
mod panes;
mod summary;

use weir_model::catalog::{CountWindow, Window};

use super::keyed::{Keyed, state_is_in, write_key};
use crate::api::{Input, Operator, Out, clock::Nanos};
pub use by_time::ByTime;
use panes::{Layout, Panes};

/// Each field keeps its summaries. A new field is null in open windows, since it saw only part of them.
pub fn carry_over(old: &Window, new: &Window, state: &[u8]) -> Option<anyhow::Result<Vec<u8>>> {
    let (before, after) = (old.inputs(), new.inputs());
    (before != after).then(|| Keyed::rewrite(state, |panes: &mut Panes| panes.rearrange(&before, &after)))
}

pub struct ByCount {
    layout: Layout,
    key: Vec<u8>,
    open: Keyed<Panes>,
}

impl ByCount {
    pub fn new(CountWindow { window }: &CountWindow) -> ByCount {
        let open = Keyed::new(window.keys.max, window.keys.forget_after_seconds);
        ByCount { layout: Layout::new(window, false), key: Vec::new(), open }
    }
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
            self.open.take(&self.key);
        }
        Ok(())
    }

    fn on_timer(&mut self, time: Nanos, _: &mut Out) {
        self.open.take_silent(time);
    }

    state_is_in!(open);
}
