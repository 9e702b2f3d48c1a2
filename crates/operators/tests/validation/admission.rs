//! Tests of the faults for which an apply is refused.

use weir_model::files::Document;
use weir_operators::CATALOG;

fn refusal(top: &str, [source, middle, sink]: [&str; 3]) -> String {
    let text = format!(
        "name: p\n{top}\noperators: [{{name: a, {source}}}, {{name: b, {middle}}}, {{name: c, {sink}}}]
streams: [{{from: a, to: b}}, {{from: b, to: c}}]"
    );
    Document::parse("", &text)
        .unwrap()
        .pipeline(CATALOG)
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
        refusal("", [FILES[0], &format!("kind: external, config: {{command: [x], {settings}}}"), FILES[2]])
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
