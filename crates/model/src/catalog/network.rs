//! Settings of the sources and sinks that use a network. None of them holds a secret.

use std::collections::BTreeMap;

use http::Uri;

use super::{
    Config, Decoding, Encoding,
    formats::{encoding, message_decoding},
    settings::{count_or, distinct_names, flag, optional_text, required_text},
};
use crate::reader::{Field, Fields};

/// A pipeline chooses where a secret is sent, so it may not name just any variable of the agent.
pub const SECRET_PREFIX: &str = "WEIR_SECRET_";
/// This text ends the message of every problem about a secret that is written in a pipeline's file.
pub(crate) const WOULD_BE_STORED: &str = "would be stored with the pipeline";
const LONGEST_TOPIC: usize = 1024;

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
        self.host == "localhost" || self.host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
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

#[derive(Clone, Debug, PartialEq)]
pub struct MqttSource {
    pub broker: Broker,
    pub topics: Vec<String>,
    pub topic_field: Option<String>,
    pub decoding: Decoding,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MqttSink {
    pub broker: Broker,
    /// The pieces alternate between literal text and the name of a field, starting with text.
    pub topic: Vec<String>,
    pub retain: bool,
    pub encoding: Encoding,
}

/// An endpoint says where an operator listens, and whom it lets in.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub listen: String,
    pub tls: Option<Tls>,
    pub token: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HttpSink {
    pub url: Uri,
    pub tls: Option<Tls>,
    pub token: Option<Secret>,
    pub headers: BTreeMap<String, Secret>,
    /// These parameters are added to the URL's own query.
    pub query: BTreeMap<String, Secret>,
    /// One request carries at most this many records.
    pub batch: usize,
    pub encoding: Encoding,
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

pub(super) fn secret(field: &Field) -> Option<Secret> {
    let fix = format!("write {{env: {SECRET_PREFIX}NAME}} or {{file: PATH}}, for the agent to look up");
    field.one_or_mapping(
        |field| field.fail(format!("a secret written here {WOULD_BE_STORED}"), fix),
        secret_place,
    )
}

fn text_or_secret(field: &Field) -> Option<Secret> {
    field.one_or_mapping(|field| field.text().map(Secret::Plain), secret_place)
}

fn sounds_secret(name: &str) -> bool {
    let telltales = ["auth", "cookie", "credential", "key", "passw", "secret", "signature", "token"];
    telltales.iter().any(|word| name.to_lowercase().contains(word))
}

fn named_value(name: &str, field: &Field) -> Option<Secret> {
    if sounds_secret(name) { secret(field) } else { text_or_secret(field) }
}

fn tls(fields: &Fields) -> Option<Tls> {
    fields.mapping("tls", |files| {
        let [ca, cert, key] = ["ca", "cert", "key"].map(|key| optional_text(files, key));
        if cert.is_some() != key.is_some() {
            files.fail::<()>("`cert` and `key` go together", "name both files");
        }
        if key.as_ref().is_some_and(|key| key.contains("-----BEGIN")) {
            files.refuse(
                "key",
                &format!("a key written here {WOULD_BE_STORED}"),
                "name its file on the node",
            );
        }
        Tls { ca, identity: cert.zip(key) }
    })
}

/// `schemes` are the plain one and the secure one. Messages never repeat the URL, which may hold a password.
pub(super) fn url(
    fields: &Fields,
    key: &'static str,
    schemes: [&str; 2],
    example: &str,
) -> Option<(Uri, Option<Tls>)> {
    let (tls, field) = (tls(fields), fields.require(key, example)?);
    let text = field.text()?;
    if text.split('/').take(3).any(|part| part.contains('@')) {
        return field
            .fail(format!("credentials in a URL {WOULD_BE_STORED}"), "give them as settings of their own");
    }
    let query = text.split_once('?').map_or("", |(_, query)| query);
    if query.split('&').any(|pair| pair.split_once('=').is_some_and(|(name, _)| sounds_secret(name))) {
        return field.fail(format!("credentials in a URL {WOULD_BE_STORED}"), "give them under `query`");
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

fn broker(fields: &Fields) -> Option<Broker> {
    let address = url(fields, "broker", ["mqtt", "mqtts"], "mqtt://localhost:1883");
    let version_5 = fields.get("version").and_then(|field| field.choice(&[("3.1.1", false), ("5", true)]));
    let (acknowledged, client_id) =
        (count_or(fields, "qos", 0..=1, 1) == 1, optional_text(fields, "client_id"));
    let username = fields.get("username").and_then(|field| text_or_secret(&field));
    let password = fields.get("password").and_then(|field| secret(&field));
    if password.is_some() && username.is_none() {
        fields.refuse("password", "a password needs a `username`", "add one");
    }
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

/// Returns whether a broker accepts this text as a topic to publish to.
pub fn is_topic(text: &str) -> bool {
    (1..=LONGEST_TOPIC).contains(&text.len()) && !text.contains(|c: char| c.is_control() || "+#".contains(c))
}

fn is_topic_filter(text: &str) -> bool {
    let levels: Vec<&str> = text.split('/').collect();
    let wild = |index: usize| levels[index] == "+" || (levels[index] == "#" && index + 1 == levels.len());
    let tamed: Vec<&str> =
        (0..levels.len()).map(|index| if wild(index) { "a" } else { levels[index] }).collect();
    is_topic(&tamed.join("/"))
}

pub(super) fn mqtt_source(fields: &Fields) -> Option<Config> {
    let (broker, decoding) = (broker(fields), message_decoding(fields));
    let topic_field = optional_text(fields, "topic_field");
    let topics = fields.require("topic", "\"plant/+/temperature\"").and_then(distinct_names)?;
    if let Some(topic) = topics.iter().find(|topic| !is_topic_filter(topic)) {
        let fix = "`+` stands for one whole level, and `#` for all that follow, as in \"plant/+/pump/#\"";
        fields.refuse("topic", &format!("`{topic}` is not a topic filter"), fix);
    }
    Some(Config::MqttSource(MqttSource { broker: broker?, topics, topic_field, decoding }))
}

fn topic_template(field: Field) -> Option<Vec<String>> {
    let text = field.text()?;
    let pieces: Vec<String> = text.split(['{', '}']).map(str::to_owned).collect();
    let braces: String = text.chars().filter(|c| "{}".contains(*c)).collect();
    if braces != "{}".repeat(pieces.len() / 2) || pieces.iter().skip(1).step_by(2).any(String::is_empty) {
        return field.fail("its braces do not each hold a field's name", "write it like \"alarms/{sensor}\"");
    }
    if !is_topic(&text) {
        return field.fail(format!("`{text}` cannot be published to"), "use a topic without `+` and `#`");
    }
    Some(pieces)
}

pub(super) fn mqtt_sink(fields: &Fields) -> Option<Config> {
    let (broker, encoding, retain) = (broker(fields), encoding(fields), flag(fields, "retain"));
    let topic = fields.require("topic", "\"alarms/{sensor}\"").and_then(topic_template);
    Some(Config::MqttSink(MqttSink { broker: broker?, topic: topic?, retain, encoding }))
}

fn endpoint(fields: &Fields) -> Option<Endpoint> {
    let (tls, token) = (tls(fields), fields.get("token").and_then(|field| secret(&field)));
    if tls.as_ref().is_some_and(|tls| tls.identity.is_none()) {
        fields.refuse("tls", "a server needs a `cert` and a `key`", "name both files");
    }
    let listen = required_text(fields, "listen", "127.0.0.1:8080")?;
    if !listen.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok()) {
        fields.refuse("listen", &format!("`{listen}` is not an address"), "write it like 127.0.0.1:8080");
    }
    Some(Endpoint { listen, tls, token })
}

pub(super) fn http_source(fields: &Fields) -> Option<Config> {
    let decoding = message_decoding(fields);
    Some(Config::HttpSource(endpoint(fields)?, decoding))
}

pub(super) fn grpc_source(fields: &Fields) -> Option<Config> {
    let decoding = message_decoding(fields);
    Some(Config::GrpcSource(endpoint(fields)?, decoding))
}

pub(super) fn grpc_sink(fields: &Fields) -> Option<Config> {
    endpoint(fields).map(Config::GrpcSink)
}

fn header(name: &str, field: &Field) -> Option<Secret> {
    if name.parse::<http::HeaderName>().is_err() {
        return field.fail(format!("`{name}` is not a header's name"), "write it like X-Site");
    }
    named_value(name, field)
}

pub(super) fn http_sink(fields: &Fields) -> Option<Config> {
    let address = url(fields, "url", ["http", "https"], "https://example.com/events");
    let token = fields.get("token").and_then(|field| secret(&field));
    let headers = fields.get("headers").and_then(|field| field.named_table(header)).unwrap_or_default();
    let query = fields.get("query").and_then(|field| field.named_table(named_value)).unwrap_or_default();
    let (batch, encoding) = (count_or(fields, "batch", 1..=10_000, 1) as usize, encoding(fields));
    let (url, tls) = address?;
    Some(Config::HttpSink(HttpSink { url, tls, token, headers, query, batch, encoding }))
}
