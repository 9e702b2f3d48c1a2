//! A program's own certificate, key and authorities, read again whenever their files change.

use std::{
    collections::HashSet,
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        Resumption, WantsClientCert,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier},
};

use super::{Holder, Role, certificate};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const LARGEST_FILE: u64 = 1 << 20;

// It lacks post-quantum key exchange, but builds for a gateway with only a C compiler, and is small.
#[allow(deprecated)]
pub fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub struct Credentials {
    /// The authorities, the certificate and the key.
    files: [PathBuf; 3],
    pub role: Role,
    loaded: Mutex<Loaded>,
    revoked_keys: Mutex<HashSet<String>>,
}

struct Loaded {
    settings: Arc<Settings>,
    /// What the files held at the last look, usable or not.
    contents: [Vec<u8>; 3],
    looked_at: Instant,
}

pub(super) struct Settings {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
    /// It also takes callers without a certificate.
    pub open_server: Arc<ServerConfig>,
    authorities_pem: String,
    servers: Arc<ByAuthority>,
    clients: Arc<dyn ClientCertVerifier>,
    role: Role,
    chain: Vec<CertificateDer<'static>>,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the credentials of {}", self.role)
    }
}

fn read(files: &[PathBuf; 3]) -> anyhow::Result<[Vec<u8>; 3]> {
    let mut contents = <[Vec<u8>; 3]>::default();
    for (path, contents) in files.iter().zip(&mut contents) {
        let read = File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(contents));
        read.with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(contents)
}

fn certificates(path: &Path, pem: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    // A parser's own error could quote the file, which may be a key.
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    found
        .filter(|found| !found.is_empty())
        .with_context(|| format!("{} is not a PEM certificate", path.display()))
}

fn roots(path: &Path, pem: &[u8]) -> anyhow::Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(path, pem)?);
    ensure!(!roots.is_empty(), "{} holds no usable certificate authority", path.display());
    Ok(roots.into())
}

/// Leaves out any key that the file holds too, since the result is shown to strangers.
fn only_certificates(file: &[u8]) -> String {
    let blocks = CertificateDer::pem_slice_iter(file).flatten();
    let format = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    blocks.map(|block| pem::encode_config(&pem::Pem::new("CERTIFICATE", &*block), format)).collect()
}

fn client_for(servers: Arc<ByAuthority>) -> anyhow::Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let client =
        ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&rustls::version::TLS13])?;
    Ok(client.dangerous().with_custom_certificate_verifier(servers))
}

fn for_grpc(mut client: ClientConfig) -> Arc<ClientConfig> {
    // A resumed session would skip the check of a certificate that has expired since.
    (client.alpn_protocols, client.resumption) = (vec![b"h2".to_vec()], Resumption::disabled());
    client.into()
}

/// For a server that is not Weir's, and so is known by its host name. Without `authorities`, the system's count.
pub fn to_other_server(authorities: Option<&Path>) -> anyhow::Result<ClientConfig> {
    let roots = match authorities {
        Some(path) => {
            roots(path, &std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?)?
        }
        None => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots.into()
        }
    };
    let client = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(client.with_root_certificates(roots).with_no_client_auth())
}

/// For a caller without a certificate. Without authorities either, it takes any server.
pub(crate) fn visitor(authorities_pem: Option<&str>) -> anyhow::Result<Arc<ClientConfig>> {
    let roots =
        authorities_pem.map(|pem| roots(Path::new("the analyzer's answer"), pem.as_bytes())).transpose()?;
    Ok(for_grpc(client_for(ByAuthority::new(roots))?.with_no_client_auth()))
}

impl Settings {
    fn new(
        [ca_file, cert_file, key_file]: &[PathBuf; 3],
        contents: &[Vec<u8>; 3],
    ) -> anyhow::Result<Settings> {
        let [ca, cert, key] = contents.each_ref().map(|pem| pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(pem));
        let (roots, chain) = (roots(ca_file, ca)?, certificates(cert_file, cert)?);
        let key = PrivateKeyDer::from_pem_slice(key).ok();
        let key =
            key.with_context(|| format!("{} is not a PEM key without a passphrase", key_file.display()))?;
        let role = certificate::read(&chain[0])
            .role
            .map_err(|why| anyhow::anyhow!("in {}, {why}", cert_file.display()))?;
        let mismatch =
            || format!("{} cannot be used as the key of {}", key_file.display(), cert_file.display());

        let verifier = || WebPkiClientVerifier::builder_with_provider(roots.clone(), provider());
        let server_for = |clients| {
            let server = ServerConfig::builder_with_provider(provider())
                .with_protocol_versions(&[&rustls::version::TLS13])?;
            let server =
                server.with_client_cert_verifier(clients).with_single_cert(chain.clone(), key.clone_key());
            let mut server = server.with_context(mismatch)?;
            server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            (server.session_storage, server.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
            anyhow::Ok(Arc::new(server))
        };
        let (clients, servers) = (verifier().build()?, ByAuthority::new(Some(roots.clone())));
        let client = client_for(servers.clone())?.with_client_auth_cert(chain.clone(), key.clone_key());
        Ok(Settings {
            client: for_grpc(client.with_context(mismatch)?),
            server: server_for(clients.clone())?,
            open_server: server_for(verifier().allow_unauthenticated().build()?)?,
            authorities_pem: only_certificates(ca),
            servers,
            clients,
            role,
            chain,
        })
    }

    pub fn trusts(&self, chain: &[CertificateDer], is_client: bool) -> bool {
        let (Some((own, others)), now) = (chain.split_first(), UnixTime::now()) else { return false };
        if is_client {
            self.clients.verify_client_cert(own, others, now).is_ok()
        } else {
            self.servers.verify(own, others, now).is_ok()
        }
    }
}

impl Credentials {
    pub(super) fn load(files: [PathBuf; 3]) -> anyhow::Result<Credentials> {
        let contents = read(&files)?;
        let settings = Arc::new(Settings::new(&files, &contents)?);
        Ok(Credentials {
            files,
            role: settings.role.clone(),
            loaded: Mutex::new(Loaded { settings, contents, looked_at: Instant::now() }),
            revoked_keys: Mutex::default(),
        })
    }

