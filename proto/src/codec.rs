//! Protobuf for gRPC, but a request that would take far more memory than its size is refused before it is read.

use std::{collections::HashMap, marker::PhantomData, sync::LazyLock};

use prost::{
    Message,
    bytes::Buf,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_types::{DescriptorProto, FileDescriptorSet, field_descriptor_proto::Type};
use tonic::{
    Status,
    codec::{DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

/// What a request may take: this much, and so many times its size. Real ones stay below a dozen times.
const ALLOWANCE: (usize, usize) = (32 << 20, 16);
/// No smaller request can reach the allowance.
const LARGEST_UNWEIGHED: usize = 64 << 10;
const BYTES_PER_FIELD: usize = 24;
const BYTES_PER_TEXT: usize = 64;
/// Protobuf itself refuses what is deeper.
const DEEPEST: usize = 100;

struct Layout {
    bytes: usize,
    /// By number: the full name of each field's message type.
    messages: HashMap<u32, String>,
}

static LAYOUTS: LazyLock<HashMap<String, Layout>> = LazyLock::new(|| {
    let files = FileDescriptorSet::decode(crate::FILE_DESCRIPTOR_SET).unwrap_or_default().file;
    let mut left: Vec<(String, &DescriptorProto)> = files
        .iter()
        .flat_map(|file| file.message_type.iter().map(|message| (format!(".{}", file.package()), message)))
        .collect();
    let mut layouts = HashMap::new();
    while let Some((scope, message)) = left.pop() {
        let name = format!("{scope}.{}", message.name());
        left.extend(message.nested_type.iter().map(|nested| (name.clone(), nested)));
        let messages = message.field.iter().filter(|field| field.r#type() == Type::Message);
        let messages = messages.map(|field| (field.number() as u32, field.type_name().to_owned())).collect();
        layouts.insert(name, Layout { bytes: BYTES_PER_FIELD * message.field.len().max(1), messages });
    }
    layouts
});

/// Takes about the memory that the message needs from `left`. `None` once that is used up.
/// What is malformed is left for protobuf to refuse.
fn weigh(layout: &Layout, mut bytes: &[u8], left: &mut usize, depth: usize) -> Option<()> {
    *left = left.checked_sub(layout.bytes)?;
    while let Ok((number, wire_type)) = decode_key(&mut bytes) {
        let mut value = bytes;
        if depth > DEEPEST || skip_field(wire_type, number, &mut bytes, DecodeContext::default()).is_err() {
            break;
        }
        if wire_type == WireType::LengthDelimited
            && let Ok(length) = decode_varint(&mut value)
        {
            match layout.messages.get(&number).and_then(|name| LAYOUTS.get(name)) {
                Some(inner) => weigh(inner, value.get(..length as usize)?, left, depth + 1)?,
                None => *left = left.checked_sub(BYTES_PER_TEXT)?,
            }
        }
    }
    Some(())
}

fn is_too_heavy<M>(bytes: &[u8]) -> bool {
    let name = std::any::type_name::<M>().rsplit("::").next().unwrap_or_default();
    let mut left = ALLOWANCE.0 + ALLOWANCE.1 * bytes.len();
    bytes.len() > LARGEST_UNWEIGHED
        && name.ends_with("Request")
        && LAYOUTS
            .get(&format!(".weir.v1.{name}"))
            .is_some_and(|layout| weigh(layout, bytes, &mut left, 0).is_none())
}

pub struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Codec(PhantomData)
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> ProstEncoder<T> {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T, U: Message + Default> Decoder for Codec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        // Tonic hands over a whole message in one piece.
        if is_too_heavy::<U>(buffer.chunk()) {
            return Err(Status::out_of_range(
                "this request has far more items than content; leave out the empty ones",
            ));
        }
        U::decode(buffer).map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1 as pb;

    #[test]
    fn only_requests_of_very_many_nearly_empty_items_are_too_heavy() {
        let is_refused = |operator: pb::Operator, count| {
            let pipelines = vec![pb::Pipeline { operators: vec![operator; 10], ..Default::default() }; count];
            is_too_heavy::<pb::ApplyRequest>(
                &pb::ApplyRequest { pipelines, ..Default::default() }.encode_to_vec(),
            )
        };
        let setting = |name: &str| (name.to_owned(), prost_types::Value::from("temperature".to_owned()));
        let config = Some(prost_types::Struct { fields: ["key", "field", "where"].map(setting).into() });
        assert!(!is_refused(
            pb::Operator { name: "smooth".into(), kind: "kalman".into(), config, ..Default::default() },
            10_000
        ));
        assert!(is_refused(pb::Operator::default(), 30_000));
        assert!(!is_refused(pb::Operator::default(), 100));
    }
}
