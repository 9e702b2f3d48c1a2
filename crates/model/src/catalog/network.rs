//! Settings that sources, sinks and engines on a network share. None of them holds a secret.

use http::Uri;

use super::settings::{count_or, optional_text};
use crate::reader::{Field, Fields};

/// A pipeline chooses where a secret is sent, so it may not name just any variable of the agent.
pub const SECRET_PREFIX: &str = "WEIR_SECRET_";

/// A secret says where the agent finds a value.
#[derive(Clone, Debug, PartialEq)]
pub enum Secret {
    Variable(String),
    File(String),
    /// The value is given directly because it is not secret, such as a user's name.
    Plain(String),
}

/// These are paths of PEM files on the operator's node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    /// This file holds the authorities that may sign the other side's certificate.
    pub ca: Option<String>,
    /// These files hold the operator's own certificate and key.
    pub identity: Option<(String, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Broker {
    pub url: String,
    pub host: String,
    pub port: u16,
    pub tls: Option<Tls>,
    pub version_5: bool,
    /// True means QoS 1, and false means QoS 0.
    pub acknowledged: bool,
    pub client_id: Option<String>,
    pub username: Option<Secret>,
    pub password: Option<Secret>,
}

impl Broker {
    /// The default id survives restarts, and fits in the 23 letters and digits that every broker accepts.
    pub fn client_id(&self, uid: &str, operator: &str) -> String {
        let own = || format!("weir{uid}{:07x}", crc32fast::hash(operator.as_bytes()) >> 4);
        self.client_id.clone().unwrap_or_else(own)
    }

    /// A loopback address names a different broker on each node.
    pub fn is_local(&self) -> bool {
        is_loopback(&self.host)
    }

    /// Returns whether the broker would take the two for one client.
    pub fn shares_session(&self, other: &Broker, on_one_node: bool) -> bool {
        let is_one_host =
            if self.is_local() { other.is_local() && on_one_node } else { self.host == other.host };
        is_one_host
            && self.port == other.port
            && self.client_id.is_some()
            && self.client_id == other.client_id
    }
}

pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Reads `HOST` or `HOST:PORT`. The host comes back without the brackets of an IPv6 address.
pub fn host_and_port(text: &str, default_port: u16) -> Option<(String, u16)> {
    let authority = text.parse::<http::uri::Authority>().ok().filter(|_| !text.contains(['@', '%']))?;
    let port = if authority.host() == text { default_port } else { authority.port_u16()? };
    let host = authority.host().trim_matches(['[', ']']).to_lowercase();
    (!host.is_empty()).then_some((host, port))
}

/// Reads `username` and `password`.
pub fn login(fields: &Fields) -> (Option<Secret>, Option<Secret>) {
    let username = fields.get("username").and_then(|field| text_or_secret(&field));
    let password = fields.get("password").and_then(|field| secret(&field));
    if password.is_some() && username.is_none() {
        fields.refuse("password", "a password needs a `username`", "add one");
    }
    (username, password)
}

fn secret_place(fields: &Fields) -> Option<Secret> {
    match ["env", "file"].map(|key| optional_text(fields, key)) {
        [Some(name), None] if name.starts_with(SECRET_PREFIX) && !name.contains(['=', '\0']) => {
            Some(Secret::Variable(name))
        }
        [Some(_), None] => fields.get("env")?.fail(
            format!("pipelines may read only variables whose names start with {SECRET_PREFIX}"),
            format!("call it, say, {SECRET_PREFIX}MQTT, here and in the agent's environment"),
        ),
        [None, Some(path)] => Some(Secret::File(path)),
        _ => fields.fail("a secret comes from one variable or one file", "give `env` or `file`"),
    }
}

pub fn secret(field: &Field) -> Option<Secret> {
    let fix = format!("write {{env: {SECRET_PREFIX}NAME}} or {{file: PATH}}, for the agent to look up");
    field.one_or_mapping(|field| field.fail_as_secret("a secret written here", fix), secret_place)
}

pub fn text_or_secret(field: &Field) -> Option<Secret> {
    field.one_or_mapping(|field| field.text().map(Secret::Plain), secret_place)
}

pub fn sounds_secret(name: &str) -> bool {
    let telltales = ["auth", "cookie", "credential", "key", "passw", "secret", "signature", "token"];
    telltales.iter().any(|word| name.to_lowercase().contains(word))
}

pub fn tls(fields: &Fields) -> Option<Tls> {
    fields.mapping("tls", tls_files)
}

pub fn tls_files(files: &Fields) -> Tls {
    let [ca, cert, key] = ["ca", "cert", "key"].map(|key| optional_text(files, key));
    if cert.is_some() != key.is_some() {
        files.fail::<()>("`cert` and `key` go together", "name both files");
    }
    if key.as_ref().is_some_and(|key| key.contains("-----BEGIN")) {
        files
            .get("key")
            .and_then(|key| key.fail_as_secret::<()>("a key written here", "name its file on the node"));
    }
    Tls { ca, identity: cert.zip(key) }
}

/// `schemes` are the plain one and the secure one. Messages never repeat the URL, which may hold a password.
pub fn url(
    fields: &Fields,
    key: &'static str,
    schemes: [&str; 2],
    example: &str,
) -> Option<(Uri, Option<Tls>)> {
    let (tls, field) = (tls(fields), fields.require(key, example)?);
    let text = field.text()?;
    if text.split('/').take(3).any(|part| part.contains('@')) {
        return field.fail_as_secret("credentials in a URL", "give them as settings of their own");
    }
    let query = text.split_once('?').map_or("", |(_, query)| query);
    if query.split('&').any(|pair| pair.split_once('=').is_some_and(|(name, _)| sounds_secret(name))) {
        return field.fail_as_secret("credentials in a URL", "give them under `query`");
    }
    let port_fits = |url: &Uri| url.port().is_some() || url.authority().map(|all| all.as_str()) == url.host();
    let url = text.trim().parse::<Uri>().ok().filter(|url| url.host().is_some_and(|host| !host.is_empty()));
    match url.filter(port_fits) {
        Some(url) if url.scheme_str() == Some(schemes[1]) => Some((url, Some(tls.unwrap_or_default()))),
        Some(url) if url.scheme_str() == Some(schemes[0]) && tls.is_none() => Some((url, None)),
        Some(url) if url.scheme_str() == Some(schemes[0]) => field.fail(
            format!("`tls` is set, but {}:// is plaintext", schemes[0]),
            format!("use {}://", schemes[1]),
        ),
        _ => field.fail(
            format!("this is not a {}:// or {}:// URL", schemes[0], schemes[1]),
            format!("write it like {example}"),
        ),
    }
}

pub fn broker(fields: &Fields) -> Option<Broker> {
    let address = url(fields, "broker", ["mqtt", "mqtts"], "mqtt://localhost:1883");
    let version_5 = fields.get("version").and_then(|field| field.choice(&[("3.1.1", false), ("5", true)]));
    let (acknowledged, client_id) =
        (count_or(fields, "qos", 0..=1, 1) == 1, optional_text(fields, "client_id"));
    let (username, password) = login(fields);
    let (url, tls) = address?;
    if url.path() != "/" || url.query().is_some() {
        fields.refuse("broker", "a broker's URL ends with its host or port", "put the topic in `topic`");
    }
    Some(Broker {
        url: url.to_string().trim_end_matches('/').to_owned(),
        host: url.host()?.trim_matches(['[', ']']).to_lowercase(),
        port: url.port_u16().unwrap_or(if tls.is_some() { 8883 } else { 1883 }),
        tls,
        version_5: version_5.unwrap_or(false),
        acknowledged,
        client_id,
        username,
        password,
    })
}
