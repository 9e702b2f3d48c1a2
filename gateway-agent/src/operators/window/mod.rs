//! Tumbling and sliding windows, by count and by event time.

mod panes;
mod summary;

use weir_model::catalog::{CountWindow, TimeWindow, Window};

use super::keyed::{Keyed, state_is_in, write_key};
use crate::{
    clock::{self, Nanos},
    formats::trace::seconds_of_date,
    logic::{Input, Operator, Out},
    record::{Record, Value},
};
use panes::{Layout, Panes};

/// As milliseconds these are in the first years of 1970; as seconds they are from 2001 on.
const LIKELY_SECONDS: std::ops::Range<f64> = 1e9..1e11;
/// The year 5138.
const LAST_MILLIS: f64 = 1e14;
/// How long, at least, a key that has fallen silent remembers which of its windows are closed.
const LEAST_MEMORY_SECONDS: f64 = 60.0;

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

/// Each key has its own watermark, so a sensor whose clock is wrong makes no other late.
pub struct ByTime {
    config: TimeWindow,
    layout: Layout,
    key: Vec<u8>,
    open: Keyed<Panes>,
}

impl ByTime {
    pub fn new(config: &TimeWindow) -> ByTime {
        let open = Keyed::new(config.window.keys.max, Some(config.idle_seconds));
        ByTime { config: config.clone(), layout: Layout::new(&config.window, true), key: Vec::new(), open }
    }

    fn event_millis(&self, record: &Record) -> Result<i64, String> {
        let (field, unit) = (&self.config.time, self.config.time_unit);
        let value = record.require(field)?;
        let millis = match (value, value.number()) {
            (Value::Text(text), _) => seconds_of_date(text).map(|seconds| (seconds * 1e3).round()),
            (_, Some(number)) if unit.is_none() && LIKELY_SECONDS.contains(&number) => {
                return Err(format!("`{field}` looks like seconds, not milliseconds; set `time_unit`"));
            }
            // Division is exact where multiplying by a thousandth is not.
            (_, number) => number.map(|number| match unit.unwrap_or(1.0) {
                unit if unit < 1.0 => number / unit.recip().round(),
                unit => (number * unit * 1e3).round() / 1e3,
            }),
        };
        match millis {
            Some(millis) if millis.abs() < LAST_MILLIS => Ok(millis.floor() as i64),
            Some(_) => Err(format!("`{field}` is too far from now; is `time_unit` right?")),
            None => Err(format!("`{field}` is not a number or a time like 2026-03-01T14:30:00Z")),
        }
    }
}

impl Operator for ByTime {
    fn process(&mut self, Input { record, time, .. }: &Input, out: &mut Out) -> Result<(), String> {
        write_key(&self.layout.window.keys.fields, record, &mut self.key)?;
        let (millis, readings) = (self.event_millis(record)?, self.layout.read(record)?);
        if self.open.get(&self.key).is_some_and(|panes| panes.is_too_late(&self.layout, millis)) {
            return Err("it is late: its windows have closed".to_owned());
        }
        let panes = self.open.touch(&self.key, *time)?;
        panes.add(&self.layout, millis, record, &readings, out.cause);
        let watermark = panes.latest.unwrap_or(millis) - self.config.lateness_millis as i64;
        panes.close(&self.layout, watermark, out);
        panes.closed_until = panes.closed_until.max(Some(watermark));
        Ok(())
    }

    fn on_timer(&mut self, time: Nanos, out: &mut Out) {
        let Some((key, mut panes)) = self.open.take_silent(time).filter(|(_, panes)| !panes.is_empty())
        else {
            return;
        };
        panes.close(&self.layout, i64::MAX, out);
        let TimeWindow { window: Window { size, .. }, lateness_millis, idle_seconds, .. } = &self.config;
        let memory = ((size + lateness_millis) as f64 / 1e3).max(LEAST_MEMORY_SECONDS);
        self.open.put(key, panes, time + clock::nanos(memory) - clock::nanos(*idle_seconds));
    }

    state_is_in!(open);
}
