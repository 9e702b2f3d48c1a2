//! Messages on the socket between an agent and its worker.
//!
//! Each is a length of four bytes, a length-delimited message, and the frame of that message's packet if it has
//! one. The frame lies outside the message so that neither side has to copy it.

use std::io::{self, IoSlice, Read, Write};

use bytes::{Buf, Bytes, BytesMut};
use prost::{DecodeError, Message};

/// This fits a batch or a deployment, with room to spare.
pub const LARGEST_MESSAGE: usize = 32 << 20;
/// Messages are gathered up to this size, so that the other side wakes once for several.
const LARGEST_JOINT_WRITE: usize = 32 << 10;

/// These are messages that wait to be written together.
#[derive(Default)]
pub struct Outgoing {
    bytes: BytesMut,
    /// This ends the last message. It is copied only if another follows, so a large frame never is.
    last: Bytes,
}

impl Outgoing {
    pub fn add(&mut self, message: &impl Message) {
        self.add_with_frame(message, &[], Bytes::new());
    }

    /// The frame consists of `start` and `rest`.
    pub fn add_with_frame(&mut self, message: &impl Message, start: &[u8], rest: Bytes) {
        let length = message.encoded_len();
        let length = prost::length_delimiter_len(length) + length + start.len() + rest.len();
        self.bytes.extend_from_slice(&std::mem::take(&mut self.last));
        self.bytes.extend_from_slice(&(length as u32).to_be_bytes());
        // Encoding into a buffer that grows cannot fail.
        let _ = message.encode_length_delimited(&mut self.bytes);
        self.bytes.extend_from_slice(start);
        self.last = rest;
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() + self.last.len() >= LARGEST_JOINT_WRITE
    }

    pub fn into_buf(self) -> impl Buf {
        self.bytes.chain(self.last)
    }

    pub fn write_to(self, socket: &mut dyn Write) -> io::Result<()> {
        let mut rest = self.into_buf();
        while rest.has_remaining() {
            let mut pieces = [IoSlice::new(&[]); 2];
            rest.chunks_vectored(&mut pieces);
            match socket.write_vectored(&pieces) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                written => rest.advance(written?),
            }
        }
        Ok(())
    }
}

/// Splits what follows the length into the message and the frame.
pub fn decode<M: Message + Default>(mut bytes: Bytes) -> Result<(M, Bytes), DecodeError> {
    Ok((M::decode_length_delimited(&mut bytes)?, bytes))
}

/// Reads what follows the next length.
pub fn read(input: &mut impl Read) -> io::Result<Bytes> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut bytes = vec![0; (u32::from_be_bytes(length) as usize).min(LARGEST_MESSAGE)];
    input.read_exact(&mut bytes).map(|()| bytes.into())
}
