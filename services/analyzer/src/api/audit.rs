//! Records who has made each change, and lists that.

use tonic::Status;
use weir_proto::v1 as pb;

use super::{Api, actor::Actor, paging};

/// Returns the entry for a change that no caller with a role has asked for, and that takes one step.
pub fn done(caller: &str, action: &str, subject: &str, detail: &str) -> pb::AuditEntry {
    let actor = Actor { name: caller.to_owned(), ..Actor::new(None) };
    pb::AuditEntry { has_ended: true, ..actor.entry(action, subject, detail) }
}

/// Says what a change has done to one subject, or gives `None` if it has left that as it was.
pub type Outcome<T> = fn(&T, &pb::AuditEntry) -> Option<String>;

pub fn as_asked<T>(_: &T, entry: &pb::AuditEntry) -> Option<String> {
    Some(entry.detail.clone())
}

impl Api {
    /// Stores `entries`, and only then makes the change. It completes them whether or not the caller still waits.
    pub(super) async fn audited<T: Send + 'static>(
        &self,
        mut entries: Vec<pb::AuditEntry>,
        outcome: Outcome<T>,
        change: impl Future<Output = Result<T, Status>> + Send + 'static,
    ) -> Result<T, Status> {
        let journal = self.executor.journal.clone();
        if entries.is_empty() {
            return self.executor.spawn(change).await;
        }
        journal.audit(&mut entries, &[])?;
        let change = async move {
            let (answer, mut void) = (change.await, Vec::new());
            for entry in &mut entries {
                match answer.as_ref().map(|answer| outcome(answer, entry)) {
                    Ok(Some(detail)) => entry.detail = detail,
                    Ok(None) => void.push(entry.id),
                    Err(refusal) => entry.error = format!("{:.1024}", weir_mesh::describe(refusal)),
                }
                entry.has_ended = true;
            }
            let _ = journal.audit(&mut entries, &void);
            answer
        };
        self.executor.spawn(change).await
    }
}

pub fn list(
    api: &Api,
    actor: &Actor,
    request: pb::ListAuditRequest,
) -> Result<pb::ListAuditResponse, Status> {
    let before = if request.page_token.is_empty() { Ok(i64::MAX) } else { request.page_token.parse() };
    let (before, size) =
        (before.map_err(|_| paging::bad_token("page_token"))?, paging::size(request.page_size));
    let teams = actor.rights.teams();
    let mut entries = api
        .executor
        .journal
        .read(|store| store.audit_entries(&request, teams.as_deref(), (before, size + 1)))?;
    let has_more = entries.drain(entries.len().min(size as usize)..).next().is_some();
    let next_page_token =
        entries.last().filter(|_| has_more).map(|last| last.id.to_string()).unwrap_or_default();
    let state = api.executor.desired.state();
    let is_shown = |own: &pb::AuditEntry| {
        !own.team.is_empty() && actor.rights.over_record(&state, &own.team, &own.subject.as_str().into())
    };
    entries.retain(|entry| !actor.is_limited() || is_shown(entry));
    Ok(pb::ListAuditResponse { entries, next_page_token })
}
