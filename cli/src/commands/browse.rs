//! `browse`.

use serde_json::{Value, json};
use weir_model::catalog::{Secret, Tls};
use weir_operators::{
    api::{host::Host, paths::PathPolicy},
    connectors::opcua::{
        Address, NODE_FIX, Server, URL_FIX,
        browse::{Limits, Listed, list},
        parse_url,
    },
};

use crate::common::output::{Failure, Outcome, Report, header, printable, table};

const LONGEST_VALUE_SHOWN: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    /// The server, like opc.tcp://plc.example.com:4840
    url: String,
    /// Where to start: a path, or a node's id
    #[arg(default_value = "/Objects")]
    node: String,
    /// How many levels to go down
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u8).range(1..))]
    depth: u8,
    /// How many nodes to show
    #[arg(long, short = 'n', value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    limit: u32,
    /// Who to sign in as
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// A file that holds the password
    #[arg(long, value_name = "FILE", requires = "username")]
    password_file: Option<String>,
    /// The server's certificate, or its issuer's
    #[arg(long, value_name = "FILE", requires_all = ["cert", "key"])]
    ca: Option<String>,
    /// The client's own certificate, for an encrypted session
    #[arg(long, value_name = "FILE", requires = "ca")]
    cert: Option<String>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "ca")]
    key: Option<String>,
    /// Sign the session, and do not encrypt it
    #[arg(long, requires = "ca")]
    sign_only: bool,
}

fn shown(reading: &Value) -> String {
    let status = reading["status"].as_str().map(|status| format!(" ({status})")).unwrap_or_default();
    reading["value"].to_string().chars().take(LONGEST_VALUE_SHOWN).chain(status.chars()).collect()
}

impl Args {
    pub async fn run(self) -> Outcome {
        let url = parse_url(&self.url)
            .ok_or_else(|| Failure::BadInput(format!("that is not an opc.tcp:// URL; {URL_FIX}")))?;
        let start = Address::parse(&self.node)
            .ok_or_else(|| Failure::BadInput(format!("`{}` does not name a node; {NODE_FIX}", self.node)))?;
        let server = Server {
            url,
            tls: self.ca.map(|ca| Tls { ca: Some(ca), identity: self.cert.zip(self.key) }),
            is_encrypted: !self.sign_only,
            username: self.username.map(Secret::Plain),
            password: self.password_file.map(Secret::File),
        };
        // The user's own command may read whatever the user may.
        let allowed = std::env::current_dir().into_iter().chain(["/".into()]).collect();
        let host = Host { paths: PathPolicy { allowed, denied: Vec::new() }, ..Host::default() };
        let (limit, depth) = (self.limit as usize, self.depth.into());
        let listed = list(&server, &host, &start, Limits { depth, nodes: limit + 1 }).await;
        let mut nodes = listed.map_err(|error| error.context(format!("cannot browse {}", server.url)))?;
        let has_more = nodes.len() > limit;
        nodes.truncate(limit);

        let row = |Listed { path, id, class, reading }: &Listed| {
            [path, id, class, &reading.as_ref().map(shown).unwrap_or_default()]
                .map(|cell| printable(cell))
                .to_vec()
        };
        let mut text =
            table("", [header(&["PATH", "ID", "CLASS", "VALUE"])].into_iter().chain(nodes.iter().map(row)));
        if has_more {
            text += "There are more. Name a node to start at, or raise `--limit`.\n";
        }
        let node = |Listed { path, id, class, reading }: &Listed| json!({"path": path, "id": id, "class": class, "reading": reading});
        Report::done(text, json!({"nodes": nodes.iter().map(node).collect::<Value>(), "has_more": has_more}))
    }
}
