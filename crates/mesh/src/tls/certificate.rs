//! What a certificate says of its holder.

use sha2::{Digest, Sha256};
use x509_parser::{
    extensions::GeneralName,
    prelude::{X509Certificate, X509Version},
};

use rustls::pki_types::{CertificateDer, pem::PemObject};
use weir_proto::v1 as pb;

use super::role::{Role, read_limits};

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
    /// The common name, or else the SPIFFE id.
    pub name: String,
    /// Weir's own programs have none.
    pub grants: Vec<pb::Grant>,
    /// The id of the token that stands in for a certificate. `key` is then the hash of its secret.
    pub token: Option<String>,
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

/// Reads the first certificate of a PEM file.
pub fn holder_of(pem: &[u8]) -> Option<Holder> {
    let der = CertificateDer::from_pem_slice(pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(pem)).ok()?;
    Some(read(&der).holder).filter(|holder| !holder.key.is_empty())
}

pub fn read(der: &[u8]) -> Claims {
    let found = match x509_parser::parse_x509_certificate(der) {
        Ok((_, found)) => found,
        Err(_) if der.is_empty() => {
            let role = Err("the caller has no certificate or token".to_owned());
            return Claims { role, holder: Holder::default() };
        }
        Err(error) => {
            return Claims {
                role: Err(format!("the certificate cannot be read: {error}")),
                holder: Holder::default(),
            };
        }
    };
    let site =
        found.subject().iter_locality().find_map(|place| place.as_str().ok()?.strip_prefix(ENROLLED_AT));
    let role = role(&found);
    let grant = |(role, limits): &(Role, pb::Grant)| {
        Some(pb::Grant { right: role.right()?.into(), ..limits.clone() })
    };
    let holder = Holder {
        name: common_name(&found).or_else(|| uris(&found).next()).unwrap_or_default().to_owned(),
        grants: role.iter().filter_map(grant).collect(),
        token: None,
        key: fingerprint(found.public_key().raw),
        expires_at: found.validity().not_after.timestamp(),
        enrolled_at: site.map(str::to_owned),
        is_revoked: false,
    };
    Claims { role: role.map(|(role, _)| role), holder }
}

fn common_name<'a>(certificate: &'a X509Certificate) -> Option<&'a str> {
    certificate.subject().iter_common_name().next()?.as_str().ok()
}

fn uris<'a>(certificate: &'a X509Certificate) -> impl Iterator<Item = &'a str> {
    let names = certificate.subject_alternative_name().ok().flatten().into_iter();
    names.flat_map(|names| &names.value.general_names).filter_map(|name| match name {
        GeneralName::URI(uri) => Some(*uri),
        _ => None,
    })
}

/// Returns the role with its limits.
fn role(certificate: &X509Certificate) -> Result<(Role, pb::Grant), String> {
    if certificate.version() != X509Version::V3 {
        return Err("the certificate is not X.509 version 3; issue it with extensions".to_owned());
    }
    let subject = certificate.subject();
    let name = common_name(certificate).unwrap_or_default();
    let units =
        subject.iter_organizational_unit().filter_map(|unit| unit.as_str().ok()?.strip_prefix(UNIT_PREFIX));
    let uris = uris(certificate).filter_map(|uri| {
        let path = uri.strip_prefix("spiffe://")?.split_once('/')?.1.strip_prefix("weir/")?;
        Some(path.split_once('/').unwrap_or((path, "")))
    });
    let parse = |(text, name): (&str, &str)| {
        let (role, limits) = text.split_once('?').unwrap_or((text, ""));
        Some((Role::parse(role, name)?, read_limits(limits)?))
    };
    let mut roles: Vec<_> = units.map(|unit| (unit, name)).chain(uris).filter_map(parse).collect();
    roles.dedup();
    match <[_; 1]>::try_from(roles) {
        Ok([role]) => Ok(role),
        Err(roles) => Err(format!(
            "the certificate names {}; its subject needs one OU such as weir-admin, weir-viewer, weir-analyzer or weir-agent",
            if roles.is_empty() { "no role" } else { "several roles" }
        )),
    }
}
