//! Lets the analyzer tell a service which keys to refuse.

use std::sync::Arc;

use tonic::{Request, Response, Status};
use weir_proto::v1::{self as pb, revocation_service_server::RevocationService};

use crate::tls::Credentials;

pub(crate) struct Revocations(pub Option<Arc<Credentials>>);

#[tonic::async_trait]
impl RevocationService for Revocations {
    async fn replace_revoked_keys(
        &self,
        request: Request<pb::ReplaceRevokedKeysRequest>,
    ) -> Result<Response<pb::ReplaceRevokedKeysResponse>, Status> {
        if let Some(own) = &self.0 {
            own.revoke(request.into_inner().keys);
        }
        Ok(Response::new(pb::ReplaceRevokedKeysResponse {}))
    }
}
