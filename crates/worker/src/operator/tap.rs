//! Copies some of an operator's events for those who watch, within a budget.

use std::{collections::BTreeMap, sync::Arc};

use weir_model::pipeline::priority::PRIORITIES;
use weir_operators::api::clock::{Nanos, SECOND};
use weir_proto::{v1 as pb, worker::Tapped};

use crate::stream::event::Event;

/// These limits apply to each output in each second.
const MOST_EVENTS: u64 = 1000;
const MOST_BYTES: usize = 2 << 20;

#[derive(Default)]
struct Budget {
    ends_at: Nanos,
    events: u64,
    bytes: usize,
    skipped: u64,
}

/// The key is the output's name.
#[derive(Default)]
pub struct Taps(BTreeMap<Arc<str>, Budget>);

impl Taps {
    pub fn show(
        &mut self,
        operator: &str,
        node: &str,
        events: Vec<(Arc<str>, Event)>,
        now: Nanos,
    ) -> Vec<Tapped> {
        let mut shown: BTreeMap<Arc<str>, Vec<pb::TappedEvent>> = BTreeMap::new();
        for (output, event) in events {
            let budget = self.0.entry(output.clone()).or_default();
            if now >= budget.ends_at {
                // An old count of skipped events belonged to another watcher, so it is dropped.
                let skipped = if now < budget.ends_at + SECOND { budget.skipped } else { 0 };
                *budget = Budget { ends_at: now + SECOND, events: 0, bytes: 0, skipped };
            }
            if budget.events >= MOST_EVENTS || budget.bytes >= MOST_BYTES {
                budget.skipped += 1;
                continue;
            }
            let record = event.record.json();
            (budget.events, budget.bytes) = (budget.events + 1, budget.bytes + record.len());
            shown.entry(output).or_default().push(pb::TappedEvent {
                operator: operator.to_owned(),
                node: node.to_owned(),
                id: event.cause().id(),
                priority: PRIORITIES[event.priority].into(),
                record,
                skipped: std::mem::take(&mut budget.skipped),
                pipeline: String::new(),
            });
        }
        let tap =
            |output: Arc<str>| Some(pb::Tap { operator: operator.to_owned(), output: output.to_string() });
        shown.into_iter().map(|(output, events)| Tapped { tap: tap(output), events }).collect()
    }
}
