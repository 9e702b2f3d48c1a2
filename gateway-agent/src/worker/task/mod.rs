//! One operator's life on one node: it runs, or it is on its way in or out.
//!
//! A task has no thread, socket or clock of its own, so tests can drive many through any order
//! of assignments and any loss of frames.

use prost::Message;
use weir_proto::v1::{self as pb, OperatorState, frame::Body};

use super::{
    engine::Engine,
    instance::{Instance, SNAPSHOT_FORMAT},
    meter::Activity,
    plan::{Duty, Plan},
    slice::Allowance,
    transfer::{Download, Upload},
};
use crate::{
    clock::{self, Nanos},
    logic::{Condition, Logic, Surroundings},
};

/// A frame, and the node that it goes to or came from.
pub struct Addressed {
    pub node: String,
    pub frame: pb::Frame,
    /// When the ages in the frame held.
    pub sent_at: Nanos,
}

pub struct Task {
    name: String,
    around: Surroundings,
    plan: Plan,
    /// Absent until a snapshot has arrived.
    instance: Option<Instance>,
    /// Built while it waits for one, so that loading its files and starting its program add nothing to the pause.
    standby: Option<Engine>,
    upload: Option<Upload>,
    download: Option<Download>,
    /// Why a snapshot could not be used.
    refusal: Option<String>,
    pause: Option<Nanos>,
    pause_inputs: bool,
}

impl Task {
    /// `saved` is a snapshot from disk, or why the one there cannot be read.
    pub fn new(
        plan: Plan,
        saved: Option<Result<bytes::Bytes, String>>,
        around: Surroundings,
        now: Nanos,
    ) -> Task {
        let mut task = Task {
            name: plan.blueprint.name.clone(),
            around,
            plan: plan.clone(),
            instance: None,
            standby: None,
            upload: None,
            download: None,
            refusal: None,
            pause: None,
            pause_inputs: false,
        };
        if let Some(saved) = saved {
            task.restore(saved, now);
        }
        task.converge(plan, now);
        task
    }

    pub fn converge(&mut self, plan: Plan, now: Nanos) {
        let was_running = self.runs();
        self.plan = plan;
        if let Duty::Receive { move_id, .. } = self.plan.duty {
            if self.download.as_ref().is_none_or(|download| download.move_id != move_id) {
                (self.instance, self.refusal, self.pause) = (None, None, None);
                (self.download, self.standby) =
                    (Some(Download::new(move_id)), Some(self.engine(Vec::new(), now)));
            }
        } else if self.instance.is_none()
            && self.refusal.is_none()
            && matches!(self.plan.duty, Duty::Run | Duty::Send { .. })
        {
            self.instance =
                Some(Instance::new(&self.plan, self.engine(Vec::new(), now), Default::default(), now));
            self.standby = None;
        }
        let Some(instance) = &mut self.instance else { return };
        instance.reconfigure(&self.plan, now);
        match &self.plan.duty {
            Duty::Send { move_id, .. }
                if self.upload.as_ref().is_some_and(|upload| upload.move_id == *move_id) => {}
            Duty::Send { move_id, .. } => {
                let snapshot = instance.snapshot(self.plan.instance, now).encode_to_vec();
                (self.upload, self.pause_inputs) = (Some(Upload::new(*move_id, snapshot.into(), now)), true);
            }
            Duty::TakeOver if !was_running => {
                self.pause =
                    self.download.as_ref().map(|download| clock::age(download.stopped_at, now) as Nanos);
            }
            Duty::Run => {
                if !was_running {
                    instance.thaw();
                }
                (self.upload, self.download) = (None, None);
            }
            Duty::Keep => self.upload = None,
            Duty::TakeOver | Duty::Receive { .. } => {}
        }
    }

    fn engine(&self, state: Vec<u8>, now: Nanos) -> Engine {
        Engine::new(self.plan.blueprint.clone(), state, self.around.clone(), now)
    }

    fn runs(&self) -> bool {
        self.instance.is_some() && matches!(self.plan.duty, Duty::Run | Duty::TakeOver)
    }

    fn restore(&mut self, encoded: Result<bytes::Bytes, String>, cut_at: Nanos) {
        let decode = |bytes| {
            pb::OperatorSnapshot::decode(bytes)
                .map_err(|error| format!("its snapshot cannot be read: {error}"))
        };
        match encoded.and_then(decode) {
            Ok(snapshot) if snapshot.format_version > SNAPSHOT_FORMAT => {
                self.refusal =
                    Some(format!("its snapshot has format {}; upgrade this agent", snapshot.format_version));
            }
            Ok(snapshot) if snapshot.instance != self.plan.instance => {
                self.refusal = Some("the snapshot is of another operator".to_owned());
            }
            Ok(mut snapshot) => {
                let state = std::mem::take(&mut snapshot.state);
                let engine = match self.standby.take() {
                    Some(mut engine) => (engine.restore(&state, cut_at), engine).1,
                    None => self.engine(state.into(), cut_at),
                };
                self.instance = Some(Instance::new(&self.plan, engine, snapshot, cut_at))
            }
            Err(reason) => self.refusal = Some(reason),
        }
    }

