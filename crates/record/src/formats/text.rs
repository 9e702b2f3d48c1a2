//! Decodes a source of bytes into UTF-8, from the encoding that its byte-order mark names.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use encoding_rs::{Decoder, Encoding, UTF_8};

pub struct Text<R> {
    pub source: BufReader<R>,
    /// UTF-8 passes through as it is, so that a bad byte costs only its own row.
    decoder: Option<Decoder>,
    decoded: Vec<u8>,
    consumed: usize,
}

impl<R: Read + Seek> Text<R> {
    /// Returns the reader, and the offset at which the text starts.
    pub fn new(capacity: usize, source: R) -> io::Result<(Text<R>, u64)> {
        let mut source = BufReader::with_capacity(capacity, source);
        let (encoding, mark) = Encoding::for_bom(source.fill_buf()?).unwrap_or((UTF_8, 0));
        source.consume(mark);
        let decoder = (encoding != UTF_8).then(|| encoding.new_decoder_without_bom_handling());
        Ok((Text { source, decoder, decoded: Vec::new(), consumed: 0 }, mark as u64))
    }

    /// `byte` is an offset in the source, not in the decoded text.
    pub fn seek(&mut self, byte: u64) -> io::Result<()> {
        self.decoder = self.decoder.as_ref().map(|old| old.encoding().new_decoder_without_bom_handling());
        self.consumed = self.decoded.len();
        self.source.seek(SeekFrom::Start(byte)).map(drop)
    }

    /// Returns the buffered text, which is empty only at the end of the source.
    #[inline]
    pub fn available(&mut self) -> io::Result<&[u8]> {
        let Some(decoder) = &mut self.decoder else { return self.source.fill_buf() };
        while self.consumed == self.decoded.len() {
            let bytes = self.source.fill_buf()?;
            if bytes.is_empty() {
                break;
            }
            self.decoded.resize(2 * bytes.len() + 8, 0);
            let (_, read, written, _) = decoder.decode_to_utf8(bytes, &mut self.decoded, false);
            self.source.consume(read);
            self.decoded.truncate(written);
            self.consumed = 0;
        }
        Ok(&self.decoded[self.consumed..])
    }

    /// Consumes decoded bytes, and returns how many bytes of the source they were.
    #[inline]
    pub fn consume(&mut self, bytes: usize) -> u64 {
        if self.decoder.is_none() {
            self.source.consume(bytes);
            return bytes as u64;
        }
        let in_utf16 = |byte: &u8| match byte {
            0x80..0xc0 => 0,
            0xf0.. => 4,
            _ => 2,
        };
        self.consumed += bytes;
        self.decoded[self.consumed - bytes..self.consumed].iter().map(in_utf16).sum()
    }
}
