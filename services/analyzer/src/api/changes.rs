//! Handles the calls that change the fleet: it checks the caller's reach, and records who has asked for what.

use tonic::Status;
use weir_control::state::State;
use weir_model::{
    ids::{NodeName, OperatorName, PipelineName},
    labels::{self, Labels},
    pipeline,
    units::word,
};
use weir_proto::v1::{self as pb, ApplyResult, Right};

use super::{Api, actor::Actor, audit::as_asked, dead_letters, decisions, enrolment};
use crate::act::{apply, approve, drain, migrate, pause, remove};

const FLEET: &str = "fleet";

fn applied(result: ApplyResult, revision: u64) -> Option<String> {
    (result != ApplyResult::Unchanged)
        .then(|| format!("{} (revision {revision})", word(result.as_str_name(), "APPLY_RESULT_")))
}

/// Completes a pipeline for its caller, and returns the entry for applying it.
fn admit(actor: &Actor, state: &State, own: &mut pb::Pipeline) -> Result<pb::AuditEntry, Status> {
    actor.rights.complete(state, own);
    actor.rights.may_apply(state, own)?;
    Ok(pb::AuditEntry { team: format!("{:.63}", pipeline::team(own)), ..actor.entry("apply", &own.name, "") })
}

/// Returns a node's labels, or those that its invitation would give it.
fn labels_of(state: &State, node: &str) -> Labels {
    let invited = state.access.invitations.get(node).map(|own| state.fleet.site_labels(&own.site));
    state.nodes.get(node).map(|node| node.labels.clone()).or(invited).unwrap_or_default()
}

pub async fn apply_pipeline(
    api: &Api,
    actor: Actor,
    mut request: pb::ApplyPipelineRequest,
) -> Result<pb::ApplyPipelineResponse, Status> {
    let entry = admit(&actor, &api.executor.desired.state(), request.pipeline.get_or_insert_default())?;
    let entries = Vec::from_iter((!request.dry_run).then_some(entry));
    let change = apply::pipeline(api.executor.clone(), actor.rights, request);
    api.audited(entries, |done, _| applied(done.result(), done.revision), change).await
}

pub async fn apply(
    api: &Api,
    actor: Actor,
    mut request: pb::ApplyRequest,
) -> Result<pb::ApplyResponse, Status> {
    let (executor, state) = (api.executor.clone(), api.executor.desired.state());
    if request.fleet.is_some() && !actor.rights.over_fleet(Right::Admin) {
        return Err(Status::permission_denied(
            "a role that is limited to teams or sites may not apply fleet files",
        ));
    }
    let mut entries =
        request.pipelines.iter_mut().map(|own| admit(&actor, &state, own)).collect::<Result<Vec<_>, _>>()?;
    entries.iter_mut().filter(|_| request.retry).for_each(|entry| entry.detail = "retried".to_owned());
    let named: std::collections::HashSet<&str> =
        request.pipelines.iter().map(|own| own.name.as_str()).collect();
    let is_pruned = |name: &&PipelineName| {
        !named.contains(name.as_str()) && actor.rights.over_pipeline(Right::Admin, &state, name)
    };
    let pruned = state.definitions.keys().take_while(|_| request.prune).filter(is_pruned);
    entries.extend(pruned.map(|name| actor.entry_for("apply", &state, name, "")));
    entries.extend(request.fleet.iter().map(|_| actor.entry("apply", FLEET, "")));
    entries.retain(|_| !request.dry_run);
    let outcome = |done: &pb::ApplyResponse, entry: &pb::AuditEntry| match entry.team.is_empty() {
        true => Some(done.fleet_differences.len())
            .filter(|count| *count > 0)
            .map(|count| format!("settings changed: {count}")),
        false => {
            let change = done.pipelines.iter().find(|change| change.name == entry.subject)?;
            applied(change.result(), change.revision)
                .or_else(|| Some(entry.detail.clone()).filter(|own| !own.is_empty()))
        }
    };
    api.audited(entries, outcome, async move { apply::all(&executor, &actor.rights, request).await }).await
}

pub async fn roll_back(
    api: &Api,
    actor: Actor,
    request: pb::RollbackRequest,
) -> Result<pb::RollbackResponse, Status> {
    let (executor, state) = (api.executor.clone(), api.executor.desired.state());
    actor.reach(Right::Admin, &state, PipelineName::of(&request.name))?;
    let entries =
        Vec::from_iter((!request.dry_run).then(|| actor.entry_for("rollback", &state, &request.name, "")));
    let change = async move { apply::roll_back(&executor, &actor.rights, request).await };
    api.audited(entries, |done, _| Some(format!("to revision {}", done.restores)), change).await
}

/// Returns the entry for a change of a pipeline, if the caller may make it.
fn reach(
    api: &Api,
    actor: &Actor,
    action: &str,
    name: &str,
    detail: &str,
) -> Result<Vec<pb::AuditEntry>, Status> {
    let state = api.executor.desired.state();
    actor
        .reach(Right::Admin, &state, &name.into())
        .map(|()| vec![actor.entry_for(action, &state, name, detail)])
}

pub async fn delete(api: &Api, actor: Actor, name: String) -> Result<pb::DeletePipelineResponse, Status> {
    let (entries, name) = (reach(api, &actor, "delete", &name, "")?, PipelineName::from(name));
    let deleted = name.clone();
    let may_delete = move |state: &State| actor.reach(Right::Admin, state, &name);
    api.audited(entries, as_asked, apply::delete(api.executor.clone(), deleted, may_delete)).await
}

