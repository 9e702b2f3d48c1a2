//! The settings of what uses PostgreSQL: the `postgres-sink`, and an `annotate` with a query.

#[cfg(feature = "postgres")]
mod cells;
#[cfg(feature = "postgres")]
mod client;
#[cfg(feature = "postgres")]
mod lookup;
#[cfg(feature = "postgres")]
mod sink;
#[cfg(feature = "postgres")]
mod table;

use jiff::tz::TimeZone;
use percent_encoding::percent_decode_str;
use weir_model::{
    catalog::{
        FieldUse, Role, Secret, Settings, TimeUnit, Tls,
        formats::time_unit,
        network::{host_and_port, is_loopback, secret, text_or_secret, tls},
        settings::{duration, names, required_text, text_or},
    },
    reader::Fields,
};

use super::unless_built;
use crate::{
    api::event_time::time_zone,
    api::{Config, Kind, Manual},
    transforms::annotate::Matching,
};

const EXAMPLE: &str = "postgres://weir@db.example.com/plant";

pub const SINK: Kind = Kind::new("postgres-sink", "Writes records to a table of PostgreSQL", read_sink)
    .described_by(&SINK_MANUAL);

const SINK_MANUAL: Manual = Manual {
    about: "Writes records to a PostgreSQL table. Each field goes to the column of its name, in any letter \
        case, and a column without a field gets its default. `weir status` warns of fields that have no \
        column, and the sink notices a new column within 5 s. Columns of dates and timestamps take a \
        [time](../connectors.md#times), `json` and `jsonb` take any value, arrays take a list, and \
        `bytea` takes the bytes of a text. PostgreSQL reads any other type from the value's text.\n\n\
        A row that a type, a constraint, row security or a trigger refuses becomes a dead letter. The \
        sink finds such a row by halving its batch, so many of them slow it down. After any other error, \
        or 30 s without an answer, it reconnects and loses nothing. Plain tables are filled with `COPY`; \
        upserts, views and tables with row security take an `INSERT` for each row, which is slower.\n\n\
        Each event is written [exactly once](../delivery.md#exactly-once), also after a crash, a move or \
        a failover, and the table needs no unique key. Each transaction adds a receipt for its events to \
        `receipts_table`, and a sink that reconnects leaves out the events that have one. The sink \
        removes receipts after two minutes, but a deleted pipeline leaves its last ones behind; their \
        `sink` column starts with its name. Rows that the server loses after committing them, as in a \
        failover to an asynchronous replica, are not written again.\n\n\
        The user needs `INSERT` on the table, and `SELECT` and `UPDATE` for an upsert. It also needs \
        `CREATE` on the schema, or else `SELECT`, `INSERT` and `DELETE` on a table of receipts that you \
        create as `weir apply` describes.",
    example: "{url: \"postgres://weir@db.example.com/plant\", password: {file: db-password}, table: readings}",
    settings: &[
        (
            "url",
            "The database, as `postgres://USER@HOST[:5432]/DATABASE`. Of several hosts with commas \
            between them, the sink takes the first that can write.",
        ),
        (
            "username",
            "The user to log in as, given as text or as a [secret](../connectors.md#secrets). It replaces \
            the user in the URL.",
        ),
        (
            "tls",
            "The [certificate files](../connectors.md#tls) for the database. By default the connection \
            uses verified TLS, unless the address is a loopback address or the URL has \
            `?sslmode=disable`.",
        ),
        ("table", "The table or view to write to, which may be qualified by its schema."),
        (
            "upsert",
            "Set this to `true` to upsert on the primary key, or name the columns of a unique index. A \
            row that exists gets the fields that the record has.",
        ),
        (
            "receipts_table",
            "The table for receipts, which the sink creates in the schema of `table` and which sinks can \
            share. The default is `weir_receipts`.",
        ),
        (
            "time_unit",
            "The unit of numbers that go into columns of times: `s`, `ms`, `us` or `ns`. By default it is \
            [inferred from the number's size](../connectors.md#times).",
        ),
        (
            "time_zone",
            "The zone of text that has no offset, and of `timestamp` and `date` columns. The default is \
            UTC.",
        ),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Database {
    /// The first of these that answers is used. A sink also needs it to take writes.
    hosts: Vec<(String, u16)>,
    name: Option<String>,
    username: Secret,
    password: Option<Secret>,
    tls: Option<Tls>,
}

#[derive(Clone, Debug, PartialEq)]
enum Upsert {
    OnPrimaryKey,
    On(Vec<String>),
}

#[derive(Clone, Debug, PartialEq)]
struct PostgresSink {
    database: Database,
    table: String,
    receipts_table: String,
    upsert: Option<Upsert>,
    time_unit: Option<TimeUnit>,
    time_zone: TimeZone,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    database: Database,
    query: String,
    refresh_seconds: f64,
    matching: Matching,
}

/// Messages never repeat the URL, which may hold a password.
fn database(fields: &Fields) -> Option<Database> {
    let (files, password) = (tls(fields), fields.get("password").and_then(|field| secret(&field)));
    let username = fields.get("username").and_then(|field| text_or_secret(&field));
    let field = fields.require("url", EXAMPLE)?;
    let (text, malformed) =
        (field.text()?, || field.fail("this is not a postgres:// URL", format!("write it like {EXAMPLE}")));
    let Some(("postgres" | "postgresql", rest)) = text.trim().split_once("://") else { return malformed() };
    let (user, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    if user.contains(':') || query.to_lowercase().contains("password") {
        return field.fail_as_secret("a password in a URL", "give it as `password`");
    }
    let (hosts, name) = rest.split_once('/').unwrap_or((rest, ""));
    let hosts: Option<Vec<_>> = hosts.split(',').map(|host| host_and_port(host, 5432)).collect();
    let Some(hosts) = hosts else { return malformed() };
    let (mut user, mut mode) = (user, "");
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=') {
            Some((
                "sslmode",
                own @ ("disable" | "allow" | "prefer" | "require" | "verify-ca" | "verify-full"),
            )) => mode = own,
            Some(("user", own)) => user = own,
            _ => {
                return field.fail(
                    "the URL's only parameters are `user` and a known `sslmode`",
                    "name certificates under `tls`",
                );
            }
        }
    }
    let is_local = hosts.iter().all(|(host, _)| is_loopback(host));
    let tls = match (mode, files) {
        ("disable", Some(_)) => {
            return field.fail("`tls` is set, but `sslmode=disable` is plaintext", "remove one");
        }
        ("disable", None) => None,
        ("" | "allow" | "prefer", None) if is_local => None,
        (_, files) => Some(files.unwrap_or_default()),
    };
    let decoded = |text: &str| {
        Some(percent_decode_str(text).decode_utf8_lossy().into_owned()).filter(|text| !text.is_empty())
    };
    let Some(username) = username.or(decoded(user).map(Secret::Plain)) else {
        return field.fail("the URL names no user", format!("write it like {EXAMPLE}, or set `username`"));
    };
    Some(Database { hosts, name: decoded(name), username, password, tls })
}

fn read_sink(fields: &Fields) -> Option<Config> {
    let (database, table) = (database(fields), required_text(fields, "table", "readings"));
    let upsert = match names(fields, "upsert") {
        keys if keys.is_empty() || keys == ["false"] => None,
        keys if keys == ["true"] => Some(Upsert::OnPrimaryKey),
        keys => Some(Upsert::On(keys)),
    };
    let receipts_table = text_or(fields, "receipts_table", "weir_receipts");
    let (time_unit, time_zone) =
        (time_unit(fields), fields.get("time_zone").and_then(time_zone).unwrap_or(TimeZone::UTC));
    Some(Config::of(PostgresSink {
        database: database?,
        table: table?,
        receipts_table,
        upsert,
        time_unit,
        time_zone,
    }))
}

/// Reads the settings of an `annotate` that has a `url`. Without one, it only refuses them.
pub fn read_lookup(fields: &Fields, matching: Option<Matching>) -> Option<Config> {
    if fields.get("url").and_then(|field| field.text()).is_none() {
        for key in ["username", "password", "tls", "query", "refresh"] {
            fields.refuse(
                key,
                &format!("`{key}` needs a database's `url`"),
                "add one in place of `table`, or remove this",
            );
        }
        return None;
    }
    let (database, query) =
        (database(fields), required_text(fields, "query", "SELECT sensor, room FROM sensors"));
    let refresh_seconds = fields.get("refresh").and_then(duration).unwrap_or(60.0);
    if refresh_seconds < 0.1 {
        fields.refuse("refresh", "this would keep the database busy", "use 100ms or more");
    }
    Some(Config::of(Lookup { database: database?, query: query?, refresh_seconds, matching: matching? }))
}

impl Database {
    fn is_local(&self) -> bool {
        self.hosts.iter().any(|(host, _)| is_loopback(host))
    }
}

impl Settings for PostgresSink {
    fn dials_loopback(&self) -> bool {
        self.database.is_local()
    }

    fn role(&self) -> Role {
        Role::Sink
    }
}

impl Settings for Lookup {
    fn fields(&self) -> FieldUse {
        FieldUse::default().reading("key", [&self.matching.key])
    }

    fn dials_loopback(&self) -> bool {
        self.database.is_local()
    }

    /// A new copy takes effect as a timer does, so that a crash cannot give an event other columns.
    fn timeout_seconds(&self) -> Option<f64> {
        Some(self.refresh_seconds)
    }
}

unless_built!("postgres", PostgresSink);
unless_built!("postgres", Lookup);
