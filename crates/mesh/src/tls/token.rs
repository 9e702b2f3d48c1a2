//! The token with which a gateway joins: `weir1.SECRET.AUTHORITIES`, the last being a SHA-256.

use super::fingerprint;

const VERSION: &str = "weir1";

/// It has no `Debug`, so that it stays out of logs.
pub struct Token<'a>(&'a str);

impl<'a> Token<'a> {
    pub fn generate(authorities_pem: &str) -> String {
        format!("{VERSION}.{:032x}.{}", rand::random::<u128>(), fingerprint(authorities_pem.as_bytes()))
    }

    pub fn parse(text: &'a str) -> Option<Token<'a>> {
        let is_hex =
            |part: &str, length| part.len() == length && part.bytes().all(|digit| digit.is_ascii_hexdigit());
        let parts: Vec<&str> = text.trim().split('.').collect();
        let is_whole = matches!(parts[..], [VERSION, secret, authorities] if is_hex(secret, 32) && is_hex(authorities, 64));
        is_whole.then(|| Token(text.trim()))
    }

    pub fn text(&self) -> &'a str {
        self.0
    }

    /// What may be stored of it.
    pub fn hash(&self) -> String {
        fingerprint(self.0.as_bytes())
    }

    pub fn vouches_for(&self, authorities_pem: &str) -> bool {
        self.0.ends_with(&fingerprint(authorities_pem.as_bytes()))
    }
}
