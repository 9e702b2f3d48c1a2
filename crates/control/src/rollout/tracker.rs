//! Decides which instances of a pipeline to change next, and when to stop.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use weir_model::{
    ids::{NodeName, PipelineName},
    pipeline::{
        rollout,
        template::{entry_missing, site_of},
    },
};
use weir_proto::v1::{self as pb, InstanceState, RevisionState, RolloutState};

use super::{
    instances::{ExpandedRevision, Sites},
    revise,
};
use crate::{
    placement::{misplaced, steering},
    state::{Definition, Deployment, State, written},
};

/// Creations and removals disturb nothing that runs, so they are not held to the batch.
const MOST_AT_ONCE: usize = 32;
const FIRST_RETRY_SECONDS: f64 = 2.0;
const LAST_RETRY_SECONDS: f64 = 600.0;
const STILL_WATCHED: &str = "it has handled too few events since its update, so it is still watched";

/// A task is one change to one instance.
#[derive(Clone, Debug)]
pub struct Task {
    pub name: PipelineName,
    /// This is the definition's round when the task was decided.
    pub round: u64,
    pub target: Target,
}

#[derive(Clone, Debug)]
pub enum Target {
    /// The instance tries a revision that could be bad. A failure counts against the rollout.
    Try {
        pipeline: Arc<pb::Pipeline>,
        revision: u64,
        soak_seconds: f64,
    },
    /// The instance runs a revision without a trial, since it is new, is going back, or only has to move.
    Run {
        pipeline: Arc<pb::Pipeline>,
        revision: u64,
    },
    Remove,
}

/// This says why a task did not reach its target. The task is tried again.
#[derive(Clone, Debug)]
pub struct TaskError {
    pub reason: String,
    /// This is false if the task only has to wait, as for an absent node or a move in progress.
    pub is_failure: bool,
}

#[derive(Default)]
struct Attempts {
    round: u64,
    /// While a task runs, this says whether it counts towards the batch.
    running: Option<bool>,
    count: i32,
    not_before: f64,
    task_error: Option<TaskError>,
}

/// A tracker remembers one pipeline's rollout between passes.
#[derive(Default)]
pub struct Tracker {
    newest: ExpandedRevision,
    good: ExpandedRevision,
    attempts: BTreeMap<PipelineName, Attempts>,
    /// In the round of the last pass, these instances only lacked room to start.
    queued: (u64, VecDeque<PipelineName>),
}

#[derive(Default)]
pub struct Pass {
    pub rollout: pb::Rollout,
    pub tasks: Vec<Task>,
    /// This field and the next two are what [`Pass::store`] writes.
    halt: Option<String>,
    has_proved_good: bool,
    /// The newest revision leaves these instances as they are, so only their revision number changes.
    renumbered: Vec<PipelineName>,
}

/// This is what one pass knows of the fleet.
pub struct FleetView<'a> {
    state: &'a State,
    sites: std::cell::OnceCell<Sites>,
    /// These nodes have not had time to reconnect since the analyzer started.
    expected: &'a BTreeSet<NodeName>,
    /// The time is in seconds, on the caller's clock.
    now: f64,
}

