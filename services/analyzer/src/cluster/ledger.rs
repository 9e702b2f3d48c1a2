//! Keeps what the control loop learns from its intervals: what pipelines take, and the cost model's calibration. Both go to the
//! store once a minute.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tonic::Status;
use weir_control::{
    calibration::Calibration,
    savings::{self, Entry},
    state::State,
};
use weir_proto::v1 as pb;

use super::database::Database;
use crate::store::savings::MINUTE;

pub struct Ledger {
    database: Arc<Database>,
    kept: Duration,
    pub calibration: Mutex<Calibration>,
    /// These entries are not stored yet, and belong to the minute of this time.
    unsaved: Mutex<(i64, BTreeMap<String, Entry>)>,
    /// These are the totals of the present pipelines since the analyzer started.
    totals: Mutex<BTreeMap<String, Entry>>,
}

fn now() -> i64 {
    prost_types::Timestamp::from(SystemTime::now()).seconds
}

impl Ledger {
    pub fn open(database: Arc<Database>, kept: Duration) -> Result<Ledger, Status> {
        let calibration = Mutex::new(database.with(|store| store.calibration())?);
        Ok(Ledger { database, kept, calibration, unsaved: Mutex::default(), totals: Mutex::default() })
    }

    pub fn overheads(&self) -> weir_control::calibration::Overheads {
        self.calibration.lock().overheads()
    }

    pub fn add(&self, state: &State, entries: Vec<(String, Entry)>) {
        // If the store fails, the entries go in with the next minute's.
        if self.unsaved.lock().0 / MINUTE != now() / MINUTE {
            let _ = self.save();
        }
        let (mut unsaved, mut totals) = (self.unsaved.lock(), self.totals.lock());
        unsaved.0 = now();
        totals.retain(|name, _| state.deployments.contains_key(name));
        for (name, entry) in entries {
            unsaved.1.entry(name.clone()).or_default().add(&entry);
            totals.entry(name).or_default().count(&entry);
        }
    }

    pub fn save(&self) -> Result<(), Status> {
        let (time, entries) = &mut *self.unsaved.lock();
        if entries.is_empty() {
            return Ok(());
        }
        let (calibration, kept) =
            (self.calibration.lock().clone(), self.kept.as_secs().try_into().unwrap_or(i64::MAX));
        self.database.with(|store| {
            store.add_savings(*time, entries, kept)?;
            entries.clear();
            store.set_calibration(&calibration)
        })
    }

    pub fn savings(&self, pipeline: &str, period: Duration) -> Result<pb::GetSavingsResponse, Status> {
        self.save()?;
        let (now, seconds) = (now(), period.as_secs().try_into().unwrap_or(i64::MAX));
        let (since, sums) =
            self.database.with(|store| store.savings(pipeline, now.saturating_sub(seconds).max(0), now))?;
        let pipelines: Vec<_> = sums.iter().map(|(name, sum)| sum.savings(name)).collect();
        let since = Some(prost_types::Timestamp { seconds: since, nanos: 0 });
        Ok(pb::GetSavingsResponse { since, total: Some(savings::total(&pipelines)), pipelines })
    }

    pub fn totals(&self) -> Vec<pb::Savings> {
        self.totals.lock().iter().map(|(name, sum)| sum.counters(name)).collect()
    }
}
