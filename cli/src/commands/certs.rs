//! `certs`: a small certificate authority, for fleets that have none.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::json;
use time::OffsetDateTime;
use weir_mesh::{
    Role, Usage,
    tls::{
        CA_FILE, CA_KEY_FILE, CERT_FILE, KEY_FILE, TlsArgs,
        authority::{self, Applicant, Authority, Subject},
    },
};
use weir_model::{Problems, check_name, units::parse_lifetime};

use crate::common::output::{Outcome, Report};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a certificate authority
    Init {
        /// Where to keep it; its key is needed only to issue
        #[arg(long, value_name = "DIR", default_value = "weir-certs")]
        dir: PathBuf,
        #[arg(long, value_name = "DURATION", value_parser = parse_lifetime, default_value = "3650d")]
        valid_for: Duration,
    },
    /// Make or renew an identity: a directory for --tls-dir
    Issue(Issue),
}

#[derive(clap::Args)]
pub struct Issue {
    /// `service` is one identity for all four services, any of which can then pose as the analyzer
    #[arg(value_parser = Role::WORDS)]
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
    #[command(flatten)]
    limits: super::access::Limits,
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime, default_value = "365d")]
    valid_for: Duration,
}

fn date_after(valid_for: Duration) -> String {
    (OffsetDateTime::now_utc() + valid_for).date().to_string()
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
    Authority::create(directory, valid_for)?;
    let expires = date_after(valid_for);
    let text = format!("{shown} has a new authority, until {expires}. Keep {CA_KEY_FILE} off the gateways.");
    Ok(Report { text, json: json!({"dir": shown, "expires": expires}), succeeded: true })
}

impl Issue {
    fn run(self) -> anyhow::Result<Report> {
        let Issue { role, name, dir, out, host, limits, valid_for } = self;
        let (limits, mut problems) = (limits.grant(&role), Problems::default());
        if limits.right() != weir_proto::v1::Right::Unspecified {
            weir_control::rights::check_grant("limits", &limits, &mut problems);
        } else if limits != Default::default() {
            problems.add("ROLE", "only an admin or a viewer can be limited", "leave out --team and --sites");
        }
        check_name("NAME", &name, &mut problems);
        problems.or(()).map_err(|problems| Usage(problems.to_string()))?;
        let out = out.unwrap_or_else(|| dir.join(&name));
        if out.join(CA_KEY_FILE).exists() {
            return Err(
                Usage(format!("{} has the authority's key; choose another --out", out.display())).into()
            );
        }
        let old = TlsArgs { tls_dir: Some(out.clone()), ..TlsArgs::default() }.credentials().ok().flatten();
        let wanted = Role::parse(&role, &name).ok_or_else(|| Usage(format!("`{role}` is no role")))?;
        if let Some(old) = old.filter(|old| !old.role.can_be(&wanted)) {
            return Err(Usage(format!(
                "{} is the identity of {}; choose another --out",
                out.display(),
                old.role
            ))
            .into());
        }
        let (issuer, key) = (Authority::open(&dir)?, authority::new_key()?);
        let subject = Subject { role: &wanted, name: &name, hosts: host, site: None, valid_for, limits };
        let certificate =
            issuer.certify(&Applicant::from_request(&authority::signing_request(&key)?)?, subject)?;
        authority::write_files(
            &out,
            &[(CA_FILE, &issuer.certificates), (KEY_FILE, &key), (CERT_FILE, &certificate)],
        )?;
        let (shown, expires) = (out.display().to_string(), date_after(valid_for));
        let key = weir_mesh::tls::holder_of(certificate.as_bytes()).unwrap_or_default().key;
        let text = format!(
            "{name} has the role {role} until {expires}; use it with --tls-dir {shown}\nIts key, for `weir revoke`, is {key}"
        );
        Ok(Report {
            text,
            json: json!({"dir": shown, "role": role, "name": name, "expires": expires, "key": key}),
            succeeded: true,
        })
    }
}
