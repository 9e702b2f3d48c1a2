//! Asks an OpenID Connect provider who a person is, by the authorization code flow with PKCE.

use std::{
    net::IpAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use openidconnect::{
    AdditionalClaims, AsyncHttpClient, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IdToken, IssuerUrl, Nonce,
    PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope, TokenResponse,
    core::{
        CoreAuthenticationFlow, CoreClient, CoreGenderClaim, CoreJweContentEncryptionAlgorithm,
        CoreJwsSigningAlgorithm, CoreProviderMetadata,
    },
    url::Url,
};
use serde_json::Value;
use tokio::sync::{Mutex, Semaphore};
use tonic::Status;
use weir_mesh::Usage;
use weir_model::units::parse_lifetime;

const ANSWER_WAIT: Duration = Duration::from_secs(10);
const LARGEST_ANSWER: usize = 1 << 20;
/// The provider's keys and addresses are fetched again after this long, since it may have replaced them.
const KEPT_FOR: Duration = Duration::from_secs(10);
/// Strangers can make the analyzer call the provider, but only this often at once.
const MOST_EXCHANGES: usize = 32;

#[derive(clap::Args, Debug)]
#[group(skip)]
pub struct Args {
    /// The OpenID Connect provider through which people sign in
    #[arg(long, value_name = "URL", requires_all = ["oidc_client_id", "public_url"])]
    oidc_issuer: Option<String>,
    /// What the provider calls Weir
    #[arg(long, value_name = "ID", requires = "oidc_issuer")]
    oidc_client_id: Option<String>,
    /// A file with the client's secret [default: none, for a public client]
    #[arg(long, value_name = "FILE", requires = "oidc_issuer")]
    oidc_client_secret_file: Option<PathBuf>,
    /// The authorities of the provider's certificate [default: the system's]
    #[arg(long, value_name = "FILE", requires = "oidc_issuer")]
    oidc_ca: Option<PathBuf>,
    /// A scope to ask for [default: email, profile and groups, as far as the provider lists them]
    #[arg(long, value_name = "SCOPE", requires = "oidc_issuer")]
    oidc_scope: Vec<String>,
    /// The ID token's claim that has a person's groups
    #[arg(long, value_name = "CLAIM", default_value = "groups")]
    oidc_groups_claim: String,
    /// The claim that has the name for the audit log; without it, or with an unverified email, `sub` is taken
    #[arg(long, value_name = "CLAIM", default_value = "email")]
    oidc_name_claim: String,
    /// Where browsers find the dashboard; the provider must allow the redirect to URL/login/callback
    #[arg(long, value_name = "URL", requires = "oidc_issuer")]
    public_url: Option<String>,
    /// How long a sign-in lasts
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime, default_value = "12h")]
    sign_in_lifetime: Duration,
}

pub struct Provider {
    issuer: IssuerUrl,
    client: (ClientId, Option<ClientSecret>),
    pub callback: RedirectUrl,
    scopes: Vec<String>,
    name_claim: String,
    groups_claim: String,
    pub lifetime: Duration,
    http: Http,
    metadata: Mutex<Option<(Result<CoreProviderMetadata, String>, Instant)>>,
    exchanges: Semaphore,
}

type Party = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

#[derive(Debug, serde::Deserialize, serde::Serialize)]
struct OtherClaims(serde_json::Map<String, Value>);

impl AdditionalClaims for OtherClaims {}

/// It follows no redirect, so that the provider cannot send it elsewhere.
struct Http(Client<HttpsConnector<HttpConnector>, Full<bytes::Bytes>>);

impl<'a> AsyncHttpClient<'a> for Http {
    type Error = std::io::Error;
    type Future = BoxFuture<'a, std::io::Result<HttpResponse>>;

    fn call(&'a self, request: HttpRequest) -> Self::Future {
        let exchange = async {
            let (head, body) =
                self.0.request(request.map(Full::from)).await.map_err(std::io::Error::other)?.into_parts();
            let body = Limited::new(body, LARGEST_ANSWER).collect().await.map_err(std::io::Error::other)?;
            Ok(HttpResponse::from_parts(head, body.to_bytes().into()))
        };
        Box::pin(async { tokio::time::timeout(ANSWER_WAIT, exchange).await? })
    }
}

/// Returns the S256 challenge of a verifier, or `None` for what cannot be one.
pub fn challenge(verifier: &str) -> Option<String> {
    let of = || PkceCodeChallenge::from_code_verifier_sha256(&PkceCodeVerifier::new(verifier.to_owned()));
    (43..=128).contains(&verifier.len()).then(|| of().as_str().to_owned())
}

fn is_safe(url: &Url) -> bool {
    let is_local = |host: &str| {
        host == "localhost"
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    };
    url.scheme() == "https" || (url.scheme() == "http" && url.host_str().is_some_and(is_local))
}

