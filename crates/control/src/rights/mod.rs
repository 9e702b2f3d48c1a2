//! Decides which pipelines and nodes a caller's grants reach.

pub mod tokens;

use weir_model::{
    Problems, check_name,
    ids::PipelineName,
    labels::{self, Labels},
    pipeline::{self, DEFAULT_TEAM},
    refusal::Refusal,
};
use weir_proto::v1::{self as pb, Right};

use crate::state::{Deployment, Node, State, Table};

/// A caller may do what any one of its grants allows.
#[derive(Clone, Debug, Default)]
pub struct Rights(pub Vec<pb::Grant>);

fn has_all(wanted: &Labels, labels: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

fn has_team(grant: &pb::Grant, team: &str) -> bool {
    grant.teams.is_empty() || grant.teams.iter().any(|own| own == team)
}

fn runs_within(grant: &pb::Grant, state: &State, deployment: &Deployment) -> bool {
    let is_within = |node| state.nodes.get(node).is_some_and(|node| has_all(&grant.sites, &node.labels));
    deployment.hosts().into_iter().all(is_within)
}

/// Returns the team that a pipeline or an instance belongs to, if there is one of that name.
pub fn team_of<'a>(state: &'a State, name: &PipelineName) -> Option<&'a str> {
    let defined = state.definitions.get(&name.applied_as()).map(|own| pipeline::team(own.pipeline()));
    defined.or_else(|| Some(state.parts(name).next()?.team()))
}

pub fn describe_grant(grant: &pb::Grant) -> String {
    let teams = (!grant.teams.is_empty()).then(|| format!(" of {}", grant.teams.join(", ")));
    let sites = (!grant.sites.is_empty()).then(|| format!(" at {}", labels::selector(&grant.sites)));
    weir_model::units::word(grant.right().as_str_name(), "RIGHT_")
        + &teams.unwrap_or_default()
        + &sites.unwrap_or_default()
}

pub fn check_grant(at: &str, grant: &pb::Grant, problems: &mut Problems) {
    match grant.right() {
        Right::Unspecified => {
            problems.add(format!("{at}.right"), "no right is named", "use admin, viewer or scraper")
        }
        Right::Scraper if !grant.teams.is_empty() || !grant.sites.is_empty() => problems.add(
            at,
            "metrics are about the whole fleet, so a scraper has no limits",
            "leave them out",
        ),
        _ => {}
    }
    problems.at_most(&format!("{at}.teams"), grant.teams.len(), 64);
    grant.teams.iter().for_each(|team| check_name(&format!("{at}.teams"), team, problems));
    labels::check(&format!("{at}.sites"), &grant.sites, problems);
}

impl Rights {
    pub fn all() -> Rights {
        Rights(vec![pb::Grant { right: Right::Admin.into(), ..Default::default() }])
    }

    fn with(&self, right: Right) -> impl Iterator<Item = &pb::Grant> {
        self.0.iter().filter(move |grant| grant.right() >= right)
    }

    pub fn over_fleet(&self, right: Right) -> bool {
        self.with(right).any(|grant| grant.teams.is_empty() && grant.sites.is_empty())
    }

    /// Teams share nodes, so every team may see them and none may manage them.
    pub fn over_labels(&self, right: Right, labels: &Labels) -> bool {
        self.with(right)
            .any(|grant| (right < Right::Admin || grant.teams.is_empty()) && has_all(&grant.sites, labels))
    }

    /// Returns false for a pipeline that does not exist.
    pub fn over_pipeline(&self, right: Right, state: &State, name: &PipelineName) -> bool {
        let Some(team) = team_of(state, name) else { return false };
        let is_within = |grant: &pb::Grant| {
            let mut parts = state.parts(name).peekable();
            let definition = state.definitions.get(&name.applied_as());
            // Sites that have no instance yet may get one, so a template goes by what it asks for.
            let template = state.definitions.get(name).map(|own| own.pipeline());
            if let Some((whole, each)) = template.and_then(|own| Some((own, own.for_each.as_ref()?))) {
                let mut wanted = whole.within.clone();
                wanted.extend(each.labels.clone());
                return has_all(&grant.sites, &wanted) && parts.all(|part| runs_within(grant, state, part));
            }
            match parts.peek() {
                Some(_) => parts.all(|part| runs_within(grant, state, part)),
                None => definition.is_some_and(|own| has_all(&grant.sites, &own.pipeline().within)),
            }
        };
        self.with(right).any(|grant| has_team(grant, team) && (grant.sites.is_empty() || is_within(grant)))
    }

    pub fn may_move_to(&self, team: &str, node: &Node) -> bool {
        self.with(Right::Admin).any(|grant| has_team(grant, team) && has_all(&grant.sites, &node.labels))
    }

