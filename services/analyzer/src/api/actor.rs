//! Says who is calling, and refuses what lies beyond their teams and sites.

use std::time::SystemTime;

use tonic::{Request, Status};
use weir_control::{
    rights::{Rights, team_of},
    state::State,
};
use weir_mesh::Caller;
use weir_model::{ids::PipelineName, labels::Labels};
use weir_proto::v1::{self as pb, Right};

use crate::cluster::desired::no_such;

#[derive(Clone)]
pub struct Actor {
    pub name: String,
    pub rights: Rights,
    /// This is the id of the token that the call came with.
    pub token: Option<String>,
    /// This is the hash of its certificate's key, or of its token.
    pub key: String,
    pub expires_at: Option<i64>,
}

impl Actor {
    pub fn of<T>(request: &Request<T>) -> Actor {
        Actor::new(request.extensions().get())
    }

    /// There is no caller only where there is no TLS.
    pub fn new(caller: Option<&Caller>) -> Actor {
        let Some(own) = caller.map(|caller| caller.holder.clone()) else {
            return Actor {
                name: "anonymous".into(),
                rights: Rights::all(),
                token: None,
                key: String::new(),
                expires_at: None,
            };
        };
        Actor {
            name: own.name,
            rights: Rights(own.grants),
            token: own.token,
            key: own.key,
            expires_at: Some(own.expires_at),
        }
    }

    pub fn is_limited(&self) -> bool {
        !self.rights.over_fleet(Right::Viewer)
    }

    /// Checks that it has this right over a pipeline. One that it may not see is refused as if there were none.
    pub fn reach(&self, right: Right, state: &State, name: &PipelineName) -> Result<(), Status> {
        let exists = state.definitions.contains_key(name) || state.deployments.contains_key(name);
        match () {
            () if self.rights.over_fleet(right)
                || (exists && self.rights.over_pipeline(right, state, name)) =>
            {
                Ok(())
            }
            () if exists && self.rights.over_pipeline(Right::Viewer, state, name) => {
                Err(Status::permission_denied(format!("your role may not change `{name}`")))
            }
            () => Err(no_such("pipeline", name, self.rights.narrow(state).names())),
        }
    }

    /// Checks that it may manage a node with these labels.
    pub fn manage(&self, node: &str, labels: &Labels) -> Result<(), Status> {
        let refusal = || Status::permission_denied(format!("your role may not manage the node `{node:.63}`"));
        self.rights.over_labels(Right::Admin, labels).then_some(()).ok_or_else(refusal)
    }

    pub fn entry(&self, action: &str, subject: &str, detail: &str) -> pb::AuditEntry {
        let credential = match &self.token {
            Some(id) => format!("token {id}"),
            None if self.key.is_empty() => String::new(),
            None => format!("key {}", self.key),
        };
        pb::AuditEntry {
            time: Some(SystemTime::now().into()),
            caller: self.name.clone(),
            credential,
            action: action.to_owned(),
            subject: format!("{subject:.512}"),
            detail: format!("{detail:.1024}"),
            ..Default::default()
        }
    }

    /// Returns the entry for a change of a pipeline that exists.
    pub fn entry_for(&self, action: &str, state: &State, name: &str, detail: &str) -> pb::AuditEntry {
        let team = team_of(state, &name.into()).unwrap_or_default().to_owned();
        pb::AuditEntry { team, ..self.entry(action, name, detail) }
    }
}
