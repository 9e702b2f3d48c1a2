//! Stops a job with a savepoint and resumes it from there: as asked, or else as it was. Every step is
//! stored first and can be taken twice, so it goes on after any crash, with or without the analyzer.

use std::time::Duration;

use ::http::StatusCode;
use anyhow::ensure;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::{Instrument, info_span};
use weir_proto::v1 as pb;

use super::{
    FlinkDriver,
    launch::{self, LOOK_AGAIN, Launch, Start, wall_seconds},
    rest::{Refusal, root_cause},
};
use crate::engines::http::text;

/// Flink gives up on a checkpoint after 10 minutes, unless it is told otherwise.
const STOP_WAIT: Duration = Duration::from_secs(660);

/// An attempt records how far one restart has got. It is stored on disk.
#[derive(Clone, prost::Message)]
pub struct Attempt {
    #[prost(uint64, tag = "1")]
    pub request: u64,
    #[prost(message, required, tag = "2")]
    target: Launch,
    /// This is the job to stop. It is empty once that has stopped, or if there is none.
    #[prost(string, tag = "3")]
    old_job: String,
    #[prost(string, tag = "4")]
    pub savepoint: String,
    /// This is when the stop began, in seconds since 1970.
    #[prost(double, optional, tag = "5")]
    stopped_at: Option<f64>,
    /// This is the id of the stop request, and later of the job that is being started.
    #[prost(string, tag = "6")]
    id: String,
    #[prost(bool, tag = "7")]
    is_submitted: bool,
    /// This says why the target did not run. Once it is set, the attempt goes back to the old launch.
    #[prost(string, tag = "8")]
    failure: String,
    /// The old launch has failed too, so no job runs.
    #[prost(bool, tag = "9")]
    pub is_stranded: bool,
}

fn new_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}

fn failed(error: String) -> pb::EngineOutcome {
    pb::EngineOutcome { error, ..Default::default() }
}

type Answer = Result<Value, Refusal>;

fn is_unclear(refusal: &Refusal) -> bool {
    refusal.status.is_server_error() || [408, 409, 429].contains(&refusal.status.as_u16())
}

/// Polls until a stop ends, starting from Flink's `answer` to it. A failed poll does not end the stop, so
/// only "not found" ends the wait for one that was accepted.
async fn await_stop<F: Future<Output = anyhow::Result<Answer>>>(
    mut answer: Answer,
    mut poll: impl FnMut() -> F,
) -> anyhow::Result<Answer> {
    let (deadline, mut is_accepted) = (Instant::now() + STOP_WAIT, answer.is_ok());
    while answer.as_ref().map_or_else(
        |refusal| is_unclear(refusal) || (is_accepted && refusal.status != StatusCode::NOT_FOUND),
        |answer| answer["status"]["id"] != "COMPLETED",
    ) {
        ensure!(Instant::now() < deadline, "the job's savepoint is slow");
        tokio::time::sleep(LOOK_AGAIN / 2).await;
        let polled = poll().await?;
        // The error from the stop request says more than this "not found", so it is kept.
        if !is_accepted && polled.as_ref().is_err_and(|refusal| refusal.status == StatusCode::NOT_FOUND) {
            break;
        }
        is_accepted |= polled.is_ok();
        answer = polled;
    }
    Ok(answer)
}

impl Attempt {
    pub fn new(request: u64, target: Launch, old_job: Option<String>, savepoint: String) -> Attempt {
        let stopped_at = old_job.as_ref().map(|_| wall_seconds());
        Attempt {
            request,
            target,
            old_job: old_job.unwrap_or_default(),
            savepoint,
            stopped_at,
            id: new_id(),
            ..Attempt::default()
        }
    }

    fn begin_job(&mut self) {
        (self.id, self.is_submitted) = (new_id(), false);
    }
}

impl FlinkDriver {
    pub(super) fn store(&mut self, attempt: Option<&Attempt>) -> anyhow::Result<()> {
        let before = std::mem::replace(&mut self.journal.record.attempt, attempt.cloned());
        self.journal.save().inspect_err(|_| self.journal.record.attempt = before)?;
        self.renew_claim();
        Ok(())
    }