pub async fn migrate(
    api: &Api,
    actor: Actor,
    request: pb::MigrateOperatorRequest,
) -> Result<pb::Migration, Status> {
    let entries = reach(
        api,
        &actor,
        "migrate",
        &request.pipeline,
        &format!("`{}` to {}", request.operator, request.to),
    )?;
    check_targets(api, &actor, &entries[0].team, [&request.to])?;
    api.audited(entries, as_asked, migrate::by_hand(api.executor.clone(), request)).await
}

fn check_targets<'a>(
    api: &Api,
    actor: &Actor,
    team: &str,
    targets: impl IntoIterator<Item = &'a String>,
) -> Result<(), Status> {
    let state = api.executor.desired.state();
    // A role that is limited to sites is told no names of nodes beyond them.
    let sees_all = actor.rights.over_labels(Right::Viewer, &Labels::new());
    let is_beyond = |name: &&String| {
        state.nodes.get(*name).map_or(!sees_all, |node| !actor.rights.may_move_to(team, node))
    };
    let refusal =
        |name| Err(Status::permission_denied(format!("{name} is not at a site that your role reaches")));
    targets.into_iter().find(is_beyond).map_or(Ok(()), refusal)
}

pub async fn release(api: &Api, actor: Actor, request: pb::ReleaseOperatorRequest) -> Result<bool, Status> {
    let (executor, pb::ReleaseOperatorRequest { pipeline, operator }) = (api.executor.clone(), request);
    let entries = reach(api, &actor, "release", &pipeline, &format!("`{operator}`"))?;
    let change = async move {
        migrate::set_held(executor.cluster(), PipelineName::of(&pipeline), OperatorName::of(&operator), false)
    };
    api.audited(entries, as_asked, change).await
}

pub async fn pause(
    api: &Api,
    actor: Actor,
    request: pb::PausePipelineRequest,
) -> Result<pb::PausePipelineResponse, Status> {
    let entries = reach(api, &actor, if request.resume { "resume" } else { "pause" }, &request.pipeline, "")?;
    api.audited(entries, as_asked, pause::set(api.executor.clone(), request)).await
}

pub async fn redrive(
    api: &Api,
    actor: Actor,
    request: pb::RedriveDeadLettersRequest,
) -> Result<pb::RedriveDeadLettersResponse, Status> {
    let entries = reach(api, &actor, "redrive", &request.pipeline, "")?;
    let change = dead_letters::redrive(api.clone(), request);
    api.audited(entries, |done, _| Some(format!("{} dead letters", done.redriven)), change).await
}

pub async fn approve(api: &Api, actor: Actor, id: u64) -> Result<pb::Decision, Status> {
    let advice = decisions::find(&api.decisions, &actor, id)?;
    let entries = reach(api, &actor, "approve", &advice.pipeline, &format!("decision {id}"))?;
    let targets =
        advice.migrations.iter().map(|own| &own.to).chain(advice.replicas.iter().flat_map(|own| &own.nodes));
    check_targets(api, &actor, &entries[0].team, targets)?;
    api.audited(entries, as_asked, approve::approve(api.executor.clone(), api.services.clone(), id)).await
}

pub async fn drain(
    api: &Api,
    actor: Actor,
    request: pb::DrainNodeRequest,
) -> Result<pb::DrainNodeResponse, Status> {
    actor.manage(&request.node, &labels_of(&api.executor.desired.state(), &request.node))?;
    let flags = [(request.undo, "--undo"), (request.lost, "--lost")];
    let entry = actor.entry(
        "drain",
        &request.node,
        flags.iter().find(|(is_set, _)| *is_set).map_or("", |(_, flag)| flag),
    );
    api.audited(vec![entry], as_asked, drain::drain(api.executor.clone(), request)).await
}

pub async fn remove(
    api: &Api,
    actor: Actor,
    request: pb::RemoveNodeRequest,
) -> Result<pb::RemoveNodeResponse, Status> {
    actor.manage(&request.name, &labels_of(&api.executor.desired.state(), &request.name))?;
    let entry = actor.entry("node remove", &request.name, if request.force { "--force" } else { "" });
    api.audited(vec![entry], as_asked, remove::remove(api.executor.clone(), api.services.clone(), request))
        .await
}

pub async fn invite(
    api: &Api,
    actor: Actor,
    request: pb::InviteNodeRequest,
) -> Result<pb::InviteNodeResponse, Status> {
    let entry = actor.entry("node invite", &request.name, &labels::selector(&request.labels));
    let (name, desired) = (NodeName::from(request.name.clone()), api.executor.desired.clone());
    // The site itself must be within reach, or a label of the node's own would open any site.
    let may_join = move |before: &State, site: &str, own: &Labels| {
        let of_site = before.fleet.site_labels(site);
        // Labels draw other teams' pipelines to a node, and lift quotas.
        if !actor.rights.over_fleet(Right::Admin)
            && own.iter().any(|(key, value)| of_site.get(key) != Some(value))
        {
            return Err(Status::permission_denied(
                "a limited role may not give a node labels that its site lacks",
            ));
        }
        let present = (before.nodes.contains_key(&name)
            || before.access.invitations.contains_key(name.as_str()))
        .then(|| labels_of(before, &name));
        let all = [labels::layered(site, [&of_site, own]), of_site].into_iter().chain(present);
        all.into_iter().try_for_each(|labels| actor.manage(&name, &labels))
    };
    may_join(&desired.state(), &request.site, &request.labels)
        .or_else(|refusal| if request.site.is_empty() { Ok(()) } else { Err(refusal) })?;
    let issuer = api.setting.issuer.clone().ok_or_else(enrolment::without_authority)?;
    api.audited(vec![entry], as_asked, async move { issuer.invite(&desired, request, may_join) }).await
}
