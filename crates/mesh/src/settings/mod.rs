//! What all of the other folders need to know of a program's settings.

/// How long the answer to a probe of a silent connection may take. Clients of a moment also probe after this long.
pub const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(5);

/// A fault in what the user asked for, as against a failure to do it. It exits with status 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}
