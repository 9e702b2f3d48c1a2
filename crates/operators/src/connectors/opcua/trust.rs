//! Reads OPC UA's certificates, which come as PEM or DER, and decides whether a server's is trusted.

use anyhow::{Context, ensure};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use crate::api::host::Host;

pub fn certificates(path: &str, host: &Host) -> anyhow::Result<Vec<Vec<u8>>> {
    let contents = host.read_secret_file(path)?;
    let mut found =
        Vec::from_iter(CertificateDer::pem_slice_iter(&contents).flatten().map(|own| own.to_vec()));
    if found.is_empty() {
        found.push(contents);
    }
    ensure!(found.iter().all(|own| parse_x509_certificate(own).is_ok()), "{path} is not a certificate");
    Ok(found)
}

/// A server refuses a client that calls itself anything else than its certificate does.
pub fn application_uri(certificate: &[u8]) -> Option<String> {
    let (_, parsed) = parse_x509_certificate(certificate).ok()?;
    let names = parsed.subject_alternative_name().ok()??;
    names
        .value
        .general_names
        .iter()
        .find_map(|name| if let GeneralName::URI(uri) = name { Some(uri.to_string()) } else { None })
}

/// Returns the first certificate of the server's chain, if it is among `trusted` or one of them has issued it.
pub fn check<'a>(chain: &'a [u8], trusted: &[Vec<u8>], url_host: &str) -> anyhow::Result<&'a [u8]> {
    let (rest, parsed) =
        parse_x509_certificate(chain).ok().context("the server has no certificate that can be read")?;
    let (own, subject) = (&chain[..chain.len() - rest.len()], parsed.subject());
    ensure!(
        parsed.validity().is_valid(),
        "the server's certificate ({subject}) has expired, or is not valid yet"
    );
    // One that is trusted by itself needs no name, and those of PLCs seldom have the one that they are reached by.
    if trusted.iter().any(|known| known == own) {
        return Ok(own);
    }
    let has_issued = |issuer: &Vec<u8>| {
        parse_x509_certificate(issuer).is_ok_and(|(_, issuer)| {
            issuer.is_ca()
                && issuer.validity().is_valid()
                && parsed.verify_signature(Some(issuer.public_key())).is_ok()
        })
    };
    ensure!(
        trusted.iter().any(has_issued),
        "`tls.ca` has neither the server's certificate ({subject}) nor its issuer's"
    );
    let address = url_host.parse::<std::net::IpAddr>().ok();
    let is_named = |name: &GeneralName| match (name, address) {
        (GeneralName::DNSName(name), _) => name.eq_ignore_ascii_case(url_host),
        (GeneralName::IPAddress(bytes), Some(std::net::IpAddr::V4(address))) => *bytes == address.octets(),
        (GeneralName::IPAddress(bytes), Some(std::net::IpAddr::V6(address))) => *bytes == address.octets(),
        _ => false,
    };
    let names = parsed.subject_alternative_name().ok().flatten();
    ensure!(
        names.is_some_and(|names| names.value.general_names.iter().any(is_named)),
        "the server's certificate ({subject}) is not for {url_host}"
    );
    Ok(own)
}