    /// Returns whether the caller may read what was recorded of a pipeline while this team had it.
    pub fn over_record(&self, state: &State, team: &str, name: &PipelineName) -> bool {
        let is_its = |grant: &&pb::Grant| has_team(grant, if team.is_empty() { DEFAULT_TEAM } else { team });
        let own = Rights(self.with(Right::Viewer).filter(is_its).cloned().collect());
        own.0.iter().any(|grant| grant.sites.is_empty()) || own.over_pipeline(Right::Viewer, state, name)
    }

    /// Returns the teams of which the caller may see anything. `None` means all.
    pub fn teams(&self) -> Option<Vec<String>> {
        let named =
            self.with(Right::Viewer).map(|grant| Some(&grant.teams).filter(|teams| !teams.is_empty()));
        Some(named.collect::<Option<Vec<_>>>()?.into_iter().flatten().cloned().collect())
    }

    /// Returns whether one of the caller's own grants reaches all that this one does.
    pub fn covers(&self, other: &pb::Grant) -> bool {
        self.with(Right::Admin).any(|own| {
            let has_teams = !other.teams.is_empty() && other.teams.iter().all(|team| has_team(own, team));
            (own.teams.is_empty() || has_teams) && has_all(&own.sites, &other.sites)
        })
    }

    /// Fills in the team that goes without saying, and the sites that the caller is limited to.
    pub fn complete(&self, state: &State, pipeline: &mut pb::Pipeline) {
        let admin = Rights(self.with(Right::Admin).cloned().collect());
        if pipeline.team.is_empty() {
            // A file that names no team takes no pipeline away from the one that has it.
            let present = team_of(state, PipelineName::of(&pipeline.name)).map(str::to_owned);
            let only = admin.teams().filter(|teams| teams.iter().all(|team| *team == teams[0]));
            pipeline.team = present.or_else(|| only?.pop()).unwrap_or_default();
        }
        if pipeline.team == DEFAULT_TEAM {
            pipeline.team.clear();
        }
        let agrees = |grant: &&pb::Grant| {
            has_team(grant, pipeline::team(pipeline))
                && grant
                    .sites
                    .iter()
                    .all(|(key, value)| pipeline.within.get(key).is_none_or(|own| own == value))
        };
        let missing =
            |grant: &&pb::Grant| grant.sites.keys().filter(|key| !pipeline.within.contains_key(*key)).count();
        if let Some(grant) = admin.0.iter().filter(agrees).min_by_key(missing) {
            pipeline.within.extend(grant.sites.clone());
        }
    }

    /// Checks that the caller may replace the pipeline of that name, if there is one, with this one.
    pub fn may_apply(&self, state: &State, pipeline: &pb::Pipeline) -> Result<(), Refusal> {
        let (name, team) = (PipelineName::of(&pipeline.name), pipeline::team(pipeline));
        let own: Vec<_> = self.with(Right::Admin).filter(|grant| has_team(grant, team)).collect();
        Err(Refusal::Denied(match () {
            () if self.over_fleet(Right::Admin) => return Ok(()),
            () if team_of(state, name).is_some() && !self.over_pipeline(Right::Admin, state, name) => {
                format!("the name `{name}` is taken by a pipeline that your role may not change")
            }
            () if own.is_empty() => {
                format!("your role may not apply pipelines of the team `{team}`; set `team`")
            }
            () if !own.iter().any(|grant| has_all(&grant.sites, &pipeline.within)) => {
                format!(
                    "your role is limited to the sites with {}; change `within`",
                    labels::selector(&own[0].sites)
                )
            }
            // An engine's pipeline adopts processes that are nobody's in Weir.
            () if pipeline.engine.is_some() => {
                "only an admin of the whole fleet may apply an `engine`".to_owned()
            }
            () => return Ok(()),
        }))
    }

    /// Returns as much of the state as the caller may see.
    pub fn narrow(&self, state: &State) -> State {
        fn keep<K: Ord + Clone, V>(table: &Table<K, V>, is_shown: impl Fn(&K, &V) -> bool) -> Table<K, V> {
            table
                .iter()
                .filter(|(key, row)| is_shown(key, row))
                .map(|(key, row)| (key.clone(), row.clone()))
                .collect()
        }
        if self.over_fleet(Right::Viewer) {
            return state.clone();
        }
        let is_own = |name: &PipelineName, deployment: &Deployment| {
            let team = team_of(state, name).unwrap_or_default();
            self.with(Right::Viewer)
                .any(|grant| has_team(grant, team) && runs_within(grant, state, deployment))
        };
        let mut narrow = State {
            deployments: keep(&state.deployments, is_own),
            definitions: keep(&state.definitions, |name, _| self.over_pipeline(Right::Viewer, state, name)),
            nodes: keep(&state.nodes, |_, node| self.over_labels(Right::Viewer, &node.labels)),
            ..state.clone()
        };
        narrow.refresh_indexes();
        narrow
    }
}