    pub fn on_frame(&mut self, Addressed { node, frame, sent_at }: Addressed) {
        match (&frame.body, &self.plan.duty) {
            (Some(Body::Chunk(chunk)), Duty::Receive { .. }) => {
                let Some(download) = &mut self.download else { return };
                if let Some(snapshot) = download.on_chunk(chunk, sent_at).transpose() {
                    let stopped_at = download.stopped_at;
                    self.restore(snapshot, stopped_at);
                }
            }
            (Some(Body::ChunkAck(ack)), _) => self.upload.iter_mut().for_each(|upload| upload.on_ack(ack)),
            // Its state must stay what the snapshot says.
            (_, Duty::Send { .. } | Duty::Keep) => {}
            // A restored target queues what neighbours send who heard of the commit first.
            _ => self
                .instance
                .iter_mut()
                .zip([frame])
                .for_each(|(instance, frame)| instance.on_frame(&node, frame, sent_at)),
        }
    }

    /// Does a slice of work, and appends the frames that are due. Returns when it
    /// next has something to do, frames aside.
    pub fn step(
        &mut self,
        now: Nanos,
        allowance: Allowance,
        activity: &mut Activity,
        out: &mut Vec<Addressed>,
    ) -> Option<Nanos> {
        let Task { name, plan, .. } = self;
        let mut send = |to: &str, node: &str, body: Body| {
            let frame =
                pb::Frame { from: name.clone(), to: to.to_owned(), epoch: plan.epoch, body: Some(body) };
            out.push(Addressed { node: node.to_owned(), frame, sent_at: now });
        };
        match (&plan.duty, &mut self.instance) {
            (Duty::Run | Duty::TakeOver, Some(instance)) => {
                // Not before the move is final: the old owner would not drop the same events.
                if plan.duty == Duty::Run {
                    instance.shed(now, activity);
                }
                let more = instance.work(plan, now, allowance, activity);
                // A source that is behind reads rows that are stale already.
                if plan.duty == Duty::Run && plan.inputs.is_empty() {
                    instance.shed(now, activity);
                }
                instance.flush(now, plan.duty == Duty::Run, activity, |to, neighbour, body| {
                    send(to, &neighbour.node, body)
                });
                if more { Some(now) } else { instance.wake_at(now) }
            }
            (Duty::Send { to, .. }, Some(instance)) => {
                if std::mem::take(&mut self.pause_inputs) {
                    instance.pause_inputs(|to, neighbour, body| send(to, &neighbour.node, body));
                }
                let upload = self.upload.as_mut()?;
                upload.flush(now, |chunk| send(name, to, Body::Chunk(chunk)));
                upload.wake_at()
            }
            (Duty::Receive { from, .. }, _) => {
                send(name, from, Body::ChunkAck(self.download.as_mut()?.take_ack()?));
                None
            }
            _ => None,
        }
    }

    pub fn status(&self) -> pb::OperatorStatus {
        let engine = self.instance.as_ref().map(|instance| &instance.engine).or(self.standby.as_ref());
        let failure = engine.and_then(|engine| engine.failure.as_ref());
        let Condition { trouble, address } =
            engine.and_then(Engine::logic).map(Logic::condition).unwrap_or_default();
        let error = self.refusal.as_ref().or(failure.map(|(error, _)| error));
        let state = match (&self.plan.duty, self.instance.is_some()) {
            _ if error.is_some() => OperatorState::Failed,
            (Duty::Receive { .. }, false) => OperatorState::Prepared,
            (Duty::Receive { .. }, true) => OperatorState::Restored,
            (Duty::Run | Duty::TakeOver, true) => OperatorState::Running,
            (Duty::Send { .. } | Duty::Keep, true) => OperatorState::Paused,
            (_, false) => OperatorState::Empty,
        };
        let received = self.download.as_ref().map(|download| download.received);
        pb::OperatorStatus {
            state: state.into(),
            generation: self.plan.generation,
            error: error.cloned().unwrap_or(trouble),
            address,
            transferred_bytes: received
                .or(self.upload.as_ref().map(|upload| upload.acknowledged))
                .unwrap_or_default(),
            idle: self.plan.quiesced && self.instance.as_ref().is_some_and(Instance::is_idle),
            pause_seconds: self.pause.map(clock::seconds),
        }
    }

    /// `None` while it does not run.
    pub fn levels(&self, now: Nanos) -> Option<(pb::OperatorLevels, Option<u64>)> {
        self.instance.as_ref().filter(|_| self.runs()).map(|instance| instance.levels(now))
    }

    pub fn behind(&self) -> impl Iterator<Item = &str> {
        self.instance.iter().filter(|_| self.runs()).flat_map(Instance::behind)
    }

    /// What to write to disk. A snapshot that is still on its way in is the sender's to keep.
    pub fn into_snapshot(self, now: Nanos) -> Option<Vec<u8>> {
        let mut instance = self.instance.filter(|_| !matches!(self.plan.duty, Duty::Receive { .. }))?;
        instance.engine.close(now);
        Some(instance.snapshot(self.plan.instance, now).encode_to_vec())
    }

    pub fn has_state(&self) -> bool {
        self.instance.is_some()
    }
}

#[cfg(test)]
mod tests;
