//! Who may call what. A caller's role comes from its certificate; without TLS everyone may do everything.

use std::fmt;

use tonic::Status;
use weir_model::refusal;

use super::Holder;

pub(crate) const REVOKED: &str = "its certificate is revoked, since its node was removed";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    Viewer,
    Service,
    /// With its node's name.
    Agent(String),
}

impl Role {
    /// `name` counts only for an agent.
    pub fn parse(role: &str, name: &str) -> Option<Role> {
        match role {
            "admin" => Some(Role::Admin),
            "viewer" => Some(Role::Viewer),
            "service" => Some(Role::Service),
            "agent" if !name.is_empty() => Some(Role::Agent(name.to_owned())),
            _ => None,
        }
    }

    pub fn word(&self) -> &'static str {
        match self {
            Role::Admin => "admin",
            Role::Viewer => "viewer",
            Role::Service => "service",
            Role::Agent(_) => "agent",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Role::Admin => f.write_str("an admin"),
            Role::Agent(name) => write!(f, "the agent of {name}"),
            other => write!(f, "a {}", other.word()),
        }
    }
}

/// The other end of a TLS connection: its role or why its certificate gives it none, and its address.
#[derive(Clone, Debug)]
pub struct Caller(pub Result<Role, String>, pub Holder, pub Option<std::net::IpAddr>);

impl Caller {
    pub fn of<T>(request: &tonic::Request<T>) -> Option<Caller> {
        request.extensions().get().cloned()
    }

    /// Refuses all but that node's own agent.
    pub fn speaks_for(caller: Option<Caller>, node: &str) -> Result<(), Status> {
        match caller {
            None => Ok(()),
            Some(Caller(Ok(Role::Agent(name)), ..)) if name == node => Ok(()),
            Some(Caller(Ok(role), ..)) => {
                Err(Status::permission_denied(format!("{role} may not speak for {node:.63}")))
            }
            Some(Caller(Err(why), ..)) => Err(Status::permission_denied(why)),
        }
    }

    /// Pages and metrics show what a status does.
    pub(crate) fn may_view(&self) -> Result<(), Status> {
        self.may_call("/weir.v1.AnalyzerService/GetStatus").map_err(|refusal| match &self.0 {
            Ok(role) => Status::permission_denied(format!("{role} may not read pages or metrics")),
            Err(_) => refusal,
        })
    }

    /// `path` is `/PACKAGE.SERVICE/METHOD`.
    pub fn may_call(&self, path: &str) -> Result<(), Status> {
        let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
        let role = match &self.0 {
            // It asks for a token or a known key instead.
            _ if service == "weir.v1.EnrolmentService" => return Ok(()),
            Ok(role) => role,
            Err(why) if self.1.is_revoked => return Err(refusal::removed(why)),
            Err(why) => return Err(Status::permission_denied(why)),
        };
        if roles_for(service, method).contains(&role.word()) {
            Ok(())
        } else {
            Err(Status::permission_denied(format!("{role} may not call {method:.63}")))
        }
    }
}

/// A method that is not named here is for admins.
fn roles_for(service: &str, method: &str) -> &'static [&'static str] {
    match (service.strip_prefix("weir.v1.").unwrap_or(service), method) {
        (
            "grpc.health.v1.Health"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection",
            _,
        ) => &["admin", "viewer", "service", "agent"],
        (
            "AnalyzerService",
            "GetStatus" | "ListNodes" | "ListPipelines" | "ExplainPipeline" | "GetHistory" | "GetScenario"
            | "ListDecisions" | "GetDecision" | "WatchDecisions" | "TailEvents" | "GetLogs" | "GetRollout",
        ) => &["admin", "viewer"],
        ("MonitorService", "GetSnapshot") | ("TunerService", "GetModel") | ("PlannerService", _) => {
            &["admin", "viewer", "service"]
        }
        ("TunerService", _) | ("MonitorService", "SetRevokedKeys") => &["admin", "service"],
        ("FileService", "GetFile") => &["admin", "agent"],
        ("MonitorService", "Report") | ("ControlService" | "PeerService", _) => &["agent"],
        _ => &["admin"],
    }
}
