//! Mutual TLS. A peer is known by its certificate's role and not by its address, which on a gateway changes.

pub mod access;
pub mod authority;
mod certificate;
mod credentials;
mod role;
mod stream;
mod token;

use std::{path::PathBuf, sync::Arc};

use crate::settings::Usage;
use certificate::UNIT_PREFIX;
pub use certificate::{Holder, fingerprint, holder_of};
pub(crate) use credentials::visitor;
pub use credentials::{Credentials, provider, to_other_server};
pub use role::Role;
pub(crate) use stream::{Secured, accept, connect, visit};
pub use token::Token;

/// What `weir certs init` calls the key of its authority.
pub const CA_KEY_FILE: &str = "ca-key.pem";
/// The files of an identity.
pub const CA_FILE: &str = "ca.pem";
pub const CERT_FILE: &str = "cert.pem";
pub const KEY_FILE: &str = "key.pem";

/// Flags for both ends of a connection.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct TlsArgs {
    /// Use mutual TLS, with the ca.pem, cert.pem and key.pem that `weir certs issue` wrote here
    #[arg(long, value_name = "DIR", env = "WEIR_TLS_DIR")]
    pub tls_dir: Option<PathBuf>,
    /// The certificate authorities to trust, in place of ca.pem
    #[arg(long, value_name = "FILE", env = "WEIR_TLS_CA")]
    pub tls_ca: Option<PathBuf>,
    /// Its certificate and any intermediates, in place of cert.pem
    #[arg(long, value_name = "FILE", env = "WEIR_TLS_CERT")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in place of key.pem
    #[arg(long, value_name = "FILE", env = "WEIR_TLS_KEY")]
    pub tls_key: Option<PathBuf>,
    /// Without TLS, allow connections beyond loopback, to and from anyone who can reach them
    #[arg(long, env = "WEIR_INSECURE", value_parser = clap::builder::BoolishValueParser::new())]
    pub insecure: bool,
}

impl TlsArgs {
    pub const VARIABLES: [&str; 4] = ["WEIR_TLS_DIR", "WEIR_TLS_CA", "WEIR_TLS_CERT", "WEIR_TLS_KEY"];

    /// `None` for plaintext.
    pub fn credentials(&self) -> Result<Option<Arc<Credentials>>, Usage> {
        let named = [(&self.tls_ca, CA_FILE), (&self.tls_cert, CERT_FILE), (&self.tls_key, KEY_FILE)];
        match named.map(|(file, name)| file.clone().or_else(|| Some(self.tls_dir.as_ref()?.join(name)))) {
            [None, None, None] => Ok(None),
            [Some(ca), Some(cert), Some(key)] => Credentials::load([ca, cert, key])
                .map(|loaded| Some(loaded.into()))
                .map_err(|error| Usage(format!("{error:#}"))),
            _ => Err(Usage("TLS needs --tls-dir, or all of --tls-ca, --tls-cert and --tls-key".to_owned())),
        }
    }
}

pub(crate) fn hex(digest: sha2::Sha256) -> String {
    sha2::Digest::finalize(digest).iter().map(|byte| format!("{byte:02x}")).collect()
}
