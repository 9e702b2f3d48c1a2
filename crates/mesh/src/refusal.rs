//! Statuses with the standard details, by which a program can tell what was wrong.

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

pub fn bad_field(field: &str, message: impl Into<String>) -> Status {
    let message = message.into();
    let details = ErrorDetails::with_bad_request_violation(field, &message);
    Status::with_error_details(Code::InvalidArgument, message, details)
}

/// `kind` is such as `pipeline`.
pub fn not_found(kind: &str, name: &str, message: String) -> Status {
    let details = ErrorDetails::with_resource_info(kind, format!("{name:.128}"), "", "");
    Status::with_error_details(Code::NotFound, message, details)
}

/// `kind` is one of the words that the method's contract lists.
pub fn not_now(kind: &str, subject: &str, message: String) -> Status {
    let details = ErrorDetails::with_precondition_failure_violation(kind, subject, &message);
    Status::with_error_details(Code::FailedPrecondition, message, details)
}

const REMOVED: &str = "NODE_REMOVED";

/// Tells an agent that its node is no longer in the fleet.
pub fn removed(message: &str) -> Status {
    let details = ErrorDetails::with_error_info(REMOVED, "weir", []);
    Status::with_error_details(Code::PermissionDenied, message, details)
}

pub fn is_removal(status: &Status) -> bool {
    status.get_details_error_info().is_some_and(|info| info.reason == REMOVED)
}
