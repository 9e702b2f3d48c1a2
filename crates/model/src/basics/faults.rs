//! Tracks an operator's recent faults: how many, why, when the last was, and whether they are over.

use std::time::{Duration, SystemTime};

use weir_proto::v1::{self as pb, FaultKind};

/// The share of rejections is measured over this many recent events.
const HISTORY_EVENTS: u64 = 16;
/// A fault is severe only from this many rejections on, since fewer could be chance.
const LEAST_SEVERE: u32 = 3;
const MOST_REASONS: usize = 4;
/// A fault is over once it has been absent for three times its last gap, within these bounds.
const QUIET_SECONDS: (f64, f64) = (20.0, 3600.0);
/// Nothing repairs a loss, so it is shown for long enough that someone will see it.
const LOSS_SECONDS: f64 = 86_400.0;

fn without_digits(reason: &str) -> impl Iterator<Item = char> {
    reason.chars().filter(|c| !c.is_ascii_digit())
}

/// Replaces each number in the reason with `N`, so that all records with one fault share a pattern.
pub fn pattern(reason: &str) -> String {
    let pieces = reason.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    pieces
        .map(|piece| if piece[0].is_ascii_digit() { "N".into() } else { String::from_utf8_lossy(piece) })
        .collect()
}

pub fn of_kind(totals: &mut pb::OperatorTotals, kind: FaultKind) -> &mut pb::Fault {
    let index = totals.faults.iter().position(|fault| fault.kind() == kind).unwrap_or(totals.faults.len());
    if index == totals.faults.len() {
        totals.faults.push(pb::Fault { kind: kind.into(), ..Default::default() });
    }
    &mut totals.faults[index]
}

fn last_time(fault: &pb::Fault) -> Option<SystemTime> {
    fault.last_time?.try_into().ok()
}

fn history(fault: &pb::Fault, events_in: u64) -> u32 {
    let since = events_in.saturating_sub(fault.last_event).min(HISTORY_EVENTS);
    (fault.history << since) & ((1 << HISTORY_EVENTS) - 1)
}

/// Records that the fault has occurred. `events_in` already includes the events that it hit.
pub fn note(fault: &mut pb::Fault, count: u64, reason: &str, events_in: u64, now: SystemTime) {
    if std::mem::take(&mut fault.mended) {
        (fault.count, fault.reasons) = (0, Vec::new());
    }
    fault.gap_seconds =
        last_time(fault).and_then(|last| now.duration_since(last).ok()).unwrap_or_default().as_secs_f64();
    // Sinks and programs reject records some time after they took them, so this sets the newest free bit.
    let history = history(fault, events_in);
    fault.history = history | (history + 1);
    (fault.count, fault.last_event, fault.last_time) =
        (fault.count.saturating_add(count), events_in, Some(now.into()));
    let reasons = &mut fault.reasons;
    let known = reasons.iter().position(|own| without_digits(&own.text).eq(without_digits(reason)));
    // A new reason takes over the count of the rarest, so that one which becomes common can rise.
    let index = known.unwrap_or(reasons.len().min(MOST_REASONS - 1));
    reasons.resize_with(reasons.len().max(index + 1), Default::default);
    reason.clone_into(&mut reasons[index].text);
    reasons[index].count += 1;
    reasons.sort_by_key(|own| std::cmp::Reverse(own.count));
}

/// Marks the fault as mended if it is over. A fault that events cause is not mended until more events come.
pub fn age(fault: &mut pb::Fault, events_in: u64, now: SystemTime) {
    let quiet = match fault.kind() {
        FaultKind::Lost => LOSS_SECONDS,
        FaultKind::Shed => QUIET_SECONDS.0,
        _ if events_in == fault.last_event => return,
        _ => (3.0 * fault.gap_seconds).max(QUIET_SECONDS.0).min(QUIET_SECONDS.1),
    };
    let since =
        last_time(fault).map(|last| now.duration_since(last).unwrap_or_else(|ahead| ahead.duration()));
    fault.mended |=
        since.is_none_or(|since| since >= Duration::from_secs_f64(quiet)) && !is_severe(fault, events_in);
}

fn is_severe(fault: &pb::Fault, events_in: u64) -> bool {
    let bad = history(fault, events_in).count_ones();
    fault.kind() == FaultKind::Rejected
        && bad >= LEAST_SEVERE
        && 2 * u64::from(bad) >= events_in.min(HISTORY_EVENTS)
}

/// Returns the operator's rejections, or `None` if it has rejected nothing or the fault is mended.
pub fn open_rejections(operator: &str, totals: &pb::OperatorTotals) -> Option<pb::Rejections> {
    let fault = totals.faults.iter().find(|fault| fault.kind() == FaultKind::Rejected && !fault.mended)?;
    Some(rejections(operator, fault, totals.events_in))
}

fn rejections(operator: &str, fault: &pb::Fault, events_in: u64) -> pb::Rejections {
    let bad = f64::from(history(fault, events_in).count_ones());
    pb::Rejections {
        operator: operator.to_owned(),
        count: fault.count,
        share: (bad / events_in.clamp(1, HISTORY_EVENTS) as f64).min(1.0),
        reason: fault.reasons.first().map(|commonest| commonest.text.clone()).unwrap_or_default(),
        last_time: fault.last_time,
        severe: is_severe(fault, events_in),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejections_have_their_commonest_reason_and_are_mended_only_by_good_records() {
        let at = |seconds: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let mut fault = pb::Fault { kind: FaultKind::Rejected.into(), ..Default::default() };
        let reasons = ["line 1: no `t`", "odd", "line 30: no `t`", "a", "b", "c", "line 7: no `t`", "d"];
        (1..).zip(reasons).for_each(|(event, reason)| note(&mut fault, 1, reason, event, at(event)));
        let seen = rejections("x", &fault, 8);
        assert_eq!((seen.count, seen.share, seen.severe, &*seen.reason), (8, 1.0, true, "line 7: no `t`"));
        assert_eq!(pattern(&seen.reason), "line N: no `t`");
        assert!(!rejections("x", &fault, 17).severe);
        for (events_in, seconds, mended) in
            [(8, 99_999, false), (9, 99_999, false), (30, 27, false), (30, 28, true)]
        {
            age(&mut fault, events_in, at(seconds));
            assert_eq!(fault.mended, mended, "{events_in} {seconds}");
        }
        note(&mut fault, 1, "new", 100, at(200));
        let seen = rejections("x", &fault, 100);
        assert_eq!((seen.count, seen.severe, &*seen.reason, fault.mended), (1, false, "new", false));
    }
}