    /// Claims the name during an attempt, or a new pipeline of this name would start a job without its state.
    pub(super) fn renew_claim(&mut self) {
        self.claim = None;
        let Some(Attempt { savepoint, .. }) = &self.journal.record.attempt else { return };
        let place = if savepoint.is_empty() { String::new() } else { format!(" from {savepoint}") };
        let refusal = format!(
            "an earlier pipeline of this name is still restarting its job{place}; wait for it, or give `from_savepoint`"
        );
        self.claim = self.job.engines.claims.take(&self.job.name, &refusal).ok();
    }

    /// Ends an attempt that must submit nothing more.
    fn abandon(&mut self, why: String) -> anyhow::Result<pb::EngineOutcome> {
        self.store(None).map(|()| failed(why))
    }

    /// Continues an attempt. An error means that Flink could not be asked, and the attempt stays open.
    pub(super) async fn carry_on(&mut self, mut attempt: Attempt) -> anyhow::Result<pb::EngineOutcome> {
        if !attempt.old_job.is_empty() {
            match self.stop(&attempt).instrument(info_span!("agent.savepoint")).await? {
                Ok(savepoint) => (attempt.savepoint, attempt.old_job) = (savepoint, String::new()),
                Err(why) => {
                    return self
                        .store(None)
                        .map(|()| failed(format!("the job made no savepoint, and was not moved: {why}")));
                }
            }
            tracing::info!(pipeline = self.job.name, "the job has stopped at {}", attempt.savepoint);
            attempt.begin_job();
            self.store(Some(&attempt))?;
            self.replace_savepoint(&attempt.savepoint).await;
        }
        if attempt.failure.is_empty() {
            let target = attempt.target.clone();
            match self.start(&mut attempt, &target).instrument(info_span!("agent.resume")).await? {
                Start::Running(since) => {
                    let pause_seconds = attempt.stopped_at.map(|stopped| (since - stopped).max(0.0));
                    let record = &mut self.journal.record;
                    (record.running, record.job) = (Some(target), attempt.id);
                    return self
                        .store(None)
                        .map(|()| pb::EngineOutcome { pause_seconds, ..Default::default() });
                }
                Start::OutOfHand(why) => return self.abandon(why),
                Start::Failed(why) => {
                    launch::cancel(&self.rest, &attempt.id).await?;
                    attempt.failure = format!("the job did not start: {why}");
                    if launch::has_progressed(&self.rest, &attempt.id).await? {
                        attempt.failure +=
                            "; it made a checkpoint as it was cancelled, so output may be repeated";
                    }
                    attempt.begin_job();
                    self.store(Some(&attempt))?;
                }
            }
        }
        self.go_back(attempt).instrument(info_span!("agent.fall_back")).await
    }

    async fn go_back(&mut self, mut attempt: Attempt) -> anyhow::Result<pb::EngineOutcome> {
        let Some(old) = self.journal.record.running.clone() else {
            return self.store(None).map(|()| failed(attempt.failure));
        };
        let sequel = match self.start(&mut attempt, &old).await? {
            Start::Running(_) => "it runs where it was, from the same savepoint".to_owned(),
            Start::OutOfHand(why) => return self.abandon(format!("{}; {why}", attempt.failure)),
            // There is nothing further to go back to, so Flink's own restarts are left to go on.
            Start::Failed(why) if self.rest.job(&attempt.id).await?.is_some_and(|job| !job.has_ended()) => {
                format!("it was submitted as it was, and does not run yet: {why}")
            }
            Start::Failed(why) => {
                attempt.begin_job();
                attempt.is_stranded = true;
                self.store(Some(&attempt))?;
                let Attempt { failure, savepoint, .. } = attempt;
                return Ok(failed(format!(
                    "{failure}; nor did it start as it was ({why}), which is tried again; its state is in {savepoint}"
                )));
            }
        };
        self.journal.record.job = attempt.id;
        self.store(None).map(|()| failed(format!("{}; {sequel}", attempt.failure)))
    }

