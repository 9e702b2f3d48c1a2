//! What a certificate says of its holder.

use sha2::{Digest, Sha256};
use x509_parser::{
    extensions::GeneralName,
    prelude::{X509Certificate, X509Version},
};

use super::access::Role;

/// Without it, a company's own authority would make admins of a department.
pub const UNIT_PREFIX: &str = "weir-";

/// Starts the locality of a node that has enrolled. Its site follows.
pub(super) const ENROLLED_AT: &str = "weir-site:";

pub struct Claims {
    pub role: Result<Role, String>,
    pub holder: Holder,
}

/// All but its role.
#[derive(Clone, Debug, Default)]
pub struct Holder {
    /// The [`fingerprint`] of its SubjectPublicKeyInfo.
    pub key: String,
    /// In seconds since 1970.
    pub expires_at: i64,
    pub enrolled_at: Option<String>,
    /// A connection sets this, since a certificate cannot say it of itself.
    pub is_revoked: bool,
}

/// A SHA-256, in hex.
pub fn fingerprint(bytes: &[u8]) -> String {
    super::hex(Sha256::new_with_prefix(bytes))
}

pub fn read(der: &[u8]) -> Claims {
    let found = match x509_parser::parse_x509_certificate(der) {
        Ok((_, found)) => found,
        Err(error) => {
            return Claims {
                role: Err(format!("the certificate cannot be read: {error}")),
                holder: Holder::default(),
            };
        }
    };
    let site =
        found.subject().iter_locality().find_map(|place| place.as_str().ok()?.strip_prefix(ENROLLED_AT));
    let holder = Holder {
        key: fingerprint(found.public_key().raw),
        expires_at: found.validity().not_after.timestamp(),
        enrolled_at: site.map(str::to_owned),
        is_revoked: false,
    };
    Claims { role: role(&found), holder }
}

fn role(certificate: &X509Certificate) -> Result<Role, String> {
    if certificate.version() != X509Version::V3 {
        return Err("the certificate is not X.509 version 3; issue it with extensions".to_owned());
    }
    let subject = certificate.subject();
    let name = subject.iter_common_name().next().and_then(|name| name.as_str().ok()).unwrap_or_default();
    let units =
        subject.iter_organizational_unit().filter_map(|unit| unit.as_str().ok()?.strip_prefix(UNIT_PREFIX));
    let names = certificate.subject_alternative_name().ok().flatten();
    let uris = names.iter().flat_map(|names| &names.value.general_names).filter_map(|name| {
        let GeneralName::URI(uri) = name else { return None };
        let path = uri.strip_prefix("spiffe://")?.split_once('/')?.1.strip_prefix("weir/")?;
        Some(path.split_once('/').unwrap_or((path, "")))
    });
    let mut roles: Vec<Role> = units
        .map(|unit| (unit, name))
        .chain(uris)
        .filter_map(|(role, name)| Role::parse(role, name))
        .collect();
    roles.dedup();
    match <[Role; 1]>::try_from(roles) {
        Ok([role]) => Ok(role),
        Err(roles) => Err(format!(
            "the certificate names {}; its subject needs one OU of weir-admin, weir-viewer, weir-service or weir-agent",
            if roles.is_empty() { "no role" } else { "several roles" }
        )),
    }
}
