//! One analyzer leads at a time, for a term. With SQLite there is one analyzer, and one term for each of its runs.

pub mod election;
mod forward;
pub mod front;
mod term;

use std::{path::PathBuf, sync::Arc};

use forward::Leader;
pub use term::Term;
use tokio::sync::watch;
use weir_control::state::Access;
use weir_mesh::{Dialer, Shutdown};

use crate::{
    api::{enrolment::CertificateIssuer, provider::Provider},
    cluster::services::Services,
    store::postgres::Server,
};

/// These parts of an analyzer outlast its terms.
pub struct Setting {
    /// Other analyzers reach this one here.
    pub address: String,
    pub data_dir: PathBuf,
    pub server: Option<Arc<Server>>,
    pub issuer: Option<Arc<CertificateIssuer>>,
    pub provider: Option<Arc<Provider>>,
    pub services: Services,
    pub dialer: Dialer,
    pub shutdown: Shutdown,
}

/// This is what an analyzer knows of who leads.
#[derive(Clone, Default)]
pub struct Seat {
    /// Its own term. One that is over stays here while the store is away, to answer questions about the fleet.
    pub term: Option<Arc<Term>>,
    leader: Option<Leader>,
    /// This says why the store cannot be reached.
    pub trouble: Option<String>,
    /// A standby has this from the store, and it may be a moment old.
    access: Arc<Access>,
}

pub type Seats = watch::Sender<Seat>;

impl Seat {
    pub fn leading(&self) -> Option<&Arc<Term>> {
        self.term.as_ref().filter(|term| !term.api.is_retired())
    }

    fn access(&self) -> Arc<Access> {
        self.term
            .as_ref()
            .map_or_else(|| self.access.clone(), |term| term.api.executor.desired.state().access.clone())
    }
}
