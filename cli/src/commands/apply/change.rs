//! Says what an apply or a rollback changes, and follows its rollouts.

use std::{collections::HashMap, time::Duration};

use serde_json::{Value, json};
use tokio::time::Instant;
use weir_model::pipeline::rollout::is_settled;
use weir_proto::v1::{self as pb, ApplyResult, InstanceState, RolloutState};

use crate::{
    commands::status::rollout,
    common::{
        client::Client,
        output::{self, Failure, Outcome, Report, some_of, word},
    },
};

/// A dry run is for reading, so it shows all.
const MOST_DIFFERENCES: usize = 20;
const LONGEST_VALUE: usize = 400;
const MOST_REASONS: usize = 10;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A rollout outlasts a restart of the analyzer.
const ANALYZER_WAIT: Duration = Duration::from_secs(60);

pub struct Changes {
    /// `None` if no fleet was applied.
    pub fleet: Option<Vec<pb::Difference>>,
    pub pipelines: Vec<pb::PipelineChange>,
    pub dry_run: bool,
}

pub fn differences(all: &[pb::Difference], shows_all: bool) -> String {
    let value = |text: &str| match text.floor_char_boundary(LONGEST_VALUE) {
        end if end < text.len() => format!("{}...", &text[..end]),
        _ => text.to_owned(),
    };
    let line = |pb::Difference { path, old, new }: &pb::Difference| match (old.is_empty(), new.is_empty()) {
        (true, _) => format!("  + {path}: {}\n", value(new)),
        (_, true) => format!("  - {path}: {}\n", value(old)),
        _ => format!("  ~ {path}: {} -> {}\n", value(old), value(new)),
    };
    let shown = if shows_all { all.len() } else { all.len().min(MOST_DIFFERENCES) };
    all[..shown]
        .iter()
        .map(line)
        .chain((shown < all.len()).then(|| format!("  and {} more\n", all.len() - shown)))
        .collect()
}

pub fn difference_json(pb::Difference { path, old, new }: &pb::Difference) -> Value {
    let [old, new] = [old, new].map(|text| serde_json::from_str::<Value>(text).ok());
    json!({"path": path, "old": old, "new": new})
}

/// The first few, each on a line.
fn reasons<'a>(all: impl Iterator<Item = (&'a String, &'a String)>, verb: &str) -> String {
    let all: Vec<String> = all.map(|(name, why)| format!("  {name} {verb}: {why}\n")).collect();
    let more = all
        .len()
        .checked_sub(MOST_REASONS)
        .filter(|more| *more > 0)
        .map(|more| format!("  and {more} more\n"));
    all.into_iter().take(MOST_REASONS).chain(more).collect()
}

impl Changes {
    fn text(&self) -> String {
        let (is, mut text) = (if self.dry_run { "would be" } else { "is" }, String::new());
        if let Some(fleet) = &self.fleet {
            text += &format!(
                "the fleet {is} {}\n{}",
                if fleet.is_empty() { "unchanged" } else { "updated" },
                differences(fleet, self.dry_run)
            );
        }
        for change in &self.pipelines {
            let result = word(change.result().as_str_name(), "APPLY_RESULT_");
            text += &format!(
                "{} {is} {result} (revision {})\n{}",
                change.name,
                change.revision,
                differences(&change.differences, self.dry_run)
            );
            let work =
                [("create", &change.to_create), ("update", &change.to_update), ("remove", &change.to_remove)];
            let has_instances = work.iter().flat_map(|(_, names)| *names).any(|name| *name != change.name);
            for (verb, names) in work.into_iter().filter(|(_, names)| has_instances && !names.is_empty()) {
                // A removal drops state, so none is left out.
                let shown = if verb == "remove" { names.join(", ") } else { some_of(names) };
                text += &format!("  {} to {verb}: {shown}\n", names.len());
            }
            text.extend(change.reset_operators.iter().map(|name| {
                format!(
                    "  the state of `{name}` {} kept\n",
                    if self.dry_run { "would not be" } else { "is not" }
                )
            }));
            text += &(reasons(change.problems.iter(), "would fail")
                + &reasons(change.waiting.iter(), "would wait"));
        }
        text
    }