impl FleetView<'_> {
    pub fn new<'a>(state: &'a State, expected: &'a BTreeSet<NodeName>, now: f64) -> FleetView<'a> {
        FleetView { state, sites: Default::default(), expected, now }
    }

    fn sites(&self) -> &Sites {
        self.sites.get_or_init(|| crate::membership::roster::sites(self.state))
    }

    /// Returns whether a node of the instance may yet reconnect.
    /// A rollout does not skip it or end without it.
    fn is_expected(&self, instance: &str) -> bool {
        let awaits = |own: &Deployment| own.hosts().iter().any(|node| self.expected.contains(*node));
        !self.expected.is_empty() && self.state.deployments.get(instance).is_some_and(|own| awaits(own))
    }

    /// Says which instance still feeds a fleet-wide operator that `target` would remove. That operator has to
    /// stay, since an offline site may have events spooled for it.
    fn feeder(&self, name: &PipelineName, target: &Target) -> Option<String> {
        let shared = self.state.deployments.get(name).filter(|own| site_of(&own.pipeline).is_none())?;
        let stays = |entry: &str| match target {
            Target::Try { pipeline, .. } => pipeline.operators.iter().any(|operator| operator.name == entry),
            Target::Run { .. } => true,
            Target::Remove => false,
        };
        shared.partners.values().find_map(|partner| {
            let may_send = |sender: &str| {
                partner.operators.get(sender).is_some_and(|owner| !self.state.is_given_up(&owner.node))
            };
            let stream =
                partner.crossings.iter().find(|stream| !stays(&stream.to) && may_send(&stream.from))?;
            Some(format!(
                "{} still feeds `{}`, and may have events spooled for it",
                partner.pipeline, stream.to
            ))
        })
    }

    /// Says why the instance has to wait for a node, as far as a quick check can tell.
    fn absence(&self, name: &PipelineName, target: &Target) -> Option<String> {
        let (Target::Try { pipeline, .. } | Target::Run { pipeline, .. }) = target else { return None };
        match self.state.deployments.get(name) {
            Some(deployment) => {
                self.state.absent_host(deployment).map(|node| format!("{node} is disconnected"))
            }
            None => site_of(pipeline)
                .filter(|site| {
                    !self.state.nodes_at(site).iter().any(|node| node.connected)
                        && pipeline.engine.is_none()
                        && pipeline
                            .operators
                            .iter()
                            .all(|operator| operator.pin.is_empty() || operator.pin.contains('='))
                })
                .map(|site| format!("no node at {site} is connected")),
        }
    }

    fn obstacle(&self, target: &Target) -> Option<String> {
        let (Target::Try { pipeline, .. } | Target::Run { pipeline, .. }) = target else { return None };
        revise::obstacle(self.state, pipeline)
    }
}

/// A need is the task that an instance requires, if any, and the state to report for the instance.
struct Need {
    state: InstanceState,
    reason: String,
    target: Option<Target>,
}

impl Need {
    fn nothing(state: InstanceState, reason: impl Into<String>) -> Need {
        Need { state, reason: reason.into(), target: None }
    }

    fn task(target: Target) -> Need {
        let reason = if matches!(target, Target::Remove) { "it is to be removed" } else { "" };
        Need { target: Some(target), ..Need::nothing(InstanceState::Queued, reason) }
    }
}

fn is_present(state: &State, instance: &str) -> bool {
    state.deployments.get(instance).is_none_or(|own| state.absent_host(own).is_none())
}

fn why_halt(fleet_view: &FleetView, definition: &Definition) -> Option<String> {
    let (written, failed) = (definition.pipeline(), definition.failures.len());
    let is_silent = |name: &&String| {
        definition.is_soaking(name) && !is_present(fleet_view.state, name) && !fleet_view.is_expected(name)
    };
    let silent = definition.trials.keys().filter(is_silent).count();
    match () {
        () if definition.is_rolling_back() => None,
        () if failed > written.rollout.unwrap_or_default().max_failures as usize
            || definition.failures.contains_key(&written.name) =>
        {
            definition.failures.keys().next().map(|first| match failed {
                1 => format!("{first} failed"),
                _ => format!("{first} and {} more failed", failed - 1),
            })
        }
        // One outage can silence a batch. If more fall silent, the revision probably takes gateways down.
        () if silent > rollout::batch(written) => {
            Some(format!("{silent} instances went offline while they were being updated"))
        }
        () => None,
    }
}