impl Provider {
    pub fn new(args: &Args, has_tls: bool) -> Result<Option<Provider>, Usage> {
        let (Some(issuer), Some(id), Some(public)) =
            (&args.oidc_issuer, &args.oidc_client_id, &args.public_url)
        else {
            return Ok(None);
        };
        let open = || {
            anyhow::ensure!(has_tls, "without TLS there are no roles, so --oidc-issuer needs --tls-dir");
            let issuer = IssuerUrl::new(issuer.clone()).ok().filter(|own| is_safe(own.url()));
            let public = Url::parse(public).ok().filter(|own| own.scheme() == "https" && own.path() == "/");
            let public = public.context("write --public-url as https://HOST or https://HOST:PORT")?;
            let read = |path: &PathBuf| {
                let secret = std::fs::read_to_string(path)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                anyhow::Ok(ClientSecret::new(secret.trim_start_matches('\u{feff}').trim().to_owned()))
            };
            let tls = HttpsConnectorBuilder::new()
                .with_tls_config(weir_mesh::tls::to_other_server(args.oidc_ca.as_deref())?);
            Ok(Provider {
                issuer: issuer.context("--oidc-issuer must be an https URL")?,
                client: (
                    ClientId::new(id.clone()),
                    args.oidc_client_secret_file.as_ref().map(read).transpose()?,
                ),
                callback: RedirectUrl::from_url(public.join("/login/callback")?),
                scopes: args.oidc_scope.clone(),
                name_claim: args.oidc_name_claim.clone(),
                groups_claim: args.oidc_groups_claim.clone(),
                lifetime: args.sign_in_lifetime,
                http: Http(
                    Client::builder(TokioExecutor::new()).build(tls.https_or_http().enable_http1().build()),
                ),
                metadata: Mutex::default(),
                exchanges: Semaphore::new(MOST_EXCHANGES),
            })
        };
        open().map(Some).map_err(|error| Usage(format!("{error:#}")))
    }

    /// Returns the client, and the scopes that the provider lists.
    async fn party(&self) -> Result<(Party, Vec<Scope>), Status> {
        let mut known = self.metadata.lock().await;
        let metadata = match known.as_ref().filter(|(_, at)| at.elapsed() < KEPT_FOR) {
            Some((metadata, _)) => metadata.clone(),
            None => {
                let found = CoreProviderMetadata::discover_async(self.issuer.clone(), &self.http).await;
                known
                    .insert((
                        found.map_err(|error| format!("{:#}", anyhow::Error::from(error))),
                        Instant::now(),
                    ))
                    .0
                    .clone()
            }
        };
        let metadata =
            metadata.map_err(|why| Status::unavailable(format!("the provider cannot be used: {why}")))?;
        let (scopes, (id, secret)) =
            (metadata.scopes_supported().cloned().unwrap_or_default(), self.client.clone());
        Ok((
            CoreClient::from_provider_metadata(metadata, id, secret).set_redirect_uri(self.callback.clone()),
            scopes,
        ))
    }

    /// Returns where to send the browser. The challenge is the nonce too, so that only whoever has its verifier can
    /// use the code, even at a provider that ignores PKCE.
    pub async fn page(&self, state: String, challenge: String) -> Result<Url, Status> {
        let ((party, mut scopes), nonce) = (self.party().await?, Nonce::new(challenge.clone()));
        scopes.retain(|scope| {
            self.scopes.is_empty() && ["email", "profile", "groups"].contains(&scope.as_str())
        });
        let request = party
            .authorize_url(CoreAuthenticationFlow::AuthorizationCode, || CsrfToken::new(state), || nonce)
            .add_scopes(scopes.into_iter().chain(self.scopes.iter().cloned().map(Scope::new)))
            .add_extra_param("code_challenge", challenge)
            .add_extra_param("code_challenge_method", "S256");
        Ok(request.url().0)
    }

    /// Returns the name and the groups of the person who has got this code.
    pub async fn redeem(&self, code: String, verifier: String) -> Result<(String, Vec<String>), Status> {
        let _turn = self
            .exchanges
            .try_acquire()
            .map_err(|_| Status::resource_exhausted("too many are signing in; try again"))?;
        let (party, _) = self.party().await?;
        let claims = async {
            let nonce = Nonce::new(challenge(&verifier).context("the verifier is not one of PKCE")?);
            let exchange = party
                .exchange_code(AuthorizationCode::new(code))?
                .set_pkce_verifier(PkceCodeVerifier::new(verifier));
            let tokens = exchange.request_async(&self.http).await?;
            let token: IdToken<
                OtherClaims,
                CoreGenderClaim,
                CoreJweContentEncryptionAlgorithm,
                CoreJwsSigningAlgorithm,
            > = tokens.id_token().context("the provider sent no ID token")?.to_string().parse()?;
            anyhow::Ok(serde_json::to_value(token.claims(&party.id_token_verifier(), &nonce)?)?)
        };
        let claims = claims
            .await
            .map_err(|error| Status::unauthenticated(format!("the sign-in has failed: {error:#}")))?;
        let is_unverified = self.name_claim == "email" && claims["email_verified"] == false;
        let name = claims[&self.name_claim].as_str().filter(|_| !is_unverified).or(claims["sub"].as_str());
        let groups = &claims[&self.groups_claim];
        let groups = groups.as_array().map_or(std::slice::from_ref(groups), Vec::as_slice);
        Ok((
            name.unwrap_or_default().to_owned(),
            groups.iter().filter_map(Value::as_str).map(str::to_owned).collect(),
        ))
    }
}
