//! What must hold for any input to the parsers. The fuzzer and the property tests both call these.
#![allow(clippy::unwrap_used)]

use std::sync::LazyLock;

use bytes::Bytes;
use weir_model::{
    catalog::{Decoding, Encoding, Format},
    expression::Expression,
    files::Document,
};
use weir_record::{
    Record, RecordBuilder,
    formats::{encode::write_row, json, message::Message},
};

use crate::{
    CATALOG,
    api::{
        BuiltOperator, Config, Input, OperatorContext, OperatorSpec, Out,
        host::Host,
        state::{Entry, TABLES},
    },
    transforms::expression,
};

const RECORD: &str = r#"{"k":"a","t":5000,"v":2.5,"n":[1,{"x":null}]}"#;
const STATEFUL: &str = "operators:
  - {kind: running-count, config: {key: k}}
  - {kind: window-average, config: {key: k, fields: v, size: 3}}
  - {kind: count-window, config: {key: k, size: 4, slide: 2, aggregates: {m: mean(v), x: last(k)}}}
  - {kind: time-window, config: {key: k, size: 2s, time: t, idle_timeout: 1s, aggregates: {n: count, x: max(v)}}}
  - {kind: interpolate, config: {key: k, fields: v}}
  - {kind: kalman, config: {key: k, field: v}}
  - {kind: sliding-regression, config: {key: k, field: v}}
  - {kind: distinct-count, config: {field: v}}
  - {kind: join, config: {key: k}}
  - {kind: join}";

static CONFIGS: LazyLock<Vec<Config>> = LazyLock::new(|| {
    let mut configs = Vec::new();
    let _ = Document::parse("", STATEFUL).unwrap().pipeline_with(CATALOG, |pipeline| {
        configs.extend(pipeline.operators.iter().map(|operator| Config::new(operator).unwrap()));
        Default::default()
    });
    configs
});

/// The first byte chooses which invariant to check, and the rest is its input.
pub fn any(data: &[u8]) {
    let Some((&choice, input)) = data.split_first() else { return };
    match (usize::from(choice), String::from_utf8_lossy(input)) {
        (format @ 0..6, _) => rows(format, input),
        (6, text) => document(&text),
        (7, text) => evaluate(&text),
        (8, _) => write(&Record::from_bytes(input)),
        (kind, _) => CONFIGS.get(kind - 9).into_iter().for_each(|config| restore(config, input)),
    }
}

/// Every row is rejected, or gives records that come back the same from JSON.
fn rows(format: usize, input: &[u8]) {
    let columns = if format == 5 { vec!["a".to_owned(), "b".to_owned()] } else { Vec::new() };
    let format =
        [Format::Jsonl, Format::Csv, Format::Senml, Format::Lines, Format::Value, Format::Csv][format];
    let decoding = Decoding { format, columns, units: true, ..Default::default() };
    let (mut message, mut records) =
        (Message::new(Bytes::copy_from_slice(input), &decoding, Some(0), &mut None), Vec::new());
    let rows = std::iter::from_fn(|| message.next(&mut records)).take(input.len() + 2).count();
    assert!(rows <= input.len() + 1, "it does not come to an end");
    for record in records {
        let text = record.json();
        assert!(!text.contains('\n'), "{text}");
        assert_eq!(
            json::parse(&text).map(|again| again.raw_fields().count()),
            Ok(record.raw_fields().count()),
            "{text}"
        );
        write(&record);
    }
}

/// A record comes from another node as bytes, which nobody has checked.
fn write(record: &Record) {
    for encoding in
        [Encoding::Jsonl, Encoding::Csv(vec!["a".to_owned()]), Encoding::Senml, Encoding::RiotBench]
    {
        let mut row = Vec::new();
        assert!(write_row(&encoding, record, &mut row).is_ok() || row.is_empty());
    }
    let _ = (record.key("k"), record.reading("v"), record.completed_by(record));
}

/// Every file is either accepted, or refused with a fix.
fn document(text: &str) {
    let errors = match Document::parse("", text) {
        Err(error) => vec![error],
        Ok(file) => {
            let priced = file.scenario().map(|scenario| scenario.evaluate(&scenario.current));
            [
                file.pipeline(CATALOG).err(),
                priced.err(),
                file.decision_tree().err(),
                file.linear_model().err(),
            ]
            .into_iter()
            .flatten()
            .collect()
        }
    };
    errors.iter().for_each(|error| assert!(error.to_string().contains("fix: "), "{error:?}"));
}

fn evaluate(text: &str) {
    let value =
        Expression::compile(text).and_then(|compiled| expression::evaluate(&compiled, &json::parse(RECORD)?));
    let mut record = RecordBuilder::new(0);
    if value.and_then(|value| expression::push(&mut record, "a", &value)).is_ok() {
        assert!(json::parse(&record.finish().json()).is_ok());
    }
}

