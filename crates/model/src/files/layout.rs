//! The keys of scenario, fleet and pipeline files.

use weir_proto::v1::{self as pb, priority_rule::Rule};

use crate::{
    basics::{
        labels,
        units::{BANDWIDTH, CORES, DURATION, NUMBER, SIZE},
    },
    pipeline::{
        priority::{self, NAMES, PRIORITIES},
        streams, tuning,
    },
    reader::{Field, Fields},
};

use crate::pipeline::prices::TARIFFS;

pub(super) fn scenario(fields: &Fields) -> pb::Scenario {
    version(fields);
    let queueing = [("shared", pb::Queueing::Shared), ("isolated", pb::Queueing::Isolated)];
    pb::Scenario {
        sites: fields.mappings("sites", site),
        links: fields.mappings("links", link),
        nodes: fields.mappings("nodes", node),
        operators: fields.mappings("operators", operator),
        streams: fields.mappings("streams", stream),
        placement: fields.texts("placement"),
        objective: fields.mapping("objective", objective),
        pause_budget_seconds: fields.quantity("pause_budget", &DURATION),
        restart_seconds: fields.quantity("restart", &DURATION).unwrap_or_default(),
        max_utilisation: fields.quantity("max_utilisation", &NUMBER),
        prices: fields.mapping("prices", prices),
        queueing: choice(fields, "queueing", &queueing),
        overheads: fields.mapping("overheads", overheads),
        routing: choice(fields, "routing", &[("fixed", pb::Routing::Fixed), ("chosen", pb::Routing::Chosen)]),
    }
}

pub(super) fn pipeline(fields: &Fields) -> pb::Pipeline {
    version(fields);
    let mut pipeline = pb::Pipeline {
        name: fields.text("name"),
        slo: fields.mapping("slo", slo),
        mode: choice(fields, "mode", &[("auto", pb::Mode::Auto), ("advise", pb::Mode::Advise)]),
        operators: fields.mappings("operators", operator),
        streams: fields.mappings("streams", stream),
        placement: fields.texts("placement"),
        objective: fields.mapping("objective", objective),
        prices: fields.mapping("prices", prices),
        pause_budget_seconds: fields.quantity("pause_budget", &DURATION),
        cpu_limit: fields.mapping("cpu_limit", cpu_limit),
        tuning: parsed(fields, "tuner", tuning::parse),
        scheduling: parsed(fields, "scheduler", priority::parse_scheduling),
        shedding: fields.get("shedding").and_then(|field| shedding(&field)),
        checkpoint_interval_seconds: fields.quantity("checkpoint_interval", &DURATION),
        failover: fields.get("failover").and_then(|field| field.flag()).unwrap_or_default(),
        memory_limit_bytes: fields.quantity("memory_limit", &SIZE),
        allow: allow(fields),
        for_each: fields
            .get_present("for_each")
            .and_then(|field| field.table(|value| value.text()))
            .map(|labels| pb::ForEach { labels }),
        rollout: fields.mapping("rollout", rollout),
        part: None,
        engine: fields.mapping("engine", engine),
        steering: None,
        move_mode: choice(fields, "moves", &[("live", pb::MoveMode::Live), ("paused", pb::MoveMode::Paused)]),
        allow_changed_repeats: fields
            .get("allow_changed_repeats")
            .and_then(|field| field.flag())
            .unwrap_or_default(),
        replication: None,
        team: fields.get("team").and_then(|field| field.text()).unwrap_or_default(),
        within: fields.texts("within"),
    };
    if let Some(field) = fields.get("dead_letters")
        && let Some(name) = field.text()
        && let Err((message, fix)) = streams::connect_dead_letters(&mut pipeline, &name)
    {
        field.fail::<()>(message, fix);
    }
    pipeline
}

/// Reads a key with a parser whose errors have their fix after a semicolon.
fn parsed<T>(fields: &Fields, key: &'static str, parse: fn(&str) -> Result<T, String>) -> Option<T> {
    let field = fields.get(key)?;
    parse(&field.text()?).map(Some).unwrap_or_else(|error| {
        let (message, fix) = error.rsplit_once("; ").unwrap_or((&error, "remove it"));
        field.fail(message, fix)
    })
}

fn slo(fields: &Fields) -> pb::Slo {
    let [p95_seconds, high_p95_seconds, medium_p95_seconds, low_p95_seconds] =
        ["p95", "high", "medium", "low"].map(|key| fields.quantity(key, &DURATION));
    pb::Slo { p95_seconds, high_p95_seconds, medium_p95_seconds, low_p95_seconds }
}

