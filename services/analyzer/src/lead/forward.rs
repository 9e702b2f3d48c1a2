//! Passes a standby's calls on to the leader, together with who made them.

use futures_util::{FutureExt, StreamExt, stream};
use http::{Request, Response, Version};
use http_body::{Body as _, Frame};
use http_body_util::{BodyStream, StreamBody};
use subtle::ConstantTimeEq;
use tonic::{
    Status,
    body::Body,
    metadata::{MetadataMap, MetadataValue},
};
use weir_mesh::{Caller, Channel, Role, tls::Credentials};

use super::{Seat, Seats};
use crate::store::postgres::Holder;

const SECRET: &str = "weir-passed-on-bin";
const CERTIFICATE: &str = "weir-certificate-bin";
const ADDRESS: &str = "weir-address-bin";

#[derive(Clone)]
pub struct Leader {
    pub holder: Holder,
    pub channel: Channel,
}

pub fn is_passed_on<B>(request: &Request<B>) -> bool {
    request.headers().contains_key(SECRET)
}

/// Returns who made a call that was passed on. It fails unless the standby has read this very term from the store.
pub fn first_caller<B>(
    request: &Request<B>,
    own: Option<&Holder>,
    tls: Option<&Credentials>,
) -> Result<Option<Caller>, Status> {
    let fields = MetadataMap::from_headers(request.headers().clone());
    let field = |name| fields.get_bin(name).and_then(|value| value.to_bytes().ok()).unwrap_or_default();
    if !own.is_some_and(|own| own.secret.as_bytes().ct_eq(&field(SECRET)).into()) {
        return Err(replaced());
    }
    let is_analyzer = |own: &Caller| own.role.as_ref().is_ok_and(|role| role.can_be(&Role::Analyzer));
    if tls.is_some() && !request.extensions().get::<Caller>().is_some_and(is_analyzer) {
        return Err(Status::permission_denied("only an analyzer may pass a call on"));
    }
    let address = String::from_utf8_lossy(&field(ADDRESS)).parse().ok();
    Ok(tls.map(|tls| Caller::new(&field(CERTIFICATE), address, |key| tls.is_revoked(key))))
}

fn replaced() -> Status {
    Status::unavailable("another analyzer has taken the lead; try again")
}

/// Ends an answer that is still open when `end` gives a reason to.
pub fn until(response: Response<Body>, end: impl Future<Output = Status> + Send + 'static) -> Response<Body> {
    if response.body().is_end_stream() {
        return response;
    }
    response.map(|body| {
        let frames = stream::unfold(Some((BodyStream::new(body), end.boxed())), |open| async {
            let (mut body, mut end) = open?;
            tokio::select! {
                biased;
                status = &mut end => {
                    let mut trailers = http::HeaderMap::new();
                    Some((status.add_header(&mut trailers).map(|()| Frame::trailers(trailers)), None))
                }
                frame = body.next() => Some((frame?, Some((body, end)))),
            }
        });
        Body::new(StreamBody::new(frames))
    })
}

impl Leader {
    /// A leader that hangs gives no error, so the call ends when another has taken over.
    pub async fn ask(&self, mut request: Request<Body>, seats: &Seats) -> Result<Response<Body>, Status> {
        let caller = request.extensions().get::<Caller>().cloned();
        let address =
            caller.as_ref().and_then(|own| own.address).map(|own| own.to_string()).unwrap_or_default();
        let mut fields = MetadataMap::from_headers(std::mem::take(request.headers_mut()));
        fields.insert_bin(SECRET, MetadataValue::from_bytes(self.holder.secret.as_bytes()));
        fields.insert_bin(
            CERTIFICATE,
            MetadataValue::from_bytes(caller.as_ref().map_or(&[], |own| &own.certificate)),
        );
        fields.insert_bin(ADDRESS, MetadataValue::from_bytes(address.as_bytes()));
        (*request.headers_mut(), *request.version_mut()) = (fields.into_headers(), Version::HTTP_2);
        let (mut seats, term) = (seats.subscribe(), self.holder.term);
        let mut succeeded = Box::pin(async move {
            let _ = seats
                .wait_for(|seat: &Seat| seat.leader.as_ref().is_none_or(|own| own.holder.term != term))
                .await;
            replaced()
        });
        let unreachable = |status: Status| {
            Status::unavailable(format!(
                "the leader, {}, cannot be reached: {}",
                self.holder.address,
                status.message()
            ))
        };
        tokio::select! {
            response = self.channel.pass_on(request) => Ok(until(response.map_err(unreachable)?, succeeded)),
            status = &mut succeeded => Err(status),
        }
    }
}
