//! Lists the dead letters that a pipeline's nodes keep, and sends them through it again.
//!
//! A node removes a letter only after its operator has it in a checkpoint, and the operator skips letters that it has
//! had. So whatever fails in between, a second redrive handles each letter once.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tonic::Status;
use weir_control::state::Deployment;
use weir_model::{
    catalog::Role,
    ids::{NodeName, PipelineName},
    refusal,
};
use weir_proto::v1::{self as pb, dead_letter::Input, watch::Subject};

use super::{Api, tail};
use crate::{act::converge::lock_at_rest, cluster::desired::no_such};

const USUAL_LIMIT: u32 = 20;
const LARGEST_LIMIT: u32 = 10_000;
const LARGEST_ANSWER_BYTES: usize = weir_proto::MAX_MESSAGE_BYTES / 2;
const BATCH: u32 = 5000;
const AT_ONCE: usize = 16;

/// A holder is a node that keeps letters of one deployment.
struct Holder {
    deployment: Arc<Deployment>,
    node: NodeName,
    page: pb::DeadLetterPage,
}

async fn ask(
    api: &Api,
    deployment: &Deployment,
    node: &NodeName,
    query: pb::DeadLetterQuery,
) -> Result<pb::DeadLetterPage, Status> {
    match tail::dead_letters(&api.executor.agents, &api.tails, node, &deployment.uid, query).await {
        Some(page) if page.error.is_empty() => Ok(page),
        Some(page) => Err(Status::internal(format!("{node} cannot use its dead letters: {}", page.error))),
        None => Err(Status::unavailable(format!("{node} does not answer"))),
    }
}

/// Asks each holder for its newest letters. Returns the holders, and what keeps their letters from being all.
async fn survey(
    api: &Api,
    pipeline: &str,
    operator: &str,
    limit: u32,
) -> Result<(Vec<Holder>, BTreeSet<String>), Status> {
    let (parts, state) = (tail::parts(&api.executor, &pipeline.into())?, api.executor.desired.state());
    let hosts = parts.iter().flat_map(|part| part.hosts()).filter(|node| !state.is_connected(node));
    let mut warnings: BTreeSet<_> =
        hosts.map(|node| format!("{node} is disconnected, and may have more")).collect();
    let by_uid: std::collections::HashMap<_, _> = parts.iter().map(|part| (&part.uid, part)).collect();
    let places: Vec<(Arc<Deployment>, NodeName)> = (api.executor.agents.statuses().iter())
        .flat_map(|(node, status)| {
            status.dead_letters.iter().filter_map(|uid| Some((Arc::clone(by_uid.get(uid)?), node.clone())))
        })
        .collect();
    let query = pb::DeadLetterQuery { operator: operator.to_owned(), limit, ..Default::default() };
    let asked = places.into_iter().map(|(deployment, node)| {
        let query = query.clone();
        async move { ask(api, &deployment, &node, query).await.map(|page| Holder { deployment, node, page }) }
    });
    let (mut answers, mut holders, mut bytes) =
        (stream::iter(asked.collect::<Vec<_>>()).buffered(AT_ONCE), Vec::new(), 0);
    while let Some(answer) = answers.next().await {
        let Ok(mut holder) = answer.map_err(|error| warnings.insert(error.message().to_owned())) else {
            continue;
        };
        if holder.page.has_overflowed {
            warnings.insert(format!(
                "{} has had more of `{}` than it keeps",
                holder.node, holder.deployment.name
            ));
        }
        // Of a large fleet's letters, no more are held than a few answers could have.
        bytes += holder.page.encoded_len();
        holder.page.letters.retain(|_| bytes < 8 * LARGEST_ANSWER_BYTES);
        holders.push(holder);
    }
    let known = || parts.iter().flat_map(|part| &part.applied().operators).map(|own| &own.name);
    if !operator.is_empty()
        && known().all(|name| name != operator)
        && holders.iter().all(|own| own.page.count == 0)
    {
        return Err(no_such(&format!("operator of `{pipeline}`"), operator, known()));
    }
    Ok((holders, warnings))
}

pub async fn list(
    api: &Api,
    request: pb::ListDeadLettersRequest,
) -> Result<pb::ListDeadLettersResponse, Status> {
    if request.limit > LARGEST_LIMIT {
        return Err(refusal::bad_field("limit", format!("at most {LARGEST_LIMIT} are shown")));
    }
    let limit = if request.limit == 0 { USUAL_LIMIT } else { request.limit };
    let ((holders, warnings), state) =
        (survey(api, &request.pipeline, &request.operator, limit).await?, api.executor.desired.state());
    let (count, mut letters) = (holders.iter().map(|own| own.page.count).sum(), Vec::new());
    for Holder { deployment, node, page } in holders {
        let site = state.nodes.get(&node).and_then(|own| own.labels.get("site")).cloned().unwrap_or_default();
        let placed = |letter| pb::DeadLetter {
            pipeline: deployment.name.to_string(),
            node: node.to_string(),
            site: site.clone(),
            ..letter
        };
        letters.extend(page.letters.into_iter().map(placed));
    }
    letters.sort_by_key(|letter| {
        std::cmp::Reverse((letter.time.map(|time| (time.seconds, time.nanos)), letter.number))
    });
    letters.truncate(limit as usize);
    let mut bytes = 0;
    letters.retain(|letter| {
        bytes += letter.encoded_len();
        bytes <= LARGEST_ANSWER_BYTES
    });
    letters.reverse();
    Ok(pb::ListDeadLettersResponse { letters, count, warnings: warnings.into_iter().collect() })
}

