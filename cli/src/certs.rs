//! `certs`: a small certificate authority, for fleets that have none.

use std::{
    fs,
    io::Write,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use serde_json::json;
use time::OffsetDateTime;
use weir_mesh::{
    Usage,
    tls::{CA_KEY_FILE, TlsArgs, UNIT_PREFIX},
};
use weir_model::{Problems, pipeline::check_name, units::DURATION};

use crate::output::{Outcome, Report};

const CA_FILE: &str = "ca.pem";
/// A gateway's clock may be behind.
const BACKDATED: Duration = Duration::from_secs(86_400);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a certificate authority
    Init {
        /// Where to keep it; its key is needed only to issue
        #[arg(long, value_name = "DIR", default_value = "weir-certs")]
        dir: PathBuf,
        #[arg(long, value_name = "DURATION", value_parser = lifetime, default_value = "3650d")]
        valid_for: Duration,
    },
    /// Make or renew an identity: a directory for --tls-dir
    Issue(Issue),
}

#[derive(clap::Args)]
pub struct Issue {
    #[arg(value_parser = ["admin", "viewer", "service", "agent"])]
    role: String,
    /// Whose it is; for an agent, the node's name
    name: String,
    /// The authority's directory
    #[arg(long, value_name = "DIR", default_value = "weir-certs")]
    dir: PathBuf,
    /// Where to write it [default: DIR/NAME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// A host name or address that it serves at, for clients other than Weir's own
    #[arg(long)]
    host: Vec<String>,
    #[arg(long, value_name = "DURATION", value_parser = lifetime, default_value = "365d")]
    valid_for: Duration,
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let seconds = DURATION.parse(text).map_err(|error| format!("{error}; write it like 90d"))?;
    let is_sane = (1.0..=36_500.0 * 86_400.0).contains(&seconds);
    is_sane.then(|| Duration::from_secs_f64(seconds)).ok_or("it must be from 1s to 36500d".to_owned())
}

fn settings(name: &str, hosts: Vec<String>, valid_for: Duration) -> Result<CertificateParams, Usage> {
    let mut settings = CertificateParams::new(hosts).map_err(|error| Usage(format!("--host: {error}")))?;
    let now = OffsetDateTime::now_utc();
    (settings.not_before, settings.not_after) = (now - BACKDATED, now + valid_for);
    settings.distinguished_name = DistinguishedName::new();
    settings.distinguished_name.push(DnType::CommonName, name);
    Ok(settings)
}

/// Each file is replaced whole, since a program may be reading it.
fn write(directory: &Path, files: &[(&str, &str)]) -> anyhow::Result<()> {
    let write = |(name, text): &(&str, &str)| {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(fs::Permissions::from_mode(if name.ends_with("key.pem") {
            0o600
        } else {
            0o644
        }))?;
        // Root may be renewing for another user.
        let _ =
            directory.join(name).metadata().and_then(|old| fchown(&file, Some(old.uid()), Some(old.gid())));
        file.persist(directory.join(name))?.sync_all()
    };
    files.iter().try_for_each(write).with_context(|| format!("cannot write to {}", directory.display()))
}

impl Command {
    pub fn run(self) -> Outcome {
        Ok(match self {
            Command::Init { dir, valid_for } => init(&dir, valid_for)?,
            Command::Issue(issue) => issue.run()?,
        })
    }
}

fn init(directory: &Path, valid_for: Duration) -> anyhow::Result<Report> {
    let shown = directory.display().to_string();
    if [CA_FILE, CA_KEY_FILE].iter().any(|name| directory.join(name).exists()) {
        return Err(Usage(format!("{shown} has an authority already; choose another --dir")).into());
    }
    // Two that are trusted side by side, while one replaces the other, must not share a name.
    let mut settings = settings(&format!("Weir CA {:08x}", rand::random::<u32>()), Vec::new(), valid_for)?;
    settings.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    settings.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let key = KeyPair::generate()?;
    write(directory, &[(CA_KEY_FILE, &key.serialize_pem()), (CA_FILE, &settings.self_signed(&key)?.pem())])?;
    let expires = settings.not_after.date().to_string();
    let text =
        format!("{shown} has a new authority, until {expires}. Keep {CA_KEY_FILE} off the fleet's machines.");
    Ok(Report { text, json: json!({"dir": shown, "expires": expires}), succeeded: true })
}

impl Issue {
    fn run(self) -> anyhow::Result<Report> {
        let Issue { role, name, dir, out, mut host, valid_for } = self;
        let mut problems = Problems::default();
        check_name("NAME", &name, &mut problems);
        problems.or(()).map_err(|problems| Usage(problems.to_string()))?;
        let out = out.unwrap_or_else(|| dir.join(&name));
        if out.join(CA_KEY_FILE).exists() {
            return Err(
                Usage(format!("{} has the authority's key; choose another --out", out.display())).into()
            );
        }
        let old = TlsArgs { tls_dir: Some(out.clone()), ..TlsArgs::default() }.credentials().ok().flatten();
        if let Some(old) = old.filter(|old| Some(&old.role) != weir_mesh::Role::parse(&role, &name).as_ref())
        {
            return Err(Usage(format!(
                "{} is the identity of {}; choose another --out",
                out.display(),
                old.role
            ))
            .into());
        }
        let read = || {
            let (trusted, key) =
                (fs::read_to_string(dir.join(CA_FILE))?, fs::read_to_string(dir.join(CA_KEY_FILE))?);
            anyhow::Ok((Issuer::from_ca_cert_pem(&trusted, KeyPair::from_pem(&key)?)?, trusted))
        };
        let no_authority = |error| {
            Usage(format!(
                "{} has no usable authority ({error}); make one with `weir certs init`",
                dir.display()
            ))
        };
        let (authority, trusted) = read().map_err(no_authority)?;

        let serves = matches!(role.as_str(), "service" | "agent");
        host.extend(["localhost", "127.0.0.1"].map(str::to_owned).into_iter().filter(|_| serves));
        let mut settings = settings(&name, host, valid_for)?;
        settings.distinguished_name.push(DnType::OrganizationalUnitName, format!("{UNIT_PREFIX}{role}"));
        (settings.is_ca, settings.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        settings.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        settings.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        settings.extended_key_usages.extend(serves.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        let key = KeyPair::generate()?;
        let certificate = settings.signed_by(&key, &authority)?.pem();
        write(&out, &[(CA_FILE, &trusted), ("key.pem", &key.serialize_pem()), ("cert.pem", &certificate)])?;
        let (shown, expires) = (out.display().to_string(), settings.not_after.date().to_string());
        let text = format!("{name} has the role {role} until {expires}; use it with --tls-dir {shown}");
        Ok(Report {
            text,
            json: json!({"dir": shown, "role": role, "name": name, "expires": expires}),
            succeeded: true,
        })
    }
}
