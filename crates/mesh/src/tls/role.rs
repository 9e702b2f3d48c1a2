//! The roles that a certificate can name.

use std::fmt;

use weir_proto::v1::{self as pb, Right};

const SITE_PREFIX: &str = "site.";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    Viewer,
    Scraper,
    Analyzer,
    Monitor,
    Planner,
    Tuner,
    /// One identity for all four services. When dialling, it stands for any of them.
    Service,
    /// With its node's name.
    Agent(String),
}

impl Role {
    pub const WORDS: [&str; 9] =
        ["admin", "viewer", "scraper", "analyzer", "monitor", "planner", "tuner", "service", "agent"];

    /// `name` counts only for an agent.
    pub fn parse(role: &str, name: &str) -> Option<Role> {
        use Role::{Admin, Agent, Analyzer, Monitor, Planner, Scraper, Service, Tuner, Viewer};
        let agent = (!name.is_empty()).then(|| Agent(name.to_owned()));
        let mut all =
            [Admin, Viewer, Scraper, Analyzer, Monitor, Planner, Tuner, Service].into_iter().chain(agent);
        all.find(|known| known.word() == role)
    }

    pub fn word(&self) -> &'static str {
        match self {
            Role::Admin => "admin",
            Role::Viewer => "viewer",
            Role::Scraper => "scraper",
            Role::Analyzer => "analyzer",
            Role::Monitor => "monitor",
            Role::Planner => "planner",
            Role::Tuner => "tuner",
            Role::Service => "service",
            Role::Agent(_) => "agent",
        }
    }

    /// Returns `None` for the roles of Weir's own programs.
    pub fn right(&self) -> Option<Right> {
        match self {
            Role::Admin => Some(Right::Admin),
            Role::Viewer => Some(Right::Viewer),
            Role::Scraper => Some(Right::Scraper),
            _ => None,
        }
    }

    fn is_service(&self) -> bool {
        self.right().is_none() && !matches!(self, Role::Agent(_))
    }

    /// Returns whether its holder will do where `wanted` is expected.
    pub fn can_be(&self, wanted: &Role) -> bool {
        self == wanted
            || (self.is_service() && wanted.is_service() && [self, wanted].contains(&&Role::Service))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Role::Admin | Role::Analyzer => write!(f, "an {}", self.word()),
            Role::Agent(name) => write!(f, "the agent of {name}"),
            other => write!(f, "a {}", other.word()),
        }
    }
}

/// Writes a grant's limits as they follow the role in a certificate, such as `?team=a&site.region=eu`. A release
/// that knows no limits then finds no role at all, and not an unlimited one.
pub(super) fn write_limits(grant: &pb::Grant) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(grant.teams.iter().map(|team| ("team", team)));
    query.extend_pairs(grant.sites.iter().map(|(key, value)| (format!("{SITE_PREFIX}{key}"), value)));
    Some(query.finish())
        .filter(|query| !query.is_empty())
        .map(|query| format!("?{query}"))
        .unwrap_or_default()
}

/// Reads what follows the `?`. It returns `None` for a limit that it does not know, which must not be ignored.
pub(super) fn read_limits(query: &str) -> Option<pb::Grant> {
    let mut grant = pb::Grant::default();
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        match key.strip_prefix(SITE_PREFIX) {
            Some(label) => drop(grant.sites.insert(label.to_owned(), value.into_owned())),
            None if key == "team" => grant.teams.push(value.into_owned()),
            None => return None,
        }
    }
    Some(grant)
}
