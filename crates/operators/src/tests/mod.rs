//! Each operator is rebuilt from its state after every step, as if it moved each time.

mod alarms;
mod analytics;
mod calendars;
mod joins;
mod series;
mod transforms;
mod windows;

use weir_model::{
    files::Document,
    pipeline::priority::{MEDIUM, NAMES, named},
};
use weir_record::formats::json;

use crate::{
    CATALOG,
    api::{
        clock::{Nanos, SECOND},
        host::Host,
        *,
    },
};

struct Bench {
    spec: OperatorSpec,
    context: OperatorContext,
    state: Vec<u8>,
    time: Nanos,
    events: u64,
    _files: tempfile::TempDir,
}

/// Sets up an operator that the senders `left` and `right` feed.
fn bench(kind: &str, config: &str, files: &[(&str, &str)]) -> Bench {
    let directory = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(directory.path().join(name), text).unwrap());
    let mut found = None;
    let text = format!("operators: [{{kind: {kind}, config: {config}}}]");
    let _ = Document::parse("test", &text).unwrap().pipeline_with(CATALOG, |pipeline| {
        found = Some(Config::new(&pipeline.operators[0]).unwrap());
        Default::default()
    });
    let spec =
        OperatorSpec { senders: vec!["left".into(), "right".into()], ..OperatorSpec::of(found.unwrap()) };
    let context =
        OperatorContext::alone(Host { unpacked_files: Some(directory.path().into()), ..Host::default() });
    Bench { spec, context, state: Vec::new(), time: 0, events: 0, _files: directory }
}

impl Bench {
    fn refusal(&self) -> String {
        format!("{:#}", BuiltOperator::new(&self.spec, &[], &self.context, 0).err().unwrap())
    }

    /// A step is a record, perhaps after `right ` or a priority; or `wait SECONDS`, or `end`. A record after
    /// `old ` is a dead letter from long ago. What comes out is
    /// marked with its priority or route unless that is the default, and a rejection starts with `!`.
    fn run(&mut self, steps: &[impl AsRef<str>]) -> Vec<String> {
        let mut out = Out::default();
        for step in steps.iter().map(AsRef::as_ref) {
            let Ok(BuiltOperator::Operator(mut operator)) =
                BuiltOperator::new(&self.spec, &self.state, &self.context, 0)
            else {
                panic!()
            };
            let (mark, text) = step.split_once(' ').filter(|_| !step.starts_with('{')).unwrap_or(("", step));
            self.events += 1;
            out.caused_by(Cause {
                branch: 0,
                origin: 7,
                offset: self.events,
                born: 0,
                priority: named(mark).unwrap_or(MEDIUM),
            });
            if mark == "old" {
                out.caused_by(Cause::of_redriven(self.events, 1, 0, MEDIUM));
            }
            if step == "end" {
                while operator.on_end(&mut out) {}
            } else if mark == "wait" {
                self.time += (text.parse::<f64>().unwrap() * SECOND as f64) as Nanos;
                while operator.next_timer().is_some_and(|due| due <= self.time) {
                    operator.on_timer(self.time, &mut out);
                }
            } else {
                let (record, sender) =
                    (json::parse(text).unwrap(), if mark == "right" { mark } else { "left" });
                let revealed = record.revealing(&self.spec.config.settings().paths());
                if let Err(reason) = operator.process(
                    &Input { record: revealed.as_ref().unwrap_or(&record), sender, time: self.time },
                    &mut out,
                ) {
                    out.reject(reason, record);
                } else if out.take_pass() {
                    out.push(record);
                }
            }
            self.state = operator.state();
        }
        let show = |Item { cause, made, .. }: Item| match made {
            Emitted::Record(MAIN, record) if cause.priority == MEDIUM => record.json(),
            Emitted::Record(MAIN, record) => format!("{} {}", NAMES[cause.priority], record.json()),
            Emitted::Record(port, record) => {
                format!("{} {}", self.spec.config.routes()[port - FIRST_ROUTE], record.json())
            }
            Emitted::Rejection(reason, _) => format!("!{reason}"),
        };
        out.items.into_iter().map(show).collect()
    }

    /// Runs each step and compares its outputs, joined by ` | `, with the expected text.
    #[track_caller]
    fn check(&mut self, steps: &[(&str, &str)]) {
        for (step, expected) in steps {
            assert_eq!(self.run(&[step]).join(" | "), *expected, "after {step}");
        }
    }
}

/// Shows these fields of each record, and rejections as they are.
fn picked(records: Vec<String>, fields: &[&str]) -> String {
    let pick = |text: String| match json::parse(&text) {
        Ok(record) => {
            fields.iter().map(|field| record.get(field).unwrap().key()).collect::<Vec<_>>().join(" ")
        }
        Err(_) => text,
    };
    records.into_iter().map(pick).collect::<Vec<_>>().join(" | ")
}

fn numbers(records: &[String], field: &str) -> Vec<f64> {
    records.iter().map(|record| json::parse(record).unwrap().number(field).unwrap()).collect()
}