    async fn start(&mut self, attempt: &mut Attempt, launch: &Launch) -> anyhow::Result<Start> {
        if !attempt.is_submitted {
            let ours = [attempt.id.clone(), self.journal.record.job.clone()];
            if let Some((other, _)) = self.rest.current().await?.filter(|(job, _)| !ours.contains(&job.id)) {
                return Ok(Start::OutOfHand(format!("somebody else has resumed it, as job {}", other.id)));
            }
            attempt.is_stranded = false;
            self.store(Some(attempt))?;
            let submitted = launch.submit(
                &self.rest,
                &self.job.engines.host,
                &self.job.name,
                &attempt.id,
                &attempt.savepoint,
            );
            if let Err(why) = submitted.await? {
                return Ok(Start::Failed(why));
            }
            attempt.is_submitted = true;
            self.store(Some(attempt))?;
        }
        let patience = Duration::from_secs_f64(self.config.resume_seconds);
        Ok(launch::watch(&self.rest, &attempt.id, patience).await?.unwrap_or_else(|| {
            self.journal.record.job = attempt.id.clone();
            Start::OutOfHand(format!(
                "Flink has forgotten job {}, which may have committed output, so it is not started again",
                attempt.id
            ))
        }))
    }

    /// Stops the job, and returns the savepoint or why there is none.
    async fn stop(&self, Attempt { old_job, id, .. }: &Attempt) -> anyhow::Result<Result<String, String>> {
        // Draining would fire every timer, and so change the job's results.
        let request = json!({"drain": false, "targetDirectory": self.config.savepoints, "triggerId": id});
        let first = self.rest.post(&format!("/jobs/{old_job}/stop"), &request).await?;
        let path = format!("/jobs/{old_job}/savepoints/{id}");
        let why = match await_stop(first, || self.rest.try_get(&path)).await? {
            Ok(done) if done["operation"]["location"].is_string() => {
                return Ok(Ok(text(&done["operation"]["location"]).to_owned()));
            }
            Ok(done) => root_cause(text(&done["operation"]["failure-cause"]["stack-trace"])),
            Err(refusal) => refusal.cause,
        };
        // Flink forgets an operation after a few minutes, and a job that it stopped only after an hour.
        // A job can also fail between its savepoint and its end.
        if self.rest.job(old_job).await?.is_some_and(|job| ["FINISHED", "FAILED"].contains(&&*job.state)) {
            let checkpoints = match self.rest.try_get(&format!("/jobs/{old_job}/checkpoints")).await? {
                Err(refusal) if is_unclear(&refusal) => {
                    anyhow::bail!("Flink answers {}: {}", refusal.status, refusal.cause)
                }
                answer => answer.unwrap_or_default(),
            };
            let last = &checkpoints["latest"]["savepoint"];
            let is_newest = last["id"].as_u64() >= checkpoints["latest"]["completed"]["id"].as_u64();
            if is_newest && last["checkpoint_type"] == "SYNC_SAVEPOINT" && last["external_path"].is_string() {
                return Ok(Ok(text(&last["external_path"]).to_owned()));
            }
        }
        Ok(Err(why))
    }

    /// Records the new savepoint and disposes of the one before, which nothing can need any more.
    async fn replace_savepoint(&mut self, savepoint: &str) {
        let old = std::mem::replace(&mut self.journal.record.savepoint, savepoint.to_owned());
        if !old.is_empty() && old != savepoint {
            let _ = self.rest.post("/savepoint-disposal", &json!({"savepoint-path": old})).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_error_in_the_answer_to_a_poll_does_not_end_the_wait_for_a_stop() {
        let answer = |status: &u16| match status {
            200 => Ok(json!({"status": {"id": "COMPLETED"}})),
            202 => Ok(json!({"status": {"id": "IN_PROGRESS"}})),
            _ => Err(Refusal { status: StatusCode::from_u16(*status).unwrap(), cause: String::new() }),
        };
        for (statuses, outcome) in [
            (&[202, 500, 429, 202, 200][..], 200),
            (&[500, 202, 200], 200),
            (&[500, 404], 500),
            (&[202, 404], 404),
            (&[400], 400),
        ] {
            let mut answers = statuses.iter().map(answer);
            let last =
                await_stop(answers.next().unwrap(), || std::future::ready(Ok(answers.next().unwrap())))
                    .await
                    .unwrap();
            assert_eq!(last.map_or_else(|refusal| refusal.status.as_u16(), |_| 200), outcome, "{statuses:?}");
        }
    }
}
