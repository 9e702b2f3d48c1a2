//! Gives out tokens, and certificates to the gateways that bring them.

use std::{path::Path, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tonic::{Request, Response, Status};
use weir_control::{
    membership::{self, token_attempts::TokenAttempts},
    state::State,
};
use weir_mesh::{
    Caller, Role, Usage,
    tls::{
        Credentials, Token,
        authority::{self, Applicant, Authority, Subject},
    },
};
use weir_model::{labels::Labels, refusal};
use weir_proto::v1::{self as pb, enrolment_service_server::EnrolmentService};

use crate::cluster::{
    clock::{unix_time, uptime},
    desired::DesiredState,
    journal::Journal,
};

pub struct CertificateIssuer {
    authority: Authority,
    /// This chain follows each certificate, if the issuing authority is not itself among those trusted.
    intermediates: String,
    own: Arc<Credentials>,
    lifetime: Duration,
    monitor: String,
}

impl CertificateIssuer {
    pub fn open(
        directory: &Path,
        own: Option<Arc<Credentials>>,
        lifetime: Duration,
        monitor: String,
    ) -> anyhow::Result<CertificateIssuer> {
        let own =
            own.ok_or_else(|| Usage("--ca-dir needs the analyzer to use TLS; pass --tls-dir".to_owned()))?;
        let mut issuer = CertificateIssuer {
            authority: Authority::open(directory)?,
            intermediates: String::new(),
            own,
            lifetime,
            monitor,
        };
        let applicant = Applicant::from_request(&authority::signing_request(&authority::new_key()?)?)?;
        for intermediates in [String::new(), issuer.authority.certificates.clone()] {
            issuer.intermediates = intermediates;
            if issuer.own.trusts(&issuer.certify(&applicant, "trial", "trial")?) {
                return Ok(issuer);
            }
        }
        let fix = "use the directory from which its own certificate was issued";
        Err(Usage(format!(
            "the analyzer would not trust what the authority in {} issues; {fix}",
            directory.display()
        ))
        .into())
    }

    fn certify(&self, applicant: &Applicant, name: &str, site: &str) -> anyhow::Result<String> {
        let subject = Subject {
            role: &Role::Agent(name.to_owned()),
            name,
            hosts: Vec::new(),
            site: Some(site),
            valid_for: self.lifetime,
            limits: Default::default(),
        };
        Ok(self.authority.certify(applicant, subject)? + &self.intermediates)
    }

    pub fn invite(
        &self,
        desired: &DesiredState,
        request: pb::InviteNodeRequest,
        may_join: impl Fn(&State, &str, &Labels) -> Result<(), Status>,
    ) -> Result<pb::InviteNodeResponse, Status> {
        let token = Token::generate(&self.own.authorities_pem());
        let hash = Token::parse(&token).map(|token| token.hash()).unwrap_or_default();
        let invitation = desired.commit(|state| {
            let (before, invitation) =
                (state.clone(), membership::invite(state, request, hash, unix_time())?);
            may_join(&before, &invitation.site, &invitation.labels).map(|()| invitation)
        })?;
        let expires_at = Some(prost_types::Timestamp { seconds: invitation.expires_at, nanos: 0 });
        let warnings = membership::doubt_site(&desired.state(), &invitation.site).into_iter().collect();
        Ok(pb::InviteNodeResponse { token, site: invitation.site, expires_at, warnings })
    }
}

pub fn without_authority() -> Status {
    Status::failed_precondition("this analyzer cannot enrol nodes; start it with --tls-dir and --ca-dir")
}

pub struct Enrolment {
    pub desired: Arc<DesiredState>,
    pub journal: Arc<Journal>,
    pub issuer: Option<Arc<CertificateIssuer>>,
    pub attempts: Mutex<TokenAttempts>,
}

#[tonic::async_trait]
impl EnrolmentService for Enrolment {
    async fn get_authorities(
        &self,
        _: Request<pb::GetAuthoritiesRequest>,
    ) -> Result<Response<pb::GetAuthoritiesResponse>, Status> {
        let issuer = self.issuer.as_ref().ok_or_else(without_authority)?;
        Ok(Response::new(pb::GetAuthoritiesResponse { authorities_pem: issuer.own.authorities_pem() }))
    }

    async fn enrol(&self, request: Request<pb::EnrolRequest>) -> Result<Response<pb::EnrolResponse>, Status> {
        let address = Caller::of(&request).and_then(|caller| caller.address);
        let (issuer, request) = (self.issuer.as_ref().ok_or_else(without_authority)?, request.into_inner());
        let applicant = Applicant::from_request(&request.signing_request_pem).map_err(|error| {
            refusal::bad_field("signing_request_pem", format!("the signing request cannot be used: {error}"))
        })?;
        let malformed = || refusal::bad_field("token", "this is not a token from `weir node invite`");
        let token = (!request.token.is_empty())
            .then(|| Token::parse(&request.token).ok_or_else(malformed))
            .transpose()?;
        let (hash, key, now) = (token.map(|token| token.hash()), applicant.key(), unix_time());
        // The token is checked before the commit, so that strangers cannot queue for the store's lock.
        let is_new = {
            let (mut attempts, uptime) = (self.attempts.lock(), uptime());
            if hash.is_some() && !attempts.allows(address, uptime) {
                return Err(Status::resource_exhausted(
                    "too many wrong tokens have come from this address; try again in a minute",
                ));
            }
            let state = self.desired.state();
            let entitled = membership::entitled(&state, hash.as_deref(), &key, now);
            if hash.is_some() && entitled.is_err() {
                attempts.note_wrong(address, uptime);
            }
            entitled?.1.is_some()
        };
        let expires_at = now + issuer.lifetime.as_secs() as i64 + 1;
        let (name, site) = self
            .desired
            .commit(|state| Ok(membership::enrol(state, hash.as_deref(), &key, (now, expires_at))?))?;
        if is_new {
            let entry = super::audit::done(&name, "agent --join", &name, &format!("at {site}"));
            let _ =
                self.journal.audit(&mut [pb::AuditEntry { credential: format!("key {key}"), ..entry }], &[]);
        }
        let certificate_pem = issuer
            .certify(&applicant, &name, &site)
            .map_err(|error| Status::internal(format!("{error:#}")))?;
        tracing::info!("{name} {}", if is_new { "has enrolled" } else { "has renewed its certificate" });
        Ok(Response::new(pb::EnrolResponse {
            certificate_pem,
            authorities_pem: issuer.own.authorities_pem(),
            monitor: issuer.monitor.clone(),
            valid_for_seconds: issuer.lifetime.as_secs_f64(),
        }))
    }
}
