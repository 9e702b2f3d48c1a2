//! The settings of a source that subscribes to the nodes of an OPC UA server.

#[cfg(feature = "opcua")]
pub mod browse;
#[cfg(feature = "opcua")]
mod changes;
#[cfg(feature = "opcua")]
mod nodes;
#[cfg(feature = "opcua")]
mod session;
#[cfg(feature = "opcua")]
mod source;
#[cfg(feature = "opcua")]
mod trust;

use weir_model::{
    catalog::{
        Role, Secret, Settings, Tls,
        network::{host_and_port, login, tls},
        settings::{count_or, duration},
    },
    reader::{Field, Fields},
};

use super::{buffered_source::JOURNAL_ANCHOR, unless_built};
use crate::api::{Config, Kind, Manual};

pub const KIND: Kind =
    Kind::new("opcua-source", "Subscribes to nodes of an OPC UA server", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Subscribes to nodes of an OPC UA server. Run `weir browse opc.tcp://HOST` to list the server's \
        paths, ids and values.\n\n\
        Each change becomes a record such as \
        `{\"node\":\"speed\",\"value\":118.5,\"timestamp\":1772371800250,\"quality\":\"good\"}`. The \
        `timestamp` is the change's source time, or else the server's. The `quality` is `good`, \
        `uncertain` or `bad`; a bad value is always null, and its `status` says why. Arrays become \
        lists, times become Unix milliseconds, and byte strings become Base64. Structures are not read, \
        so name their members.\n\n\
        A node is written as an id, such as `ns=2;i=5` or `nsu=URI;s=NAME`, or as a path from the root, \
        such as `/Objects/Line1/Speed`. In a path, `2:Name` also names the namespace, and `&/` is a \
        slash within a name. Paths and namespace URIs are looked up again after the server restarts.\n\n\
        The source acknowledges changes once they are on its disk. It asks the server to keep its \
        subscription for 10 minutes, so after a cut link or a crash it gets what was queued. Many \
        servers hand a subscription over after a crash only to a client that has a certificate or a \
        user. If the subscription is gone or a queue has overflowed, `weir status` warns of the loss. A \
        new subscription's first value is dropped if it only repeats the last one.",
    example: "url: opc.tcp://plc.example.com:4840\n\
        nodes: {speed: \"ns=2;s=Line1.Speed\", temperature: /Objects/Line1/Temperature}\n\
        tls: {ca: plc.der, cert: weir.pem, key: weir-key.pem}",
    settings: &[
        ("url", "The server's address, as `opc.tcp://HOST[:4840]`."),
        (
            "nodes",
            "A mapping from the name that records carry to a node. It can also be a list, in which each \
            node is called as it is written.",
        ),
        ("interval", "How often the server samples and publishes. The default is `500ms`."),
        ("queue_size", "How many changes of each node the server is asked to hold. The default is 1,000."),
        (
            "security",
            "With `tls`, whether to `sign` or to `encrypt`, under the server's best policy from \
            Basic256Sha256 on. The default is `encrypt`.",
        ),
        (
            "tls",
            "The certificates of a secure session, which needs all of `ca`, `cert` and `key`. By default \
            the session has no security.",
        ),
        ("tls.ca", "The file with the server's own certificate or that of its direct issuer, in PEM or DER."),
        (
            "tls.cert",
            "The file with the source's certificate, in PEM or DER. It must use RSA and have a URI among \
            its alternative names.",
        ),
        (
            "username",
            "The user to log in as, given as text or as a [secret](../connectors.md#secrets). By default \
            the session is anonymous.",
        ),
    ],
};

pub const URL_FIX: &str = "write it like opc.tcp://plc.example.com:4840";
pub const NODE_FIX: &str = "write an id like \"ns=2;s=Line1.Speed\", or a path like /Objects/Line1/Speed";

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub url: String,
    /// With this, the session is signed. `ca` has the server's own certificate, or its issuer's.
    pub tls: Option<Tls>,
    pub is_encrypted: bool,
    pub username: Option<Secret>,
    pub password: Option<Secret>,
}

/// This is how a user names a node.
#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    /// The namespace is an index or a URI, and the identifier is like `s=Line1.Speed`.
    Id { namespace: String, identifier: String },
    /// These are the browse names from the root on, each perhaps after its namespace's index and a colon.
    Path(Vec<String>),
}

#[derive(Clone, Debug, PartialEq)]
struct Node {
    /// Records call it this.
    name: String,
    written: String,
    address: Address,
}

#[derive(Clone, Debug, PartialEq)]
struct OpcUaSource {
    server: Server,
    nodes: Vec<Node>,
    interval_seconds: f64,
    queue_size: u32,
}

/// Returns the URL with its port.
pub fn parse_url(text: &str) -> Option<String> {
    let rest = text.trim().strip_prefix("opc.tcp://")?;
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let (host, port) = host_and_port(authority, 4840)?;
    Some(if host.contains(':') {
        format!("opc.tcp://[{host}]:{port}{path}")
    } else {
        format!("opc.tcp://{host}:{port}{path}")
    })
}