fn priorities() -> [(&'static str, pb::Priority); 3] {
    std::array::from_fn(|rank| (NAMES[rank], PRIORITIES[rank]))
}

fn shedding(field: &Field) -> Option<pb::Shedding> {
    field.one_or_mapping(
        |field| field.flag()?.then(pb::Shedding::default),
        |fields| {
            let up_to = choice(fields, "up_to", &priorities());
            Some(pb::Shedding { up_to, older_than_seconds: fields.quantity("older_than", &DURATION) })
        },
    )
}

fn priority_rule(field: &Field) -> Option<Rule> {
    let fixed = |field: &Field| {
        if field.json().as_str().is_some_and(|text| text.contains(['<', '>', '=', '(', '?'])) {
            return field.fail("this is not high, medium or low", "write it as {expression: \"...\"}");
        }
        field.choice(&priorities()).map(|priority| Rule::Fixed(priority.into()))
    };
    field.one_or_mapping(fixed, |fields| match ["field", "expression"].map(|key| fields.get(key)?.text()) {
        [Some(name), None] => Some(Rule::Field(name)),
        [None, Some(text)] => Some(Rule::Expression(text)),
        _ => fields.fail("a priority comes from one field or one expression", "give `field` or `expression`"),
    })
}

pub(super) fn version(fields: &Fields) {
    let Some(field) = fields.get("version") else { return };
    if let Some(version) = field.quantity(&NUMBER).filter(|version| *version != 1.0) {
        field.fail::<()>(
            format!("this release reads version 1, not {version}"),
            "upgrade Weir, or use `version: 1`",
        );
    }
}

fn choice<T: Copy + Into<i32>>(fields: &Fields, key: &'static str, choices: &[(&str, T)]) -> i32 {
    fields.get(key).and_then(|field| field.choice(choices)).map_or(0, Into::into)
}

fn site(fields: &Fields) -> pb::Site {
    pb::Site {
        name: fields.text("name"),
        kind: choice(fields, "kind", &[("edge", pb::SiteKind::Edge), ("cloud", pb::SiteKind::Cloud)]),
        lan: fields.mapping("lan", lan),
        labels: fields.texts("labels"),
    }
}

fn lan(fields: &Fields) -> pb::Lan {
    pb::Lan {
        latency_seconds: fields.quantity("latency", &DURATION),
        bandwidth_bps: fields.quantity("bandwidth", &BANDWIDTH),
    }
}

fn link(fields: &Fields) -> pb::Link {
    let required = |key, example, unit| fields.require(key, example).and_then(|field| field.quantity(unit));
    pb::Link {
        between: fields.get("between").and_then(|field| field.names()).unwrap_or_default(),
        latency_seconds: required("latency", "75ms", &DURATION).unwrap_or_default(),
        bandwidth_bps: required("bandwidth", "1Gbps", &BANDWIDTH).unwrap_or_default(),
        price_per_gb: fields.quantity("price_per_gb", &NUMBER).unwrap_or_default(),
        reverse_bandwidth_bps: fields.quantity("reverse_bandwidth", &BANDWIDTH),
    }
}

fn node(fields: &Fields) -> pb::Node {
    pb::Node {
        name: fields.text("name"),
        site: fields.text("site"),
        cores: fields.quantity("cores", &CORES),
        speed: fields.quantity("speed", &NUMBER),
        memory_bytes: fields.quantity("memory", &SIZE),
        lan: fields.mapping("lan", lan),
        schedulable: fields.get("schedulable").and_then(|field| field.flag()),
        labels: fields.texts("labels"),
    }
}

fn config(fields: &Fields) -> Option<prost_types::Struct> {
    let table = fields.get("config")?.table(|value| Some(value.tree.to_protobuf()));
    table.map(|fields| prost_types::Struct { fields })
}

fn engine(fields: &Fields) -> pb::Engine {
    let pin = fields.get("pin").and_then(|field| place(&field)).unwrap_or_default();
    pb::Engine { kind: fields.text("kind"), config: config(fields), pin }
}

fn operator(fields: &Fields) -> pb::Operator {
    let config = config(fields);
    pb::Operator {
        name: fields.text("name"),
        kind: fields.text("kind"),
        config,
        pin: fields.get("pin").and_then(|field| place(&field)).unwrap_or_default(),
        allow: allow(fields),
        rate: fields.quantity("rate", &NUMBER),
        event_size_bytes: fields.quantity("event_size", &SIZE),
        cpu_seconds: fields.quantity("cpu", &DURATION).unwrap_or_default(),
        memory_bytes: fields.quantity("memory", &SIZE).unwrap_or_default(),
        window: fields.quantity("window", &NUMBER).unwrap_or_default(),
        state_bytes: fields.quantity("state", &SIZE),
        selectivity: fields.quantity("selectivity", &NUMBER),
        max_latency_seconds: fields.quantity("max_latency", &DURATION),
        size_ratio: fields.quantity("size_ratio", &NUMBER),
        priority: fields.get("priority").map(|field| pb::PriorityRule { rule: priority_rule(&field) }),
        slo: fields.mapping("slo", slo),
        files: Default::default(),
        id_field: fields.text("id_field"),
        replicas: fields.get("replicas").and_then(|field| replicas(&field)),
        paused_state_bytes: fields.quantity("paused_state", &SIZE),
        cached_state_bytes: fields.quantity("cached_state", &SIZE),
        gather_seconds: fields.quantity("gather", &DURATION).unwrap_or_default(),
        batch_cpu_seconds: fields.quantity("batch_cpu", &DURATION),
        pause_seconds: fields.quantity("pause", &DURATION),
        fleet_wide: fields.get("fleet_wide").and_then(|field| field.flag()).unwrap_or_default(),
    }
}

fn replicas(field: &Field) -> Option<pb::Replicas> {
    field.one_or_mapping(
        |field| count(field).map(|count| pb::Replicas { min: Some(count), max: Some(count) }),
        |fields| {
            let [min, max] = ["min", "max"].map(|key| count(&fields.get(key)?));
            Some(pb::Replicas { min, max })
        },
    )
}

fn count(field: &Field) -> Option<u32> {
    match field.quantity(&NUMBER)? {
        number if number >= 0.0 && number.fract() == 0.0 => Some(number as u32),
        _ => field.fail("expected a count", "write it like 3"),
    }
}

/// Reads a name or a selector.
fn place(field: &Field) -> Option<String> {
    field.text_or_table(|terms| {
        match terms.iter().find(|(key, value)| key.contains([',', '=']) || value.contains(',')) {
            _ if terms.is_empty() => {
                field.fail("an empty selector selects nothing", "give it a label, or remove it")
            }
            Some((key, _)) => field.fail(
                format!("a selector cannot test `{key}` for that"),
                "list a selector for each value, without commas",
            ),
            None => Some(labels::selector(&terms)),
        }
    })
}

fn allow(fields: &Fields) -> Vec<String> {
    fields.get("allow").and_then(|field| field.one_or_list(place)).unwrap_or_default()
}

fn rollout(fields: &Fields) -> pb::RolloutPolicy {
    let count = |key| count(&fields.get(key)?);
    pb::RolloutPolicy {
        batch: count("batch"),
        soak_seconds: fields.quantity("soak", &DURATION),
        max_failures: count("max_failures").unwrap_or_default(),
    }
}

fn stream(fields: &Fields) -> pb::Stream {
    use pb::WhenFull::*;
    let policies = [("wait", Wait), ("drop-oldest", DropOldest), ("drop-newest", DropNewest)];
    pb::Stream {
        from: fields.text("from"),
        to: fields.text("to"),
        share: fields.quantity("share", &NUMBER),
        buffer_bytes: fields.quantity("buffer", &SIZE),
        outputs: fields.get("output").and_then(|field| field.names()).unwrap_or_default(),
        spool_bytes: fields.quantity("spool", &SIZE),
        when_full: choice(fields, "when_full", &policies),
    }
}

fn objective(fields: &Fields) -> pb::Objective {
    let [latency, wan, money, downtime] =
        ["latency", "wan", "money", "downtime"].map(|key| fields.quantity(key, &NUMBER).unwrap_or_default());
    pb::Objective { latency, wan, money, downtime }
}

fn prices(fields: &Fields) -> pb::Prices {
    pb::Prices {
        million_messages: fields.quantity("million_messages", &NUMBER),
        million_connection_minutes: fields.quantity("million_connection_minutes", &NUMBER),
        message_size_bytes: fields.quantity("message_size", &SIZE),
        tariff: choice(fields, "tariff", &TARIFFS),
        other_messages_per_second: fields.quantity("other_messages", &NUMBER).unwrap_or_default(),
    }
}

fn overheads(fields: &Fields) -> pb::Overheads {
    let worker_cores = fields.quantity("worker", &CORES).unwrap_or_default();
    let [batch_cpu_seconds, crossing_cpu_seconds, crossing_seconds, pause_seconds] =
        ["batch_cpu", "crossing_cpu", "crossing", "pause"]
            .map(|key| fields.quantity(key, &DURATION).unwrap_or_default());
    pb::Overheads { worker_cores, batch_cpu_seconds, crossing_cpu_seconds, crossing_seconds, pause_seconds }
}

fn cpu_limit(fields: &Fields) -> pb::CpuLimit {
    let millicores = |key| fields.quantity(key, &CORES).map(|cores| (cores * 1000.0).round() as u32);
    let lend = fields.get("lend").and_then(|field| field.flag());
    pb::CpuLimit { min_millicores: millicores("min"), max_millicores: millicores("max"), lend }
}
