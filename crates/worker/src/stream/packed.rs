//! Events as they lie in an encoded `Batch`. The same copy is both sent and kept.
//!
//! The generated messages would take an allocation and several atomic counts for each event, so this file reads
//! and writes the one repeated field by itself.

use bytes::{Buf, Bytes};
use prost::{
    DecodeError, Message,
    encoding::{self, DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint},
};
use weir_model::pipeline::priority;
use weir_operators::api::clock::{self, Nanos};
use weir_proto::v1::{self as pb, frame::Body};
use weir_record::Record;

use super::event::Event;

/// These are the numbers of `Frame.batch` and `Batch.events`, and of the fields of an `Event`.
const BATCH: u32 = 4;
const EVENTS: u32 = 4;
const ORIGIN: u32 = 1;
const OFFSET: u32 = 2;
const AGE: u32 = 3;
const RECORD: u32 = 4;
const PRIORITY: u32 = 5;
const BRANCH: u32 = 7;

#[derive(Clone, Default)]
pub struct Packed {
    /// Other fields of the batch may lie between the events.
    pub bytes: Bytes,
    pub count: u64,
}

/// This is a frame's body. If it is a batch, its events are here beside it.
pub struct Payload(pub Body, pub Packed);

impl From<Body> for Payload {
    fn from(body: Body) -> Payload {
        Payload(body, Packed::default())
    }
}

impl Packed {
    /// The events' ages are measured at `now`.
    pub fn of<'a>(events: impl Iterator<Item = &'a Event>, capacity: u64, now: Nanos) -> Packed {
        let (mut bytes, mut count) = (Vec::with_capacity(capacity as usize), 0);
        for event in events {
            write_event(event, now, &mut bytes);
            count += 1;
        }
        Packed { bytes: bytes.into_boxed_slice().into(), count }
    }

    /// `aged_at` is the moment at which the ages were measured. The events end at the first damaged one.
    pub fn events(&self, aged_at: Nanos) -> impl Iterator<Item = Event> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            loop {
                match decode_key(&mut rest).ok()? {
                    (EVENTS, WireType::LengthDelimited) => {
                        let event = read_event(delimited(&mut rest)?, aged_at);
                        if event.is_none() {
                            tracing::warn!("a batch has a damaged event");
                        }
                        return event;
                    }
                    (tag, wire_type) => skip(wire_type, tag, &mut rest).ok()?,
                }
            }
        })
    }
}

#[inline(always)]
fn write_event(event: &Event, now: Nanos, out: &mut Vec<u8>) {
    let (age, priority, size) = (clock::age(event.born, now), event.wire_priority(), event.record.size());
    let numbers = [(OFFSET, event.offset), (AGE, age), (PRIORITY, priority as u64)];
    let numbers = || numbers.iter().filter(|(_, number)| *number != 0);
    let length = encoding::fixed64::encoded_len(ORIGIN, &event.origin)
        + numbers().map(|(tag, number)| encoding::uint64::encoded_len(*tag, number)).sum::<usize>()
        + if event.branch == 0 { 0 } else { encoding::fixed32::encoded_len(BRANCH, &event.branch) }
        + (encoding::key_len(RECORD) + prost::length_delimiter_len(size) + size);
    // The short fields gather on the stack, since each write to a vector checks its capacity.
    let (mut head, mut end) = ([0; 64], 0);
    let mut put = |tag: u32, wire_type: WireType, mut number: u64| {
        head[end] = (tag << 3) as u8 | wire_type as u8;
        end += 1;
        if let WireType::SixtyFourBit | WireType::ThirtyTwoBit = wire_type {
            head[end..end + 8].copy_from_slice(&number.to_le_bytes());
            return end += if wire_type == WireType::SixtyFourBit { 8 } else { 4 };
        }
        while number >= 0x80 {
            (head[end], end, number) = (number as u8 | 0x80, end + 1, number >> 7);
        }
        (head[end], end) = (number as u8, end + 1);
    };
    put(EVENTS, WireType::LengthDelimited, length as u64);
    put(ORIGIN, WireType::SixtyFourBit, event.origin);
    numbers().for_each(|(tag, number)| put(*tag, WireType::Varint, *number));
    if event.branch != 0 {
        put(BRANCH, WireType::ThirtyTwoBit, event.branch.into());
    }
    put(RECORD, WireType::LengthDelimited, size as u64);
    out.extend_from_slice(&head[..end]);
    out.extend_from_slice(event.record.bytes());
}

#[inline(always)]
fn read_event(mut rest: &[u8], aged_at: Nanos) -> Option<Event> {
    let (mut origin, mut offset, mut age, mut priority, mut branch, mut record) = (0, 0, 0, 0, 0, &[][..]);
    while !rest.is_empty() {
        match decode_key(&mut rest).ok()? {
            (ORIGIN, WireType::SixtyFourBit) => origin = rest.try_get_u64_le().ok()?,
            (OFFSET, WireType::Varint) => offset = decode_varint(&mut rest).ok()?,
            (AGE, WireType::Varint) => age = decode_varint(&mut rest).ok()?,
            (RECORD, WireType::LengthDelimited) => record = delimited(&mut rest)?,
            (PRIORITY, WireType::Varint) => priority = decode_varint(&mut rest).ok()? as i32,
            (BRANCH, WireType::ThirtyTwoBit) => branch = rest.try_get_u32_le().ok()?,
            (ORIGIN | OFFSET | AGE | RECORD | PRIORITY | BRANCH, _) => return None,
            (tag, wire_type) => skip(wire_type, tag, &mut rest).ok()?,
        }
    }
    let (born, priority) =
        (clock::birth(age, aged_at), priority::rank(priority.try_into().unwrap_or_default()));
    Some(Event { origin, offset, born, priority, branch, record: Record::from_bytes(record) })
}