    pub fn key_file(&self) -> &Path {
        &self.files[2]
    }

    pub fn holder(&self) -> Holder {
        self.settings().chain.first().map(|own| certificate::read(own).holder).unwrap_or_default()
    }

    pub fn authorities_pem(&self) -> String {
        self.settings().authorities_pem.clone()
    }

    /// Whether it would take a caller with this chain.
    pub fn trusts(&self, chain_pem: &str) -> bool {
        certificates(Path::new(""), chain_pem.as_bytes())
            .is_ok_and(|chain| self.settings().trusts(&chain, true))
    }

    /// Replaces the list. Connections with those keys end, and new ones get no role.
    pub fn revoke(&self, keys: impl IntoIterator<Item = String>) {
        *self.revoked_keys.lock() = keys.into_iter().collect();
    }

    pub fn is_revoked(&self, key: &str) -> bool {
        self.revoked_keys.lock().contains(key)
    }

    /// Why others that trust the same authorities would refuse its certificate.
    pub fn flaw(&self) -> Option<String> {
        let (settings, now) = (self.settings(), UnixTime::now());
        let (own, others) = settings.chain.split_first()?;
        let serves = self.role.right().is_none();
        let as_server = || if serves { settings.servers.verify(own, others, now) } else { Ok(()) };
        let error = settings.clients.verify_client_cert(own, others, now).and_then(|_| as_server()).err()?;
        Some(format!(
            "{} would be refused: {}",
            self.files[1].display(),
            error.to_string().trim_start_matches("invalid peer certificate: ")
        ))
    }

    /// Files that cannot be used, as in the middle of a renewal, leave the last good ones in force.
    pub(super) fn settings(&self) -> Arc<Settings> {
        let mut loaded = self.loaded.lock();
        if loaded.looked_at.elapsed() >= LOOK_INTERVAL {
            loaded.looked_at = Instant::now();
            let contents = read(&self.files);
            let seen = contents.as_ref().cloned().unwrap_or_default();
            if std::mem::replace(&mut loaded.contents, seen) != loaded.contents {
                match contents.and_then(|contents| Settings::new(&self.files, &contents)) {
                    Ok(new) if new.role.can_be(&self.role) => {
                        tracing::info!("its TLS files have changed, and are in force");
                        loaded.settings = new.into();
                    }
                    Ok(new) => tracing::warn!(
                        "its new certificate is for {}, so the old one stays in force",
                        new.role
                    ),
                    Err(error) => tracing::warn!("its old TLS files stay in force: {error:#}"),
                }
            }
        }
        loaded.settings.clone()
    }
}

/// Checks a server's chain and its signature. Its role is checked after the handshake, in place of a host name.
#[derive(Debug)]
struct ByAuthority {
    /// `None`: any chain will do.
    roots: Option<Arc<RootCertStore>>,
    algorithms: WebPkiSupportedAlgorithms,
}

type Verdict<T> = Result<T, rustls::Error>;

impl ByAuthority {
    fn new(roots: Option<Arc<RootCertStore>>) -> Arc<ByAuthority> {
        Arc::new(ByAuthority { roots, algorithms: provider().signature_verification_algorithms })
    }

    fn verify(&self, own: &CertificateDer, others: &[CertificateDer], now: UnixTime) -> Verdict<()> {
        let own = ParsedCertificate::try_from(own)?;
        let Some(roots) = &self.roots else { return Ok(()) };
        verify_server_cert_signed_by_trust_anchor(&own, roots, others, now, self.algorithms.all)
    }
}

impl ServerCertVerifier for ByAuthority {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        others: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        self.verify(own, others, now).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        verify_tls12_signature(message, own, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        verify_tls13_signature(message, own, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