impl Tracker {
    /// Decides the next tasks. They count as running until [`Tracker::finish`] is called.
    pub fn pass(&mut self, fleet_view: &FleetView, definition: &Definition) -> Pass {
        let (state, written_now) = (fleet_view.state, definition.pipeline());
        let halt = definition.halt.clone().or_else(|| why_halt(fleet_view, definition));
        self.newest.refresh(written_now, fleet_view.sites(), state.catalog);
        match definition.last_good().filter(|_| halt.is_some()) {
            Some(good) => self.good.refresh(written(good), fleet_view.sites(), state.catalog),
            None => self.good = ExpandedRevision::default(),
        }
        let running = state.parts(PipelineName::of(&written_now.name)).map(|part| &part.name);
        let names: BTreeSet<&PipelineName> =
            running.chain(self.newest.by_name.keys()).chain(self.good.by_name.keys()).collect();
        let mut needs: Vec<(PipelineName, Need)> = names
            .into_iter()
            .map(|name| (name.clone(), self.need(state, definition, name, halt.is_some())))
            .collect();
        self.attempts.retain(|name, attempts| {
            let has_target = || {
                needs
                    .binary_search_by_key(&name, |(name, _)| name)
                    .is_ok_and(|index| needs[index].1.target.is_some())
            };
            attempts.running.is_some() || (attempts.round == definition.round && has_target())
        });
        let shared_goes_last = self.drops_an_entry(state, PipelineName::of(&written_now.name));
        let stage = |(name, need): &(PipelineName, Need)| match need.target {
            Some(Target::Remove) => 3,
            _ if *name != written_now.name => 1,
            _ if shared_goes_last => 2,
            _ => 0,
        };
        // Trials that were cut short are taken up before new ones begin.
        needs.sort_by_key(|own| (stage(own), !definition.is_soaking(&own.0)));

        let mut pass = Pass::default();
        let mut room = self.room(fleet_view, definition);
        let mut earlier_are_done = true;
        self.queued = (definition.round, VecDeque::new());
        for stage in needs.chunk_by(|a, b| stage(a) == stage(b)) {
            for (name, need) in stage {
                let (own, reason) = self.schedule(
                    fleet_view,
                    (name, definition.round),
                    need,
                    earlier_are_done.then_some(&mut room),
                    &mut pass.tasks,
                );
                self.queued
                    .1
                    .extend((earlier_are_done && own == InstanceState::Queued).then(|| name.clone()));
                let revision = state.deployments.get(name).map_or(0, |part| part.applied_revision());
                let is_current = own == InstanceState::Current;
                pass.renumbered.extend((is_current && revision != definition.number()).then(|| name.clone()));
                pass.rollout.instances.push(pb::InstanceStatus {
                    name: name.to_string(),
                    site: name.split_once('@').map(|(_, site)| site.to_owned()).unwrap_or_default(),
                    state: own.into(),
                    revision: if is_current { definition.number() } else { revision },
                    reason,
                });
            }
            earlier_are_done = !pass.has(InstanceState::Queued) && !pass.has(InstanceState::Updating);
        }
        pass.conclude(definition, halt)
    }

    /// Starts the instances that are next in line, in the room that these `ended` tasks have left. It takes no look
    /// at the others, so it returns `None` if anything has happened that calls for a whole pass. The caller has
    /// checked that no node has changed since the last pass.
    pub fn go_on(
        &mut self,
        fleet_view: &FleetView,
        definition: &Definition,
        ended: &[PipelineName],
    ) -> Option<Vec<Task>> {
        let state = fleet_view.state;
        let is_done = |name: &PipelineName| {
            let need = self.need(state, definition, name, false);
            need.target.is_none() && need.state != InstanceState::Failed
        };
        let is_smooth = self.queued.0 == definition.round
            && definition.halt.is_none()
            && definition.failures.is_empty()
            && ended.iter().all(is_done);
        is_smooth.then_some(())?;
        ended.iter().for_each(|name| _ = self.attempts.remove(name));
        let (mut room, mut tasks) = (self.room(fleet_view, definition), Vec::new());
        while let Some(name) = self.queued.1.pop_front() {
            let need = self.need(state, definition, &name, false);
            let (own, _) =
                self.schedule(fleet_view, (&name, definition.round), &need, Some(&mut room), &mut tasks);
            if own == InstanceState::Queued {
                self.queued.1.push_front(name);
                break;
            }
        }
        self.attempts.values().any(|own| own.running.is_some()).then_some(tasks)
    }

