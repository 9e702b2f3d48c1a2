//! Faults for which a pipeline is refused when it is applied. A pipeline that is already stored with
//! one of them goes on running, so `pipeline::validate`, which agents use too, does not look for them.

use weir_proto::v1 as pb;

use super::{Shape, priority::Classifier, template::has_variable};
use crate::{
    basics::problem::Problems,
    catalog::{Broker, Config, FileSource, WOULD_BE_STORED},
    expression::Expression,
};

pub fn check(written: &pb::Pipeline, shape: &Shape) -> Result<(), Problems> {
    let mut problems = Problems::default();
    for (index, (config, classifier)) in shape.configs.iter().zip(&shape.classifiers).enumerate() {
        let at = format!("operators[{index}]");
        for (setting, expression) in expressions(config, classifier.as_ref()) {
            if let Some((name, fix)) = expression.unknown_function() {
                problems.add(format!("{at}.{setting}"), format!("there is no function `{name}`"), fix);
            }
        }
        match config {
            Config::External(external) => external.secrets_in_settings().iter().for_each(|name| {
                let fix = "name it under `secrets`, as {env: WEIR_SECRET_NAME} or {file: PATH}";
                problems.add(format!("{at}.config.settings"), format!("`{name}` {WOULD_BE_STORED}"), fix)
            }),
            Config::FileSource(source) => check_pattern(written, shape, (index, source), &mut problems),
            _ => {}
        }
    }
    check_client_ids(written, shape, &mut problems);
    problems.or(())
}

/// Returns an operator's expressions, each paired with the setting that holds it.
fn expressions<'a>(config: &'a Config, classifier: Option<&'a Classifier>) -> Vec<(String, &'a Expression)> {
    let named = |setting: &str, all: &'a [(String, Expression)]| {
        all.iter().map(|(name, expression)| (format!("config.{setting}.{name}"), expression)).collect()
    };
    let mut all = match config {
        Config::Filter(filter) => vec![("config.expression".to_owned(), &filter.0)],
        Config::Map(map) => named("set", &map.set),
        Config::Route(route) => named("routes", &route.routes),
        _ => Vec::new(),
    };
    if let Some(Classifier::Expression(rule)) = classifier {
        all.push(("priority".to_owned(), rule));
    }
    all
}

fn check_pattern(written: &pb::Pipeline, shape: &Shape, own: (usize, &FileSource), problems: &mut Problems) {
    let (index, source) = own;
    let Some((directory, pattern)) = source.pattern() else { return };
    let at = format!("operators[{index}].config.path");
    if directory.to_string_lossy().contains(['*', '?']) {
        problems.add(&at, "only the file's own name may have `*` and `?`", "give each directory a source");
    }
    if source.looped || source.pace.is_some() || source.limit.is_some() {
        let fix = "name one file, or remove `loop`, `rate`, `trace` and `limit`";
        problems.add(&at, "several files are read once, as fast as the pipeline takes them", fix);
    }
    let is_read = |(sink, config): &(&pb::Operator, &Config)| {
        let Config::FileSink { path, .. } = config else { return false };
        let name = std::path::Path::new(path).strip_prefix(directory);
        sink.pin == written.operators[index].pin
            && name.is_ok_and(|name| name.iter().count() == 1 && pattern.matches_path(name))
    };
    if let Some((sink, _)) = written.operators.iter().zip(&shape.configs).find(is_read) {
        let message = format!("`{}` writes such a file, so the pipeline would feed on itself", sink.name);
        problems.add(&at, message, "write to another directory");
    }
}

