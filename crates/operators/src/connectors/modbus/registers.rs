//! Joins a register map into requests, and reads values from the words that come back.

use weir_record::Value;

use super::{Register, Table, Type};
use crate::connectors::widened;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub table: Table,
    pub address: u16,
    pub count: u16,
    /// These are indices into the map.
    pub registers: Vec<usize>,
}

impl Request {
    pub fn of_one(map: &[Register], index: usize) -> Request {
        let Register { table, address, words, .. } = map[index];
        Request { table, address, count: words, registers: vec![index] }
    }
}

/// No value is divided between two requests, since it could change in between.
pub fn join(map: &[Register], max_gap: u16) -> Vec<Request> {
    let mut singles = Vec::from_iter((0..map.len()).map(|index| Request::of_one(map, index)));
    singles.sort_by_key(|own| (own.table, own.address));
    let mut requests: Vec<Request> = Vec::new();
    for next in singles {
        // These are the protocol's limits.
        let most = if next.table >= Table::Coil { 2000 } else { 125 };
        let span = |last: &Request| u32::from(next.address - last.address) + u32::from(next.count);
        let fits = |last: &&mut Request| {
            last.table == next.table
                && next.address - last.address <= last.count + max_gap
                && span(last) <= most
        };
        match requests.last_mut().filter(fits) {
            Some(last) => {
                last.count = last.count.max(span(last) as u16);
                last.registers.extend(next.registers);
            }
            None => requests.push(next),
        }
    }
    requests
}

impl Register {
    /// Appends the value of its words as JSON. A bit comes as a word too.
    pub fn write(&self, words: &[u16], out: &mut Vec<u8>) {
        let mut words = Vec::from_iter(words.iter().map(|word| {
            if self.has_low_byte_first && self.table < Table::Coil { word.swap_bytes() } else { *word }
        }));
        if self.has_low_word_first {
            words.reverse();
        }
        let (bits, unused) =
            (words.iter().fold(0, |bits, word| bits << 16 | u64::from(*word)), 64 - 16 * words.len());
        let (signed, is_raw) = ((bits << unused) as i64 >> unused, self.scale == 1.0 && self.offset == 0.0);
        let number = match self.kind {
            Type::Bit(index) => return Value::Bool(bits >> index & 1 == 1).write_json(out),
            Type::Signed if is_raw => return Value::Integer(signed).write_json(out),
            Type::Unsigned if is_raw => return out.extend(bits.to_string().bytes()),
            Type::Signed => signed as f64,
            Type::Unsigned => bits as f64,
            Type::Float if self.words == 2 => widened(f32::from_bits(bits as u32)),
            Type::Float => f64::from_bits(bits),
        };
        // Rounding to the digits that a float is sure of makes 213 times 0.1 come out as 21.3.
        let scaled = || {
            let product = number * self.scale;
            let decimals = 14.0 - product.abs().max(self.offset.abs()).log10().floor();
            format!("{:.*}", decimals.clamp(0.0, 300.0) as usize, product + self.offset)
                .parse()
                .unwrap_or(f64::NAN)
        };
        Value::float(if is_raw { number } else { scaled() }).write_json(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn register(table: Table, address: u16, kind: Type, words: u16) -> Register {
        let name = String::new();
        Register {
            name,
            table,
            address,
            words,
            kind,
            has_low_word_first: false,
            has_low_byte_first: false,
            scale: 1.0,
            offset: 0.0,
        }
    }

    #[test]
    fn neighbours_share_a_request_within_the_limits() {
        let spans =
            |map: &[Register], gap| Vec::from_iter(join(map, gap).iter().map(|own| (own.address, own.count)));
        let at = |address, words| register(Table::Holding, address, Type::Unsigned, words);
        let map = [
            at(2, 2),
            at(0, 2),
            at(0, 1),
            at(6, 1),
            register(Table::Input, 4, Type::Signed, 1),
            at(65_534, 2),
        ];
        assert_eq!(spans(&map, 0), [(0, 4), (6, 1), (65_534, 2), (4, 1)]);
        assert_eq!(spans(&map, 2), [(0, 7), (65_534, 2), (4, 1)]);
        assert_eq!(spans(&Vec::from_iter((0..70).map(|index| at(2 * index, 2))), 0), [(0, 124), (124, 16)]);
    }

    #[test]
    fn words_become_numbers() {
        let of = |kind, words| register(Table::Holding, 0, kind, words);
        for (register, words, expected) in [
            (of(Type::Signed, 1), &[0xfffe][..], "-2"),
            (of(Type::Unsigned, 1), &[0xfffe], "65534"),
            (of(Type::Signed, 2), &[0xffff, 0], "-65536"),
            (of(Type::Unsigned, 4), &[0xffff; 4], "18446744073709551615"),
            (of(Type::Float, 2), &[0x41aa, 0x6666], "21.3"),
            (of(Type::Float, 2), &[0x7fc0, 0], "null"),
            (Register { has_low_word_first: true, ..of(Type::Float, 2) }, &[0x6666, 0x41aa], "21.3"),
            (Register { has_low_byte_first: true, ..of(Type::Float, 2) }, &[0xaa41, 0x6666], "21.3"),
            (Register { scale: 0.1, ..of(Type::Signed, 1) }, &[213], "21.3"),
            (Register { scale: 0.1, offset: -40.0, ..of(Type::Unsigned, 1) }, &[401], "0.1"),
            (Register { scale: 0.1, offset: -40.0, ..of(Type::Unsigned, 1) }, &[400], "0.0"),
            (of(Type::Bit(3), 1), &[8], "true"),
        ] {
            let mut out = Vec::new();
            register.write(words, &mut out);
            assert_eq!(String::from_utf8(out).unwrap(), expected);
        }
    }
}
