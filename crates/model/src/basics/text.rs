//! Turns users' bytes into text.

use std::borrow::Cow;

/// Decodes UTF-8, or what a byte-order mark names. The error holds the text with U+FFFD for bad bytes.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed { Err(text) } else { Ok(text) }
}
