//! `token`, `group`, `team` and `revoke`: who may do what.

use std::{path::Path, time::Duration};

use serde_json::{Value, json};
use weir_control::rights::describe_grant;
use weir_mesh::Role;
use weir_model::units::{CORES, parse_lifetime, word};
use weir_proto::v1::{self as pb, revoke_request::Subject};

use crate::common::{
    client,
    output::{Failure, Outcome, Report, header, table},
};

const RIGHTS: [&str; 3] = ["admin", "viewer", "scraper"];

#[derive(clap::Args)]
#[group(skip)]
pub struct Limits {
    /// Limit the role to this team's pipelines; repeat it for several
    #[arg(long, value_name = "TEAM", value_delimiter = ',')]
    team: Vec<String>,
    /// Limit the role to the sites with all these labels, as in region=eu,kind=factory
    #[arg(long, value_name = "KEY=VALUE", value_parser = super::node::label, value_delimiter = ',')]
    sites: Vec<(String, String)>,
}

impl Limits {
    /// The grant has no right if the role is a program's.
    pub fn grant(self, role: &str) -> pb::Grant {
        let right = Role::parse(role, "").and_then(|role| role.right()).unwrap_or_default().into();
        let sites = self.sites.iter().map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()));
        pb::Grant {
            right,
            teams: self.team.iter().map(|team| team.trim().to_owned()).collect(),
            sites: sites.collect(),
        }
    }
}

pub fn grant_json(grant: &pb::Grant) -> Value {
    json!({"role": word(grant.right().as_str_name(), "RIGHT_"), "teams": grant.teams, "sites": grant.sites})
}

fn token_json(token: &pb::AccessToken) -> Value {
    json!({
        "id": token.id,
        "name": token.name,
        "grant": token.grant.as_ref().map(grant_json),
        "groups": token.groups,
        "expires_at": token.expires_at.map(|time| time.to_string()),
        "created_by": token.created_by,
    })
}

async fn list(client: &client::Args, server: &str) -> Result<pb::ListAccessResponse, Failure> {
    Ok(client.access(server).await?.list_access(pb::ListAccessRequest {}).await?.into_inner())
}

fn listed(what: &str, columns: &[&str], rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() { format!("No {what}.") } else { table("", [header(columns)].into_iter().chain(rows)) }
}

#[derive(clap::Subcommand)]
pub enum Token {
    /// Make a token for automation, which is shown this once
    Create {
        /// What the audit log is to call its holder
        name: String,
        #[arg(long, value_parser = RIGHTS)]
        role: String,
        #[command(flatten)]
        limits: Limits,
        #[arg(long, value_name = "DURATION", value_parser = parse_lifetime, default_value = "30d")]
        valid_for: Duration,
        #[command(flatten)]
        client: client::Args,
    },
    /// List the tokens, and the people who are signed in
    List(client::Args),
    /// Revoke one token by its id, or all tokens and sign-ins of a name
    Revoke {
        /// The token's id or name
        #[arg(value_name = "ID|NAME")]
        name: String,
        #[command(flatten)]
        client: client::Args,
    },
}

impl Token {
    pub async fn run(self, server: &str) -> Outcome {
        match self {
            Token::Create { name, role, limits, valid_for, client } => {
                let (grant, valid_for_seconds) = (Some(limits.grant(&role)), Some(valid_for.as_secs_f64()));
                let made = client
                    .access(server)
                    .await?
                    .create_token(pb::CreateTokenRequest { name, grant, valid_for_seconds })
                    .await?;
                let pb::CreateTokenResponse { secret, token } = made.into_inner();
                let mut json = token_json(&token.unwrap_or_default());
                json["token"] = secret.clone().into();
                Report::done(secret, json)
            }
            Token::List(client) => {
                let tokens = list(&client, server).await?.tokens;
                let row = |own: &pb::AccessToken| {
                    let role =
                        own.grant.as_ref().map_or(format!("in {}", own.groups.join(", ")), describe_grant);
                    vec![
                        own.id.clone(),
                        own.name.clone(),
                        role,
                        own.expires_at.unwrap_or_default().to_string(),
                        own.created_by.clone(),
                    ]
                };
                let text = listed(
                    "tokens",
                    &["ID", "NAME", "ROLE", "EXPIRES", "MADE BY"],
                    tokens.iter().map(row).collect(),
                );
                Report::done(text, json!({"tokens": tokens.iter().map(token_json).collect::<Value>()}))
            }
            Token::Revoke { name, client } => {
                let request = pb::RevokeRequest { subject: Some(Subject::Token(name)) };
                let tokens = client.access(server).await?.revoke(request).await?.into_inner().tokens;
                let text = tokens
                    .iter()
                    .map(|own| format!("the token {} of {} is revoked\n", own.id, own.name))
                    .collect();
                Report::done(text, json!({"revoked": tokens.iter().map(token_json).collect::<Value>()}))
            }
        }
    }
}