pub async fn redrive(
    api: Api,
    request: pb::RedriveDeadLettersRequest,
) -> Result<pb::RedriveDeadLettersResponse, Status> {
    let (api, pb::RedriveDeadLettersRequest { pipeline, operator, into }) = (&api, &request);
    let parts = tail::parts(&api.executor, PipelineName::of(pipeline))?;
    if let Some(part) = parts.iter().find(|part| part.paused) {
        return Err(Status::failed_precondition(format!("`{}` is paused; resume it first", part.name)));
    }
    let known = || parts.iter().flat_map(|part| &part.applied().operators).map(|own| &own.name);
    if !into.is_empty() && known().all(|name| name != into) {
        return Err(no_such(&format!("operator of `{pipeline}`"), into, known()));
    }
    let (holders, _) = survey(api, pipeline, operator, 0).await?;
    let emptied: Vec<_> =
        holders.iter().filter(|own| own.page.count > 0).map(|holder| empty(api, holder, &request)).collect();
    // The holders of one deployment take turns, by its lock.
    let sent: Vec<_> = stream::iter(emptied).buffered(AT_ONCE).try_collect().await?;
    let (holders, mut warnings) = survey(api, pipeline, operator, 0).await?;
    warnings.extend(sent.iter().flat_map(|(_, refusals)| refusals.iter().cloned()));
    Ok(pb::RedriveDeadLettersResponse {
        redriven: sent.iter().map(|(count, _)| count).sum(),
        remaining: holders.iter().map(|own| own.page.count).sum(),
        warnings: warnings.into_iter().collect(),
    })
}

/// Sends the letters that a holder had when it was surveyed. Returns how many, and why some could not go.
async fn empty(
    api: &Api,
    holder: &Holder,
    request: &pb::RedriveDeadLettersRequest,
) -> Result<(u64, BTreeSet<String>), Status> {
    let (Holder { deployment: surveyed, node, page }, executor) = (holder, &api.executor);
    let _lock = lock_at_rest(executor, &surveyed.name).await?;
    let (deployment, catalog) =
        (executor.desired.deployment(&surveyed.name)?, executor.desired.state().catalog);
    let operator = request.operator.clone();
    let mut query =
        pb::DeadLetterQuery { operator, limit: BATCH, until: Some(page.last_number), ..Default::default() };
    let (mut sent, mut refusals, mut targets) = (0, BTreeSet::new(), BTreeSet::<String>::new());
    loop {
        let letters = ask(api, &deployment, node, query.clone()).await?.letters;
        let (forget, last) = (std::mem::take(&mut query.remove), letters.last().map(|last| last.number));
        let target_of = |letter: &pb::DeadLetter| {
            if request.into.is_empty() { letter.operator.clone() } else { request.into.clone() }
        };
        let mut previous = std::mem::take(&mut targets);
        for name in letters.iter().map(target_of).chain(previous.clone()).collect::<BTreeSet<_>>() {
            let Some(settings) = deployment
                .applied()
                .operators
                .iter()
                .find(|own| own.name == name)
                .and_then(|own| catalog.settings(own))
            else {
                refusals.insert(format!(
                    "`{}` has no operator `{name}`; name another with --into",
                    deployment.name
                ));
                continue;
            };
            let fits = |letter: &pb::DeadLetter| {
                settings.role() == Role::Source || matches!(letter.input, Some(Input::Record(_)))
            };
            let (own, unfit): (Vec<_>, Vec<_>) =
                letters.iter().filter(|letter| target_of(letter) == name).cloned().partition(fits);
            refusals.extend(unfit.first().map(|_| format!("some are text, and `{name}` is not a source")));
            if !own.is_empty() || previous.remove(&name) {
                give(
                    api,
                    &deployment,
                    pb::Redrive { operator: name.clone(), letters: own.clone(), forget: forget.clone() },
                )
                .await?;
            }
            targets.extend(own.first().map(|_| name));
            query.remove.extend(own.iter().map(|letter| letter.id));
        }
        sent += query.remove.len() as u64;
        match last {
            Some(last) => query.after = last,
            None => return Ok((sent, refusals)),
        }
    }
}

/// Offers letters to each replica of an operator, which takes those with its own keys.
async fn give(api: &Api, deployment: &Deployment, redrive: pb::Redrive) -> Result<(), Status> {
    for (name, owner) in deployment.replicas_of(&redrive.operator) {
        let (node, subject) =
            (&owner.node, Subject::Redrive(pb::Redrive { operator: name.to_string(), ..redrive.clone() }));
        if api.executor.desired.state().nodes.get(node).is_some_and(|own| own.is_outdated()) {
            return Err(Status::failed_precondition(format!(
                "the agent on {node} is too old for that; upgrade it"
            )));
        }
        let cause =
            match tail::inspect(&api.executor.agents, &api.tails, node, &deployment.uid, &subject).await {
                Some(answer) if answer.error.is_empty() => continue,
                Some(answer) => answer.error,
                None => "it has not handled them in time".to_owned(),
            };
        return Err(Status::aborted(format!(
            "`{name}` on {node}: {cause}; redrive again, which repeats none"
        )));
    }
    Ok(())
}
