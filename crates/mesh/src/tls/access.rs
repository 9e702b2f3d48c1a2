//! Who may call what. Without TLS everyone may do everything.
//!
//! A rule here says which kinds of caller get as far as a method. Where a limited role does, the method itself
//! checks the teams and the sites.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tonic::Status;
use weir_model::refusal;
use weir_proto::v1::{self as pb, Right};

use super::{Holder, Role, certificate};

const REVOKED: &str = "its certificate is revoked";

/// The other end of a TLS connection, or the holder of the token that a call comes with.
#[derive(Clone, Debug)]
pub struct Caller {
    /// The error says why it has none.
    pub role: Result<Role, String>,
    pub holder: Holder,
    pub address: Option<IpAddr>,
    /// It is empty for a caller without one.
    pub certificate: Arc<[u8]>,
    /// A connection without a certificate is closed soon, unless this is set.
    pub(super) stays: Arc<AtomicBool>,
}

/// The least right that a person or a token needs.
#[derive(Clone, Copy)]
enum Need {
    /// No right will do.
    Program,
    Some(Right),
    /// It may not be limited to teams or sites.
    Whole(Right),
}

impl Caller {
    pub fn of<T>(request: &tonic::Request<T>) -> Option<Caller> {
        request.extensions().get().cloned()
    }

    /// `certificate` is in DER, and has been verified.
    pub fn new(certificate: &[u8], address: Option<IpAddr>, is_revoked: impl Fn(&str) -> bool) -> Caller {
        let certificate::Claims { mut role, mut holder } = certificate::read(certificate);
        if is_revoked(&holder.key) {
            (holder.is_revoked, holder.grants) = (true, Vec::new());
        }
        // Only an agent is to take this for the end of its node.
        if holder.is_revoked && !matches!(role, Ok(Role::Agent(_))) {
            role = Err(REVOKED.to_owned());
        }
        Caller { role, holder, address, certificate: certificate.into(), stays: Arc::default() }
    }

    /// Puts a token's holder in the place of the certificate's.
    pub fn with_token(&self, holder: Holder) -> Caller {
        self.stays.store(true, Ordering::Relaxed);
        let role = match holder.grants.iter().map(pb::Grant::right).max() {
            Some(Right::Admin) => Ok(Role::Admin),
            Some(Right::Viewer) => Ok(Role::Viewer),
            Some(Right::Scraper) => Ok(Role::Scraper),
            _ => Err(format!("no group of {} has a role any more", holder.name)),
        };
        Caller { role, holder, ..self.clone() }
    }

    /// Refuses all but that node's own agent.
    pub fn speaks_for(caller: Option<Caller>, node: &str) -> Result<(), Status> {
        match caller.map(|caller| caller.role) {
            None => Ok(()),
            Some(Ok(Role::Agent(name))) if name == node => Ok(()),
            Some(Ok(role)) => Err(Status::permission_denied(format!("{role} may not speak for {node:.63}"))),
            Some(Err(why)) => Err(Status::permission_denied(why)),
        }
    }

    fn check(&self, (programs, need): (&[&str], Need), what: &str) -> Result<(), Status> {
        let role = match &self.role {
            Ok(_) if self.holder.is_revoked => {
                return Err(refusal::removed(&format!("{REVOKED}, since its node was removed")));
            }
            Ok(role) => role,
            Err(why) => return Err(Status::permission_denied(why)),
        };
        let having = |right| self.holder.grants.iter().filter(move |grant| grant.right() >= right);
        let is_whole = |grant: &pb::Grant| grant.teams.is_empty() && grant.sites.is_empty();
        Err(Status::permission_denied(match need {
            _ if programs.contains(&role.word()) => return Ok(()),
            Need::Some(right) if having(right).next().is_some() => return Ok(()),
            Need::Whole(right) if having(right).any(is_whole) => return Ok(()),
            Need::Whole(right) if having(right).next().is_some() => {
                format!("a role that is limited to teams or sites may not {what}")
            }
            _ => format!("{role} may not {what}"),
        }))
    }

    pub(crate) fn may_view(&self, path: &str) -> Result<(), Status> {
        match path {
            "/login" | "/login/callback" | "/logout" => Ok(()),
            "/metrics" => self.check((&[], Need::Whole(Right::Scraper)), "read metrics"),
            _ => self.check((&[], Need::Some(Right::Viewer)), "read pages"),
        }
    }

    /// `path` is `/PACKAGE.SERVICE/METHOD`.
    pub fn may_call(&self, path: &str) -> Result<(), Status> {
        let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
        let rule = rule(service.strip_prefix("weir.v1.").unwrap_or(service), method);
        rule.map_or(Ok(()), |rule| self.check(rule, &format!("call {method:.63}")))
    }
}

/// Returns the roles of Weir's programs that may call a method, and what others need. `None` means that the method
/// asks for a proof of its own. A method that is not named here is for admins of the whole fleet.
fn rule(service: &str, method: &str) -> Option<(&'static [&'static str], Need)> {
    const ANALYZER: &[&str] = &["analyzer", "service"];
    Some(match (service, method) {
        ("EnrolmentService", _) | ("AccessService", "SignIn" | "SignOut") => return None,
        (
            "grpc.health.v1.Health"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection",
            _,
        ) => (&["analyzer", "monitor", "planner", "tuner", "service", "agent"], Need::Some(Right::Viewer)),
        (
            "AnalyzerService",
            "GetStatus" | "ListNodes" | "ListPipelines" | "ExplainPipeline" | "GetHistory" | "ListDecisions"
            | "GetDecision" | "WatchDecisions" | "TailEvents" | "GetLogs" | "GetState" | "GetRollout"
            | "GetSavings" | "GetScenario" | "ListDeadLetters" | "ReadPipeline",
        )
        | ("AccessService", "GetIdentity" | "ListAccess" | "ListAudit") => (&[], Need::Some(Right::Viewer)),
        (
            "AnalyzerService",
            "ApplyPipeline" | "Apply" | "Rollback" | "DeletePipeline" | "MigrateOperator" | "ReleaseOperator"
            | "ApproveDecision" | "DrainNode" | "InviteNode" | "RemoveNode" | "RedriveDeadLetters"
            | "PausePipeline",
        )
        | ("AccessService", "CreateToken" | "Revoke")
        | ("FileService", "FindMissingFiles" | "PutFile") => (&[], Need::Some(Right::Admin)),
        ("PlannerService", _) => (ANALYZER, Need::Some(Right::Viewer)),
        ("MonitorService", "GetSnapshot") | ("TunerService", "GetModel") => {
            (ANALYZER, Need::Whole(Right::Viewer))
        }
        ("TunerService" | "RevocationService", _) | ("MonitorService", "SetRevokedKeys") => {
            (ANALYZER, Need::Whole(Right::Admin))
        }
        ("FileService", "GetFile") => (&["agent"], Need::Whole(Right::Admin)),
        ("MonitorService", "Report") | ("ControlService" | "PeerService", _) => (&["agent"], Need::Program),
        _ => (&[], Need::Whole(Right::Admin)),
    })
}
