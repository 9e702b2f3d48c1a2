//! Why a request is refused, and the statuses with the standard details by which a program can tell.

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::problem::Problems;

/// Refusals are grouped by what the caller can do next.
#[derive(Clone, Debug)]
pub enum Refusal {
    /// These fields are wrong.
    Problems(Problems),
    /// The request is wrong as a whole.
    Invalid(String),
    /// The same request may succeed once the fleet has changed.
    NotReady(String),
    /// The request would fail even with the fleet in its intended state.
    Failed(String),
    LimitReached(String),
    AlreadyExists(String),
    Denied(String),
    /// The caller's node is no longer in the fleet.
    Removed(&'static str),
    NotFound {
        kind: &'static str,
        name: String,
        message: String,
    },
}

impl From<Problems> for Refusal {
    fn from(problems: Problems) -> Refusal {
        Refusal::Problems(problems)
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Status {
        match refusal {
            Refusal::Problems(problems) => problems.into(),
            Refusal::Invalid(message) => Status::invalid_argument(message),
            Refusal::NotReady(message) => Status::failed_precondition(message),
            Refusal::Failed(message) => Status::aborted(message),
            Refusal::LimitReached(message) => Status::resource_exhausted(message),
            Refusal::AlreadyExists(message) => Status::already_exists(message),
            Refusal::Denied(message) => Status::permission_denied(message),
            Refusal::Removed(message) => removed(message),
            Refusal::NotFound { kind, name, message } => not_found(kind, &name, message),
        }
    }
}

pub fn bad_field(field: &str, message: impl Into<String>) -> Status {
    let message = message.into();
    let details = ErrorDetails::with_bad_request_violation(field, &message);
    Status::with_error_details(Code::InvalidArgument, message, details)
}

/// `kind` is the type of the missing resource, such as `pipeline`.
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
