//! A tumbling window by count for each key. It emits its last record, with means in place of readings.

use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{count, distinct_names, required_text},
    },
    reader::Fields,
};
use weir_proto::v1 as pb;
use weir_record::Value;

use super::{
    keyed::{Kept, Keyed, convert, state_is_in},
    settings::max_keys,
};
use crate::api::{
    Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out,
    state::{State, write_key},
    stored_rank,
};

pub const KIND: Kind =
    Kind::new("window-average", "Emits every Nth record of a key, with means for readings", read)
        .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "After every `size` records of a key, emits the last of them with `fields` replaced by their \
        means. A window that has not filled emits nothing. An update of `key` or `size` drops the state.\n\n\
        When its input ends, `weir run` also emits each window that is not full, with only the key and \
        the means.",
    example: "{key: sensor, fields: [temperature], size: 10}",
    settings: &[
        ("key", "The one field by which records are grouped. Its values are compared as text."),
        ("fields", "The numeric fields to average. Null and missing values are passed over."),
        ("size", "The number of records in a window."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct WindowAverageSettings {
    pub key: String,
    pub fields: Vec<String>,
    pub size: u64,
    pub max_keys: u64,
}

fn read(fields: &Fields) -> Option<Config> {
    let key = required_text(fields, "key", "sensor");
    let averaged = fields.require("fields", "[temperature]").and_then(distinct_names);
    let size = fields.require("size", "10").and_then(count);
    let max_keys = max_keys(fields);
    Some(Config::of(WindowAverageSettings { key: key?, fields: averaged?, size: size?, max_keys }))
}

impl Settings for WindowAverageSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().reading("key", [&self.key]).reading("fields", &self.fields)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.fields.iter().map(String::as_str).collect()
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| (&self.key, self.size) == (&old.key, old.size))
    }
}

impl Build for WindowAverageSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let open = Keyed::new(&args.context.store, 0, self.max_keys, None);
        Ok(BuiltOperator::operator(WindowAverage { config: self.clone(), key: Vec::new(), open }))
    }

    fn carry_over(&self, old: &dyn Settings, stores: [&State; 2]) -> Option<anyhow::Result<()>> {
        let old = &old.get::<Self>()?.fields;
        let places: Vec<_> =
            self.fields.iter().map(|field| old.iter().position(|known| known == field)).collect();
        let rearrange = |Tally { sums, .. }: &mut Tally| {
            sums.resize(2 * old.len(), 0.0);
            let gaps = places.iter().map(|place| place.map_or(f64::NAN, |place| sums[old.len() + place]));
            *sums = places.iter().map(|place| place.map_or(0.0, |place| sums[place])).chain(gaps).collect();
        };
        (*old != self.fields).then(|| convert::rewrite(stores, rearrange))
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        let tally =
            |count, sums: &[f64], priority: u8| Tally { count, sums: sums.into(), priority: priority.into() };
        convert::upgrade_columns(state, store, tally).map(|()| Vec::new())
    }
}

/// This is a key's open window.
#[derive(prost::Message)]
struct Tally {
    #[prost(uint64, tag = "1")]
    count: u64,
    /// These are the sum of each field, and then the number of gaps in each. That number is NaN for a field that
    /// an update has added since the window began.
    #[prost(double, repeated, tag = "2")]
    sums: Vec<f64>,
    #[prost(uint32, tag = "3")]
    priority: u32,
}

impl Kept for Tally {}

impl Tally {
    fn means<'a>(&'a self, fields: &'a [String]) -> impl Iterator<Item = (&'a str, f64)> {
        let (sums, gaps) = self.sums.split_at(fields.len().min(self.sums.len()));
        let means = sums.iter().zip(gaps).map(|(sum, gaps)| sum / (self.count as f64 - gaps));
        fields.iter().map(String::as_str).zip(means)
    }
}

struct WindowAverage {
    config: WindowAverageSettings,
    key: Vec<u8>,
    open: Keyed<Tally>,
}

impl Operator for WindowAverage {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let WindowAverageSettings { key, fields, size, .. } = &self.config;
        write_key(std::slice::from_ref(key), record, &mut self.key)?;
        let readings = fields.iter().map(|field| record.reading(field)).collect::<Result<Vec<_>, _>>()?;
        let check = |window: &Tally| {
            let mut sums =
                window.sums.iter().zip(&readings).map(|(sum, reading)| sum + reading.unwrap_or_default());
            if sums.all(f64::is_finite) { Ok(()) } else { Err("a reading is too large to add up".to_owned()) }
        };
        let window = self.open.touch_if(&self.key, 0, check)?;
        window.sums.resize(2 * fields.len(), 0.0);
        // An urgent reading makes its window urgent.
        let priority = out.cause.priority as u32;
        window.priority = if window.count == 0 { priority } else { window.priority.min(priority) };
        window.count = window.count.saturating_add(1);
        for (index, reading) in readings.into_iter().enumerate() {
            window.sums[if reading.is_some() { index } else { fields.len() + index }] +=
                reading.unwrap_or(1.0);
        }
        if window.count >= *size {
            let changes: Vec<_> =
                window.means(fields).map(|(field, mean)| (field, Value::float(mean))).collect();
            out.push_as(stored_rank(window.priority), record.with(&changes));
            self.open.take(&self.key)?;
        }
        Ok(())
    }

    /// The last record is not kept, so that of a window which is not full has only the key and the means.
    fn on_end(&mut self, out: &mut Out) -> bool {
        let Some(key) = self.open.next_of_all() else { return false };
        if let Ok(Some(window)) = self.open.take(&key) {
            let text = crate::api::state::texts_of(&key).concat();
            let key = Value::parse_number(&text)
                .filter(|number| number.key() == text)
                .unwrap_or(Value::Text(&text));
            let means: Vec<_> =
                window.means(&self.config.fields).map(|(field, mean)| (field, Value::float(mean))).collect();
            out.push_as(
                stored_rank(window.priority),
                weir_record::Record::from_iter([(self.config.key.as_str(), key)]).with(&means),
            );
        }
        true
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.open.show(query, |window| {
            let means: serde_json::Value = window.means(&self.config.fields).collect();
            serde_json::json!({"count": window.count, "means": means})
        })
    }

    state_is_in!(open);
}
