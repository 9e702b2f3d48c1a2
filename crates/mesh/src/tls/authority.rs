//! Makes keys and certificates, and the files that hold them.

use std::{
    fs,
    io::Write,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown},
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
};

use super::{
    CA_FILE, CA_KEY_FILE, Role, UNIT_PREFIX, certificate::ENROLLED_AT, fingerprint, role::write_limits,
};
use crate::settings::Usage;

/// A gateway's clock may be behind.
const BACKDATED: Duration = Duration::from_secs(86_400);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// Its own first, in PEM.
    pub certificates: String,
}

/// Whom a certificate is for.
pub struct Subject<'a> {
    pub role: &'a Role,
    pub name: &'a str,
    /// Where it serves, for clients other than Weir's own.
    pub hosts: Vec<String>,
    /// Only for a node that has enrolled.
    pub site: Option<&'a str>,
    pub valid_for: Duration,
    /// Only its teams and its sites count.
    pub limits: weir_proto::v1::Grant,
}

/// A public key whose holder has shown that it has the private one.
pub struct Applicant(rcgen::PublicKey);

impl Applicant {
    pub fn from_request(pem: &str) -> anyhow::Result<Applicant> {
        Ok(Applicant(CertificateSigningRequestParams::from_pem(pem)?.public_key))
    }

    pub fn key(&self) -> String {
        fingerprint(&self.0.subject_public_key_info())
    }
}

/// In PEM.
pub fn new_key() -> anyhow::Result<String> {
    Ok(KeyPair::generate()?.serialize_pem())
}

pub fn signing_request(key_pem: &str) -> anyhow::Result<String> {
    Ok(CertificateParams::default().serialize_request(&KeyPair::from_pem(key_pem)?)?.pem()?)
}

fn settings(name: &str, hosts: Vec<String>, valid_for: Duration) -> Result<CertificateParams, Usage> {
    let mut settings = CertificateParams::new(hosts).map_err(|error| Usage(format!("--host: {error}")))?;
    let now = SystemTime::now();
    (settings.not_before, settings.not_after) = ((now - BACKDATED).into(), (now + valid_for).into());
    settings.distinguished_name = DistinguishedName::new();
    settings.distinguished_name.push(DnType::CommonName, name);
    Ok(settings)
}

impl Authority {
    pub fn create(directory: &Path, valid_for: Duration) -> anyhow::Result<()> {
        // Two that are trusted side by side, while one replaces the other, must not share a name.
        let mut settings =
            settings(&format!("Weir CA {:08x}", rand::random::<u32>()), Vec::new(), valid_for)?;
        settings.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        settings.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        write_files(
            directory,
            &[(CA_KEY_FILE, &key.serialize_pem()), (CA_FILE, &settings.self_signed(&key)?.pem())],
        )
    }

    pub fn open(directory: &Path) -> Result<Authority, Usage> {
        let read = || {
            let certificates = fs::read_to_string(directory.join(CA_FILE))?;
            let key = KeyPair::from_pem(&fs::read_to_string(directory.join(CA_KEY_FILE))?)?;
            anyhow::Ok(Authority { issuer: Issuer::from_ca_cert_pem(&certificates, key)?, certificates })
        };
        let shown = directory.display();
        read().map_err(|error| {
            Usage(format!("{shown} has no usable authority ({error}); make one with `weir certs init`"))
        })
    }

    /// In PEM.
    pub fn certify(&self, applicant: &Applicant, subject: Subject) -> anyhow::Result<String> {
        let Subject { role, name, mut hosts, site, valid_for, limits } = subject;
        let serves = role.right().is_none();
        hosts.extend(["localhost", "127.0.0.1"].map(str::to_owned).into_iter().filter(|_| serves));
        let mut settings = settings(name, hosts, valid_for)?;
        settings.distinguished_name.push(
            DnType::OrganizationalUnitName,
            format!("{UNIT_PREFIX}{}{}", role.word(), write_limits(&limits)),
        );
        if let Some(site) = site {
            settings.distinguished_name.push(DnType::LocalityName, format!("{ENROLLED_AT}{site}"));
        }
        // The default is made of the key, which a renewal keeps.
        settings.serial_number = Some(rcgen::SerialNumber::from_slice(&rand::random::<[u8; 16]>()));
        (settings.is_ca, settings.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        settings.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        settings.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        settings.extended_key_usages.extend(serves.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        Ok(settings.signed_by(&applicant.0, &self.issuer)?.pem())
    }
}

/// Each file is replaced whole, since a program may be reading it.
pub fn write_files(directory: &Path, files: &[(&str, &str)]) -> anyhow::Result<()> {
    let write = |(name, text): &(&str, &str)| {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(text.as_bytes())?;
        let is_certificate = name.ends_with(".pem") && !name.ends_with("key.pem");
        let mode = if is_certificate { 0o644 } else { 0o600 };
        file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        // Root may be renewing for another user.
        let _ =
            directory.join(name).metadata().and_then(|old| fchown(&file, Some(old.uid()), Some(old.gid())));
        file.as_file().sync_all()?;
        file.persist(directory.join(name))?;
        fs::File::open(directory)?.sync_all()
    };
    files.iter().try_for_each(write).with_context(|| format!("cannot write to {}", directory.display()))
}
