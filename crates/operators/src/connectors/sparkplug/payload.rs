//! The parts of a Sparkplug B payload that Weir reads, and their values as JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::{Message, Oneof};
use serde_json::{Value as Json, json};

use crate::connectors::widened;

pub const BOOLEAN: u32 = 11;
/// The types of arrays start with this number, in the order of the types of their elements.
const FIRST_ARRAY: u32 = 22;

#[derive(Message)]
pub struct Payload {
    #[prost(uint64, optional, tag = "1")]
    pub timestamp: Option<u64>,
    #[prost(message, repeated, tag = "2")]
    pub metrics: Vec<Metric>,
    #[prost(uint64, optional, tag = "3")]
    pub seq: Option<u64>,
    #[prost(string, optional, tag = "4")]
    pub uuid: Option<String>,
}

#[derive(Clone, Message)]
pub struct Metric {
    #[prost(string, optional, tag = "1")]
    pub name: Option<String>,
    #[prost(uint64, optional, tag = "2")]
    pub alias: Option<u64>,
    #[prost(uint64, optional, tag = "3")]
    pub timestamp: Option<u64>,
    #[prost(uint32, optional, tag = "4")]
    pub datatype: Option<u32>,
    #[prost(bool, tag = "5")]
    pub is_historical: bool,
    #[prost(bool, tag = "7")]
    pub is_null: bool,
    #[prost(message, optional, tag = "9")]
    pub properties: Option<Properties>,
    #[prost(oneof = "Datum", tags = "10, 11, 12, 13, 14, 15, 16, 17, 18")]
    pub datum: Option<Datum>,
}

#[derive(Clone, Oneof)]
pub enum Datum {
    #[prost(uint32, tag = "10")]
    Int(u32),
    #[prost(uint64, tag = "11")]
    Long(u64),
    #[prost(float, tag = "12")]
    Float(f32),
    #[prost(double, tag = "13")]
    Double(f64),
    #[prost(bool, tag = "14")]
    Boolean(bool),
    #[prost(string, tag = "15")]
    Text(String),
    #[prost(bytes, tag = "16")]
    Bytes(Vec<u8>),
    #[prost(message, tag = "17")]
    DataSet(DataSet),
    #[prost(message, tag = "18")]
    Template(Template),
}

#[derive(Clone, Message)]
pub struct Properties {
    #[prost(string, repeated, tag = "1")]
    keys: Vec<String>,
    #[prost(message, repeated, tag = "2")]
    values: Vec<Property>,
}

#[derive(Clone, Message)]
struct Property {
    #[prost(uint32, optional, tag = "3")]
    int: Option<u32>,
}

#[derive(Clone, Message)]
pub struct Template {
    #[prost(message, repeated, tag = "2")]
    pub metrics: Vec<Metric>,
    #[prost(bool, tag = "5")]
    pub is_definition: bool,
}

#[derive(Clone, Message)]
pub struct DataSet {
    #[prost(string, repeated, tag = "2")]
    columns: Vec<String>,
    #[prost(uint32, repeated, packed = "false", tag = "3")]
    types: Vec<u32>,
    #[prost(message, repeated, tag = "4")]
    rows: Vec<Row>,
}

#[derive(Clone, Message)]
struct Row {
    #[prost(message, repeated, tag = "1")]
    cells: Vec<Cell>,
}

#[derive(Clone, Message)]
struct Cell {
    #[prost(uint32, optional, tag = "1")]
    int: Option<u32>,
    #[prost(uint64, optional, tag = "2")]
    long: Option<u64>,
    #[prost(float, optional, tag = "3")]
    float: Option<f32>,
    #[prost(double, optional, tag = "4")]
    double: Option<f64>,
    #[prost(bool, optional, tag = "5")]
    boolean: Option<bool>,
    #[prost(string, optional, tag = "6")]
    text: Option<String>,
}

/// Signed numbers travel as their bits, so only the type tells -1 from 255.
fn integer(bits: u64, datatype: u32) -> Json {
    match datatype {
        1 => json!(bits as i8),
        2 => json!(bits as i16),
        3 => json!(bits as i32),
        4 => json!(bits as i64),
        _ => json!(bits),
    }
}

/// Numbers are little-endian. Booleans follow their count, from the highest bit on, and each text ends with a NUL.
fn array(bytes: &[u8], element: u32) -> Option<Json> {
    let width = match element {
        1..=8 => 1 << ((element - 1) % 4),
        9 => 4,
        10 | 13 => 8,
        BOOLEAN => {
            let (count, rest) = bytes.split_first_chunk()?;
            let bits = rest.iter().flat_map(|byte| (0..8).map(move |index| byte << index >= 0x80));
            return Some(bits.take(u32::from_le_bytes(*count) as usize).collect());
        }
        12 => return Some(std::str::from_utf8(bytes).ok()?.split_terminator('\0').collect()),
        _ => return None,
    };
    let number = |own: &[u8]| match (own.iter().rfold(0, |bits, byte| bits << 8 | u64::from(*byte)), element)
    {
        (bits, 9) => json!(widened(f32::from_bits(bits as u32))),
        (bits, 10) => json!(f64::from_bits(bits)),
        (bits, _) => integer(bits, element),
    };
    bytes.len().is_multiple_of(width).then(|| bytes.chunks(width).map(number).collect())
}

impl DataSet {
    /// The rows are lists, since objects would repeat the names of the columns without bound.
    fn to_json(&self) -> Json {
        let cell = |(own, datatype): (&Cell, &u32)| {
            let number = own.int.map(u64::from).or(own.long).map(|bits| integer(bits, *datatype));
            let fraction = own.float.map(widened).or(own.double).map(Json::from);
            number.or(fraction).or(own.boolean.map(Json::from)).unwrap_or_else(|| json!(own.text))
        };
        let rows = self.rows.iter().map(|row| row.cells.iter().zip(&self.types).map(cell).collect::<Json>());
        json!({"columns": self.columns, "rows": rows.collect::<Json>()})
    }
}

impl Metric {
    /// Returns `None` if the value does not fit its type.
    pub fn value(&self, datatype: u32) -> Option<Json> {
        Some(match self.datum.as_ref().filter(|_| !self.is_null) {
            None | Some(Datum::Template(_)) => Json::Null,
            Some(Datum::Int(bits)) => integer((*bits).into(), datatype),
            Some(Datum::Long(bits)) => integer(*bits, datatype),
            Some(Datum::Float(own)) => json!(widened(*own)),
            Some(Datum::Double(own)) => json!(own),
            Some(Datum::Boolean(own)) => json!(own),
            Some(Datum::Text(own)) => json!(own),
            Some(Datum::Bytes(own)) if datatype >= FIRST_ARRAY => array(own, datatype - FIRST_ARRAY + 1)?,
            Some(Datum::Bytes(own)) => json!(BASE64_STANDARD.encode(own)),
            Some(Datum::DataSet(own)) => own.to_json(),
        })
    }

    /// The standard's codes are 192 for good, 0 for bad and 500 for stale.
    pub fn quality(&self) -> &'static str {
        let mut properties = self.properties.iter().flat_map(|own| own.keys.iter().zip(&own.values));
        match properties.find(|(key, _)| *key == "Quality").and_then(|(_, own)| own.int) {
            None | Some(192..=255) => "good",
            Some(500) => "stale",
            Some(_) => "bad",
        }
    }
}