    fn need(&self, state: &State, definition: &Definition, name: &PipelineName, is_halted: bool) -> Need {
        let (deployment, revision) = (state.deployments.get(name), definition.number());
        let runs = |pipeline: &pb::Pipeline| deployment.is_some_and(|own| own.applied() == pipeline);
        let is_astray = |own: &&Arc<Deployment>| {
            misplaced(state, own).is_some() || steering::needs_another_driver(state, own)
        };
        let stay = deployment.filter(is_astray).map(|own| Target::Run {
            pipeline: own.applied().clone().into(),
            revision: own.applied_revision(),
        });
        if let Some(node) = deployment.and_then(|own| own.withheld_from.first()) {
            return Need::nothing(
                InstanceState::Waiting,
                format!("{node} stopped it after the backup was made; apply it again"),
            );
        }
        if let Some(failure) = definition
            .failures
            .get(name.as_str())
            .filter(|_| deployment.is_some() && self.newest.by_name.contains_key(name))
        {
            let back = definition
                .trials
                .get(name.as_str())
                .map(|back| Target::Run { pipeline: back.pipeline.clone().into(), revision: back.revision });
            return Need { target: back.or(stay), ..Need::nothing(InstanceState::Failed, failure) };
        }
        let held = |target| Need { target, ..Need::nothing(InstanceState::Held, "") };
        match (self.newest.by_name.get(name), deployment) {
            (Some(Ok(pipeline)), _) if runs(pipeline) && !definition.is_soaking(name) => {
                let standing = match definition.watches.get(name.as_str()) {
                    Some(rejections) if !rejections.is_empty() => {
                        Need::nothing(InstanceState::Failed, rejections)
                    }
                    Some(_) if definition.trials.contains_key(name.as_str()) => {
                        Need::nothing(InstanceState::Current, STILL_WATCHED)
                    }
                    _ => Need::nothing(InstanceState::Current, ""),
                };
                stay.map_or(standing, Need::task)
            }
            (_, None) if is_halted => {
                let good = self.good.get(name).zip(definition.last_good());
                held(good.map(|(pipeline, good)| Target::Run {
                    pipeline: pipeline.clone(),
                    revision: good.number,
                }))
            }
            (Some(Err(problems)), _) => Need::nothing(
                InstanceState::Failed,
                problems.0.first().map(ToString::to_string).unwrap_or_default(),
            ),
            (Some(Ok(pipeline)), None) => Need::task(Target::Run { pipeline: pipeline.clone(), revision }),
            (Some(Ok(pipeline)), _) if !is_halted || runs(pipeline) => {
                let is_watched = !definition.is_rolling_back() && rollout::is_gradual(definition.pipeline());
                let soak_seconds =
                    if is_watched { rollout::soak_seconds(definition.pipeline()) } else { 0.0 };
                Need::task(Target::Try { pipeline: pipeline.clone(), revision, soak_seconds })
            }
            (None, _)
                if !is_halted
                    || (definition.last_good().is_some() && !self.good.by_name.contains_key(name)) =>
            {
                Need::task(Target::Remove)
            }
            _ => held(stay),
        }
    }

    /// Returns whether the newest revision drops a fleet-wide operator that instances feed. If so, the
    /// instances change first, to stop sending to it. Otherwise the fleet-wide part changes first.
    fn drops_an_entry(&self, state: &State, shared: &PipelineName) -> bool {
        let both = state.deployments.get(shared).zip(self.newest.get(shared));
        both.is_some_and(|(old, new)| entry_missing(&old.pipeline, new).is_some())
    }