    pub async fn report(self, mut client: Client, waits: bool, as_json: bool) -> Outcome {
        let say = |text: &str| {
            text.lines().for_each(|line| {
                if as_json { output::note(&output::printable(line)) } else { _ = output::show(line) }
            })
        };
        say(&self.text());
        let (mut text, mut pipelines) = (String::new(), Vec::new());
        let mut succeeded = self.pipelines.iter().all(|change| change.problems.is_empty());
        for change in &self.pipelines {
            let is_followed = waits && !self.dry_run && change.result() != ApplyResult::Deleted;
            let ended = if is_followed { Some(follow(&mut client, &change.name, say).await?) } else { None };
            if let Some(ended) = &ended {
                succeeded &= ended.state() == RolloutState::Complete && ended.revision == change.revision;
                text += &ending(ended, change.revision);
            }
            pipelines.push(json!({
                "name": change.name,
                "result": word(change.result().as_str_name(), "APPLY_RESULT_"),
                "revision": change.revision,
                "differences": change.differences.iter().map(difference_json).collect::<Value>(),
                "to_create": change.to_create,
                "to_update": change.to_update,
                "to_remove": change.to_remove,
                "reset_operators": change.reset_operators,
                "problems": change.problems,
                "waiting": change.waiting,
                "rollout": ended.as_ref().map(rollout::json),
            }));
        }
        if as_json {
            say(&text);
        }
        let fleet =
            self.fleet.map(|all| json!({"differences": all.iter().map(difference_json).collect::<Value>()}));
        Ok(Report {
            text,
            json: json!({"dry_run": self.dry_run, "fleet": fleet, "pipelines": pipelines}),
            succeeded,
        })
    }
}

async fn follow(client: &mut Client, name: &str, say: impl Fn(&str)) -> Result<pb::Rollout, Failure> {
    let (mut seen, mut heard_at) = (HashMap::new(), Instant::now());
    loop {
        match client.get_rollout(pb::GetRolloutRequest { name: name.to_owned() }).await {
            Ok(answer) => {
                let now = answer.into_inner().rollout.unwrap_or_default();
                for own in now.instances.iter().filter(|_| now.has_for_each) {
                    let has_arrived =
                        seen.insert(own.name.clone(), own.state()).is_some_and(|was| was != own.state());
                    if has_arrived && own.state() == InstanceState::Current {
                        say(&format!("  {} runs revision {}", own.name, own.revision));
                    }
                }
                if is_settled(&now) {
                    return Ok(now);
                }
                heard_at = Instant::now();
            }
            Err(status) if status.code() == tonic::Code::NotFound => {
                return Err(Failure::Failed(format!("{name} was deleted meanwhile")));
            }
            Err(status) if heard_at.elapsed() > ANALYZER_WAIT => return Err(status.into()),
            Err(_) => {}
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn ending(ended: &pb::Rollout, awaited: u64) -> String {
    let name = &ended.name;
    let those = |state| {
        let mut all: Vec<_> = ended.instances.iter().filter(|own| own.state() == state).collect();
        // Sites that never had a gateway would crowd out the ones that matter.
        all.sort_by_key(|own| own.revision == 0);
        all.into_iter().map(|own| (&own.name, &own.reason))
    };
    let next = match ended.state() {
        _ if ended.revision != awaited => format!("revision {awaited} was replaced by another meanwhile\n"),
        RolloutState::Halted | RolloutState::Incomplete => format!(
            "Apply a fix, go back with `weir rollback {name}`, or apply the same files again with `--retry`.\n"
        ),
        _ => String::new(),
    };
    format!(
        "{name}: {}\n{}{}{next}",
        rollout::summary(ended),
        reasons(those(InstanceState::Failed), "failed"),
        reasons(those(InstanceState::Waiting), "waits")
    )
}