impl Address {
    pub fn parse(text: &str) -> Option<Address> {
        let (namespace, identifier) = match text.trim().split_once(';') {
            Some((first, rest)) if first.starts_with("nsu=") => (&first[4..], rest),
            Some((first, rest)) if first.starts_with("ns=") => {
                (Some(&first[3..]).filter(|index| index.parse::<u16>().is_ok())?, rest)
            }
            _ => ("0", text.trim()),
        };
        match identifier.split_once('=') {
            Some(("i", number)) if number.parse::<u32>().is_err() => None,
            Some(("i" | "s" | "g" | "b", own)) if !own.is_empty() => {
                Some(Address::Id { namespace: namespace.into(), identifier: identifier.into() })
            }
            _ if identifier.len() < text.trim().len() || !identifier.contains('/') => None,
            _ => Some(Address::Path(steps(identifier))),
        }
    }
}

/// As in the standard's own paths, `&` makes the next character part of a name.
fn steps(path: &str) -> Vec<String> {
    let (mut steps, mut step, mut characters) = (Vec::new(), String::new(), path.chars().chain(['/']));
    while let Some(character) = characters.next() {
        match character {
            '&' => step.extend(characters.next()),
            '/' => steps.extend(Some(std::mem::take(&mut step)).filter(|step| !step.is_empty())),
            other => step.push(other),
        }
    }
    steps
}

fn node(name: &str, written: String, field: &Field) -> Option<Node> {
    let address = Address::parse(&written)
        .or_else(|| field.fail(format!("`{written}` does not name a node"), NODE_FIX))?;
    Some(Node { name: name.to_owned(), written, address })
}

/// In a list, each node is called as it is written.
fn nodes(field: Field) -> Option<Vec<Node>> {
    let listed =
        |field: &Field| field.names()?.iter().map(|written| node(written, written.clone(), field)).collect();
    let named = |field: &Field| {
        Some(field.named_table(|name, own| node(name, own.text()?, own))?.into_values().collect())
    };
    if field.json().as_object().is_some_and(|all| all.is_empty()) {
        return field.fail("it names no node", NODE_FIX);
    }
    let (nodes, mut seen): (Vec<Node>, _) =
        (field.one_or_table(listed, named)?, std::collections::HashSet::new());
    match nodes.iter().find(|node| !seen.insert(&node.name)) {
        Some(node) => field.fail(format!("`{}` is listed twice", node.name), "remove one"),
        None => Some(nodes),
    }
}

fn read(fields: &Fields) -> Option<Config> {
    let (tls, (username, password)) = (tls(fields), login(fields));
    let is_encrypted =
        fields.get("security").and_then(|field| field.choice(&[("sign", false), ("encrypt", true)]));
    match &tls {
        None => fields.refuse("security", "that takes certificates", "add `tls: {ca, cert, key}`"),
        Some(Tls { ca: Some(_), identity: Some(_) }) => {}
        Some(_) => fields.refuse(
            "tls",
            "OPC UA needs `ca`, `cert` and `key`",
            "name the server's certificate, and the source's own with its key",
        ),
    }
    let interval_seconds = fields.get("interval").and_then(duration).unwrap_or(0.5);
    let queue_size = count_or(fields, "queue_size", 1..=1_000_000, 1000) as u32;
    let nodes = fields.require("nodes", "{speed: \"ns=2;s=Line1.Speed\"}").and_then(nodes);
    let field = fields.require("url", "opc.tcp://plc.example.com:4840")?;
    let url = match field.text()? {
        text if text.contains('@') => {
            field.fail_as_secret("credentials in a URL", "give them as settings of their own")
        }
        text => parse_url(&text).or_else(|| field.fail("this is not an opc.tcp:// URL", URL_FIX)),
    };
    let server = Server { url: url?, tls, is_encrypted: is_encrypted.unwrap_or(true), username, password };
    Some(Config::of(OpcUaSource { server, nodes: nodes?, interval_seconds, queue_size }))
}

impl Settings for OpcUaSource {
    fn role(&self) -> Role {
        Role::Source
    }

    fn anchor(&self) -> Option<String> {
        Some(JOURNAL_ANCHOR.to_owned())
    }
}

unless_built!("opcua", OpcUaSource);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_an_id_or_a_path() {
        let id = |namespace: &str, identifier: &str| {
            Some(Address::Id { namespace: namespace.into(), identifier: identifier.into() })
        };
        assert_eq!(Address::parse("i=2258"), id("0", "i=2258"));
        assert_eq!(Address::parse("ns=2;s=a/b;c=d"), id("2", "s=a/b;c=d"));
        assert_eq!(Address::parse("nsu=http://x/y;i=1"), id("http://x/y", "i=1"));
        assert_eq!(
            Address::parse("/Objects/2:km&/h/"),
            Some(Address::Path(vec!["Objects".into(), "2:km/h".into()]))
        );
        for wrong in ["Speed", "ns=x;i=1", "ns=2;i=x", "ns=2;a/b", "ns=2;s="] {
            assert_eq!(Address::parse(wrong), None, "{wrong}");
        }
    }
}
