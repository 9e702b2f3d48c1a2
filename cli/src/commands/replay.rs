//! `replay`.

use std::path::PathBuf;

use serde_json::{Value, json};
use weir_control::policy::replay::{ReplayBackends, answer, replay};
use weir_operators::CATALOG;
use weir_proto::v1::{self as pb, decision_inputs::Occasion, interval_inputs::Planning};

use super::decisions::{actions, decision_json, parse_id};
use crate::common::{
    client,
    output::{Failure, Outcome, Report},
};

#[derive(clap::Args)]
pub struct Args {
    /// A decision's id
    #[arg(value_parser = parse_id)]
    id: u64,
    /// Read it from an analyzer's data directory or a backup, and call no analyzer
    #[arg(long, value_name = "PATH")]
    store: Option<PathBuf>,
    #[command(flatten)]
    client: client::Args,
}

impl Args {
    async fn fetch(
        &self,
        server: &str,
        id: u64,
    ) -> Result<(pb::Decision, Option<pb::DecisionInputs>), Failure> {
        if let Some(store) = &self.store {
            let found = weir_analyzer::read_decision(store, id)
                .map_err(|error| Failure::BadInput(format!("{error:#}")))?;
            return found
                .ok_or_else(|| Failure::BadInput(format!("{} has no decision {id}", store.display())));
        }
        let request = pb::GetDecisionRequest { id, with_inputs: true };
        let response = self.client.connect(server).await?.get_decision(request).await?.into_inner();
        Ok((response.decision.unwrap_or_default(), response.inputs))
    }

    pub async fn run(self, server: &str) -> Outcome {
        let (mut recorded, mut inputs) = self.fetch(server, self.id).await?;
        let mut text = String::new();
        if recorded.approves > 0 {
            text +=
                &format!("Decision {} carried out the advice of decision {}.\n", self.id, recorded.approves);
            (recorded, inputs) = self.fetch(server, recorded.approves).await?;
        }
        let id = recorded.id;
        let gone =
            || Failure::Failed(format!("the inputs of decision {id} are not kept, so it cannot be replayed"));
        let inputs = inputs.ok_or_else(gone)?;
        let advisers = ReplayBackends {
            catalog: CATALOG,
            tune: &weir_tuner::replay,
            plan: &|request| Ok(weir_planner::plan_untimed(request)?),
        };
        let replayed = replay(&inputs, &advisers)?.as_ref().map(answer);
        let (recorded, reran) = (answer(&recorded), reran(&inputs));
        let same = replayed.as_ref() == Some(&recorded);

        let verdict = if same { "the same answer" } else { "ANOTHER answer" };
        text +=
            &format!("Decision {id}, made again from its inputs by {}, gives {verdict}.\n", reran.join(", "));
        if !same {
            let release = env!("CARGO_PKG_VERSION");
            text += &format!(
                "Recorded, by release {}:\n{}Now, by release {release}:\n",
                inputs.release,
                lines(&recorded)
            );
        }
        text += &replayed.as_ref().map_or("  nothing is decided\n".to_owned(), lines);
        let json = json!({
            "id": id,
            "same": same,
            "reran": reran,
            "release": inputs.release,
            "recorded": answer_json(&recorded),
            "replayed": replayed.as_ref().map(answer_json),
        });
        Ok(Report { text, json, succeeded: same })
    }
}

/// The services whose logic a replay of these inputs runs.
fn reran(inputs: &pb::DecisionInputs) -> Vec<&'static str> {
    let Some(Occasion::Interval(interval)) = &inputs.occasion else { return vec!["analyzer"] };
    let planned = matches!(interval.planning, Some(Planning::PlanRequest(_)));
    [(!interval.tuner_replay.is_empty()).then_some("tuner"), planned.then_some("planner"), Some("analyzer")]
        .into_iter()
        .flatten()
        .collect()
}

fn lines(decision: &pb::Decision) -> String {
    let search = decision.plan.as_ref().map(|plan| {
        let cost = plan
            .after
            .as_ref()
            .and_then(|after| after.cost)
            .map_or("infeasible".to_owned(), |cost| format!("cost {cost:.6}"));
        format!("plan: seed {}, {} iterations, {cost}", plan.seed, plan.iterations)
    });
    actions(decision)
        .into_iter()
        .chain(search)
        .chain([format!("why: {}", decision.reason)])
        .map(|line| format!("  {line}\n"))
        .collect()
}

fn answer_json(decision: &pb::Decision) -> Value {
    let whole = decision_json(decision);
    let keys = [
        "pipeline",
        "trigger",
        "reason",
        "limits",
        "migrations",
        "replicas",
        "shedding",
        "finding",
        "seed",
        "iterations",
    ];
    keys.into_iter().map(|key| (key, whole[key].clone())).collect()
}
