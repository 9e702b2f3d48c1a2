//! Parses the SenML text in a field.

use weir_model::{
    catalog::{FieldUse, Settings, settings::text_or},
    reader::Fields,
};
use weir_record::{Value, formats::senml};

use crate::api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out};

pub const KIND: Kind =
    Kind::new("senml-parse", "Parses the SenML text in a field", read).stateless().described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Replaces a record with the records that the SenML text in one of its fields holds. Use it after \
        a source with `format: lines` to do the parsing on another node. It reads the text as the [input \
        format](../connectors.md#input-formats) `senml` does.\n\n\
        The text is a RIoTBench row, which gives one record, or an RFC 8428 JSON pack, which gives one \
        for each base name and time. Each entry becomes a field. An entry without a name is called \
        `value` and keeps its `unit`, a sum beside a value is called `NAME_sum`, and a name that comes \
        again at the same time starts another record. For example, \
        `[{\"bn\":\"pump-\",\"bt\":1700000000,\"n\":\"flow\",\"v\":3.5}]` becomes \
        `{\"flow\":3.5,\"base_name\":\"pump-\",\"timestamp\":1700000000000}`.\n\n\
        The time goes into `timestamp`, in milliseconds. A pack's relative time goes into `time_offset`, \
        except at a network source, where it counts from the message's arrival. A pack whose base name \
        or base unit is over 256 bytes is rejected, because each of its records gets a copy.",
    example: "{field: line}",
    settings: &[("field", "The field that holds the SenML text. The default is `line`.")],
};

#[derive(Clone, Debug, PartialEq)]
struct SenmlParse {
    field: String,
}

fn read(fields: &Fields) -> Option<Config> {
    Some(Config::of(SenmlParse { field: text_or(fields, "field", "line") }))
}

impl Settings for SenmlParse {
    fn fields(&self) -> FieldUse {
        FieldUse::default().reading("field", [&self.field])
    }
}

impl Build for SenmlParse {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(self.clone()))
    }
}

impl Operator for SenmlParse {
    fn process(&mut self, input: &Input, out: &mut Out) -> Result<(), String> {
        let (Value::Text(row) | Value::Json(row)) = input.record.require(&self.field)? else {
            return Err(format!("the field `{}` is not text", self.field));
        };
        let mut records = Vec::new();
        senml::parse(row, senml::Options::default(), &mut records)?;
        records.into_iter().for_each(|record| out.push(record));
        Ok(())
    }
}