fn check_client_ids(written: &pb::Pipeline, shape: &Shape, problems: &mut Problems) {
    let clients = written.operators.iter().zip(&shape.configs).enumerate();
    let clients: Vec<(usize, &pb::Operator, &Broker)> =
        clients.filter_map(|(index, (operator, config))| Some((index, operator, config.broker()?))).collect();
    for (place, (index, operator, broker)) in clients.iter().enumerate() {
        let at = format!("operators[{index}].config.client_id");
        let is_twin = |(_, other, theirs): &&(usize, &pb::Operator, &Broker)| {
            broker.shares_session(theirs, operator.pin == other.pin)
        };
        if let Some((_, other, _)) = clients[..place].iter().find(is_twin) {
            let message =
                format!("`{}` has this `client_id` too, so they would evict each other", other.name);
            problems.add(&at, message, "remove it, or give each its own");
        }
        let varies = |key: &str| {
            let value = operator.config.as_ref().and_then(|config| config.fields.get(key)?.kind.as_ref());
            matches!(value, Some(prost_types::value::Kind::StringValue(text)) if has_variable(text))
        };
        let is_stamped = written.for_each.is_some() && !operator.fleet_wide && broker.client_id.is_some();
        if is_stamped && !broker.is_local() && !varies("client_id") && !varies("broker") {
            let message = "every site would have this `client_id`, so they would evict each other";
            problems.add(&at, message, "put ${site} in it, or remove it");
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::files::Document;

    fn refusal(top: &str, [source, middle, sink]: [&str; 3]) -> String {
        let text = format!(
            "name: p\n{top}\noperators: [{{name: a, {source}}}, {{name: b, {middle}}}, {{name: c, {sink}}}]
streams: [{{from: a, to: b}}, {{from: b, to: c}}]"
        );
        Document::parse("", &text)
            .unwrap()
            .pipeline()
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default()
    }

    const FILES: [&str; 3] = [
        "kind: file-source, config: {path: in.csv}",
        "kind: map, config: {drop: x}",
        "kind: file-sink, config: {path: in-all.csv}",
    ];

    #[test]
    fn a_function_that_does_not_exist_is_refused_wherever_it_stands() {
        for middle in [
            "kind: filter, config: {expression: \"id.startswith('a')\"}",
            "kind: map, config: {set: {a: \"[id].map(x, x.startswith('a'))\"}}",
            "kind: map, config: {drop: x}, priority: {expression: \"id.startswith('a')\"}",
        ] {
            let refusal = refusal("", [FILES[0], middle, FILES[2]]);
            assert!(
                refusal.contains("no function `startswith`") && refusal.contains("`startsWith`"),
                "{refusal}"
            );
        }
    }

    #[test]
    fn two_clients_of_one_broker_cannot_share_an_id() {
        let client = |kind: &str, host: &str, id: &str| {
            format!("kind: mqtt-{kind}, config: {{broker: 'mqtt://{host}', topic: t, client_id: '{id}'}}")
        };
        let of = |top, sink: String| refusal(top, [&client("source", "a:1883", "x"), FILES[1], &sink]);
        assert!(of("", client("sink", "A", "x")).contains("`a` has this `client_id` too"));
        assert_eq!(of("", client("sink", "b", "x")) + &of("", client("sink", "a", "y")), "");
        assert!(of("for_each: {a: b}", client("sink", "a", "${site}")).contains("every site would"));
    }

    #[test]
    fn a_password_among_a_programs_settings_is_refused_and_not_shown() {
        let of = |settings: &str| {
            refusal(
                "",
                [FILES[0], &format!("kind: external, config: {{command: [x], {settings}}}"), FILES[2]],
            )
        };
        let refused = of("settings: {db: {Password: hunter2}}");
        assert!(refused.contains("`Password` would be stored") && !refused.contains("hunter2"), "{refused}");
        for settings in ["{password: 123456}", "{access_key: a}", "{db: 'postgres://u:hunter2@h/db'}"] {
            assert!(of(&format!("settings: {settings}")).contains("would be stored"), "{settings}");
        }
        assert_eq!(of("settings: {key: sensor, max_tokens: 5}, secrets: {DB: {env: WEIR_SECRET_DB}}"), "");
    }

    #[test]
    fn a_pattern_may_not_match_the_pipelines_own_output() {
        let of = |path: &str| refusal("", [&FILES[0].replace("in.csv", path), FILES[1], FILES[2]]);
        assert!(of("'in-*.csv'").contains("feed on itself") && of("'*/a.csv'").contains("own name"));
        assert_eq!(of("'day-*.csv'"), "");
    }
}