    /// Returns how many more tasks may start outside the batch and in it.
    /// One that waits for a node is not counted.
    fn room(&self, fleet_view: &FleetView, definition: &Definition) -> [usize; 2] {
        let resuming = (definition.trials.keys())
            .take_while(|_| !fleet_view.expected.is_empty())
            .filter(|name| definition.is_soaking(name) && fleet_view.is_expected(name))
            .count();
        let mut room = [MOST_AT_ONCE, rollout::batch(definition.pipeline()).saturating_sub(resuming)];
        for (name, attempts) in &self.attempts {
            if let Some(is_in_batch) = attempts.running.filter(|_| is_present(fleet_view.state, name)) {
                room[usize::from(is_in_batch)] = room[usize::from(is_in_batch)].saturating_sub(1);
            }
        }
        room
    }

    /// Starts the instance's task, if it has one and may start it. If `room` is `None`, it is not its turn.
    fn schedule(
        &mut self,
        fleet_view: &FleetView,
        (name, round): (&PipelineName, u64),
        need: &Need,
        room: Option<&mut [usize; 2]>,
        tasks: &mut Vec<Task>,
    ) -> (InstanceState, String) {
        let attempts = self.attempts.get(name);
        let (is_running, task_error) = (
            attempts.is_some_and(|own| own.running.is_some()),
            attempts.and_then(|own| own.task_error.clone()),
        );
        let standing = |state: InstanceState, reason: String| match (need.state, state) {
            // Why it failed matters more than how it fares on its way back.
            (InstanceState::Failed, InstanceState::Waiting | InstanceState::Failed) => {
                (need.state, format!("{}; it has yet to go back: {reason}", need.reason))
            }
            _ => (state, reason),
        };
        let busy = || match task_error.clone().filter(|task_error| task_error.is_failure) {
            Some(failure) => standing(InstanceState::Failed, failure.reason),
            None => (InstanceState::Updating, need.reason.clone()),
        };
        let Some(target) = &need.target else {
            return if is_running && is_present(fleet_view.state, name) {
                busy()
            } else {
                (need.state, need.reason.clone())
            };
        };
        if let Some(absence) = fleet_view.absence(name, target) {
            let is_on_its_way = need.state == InstanceState::Queued && fleet_view.is_expected(name);
            return standing(if is_on_its_way { need.state } else { InstanceState::Waiting }, absence);
        }
        if is_running {
            return busy();
        }
        if attempts.is_some_and(|own| own.not_before > fleet_view.now) {
            let TaskError { reason, is_failure } = task_error.unwrap_or(TaskError {
                reason: "its operators could not all move".to_owned(),
                is_failure: false,
            });
            return standing(if is_failure { InstanceState::Failed } else { InstanceState::Waiting }, reason);
        }
        let is_in_batch = matches!(target, Target::Try { .. });
        let mut unlimited = 1;
        // A failed instance goes back without waiting for its turn.
        let room = if need.state == InstanceState::Failed {
            Some(&mut unlimited)
        } else {
            room.map(|room| &mut room[usize::from(is_in_batch)])
        };
        let Some(room) = room.filter(|room| **room > 0) else {
            return if task_error.as_ref().is_some_and(|task_error| task_error.is_failure) {
                busy()
            } else {
                (InstanceState::Queued, need.reason.clone())
            };
        };
        if let Some(obstacle) = fleet_view.feeder(name, target).or_else(|| fleet_view.obstacle(target)) {
            return standing(InstanceState::Waiting, obstacle);
        }
        *room -= 1;
        tasks.push(Task { name: name.to_owned(), round, target: target.clone() });
        let attempts = self.attempts.entry(name.to_owned()).or_default();
        (attempts.round, attempts.running) = (round, Some(is_in_batch));
        busy()
    }

