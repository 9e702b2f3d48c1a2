//! All that the aggregates need to know of one field, in a form that can be merged.

use prost::Message;
use weir_record::Value;

use super::{digest::Digest, settings::Function, trace::Trace};

/// Up to here a float holds every integer.
const EXACT_INTEGERS: f64 = (1u64 << 53) as f64;

pub struct Reading<'a> {
    pub raw: &'a [u8],
    pub number: Option<f64>,
    pub is_integer: bool,
    pub needs: Needs,
}

/// This says what the aggregates need of a field, beyond its sums and its ends.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub digest: bool,
    pub trace: bool,
}

#[derive(Clone, Message)]
pub struct Summary {
    #[prost(uint64, tag = "1")]
    count: u64,
    #[prost(double, tag = "2")]
    sum: f64,
    /// This sums the squared distances from the mean, which stays accurate where a sum of squares does not.
    #[prost(double, tag = "3")]
    spread: f64,
    #[prost(double, tag = "4")]
    min: f64,
    #[prost(double, tag = "5")]
    max: f64,
    #[prost(bool, tag = "6")]
    has_floats: bool,
    #[prost(bytes = "vec", tag = "7")]
    first: Vec<u8>,
    #[prost(sint64, tag = "8")]
    first_at: i64,
    #[prost(bytes = "vec", tag = "9")]
    last: Vec<u8>,
    #[prost(sint64, tag = "10")]
    last_at: i64,
    /// An update has added the field since its pane began, or has begun to read it as a number.
    #[prost(bool, tag = "11")]
    pub lacks_readings: bool,
    #[prost(bool, tag = "12")]
    lacks_numbers: bool,
    /// These two lack some readings if an update has begun to need them since the pane began.
    #[prost(message, optional, boxed, tag = "13")]
    digest: Option<Box<Digest>>,
    #[prost(message, optional, boxed, tag = "14")]
    pub trace: Option<Box<Trace>>,
}

impl Summary {
    pub fn lacking(self, readings: bool, numbers: bool) -> Summary {
        Summary {
            lacks_readings: self.lacks_readings || readings,
            lacks_numbers: self.lacks_numbers || numbers,
            ..self
        }
    }

    pub fn add(&mut self, position: i64, reading: &Reading) {
        self.merge_ends((position, reading.raw), (position, reading.raw));
        let (number, has_floats) = (reading.number.unwrap_or_default(), !reading.is_integer);
        if reading.needs.digest {
            self.digest.get_or_insert_default().add(number, 1);
        }
        if reading.needs.trace {
            self.trace.get_or_insert_default().add(position, number);
        }
        self.merge_numbers(&Summary {
            count: 1,
            sum: number,
            min: number,
            max: number,
            has_floats,
            ..Summary::default()
        });
    }

    /// The readings of `other` must come after these.
    pub fn merge(&mut self, other: &Summary) {
        other.digest.iter().for_each(|digest| self.digest.get_or_insert_default().absorb(digest));
        other.trace.iter().for_each(|trace| self.trace.get_or_insert_default().absorb(trace));
        self.lacks_readings |= other.lacks_readings;
        self.lacks_numbers |= other.lacks_numbers;
        if other.count > 0 {
            self.merge_ends((other.first_at, &other.first), (other.last_at, &other.last));
            self.merge_numbers(other);
        }
    }

    #[inline(always)]
    fn merge_ends(&mut self, first: (i64, &[u8]), last: (i64, &[u8])) {
        if self.count == 0 || first.0 < self.first_at {
            self.first_at = first.0;
            first.1.clone_into(&mut self.first);
        }
        if self.count == 0 || last.0 >= self.last_at {
            self.last_at = last.0;
            last.1.clone_into(&mut self.last);
        }
    }

    #[inline(always)]
    fn merge_numbers(&mut self, other: &Summary) {
        let (own, others) = (self.count as f64, other.count as f64);
        if self.count == 0 {
            (self.min, self.max) = (other.min, other.max);
        } else {
            (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
            self.spread += (other.sum / others - self.sum / own).powi(2) * (own * others / (own + others));
        }
        (self.count, self.sum, self.spread) =
            (self.count + other.count, self.sum + other.sum, self.spread + other.spread);
        self.has_floats |= other.has_floats;
    }

    /// `carried` is the value that the field had when the window began.
    pub fn value(&self, function: Function, bounds: (i64, i64), carried: Option<f64>) -> Value<'_> {
        let as_read = |number: f64| {
            if self.has_floats || number.abs() >= EXACT_INTEGERS {
                Value::float(number)
            } else {
                Value::Integer(number as i64)
            }
        };
        let variance = self.spread / (self.count as f64 - 1.0);
        match function {
            _ if self.lacks_readings || (self.lacks_numbers && function.needs_numbers()) => Value::Null,
            Function::Count => Value::Integer(self.count as i64),
            _ if self.count == 0 => Value::Null,
            Function::Sum => as_read(self.sum),
            Function::Mean => Value::float(self.sum / self.count as f64),
            Function::Min => as_read(self.min),
            Function::Max => as_read(self.max),
            Function::Variance => Value::float(variance),
            Function::Stddev => Value::float(variance.sqrt()),
            Function::Percentile(percent) => {
                let digest = self.digest.as_ref().filter(|digest| digest.count() == self.count);
                digest.map_or(Value::Null, |digest| {
                    Value::float(digest.percentile(percent, (self.min, self.max)))
                })
            }
            Function::TimeMean => {
                let trace = self.trace.as_ref().filter(|trace| trace.count == self.count);
                trace.and_then(|trace| trace.mean(bounds, carried)).map_or(Value::Null, Value::float)
            }
            Function::Partial => Value::Null,
            Function::First => Value::decode(&self.first).unwrap_or(Value::Null),
            Function::Last => Value::decode(&self.last).unwrap_or(Value::Null),
        }
    }
}