#[derive(clap::Args)]
pub struct Revoke {
    /// A certificate's file or directory, or its key's hash as `weir audit` and `weir certs issue` show it
    #[arg(value_name = "FILE|DIR|KEY")]
    certificate: String,
    #[command(flatten)]
    client: client::Args,
}

impl Revoke {
    pub async fn run(self, server: &str) -> Outcome {
        let path = Path::new(&self.certificate);
        let file = if path.is_dir() { path.join(weir_mesh::tls::CERT_FILE) } else { path.to_owned() };
        let key = match std::fs::read(&file) {
            Ok(pem) => weir_mesh::tls::holder_of(&pem)
                .map(|holder| holder.key)
                .ok_or("it is not a PEM certificate".to_owned()),
            Err(_) if self.certificate.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
                Ok(self.certificate.to_ascii_lowercase())
            }
            Err(error) => Err(error.to_string()),
        };
        let key = key.map_err(|why| Failure::BadInput(format!("cannot use {}: {why}", file.display())))?;
        self.client
            .access(server)
            .await?
            .revoke(pb::RevokeRequest { subject: Some(Subject::Key(key.clone())) })
            .await?;
        Report::done(format!("the key {key} is revoked, with every certificate for it"), json!({"key": key}))
    }
}

#[derive(clap::Subcommand)]
pub enum Group {
    /// Give a role to all who sign in as members of one of the provider's groups, beside its other roles
    Grant {
        /// The group's name at the provider
        group: String,
        #[arg(long, value_parser = RIGHTS)]
        role: String,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten)]
        client: client::Args,
    },
    /// Take all roles from a group
    Remove {
        /// The group's name at the provider
        group: String,
        #[command(flatten)]
        client: client::Args,
    },
    /// List the groups and their roles
    List(client::Args),
}

impl Group {
    pub async fn run(self, server: &str) -> Outcome {
        let (Group::Grant { client, .. } | Group::Remove { client, .. } | Group::List(client)) = &self;
        let (mut groups, mut client) = (list(client, server).await?.groups, client.access(server).await?);
        let changed = match self {
            Group::List(_) => None,
            Group::Remove { group, .. } => Some(pb::Group { name: group, grants: Vec::new() }),
            Group::Grant { group, role, limits, .. } => {
                let (grant, known) = (limits.grant(&role), groups.iter().filter(|own| own.name == group));
                let others = known.flat_map(|own| own.grants.clone()).filter(|own| *own != grant);
                Some(pb::Group { grants: others.chain([grant.clone()]).collect(), name: group })
            }
        };
        if let Some(group) = changed {
            client.set_group(pb::SetGroupRequest { group: Some(group) }).await?;
            groups = client.list_access(pb::ListAccessRequest {}).await?.into_inner().groups;
        }
        let rows = groups
            .iter()
            .flat_map(|own| own.grants.iter().map(|grant| vec![own.name.clone(), describe_grant(grant)]));
        let group = |own: &pb::Group| json!({"name": own.name, "grants": own.grants.iter().map(grant_json).collect::<Value>()});
        Report::done(
            listed("groups", &["GROUP", "ROLE"], rows.collect()),
            json!({"groups": groups.iter().map(group).collect::<Value>()}),
        )
    }
}

#[derive(Clone)]
pub struct Quota(Option<u32>);

fn quota(text: &str) -> Result<Quota, String> {
    let cores = (!text.eq_ignore_ascii_case("none")).then(|| CORES.parse(text)).transpose();
    Ok(Quota(
        cores.map_err(|error| format!("{error}; {}", CORES.fix()))?.map(|cores| (cores * 1e3).round() as u32),
    ))
}

#[derive(clap::Subcommand)]
pub enum Team {
    /// Set the most CPU that a team's workers may have together on each shared node
    Quota {
        /// The team's name
        team: String,
        /// Such as 1.5 or 500m, or `none`
        #[arg(value_parser = quota)]
        cpu: Quota,
        #[command(flatten)]
        client: client::Args,
    },
    /// List the teams that have a pipeline or a quota
    List(client::Args),
}

impl Team {
    pub async fn run(self, server: &str) -> Outcome {
        let teams = match self {
            Team::List(client) => list(&client, server).await?.teams,
            Team::Quota { team, cpu, client } => {
                let team = pb::Team { name: team, quota_millicores: cpu.0 };
                client
                    .access(server)
                    .await?
                    .set_team(pb::SetTeamRequest { team: Some(team.clone()) })
                    .await?;
                vec![team]
            }
        };
        let row = |own: &pb::Team| {
            vec![
                own.name.clone(),
                own.quota_millicores.map_or("none".to_owned(), |quota| format!("{quota}m")),
            ]
        };
        let json: Value = teams
            .iter()
            .map(|own| json!({"name": own.name, "quota_millicores": own.quota_millicores}))
            .collect();
        Report::done(
            listed("teams", &["TEAM", "QUOTA ON EACH SHARED NODE"], teams.iter().map(row).collect()),
            json!({"teams": json}),
        )
    }
}
