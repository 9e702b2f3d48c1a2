//! What an operator tells users of its recent faults, and of the fields that never come.

use std::time::SystemTime;

use weir_model::faults;
use weir_operators::api::clock::{Nanos, SECOND};
use weir_proto::v1::{self as pb, FaultKind};
use weir_record::Record;

use crate::plan::Plan;

const AGEING_INTERVAL: Nanos = 3 * SECOND;

#[derive(Default)]
pub struct Health {
    /// The fields that the operator's settings name are `seen` once a record has had them.
    pub seen: Vec<String>,
    unseen: Vec<String>,

    /// This is when to check next whether a fault is over.
    pub age_at: Option<Nanos>,
}

pub fn note(totals: &mut pb::OperatorTotals, kind: FaultKind, count: u64, reason: &str) {
    let events_in = totals.events_in;
    faults::note(faults::of_kind(totals, kind), count, reason, events_in, SystemTime::now());
}

/// Returns each fault with the count of input events by which it ages.
fn all_faults(totals: &mut pb::OperatorTotals) -> impl Iterator<Item = (&mut pb::Fault, u64)> {
    let of_senders =
        totals.from_instances.values_mut().filter_map(|own| Some((own.rejections.as_mut()?, own.events_in)));
    totals.faults.iter_mut().zip(std::iter::repeat(totals.events_in)).chain(of_senders)
}

impl Health {
    pub fn new(seen: Vec<String>) -> Health {
        Health { seen, age_at: Some(Nanos::MIN), ..Health::default() }
    }

    pub fn configure(&mut self, plan: &Plan, totals: &mut pb::OperatorTotals) {
        // An update on trial may be rolled back, so it does not count as mending any fault yet.
        if plan.is_on_trial {
            return;
        }
        let named = plan.spec.config.optional_fields();
        self.seen.retain(|field| named.contains(&field.as_str()));
        self.unseen =
            named.into_iter().map(str::to_owned).filter(|field| !self.seen.contains(field)).collect();
        if std::mem::replace(&mut totals.definition, plan.definition) != plan.definition {
            totals.revised_at_event = totals.events_in;
            all_faults(totals).for_each(|(fault, _)| fault.mended |= fault.kind() != FaultKind::Lost);
        }
    }

    #[inline]
    pub fn look_at(&mut self, record: &Record) {
        if !self.unseen.is_empty() {
            self.seen.extend(self.unseen.extract_if(.., |field| record.raw(field).is_some()));
        }
    }

    pub fn absent_fields(&self, totals: &pb::OperatorTotals) -> Vec<String> {
        let has_taken_any = totals.events_in > totals.revised_at_event;
        self.unseen.iter().filter(|_| has_taken_any).cloned().collect()
    }

    pub fn age(&mut self, totals: &mut pb::OperatorTotals, now: Nanos) {
        let mut has_any = totals.faults.iter().any(|fault| !fault.mended);
        if self.age_at.take_if(|at| *at <= now).is_some() {
            for (fault, events_in) in all_faults(totals) {
                faults::age(fault, events_in, SystemTime::now());
                has_any |= !fault.mended;
            }
        }
        self.age_at = self.age_at.or(has_any.then_some(now + AGEING_INTERVAL));
    }
}
