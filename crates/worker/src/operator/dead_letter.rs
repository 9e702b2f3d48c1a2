//! What becomes of input that an operator cannot use.

use std::time::{Duration, SystemTime};

use weir_model::pipeline::priority::PRIORITIES;
use weir_operators::api::Cause;
use weir_proto::v1::{self as pb, dead_letter::Input};
use weir_record::{Record, Value};

/// Rejections beyond this many are seldom logged, so that a file of bad rows does not flood the log.
const REJECTIONS_LOGGED: u64 = 10;

/// A dead letter has only the start of a larger record, so that any stream and any sink can carry it.
const LARGEST_EVIDENCE: usize = 4 << 20;

pub fn shortened(mut reason: String) -> String {
    reason.truncate(reason.floor_char_boundary(300));
    reason
}

/// Makes what is kept of a dead letter from [`write`]. The agent adds where it has happened.
pub fn to_keep(letter: &Record, id: u64, cause: Cause) -> pb::DeadLetter {
    let text = |name| letter.get(name).map(|value| value.key().into_owned());
    let first =
        cause.redriven_from().map(|millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis as u64));
    pb::DeadLetter {
        id,
        operator: text("operator").unwrap_or_default(),
        reason: text("reason").unwrap_or_default(),
        input: text("record").map(Input::Record).or_else(|| text("text").map(Input::Text)),
        time: Some(first.unwrap_or_else(SystemTime::now).into()),
        priority: PRIORITIES[cause.priority].into(),
        ..Default::default()
    }
}

/// Counts a rejection and makes its dead letter. `evidence` is the record, or the text that did not parse.
pub fn write(totals: &mut pb::OperatorTotals, operator: &str, reason: String, evidence: Value) -> Record {
    (totals.rejected, totals.last_rejection) = (totals.rejected + 1, shortened(reason));
    let reason = &totals.last_rejection.clone();
    super::health::note(totals, pb::FaultKind::Rejected, 1, reason);
    let evidence = match evidence {
        Value::Json(text) | Value::Text(text) if text.len() > LARGEST_EVIDENCE => {
            Value::Text(&text[..text.floor_char_boundary(1024)])
        }
        whole => whole,
    };
    if totals.rejected <= REJECTIONS_LOGGED || totals.rejected.is_power_of_two() {
        tracing::warn!(operator, rejected = totals.rejected, "rejected a record: {reason}");
    }
    let name = if matches!(evidence, Value::Json(_)) { "record" } else { "text" };
    [("operator", Value::Text(operator)), ("reason", Value::Text(reason)), (name, evidence)]
        .into_iter()
        .collect()
}