#[inline(always)]
fn delimited<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = decode_varint(rest).ok()?;
    rest.split_off(..usize::try_from(length).ok()?)
}

fn skip(wire_type: WireType, tag: u32, rest: &mut &[u8]) -> Result<(), DecodeError> {
    encoding::skip_field(wire_type, tag, rest, DecodeContext::default())
}

/// Encodes a frame up to where its batch's `events` follow.
pub fn encode_frame(mut frame: pb::Frame, events: &Packed) -> Vec<u8> {
    let batch = frame.body.take_if(|body| matches!(body, Body::Batch(_)));
    let mut bytes = frame.encode_to_vec();
    if let Some(Body::Batch(batch)) = batch {
        encode_key(BATCH, WireType::LengthDelimited, &mut bytes);
        encode_varint((batch.encoded_len() + events.bytes.len()) as u64, &mut bytes);
        batch.encode_raw(&mut bytes);
    }
    bytes
}

/// Decodes a frame, but leaves a batch's events as they are.
pub fn decode_frame(mut bytes: Bytes) -> Result<(pb::Frame, Packed), DecodeError> {
    let (mut frame, mut events, context) = (pb::Frame::default(), Packed::default(), DecodeContext::default);
    while !bytes.is_empty() {
        let (tag, wire_type) = decode_key(&mut bytes)?;
        if tag != BATCH {
            frame.merge_field(tag, wire_type, &mut bytes, context())?;
            continue;
        }
        events = Packed::default();
        encoding::bytes::merge(wire_type, &mut events.bytes, &mut bytes, context())?;
        let (mut batch, mut rest) = (pb::Batch::default(), &events.bytes[..]);
        while !rest.is_empty() {
            match decode_key(&mut rest)? {
                (EVENTS, wire_type @ WireType::LengthDelimited) => {
                    skip(wire_type, EVENTS, &mut rest).map(|()| events.count += 1)?
                }
                (tag, wire_type) => batch.merge_field(tag, wire_type, &mut rest, context())?,
            }
        }
        frame.body = Some(Body::Batch(batch));
    }
    Ok((frame, events))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Nanos = 1 << 62;

    fn frame(events: &[Event]) -> pb::Frame {
        let events = events.iter().map(|event| event.to_message(NOW)).collect();
        let batch = pb::Batch { series: 9, lane: 2, first_sequence: 300, events, run: 5, settled: 7 };
        pb::Frame { from: "a".into(), to: "b".into(), epoch: 3, body: Some(Body::Batch(batch)) }
    }

    fn events() -> Vec<Event> {
        let event = |bits: u32| {
            let number = u64::MAX.unbounded_shr(64 - bits);
            Event {
                origin: number,
                offset: number,
                born: NOW - (number >> 2) as Nanos,
                priority: bits as usize % 3,
                branch: number as u32,
                record: Record::from_bytes(&vec![bits as u8; (bits * bits * 5) as usize]),
            }
        };
        (0..=64).map(event).collect()
    }

    #[test]
    fn the_generated_messages_and_these_read_each_other() {
        let (events, generated) = (events(), frame(&events()));
        let packed = Packed::of(events.iter(), 0, NOW);
        let own = [&encode_frame(frame(&[]), &packed), &packed.bytes[..]].concat();
        assert_eq!(pb::Frame::decode(&own[..]).unwrap(), generated);
        for bytes in [own, generated.encode_to_vec()] {
            let (head, packed) = decode_frame(bytes.into()).unwrap();
            assert_eq!((head, packed.count), (frame(&[]), 65));
            assert_eq!(Vec::from_iter(packed.events(NOW)), events);
        }
    }

    #[test]
    fn a_damaged_frame_is_read_to_its_end_only_if_the_generated_message_reads_it() {
        let sound = frame(&events()[..4]).encode_to_vec();
        for (place, byte) in
            (0..sound.len()).flat_map(|place| [0, 0x20, 0x22, 0x7f, 0xff].map(|byte| (place, byte)))
        {
            let mut bytes = sound.clone();
            bytes[place] = byte;
            let packed = decode_frame(bytes.clone().into()).unwrap_or_default().1;
            let own = Vec::from_iter(packed.events(NOW));
            match pb::Frame::decode(&bytes[..]).map(|frame| frame.body) {
                Ok(Some(Body::Batch(batch))) => {
                    let generated = batch.events.into_iter().map(|event| Event::from_message(event, NOW));
                    assert_eq!(own, Vec::from_iter(generated), "{place} {byte}");
                }
                _ => assert!(own.len() < packed.count.max(1) as usize, "{place} {byte}"),
            }
        }
    }
}