/// An operator must be able to work with any bytes that it accepts: as its own state, as a key's value in its store, and
/// as state of the format before.
fn restore(config: &Config, bytes: &[u8]) {
    let [own, stored, old] = [(); 3].map(|()| OperatorContext::alone(Host::default()));
    for table in 0..TABLES {
        stored
            .store
            .lock()
            .put(Entry { table, key: b"a\xff", value: bytes, alarm: Some(1), touched_at: 0 }, true);
    }
    handle_a_record(config, bytes, &own);
    handle_a_record(config, &[], &stored);
    config.upgrade(bytes, &old.store).into_iter().for_each(|state| handle_a_record(config, &state, &old));
}

fn handle_a_record(config: &Config, state: &[u8], context: &OperatorContext) {
    let spec =
        OperatorSpec { senders: vec!["left".into(), "right".into()], ..OperatorSpec::of(config.clone()) };
    let Ok(BuiltOperator::Operator(mut operator)) = BuiltOperator::new(&spec, state, context, 0) else {
        return;
    };
    let (record, mut out) = (json::parse(RECORD).unwrap(), Out::default());
    operator.tend();
    if operator.next_timer().is_some_and(|due| due <= 1) {
        operator.on_timer(1, &mut out);
    }
    let _ = operator.process(&Input { record: &record, sender: "left", time: 1 }, &mut out);
    let _ = operator.show(&weir_proto::v1::StateQuery { limit: 9, ..Default::default() });
    operator.state();
}

/// Returns what an operator keeps for the key of one record.
fn stored_value(config: &Config) -> Vec<u8> {
    let (context, mut value) = (OperatorContext::alone(Host::default()), Vec::new());
    handle_a_record(config, &[], &context);
    context.store.lock().scan(0, &mut |entry| value = entry.value.to_vec()).unwrap();
    value
}

/// Returns valid inputs for [`any`], as seeds for the fuzzer.
pub fn samples() -> Vec<Vec<u8>> {
    let texts = [
        (0, RECORD),
        (0, "[{\"a\": 1e3,\n\"b\": \"\\u00e9\"}, {}]"),
        (1, "\u{feff}Title\r\na;b\r\n\"x\n\"\"y\";1.234,5\r\n"),
        (
            2,
            r#"[{"bn":"p-","bt":1700000000,"bu":"A","bv":1,"n":"f","v":3.5,"s":2},{"n":"on","vb":true,"t":-1}]"#,
        ),
        (2, r#"1000,{"e":[{"u":"string","n":"id","sv":"a"},{"v":"2","u":"far","n":"t"}],"bt":1000}"#),
        (3, "a\rb\n"),
        (4, " 21.5\nON"),
        (5, "1\t007\n"),
        (6, include_str!("../../../examples/alarms.yaml")),
        (6, include_str!("../../../examples/scenario.yaml")),
        (6, include_str!("../../../examples/riotbench/city-tree.yaml")),
        (6, STATEFUL),
        (
            7,
            "v * 2 > t % 3 ? k.replace('a', 'b').split('').join('-') : '%.2f'.format([v]) + string(n.map(x, x)[0])",
        ),
    ];
    let texts = texts.map(|(choice, text)| (choice, text.as_bytes().to_vec()));
    let states = CONFIGS.iter().zip(9..).map(|(config, choice)| (choice, stored_value(config)));
    let all = texts.into_iter().chain([(8, json::parse(RECORD).unwrap().bytes().to_vec())]).chain(states);
    all.map(|(choice, input)| [vec![choice], input].concat()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{ProptestConfig, any, prop, proptest};

    use super::{Bytes, Decoding, Format, Message, samples};

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(4000))]

        #[test]
        fn damaged_input_is_used_or_refused(
            mut input in prop::sample::select(samples()),
            edits in prop::collection::vec((any::<prop::sample::Index>(), 0..4usize, prop::collection::vec(any::<u8>(), 0..3)), 1..4),
        ) {
            for (at, cut, junk) in edits {
                let at = 1 + at.index(input.len());
                input.splice(at..(at + cut).min(input.len()), junk);
            }
            super::any(&input);
        }
    }

    #[test]
    fn rows_that_never_close_cost_only_themselves() {
        for (format, row) in [(Format::Senml, "[{\n"), (Format::Csv, "a\",\"\n")] {
            let decoding = Decoding { format, columns: vec!["a".into(), "b".into()], ..Default::default() };
            let mut message = Message::new(Bytes::from(row.repeat(50_000)), &decoding, None, &mut None);
            assert_eq!(
                std::iter::from_fn(|| message.next(&mut Vec::new())).filter(Result::is_err).count(),
                50_000
            );
        }
    }
}