    pub fn finish(&mut self, task: &Task, outcome: Result<(), TaskError>, now: f64) {
        let Some(attempts) = self.attempts.get_mut(&task.name) else { return };
        // A failed trial goes back at once.
        // Any other task that is needed again made no progress, so it backs off.
        let is_over = outcome.is_ok() && matches!(task.target, Target::Try { .. });
        let wait = if is_over {
            0.0
        } else {
            (FIRST_RETRY_SECONDS * 2f64.powi(attempts.count)).min(LAST_RETRY_SECONDS)
        };
        *attempts = Attempts {
            round: task.round,
            running: None,
            count: (attempts.count + 1).min(32),
            not_before: now + wait,
            task_error: outcome.err(),
        };
    }

    /// Returns when the next retry is due, if a task is held back.
    pub fn next_retry(&self, now: f64) -> Option<f64> {
        self.attempts.values().map(|own| own.not_before).filter(|at| *at > now).min_by(f64::total_cmp)
    }
}

impl Pass {
    fn has(&self, state: InstanceState) -> bool {
        self.rollout.instances.iter().any(|instance| instance.state() == state)
    }

    fn conclude(mut self, definition: &Definition, halt: Option<String>) -> Pass {
        let state = match () {
            () if halt.is_some() => RolloutState::Halted,
            () if self.has(InstanceState::Queued) || self.has(InstanceState::Updating) => {
                RolloutState::Progressing
            }
            () if self.has(InstanceState::Failed) => RolloutState::Incomplete,
            () => RolloutState::Complete,
        };
        let instances = &mut self.rollout.instances;
        instances.sort_by(|a, b| a.name.cmp(&b.name));
        let has_sites = instances.iter().any(|instance| !instance.site.is_empty());
        let is_proof = |instance: &&pb::InstanceStatus| {
            instance.state() == InstanceState::Current
                && instance.site.is_empty() != has_sites
                && !definition.trials.contains_key(&instance.name)
        };
        let is_out_of_reach = |instance: &&pb::InstanceStatus| {
            instance.state() == InstanceState::Waiting && instance.revision > 0
        };
        // An outage of most sites ends the rollout too, and says little of the revision.
        let needed = instances.iter().filter(is_out_of_reach).count().max(1);
        self.has_proved_good = matches!(state, RolloutState::Complete | RolloutState::Incomplete)
            && definition.revisions.last().is_some_and(|newest| newest.state() == RevisionState::OnTrial)
            && definition.watches.values().all(String::is_empty)
            && !definition.trials.contains_key(&definition.pipeline().name)
            && instances.iter().filter(is_proof).count() >= needed;
        self.halt = halt.clone().filter(|_| definition.halt.is_none());
        self.rollout = pb::Rollout {
            name: definition.pipeline().name.clone(),
            revision: definition.number(),
            state: state.into(),
            has_for_each: definition.pipeline().for_each.is_some(),
            halt_reason: halt.unwrap_or_default(),
            ..self.rollout
        };
        self
    }

    pub fn has_news(&self) -> bool {
        self.halt.is_some() || self.has_proved_good || !self.renumbered.is_empty()
    }

    /// Stores the pass's news.
    /// `seen` is the state that it was made from, and later changes wait for the next pass.
    pub fn store(&self, seen: &State, state: &mut State) {
        let name = &self.rollout.name;
        let round = seen.definitions.get(name).map(|definition| definition.round);
        let Some(definition) =
            state.definition_mut(PipelineName::of(name)).filter(|definition| Some(definition.round) == round)
        else {
            return;
        };
        self.halt.iter().for_each(|why| definition.stop(why.clone()));
        if self.has_proved_good {
            definition.advance(RevisionState::OnTrial, RevisionState::Good);
        }
        for name in &self.renumbered {
            let revision = seen.deployments.get(name).map(|deployment| deployment.revision);
            if let Some(deployment) =
                state.deployment_mut(name).filter(|deployment| Some(deployment.revision) == revision)
            {
                deployment.applied_revision = self.rollout.revision;
            }
        }
    }
}
