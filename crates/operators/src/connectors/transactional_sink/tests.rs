//! The sink against a ledger in memory, which fails when it is told to.

use weir_record::Value;

use super::*;
use crate::api::{Config, Emitted, OperatorContext, OperatorSpec, host::Host};

#[derive(Default)]
struct Table {
    rows: Vec<i64>,
    entries: Vec<(u64, Vec<u64>)>,
    /// This many commits take effect and are then reported as failed.
    lost_answers: u32,
    is_away: bool,
}

#[derive(Clone, Default)]
struct Fake(Arc<Mutex<Table>>, Vec<i64>);

impl Server for Fake {
    type Session = Fake;

    fn name(&self) -> String {
        "fake".into()
    }

    async fn open(&self, ledger: &mut Ledger) -> Result<(Fake, Vec<Entry>), Failure> {
        let table = self.0.lock();
        let unknown = &table.entries[ledger.position as usize..];
        ledger.position = table.entries.len() as u64;
        Ok((
            self.clone(),
            unknown.iter().cloned().map(|(epoch, receipts)| Entry { epoch, receipts }).collect(),
        ))
    }
}

impl Session for Fake {
    fn add(&mut self, record: &Record) -> Result<(), String> {
        self.1.push(record.number("n")? as i64);
        Ok(())
    }

    async fn commit(&mut self, ledger: &Ledger, entry: &Entry, _: u64) -> Result<u64, Failure> {
        let (mut table, rows) = (self.0.lock(), std::mem::take(&mut self.1));
        if table.is_away || table.entries.len() as u64 != ledger.position {
            return Err(anyhow::anyhow!("not now").into());
        }
        if rows.iter().any(|row| *row < 0) {
            return Err(Failure::Refused(anyhow::anyhow!("negative")));
        }
        table.rows.extend(rows);
        table.entries.push((entry.epoch, entry.receipts.clone()));
        match table.lost_answers.checked_sub(1) {
            Some(left) => (Err(anyhow::anyhow!("reset").into()), table.lost_answers = left).0,
            None => Ok(ledger.position + 1),
        }
    }
}

fn start(server: &Fake, state: &[u8], epoch: u64) -> TransactionalSink {
    let any = weir_proto::v1::Operator { kind: "senml-parse".into(), ..Default::default() };
    let (spec, context) =
        (OperatorSpec::of(Config::new(&any).unwrap()), OperatorContext::alone(Host::default()));
    let mut sink = TransactionalSink::start(
        server.clone(),
        &BuildArgs { spec: &spec, state, context: &context, now: 0 },
    )
    .unwrap();
    sink.on_ownership(Some(epoch));
    sink
}

fn give(sink: &mut TransactionalSink, numbers: impl IntoIterator<Item = i64>) {
    let mut out = Out::default();
    for number in numbers {
        out.caused_by(Cause { offset: number as u64, ..out.cause });
        let record = Record::from_iter([("n", Value::Integer(number))]);
        sink.process(&Input { record: &record, sender: "", time: 0 }, &mut out).unwrap();
    }
    drop(sink.hand_over());
}

/// Gives it turns until `is_done`, and returns its dead letters.
fn run_until(sink: &mut TransactionalSink, is_done: impl Fn(&TransactionalSink) -> bool) -> Vec<String> {
    let mut out = Out::default();
    for _ in 0..6000 {
        sink.flush(&mut out).unwrap();
        if is_done(sink) {
            let letter = |made| {
                if let Emitted::Rejection(reason, record) = made {
                    format!("{reason} {}", record.json())
                } else {
                    panic!()
                }
            };
            return out.items.into_iter().map(|item| letter(item.made)).collect();
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    panic!("it is stuck: {:?}", sink.condition());
}

#[test]
fn lost_answers_and_crashes_repeat_nothing_in_whatever_order_events_come_again() {
    let server = Fake::default();
    server.0.lock().lost_answers = 2;
    let mut sink = start(&server, &[], 1);
    give(&mut sink, 0..10);
    let state = sink.state();
    give(&mut sink, 10..30);
    run_until(&mut sink, Operator::is_drained);
    sink = start(&server, &state, 1);
    give(&mut sink, 20..25);
    run_until(&mut sink, Operator::is_drained);
    // This checkpoint is past the ledger's entries, and some of their events have yet to come.
    sink = start(&server, &sink.state(), 1);
    give(&mut sink, (10..20).rev().chain(25..40));
    run_until(&mut sink, Operator::is_drained);
    assert_eq!(server.0.lock().rows, Vec::from_iter(0..40));
}

#[test]
fn a_refused_row_costs_only_itself() {
    let server = Fake::default();
    let mut sink = start(&server, &[], 1);
    give(&mut sink, (0..500).chain([-1]).chain(500..1000).chain([-2]));
    assert_eq!(run_until(&mut sink, Operator::is_drained), [r#"negative {"n":-1}"#, r#"negative {"n":-2}"#]);
    let table = server.0.lock();
    assert_eq!(table.rows, Vec::from_iter(0..1000));
    assert!(table.entries.len() < 40, "{} transactions", table.entries.len());
}

#[test]
fn a_replaced_owner_writes_nothing_more() {
    let server = Fake::default();
    server.0.lock().is_away = true;
    let mut old = start(&server, &[], 1);
    give(&mut old, 0..5);
    run_until(&mut old, |sink| sink.condition().trouble.contains("not now"));
    old.on_ownership(None);
    server.0.lock().is_away = false;
    let mut new = start(&server, &old.state(), 2);
    run_until(&mut new, Operator::is_drained);
    old.on_ownership(Some(1));
    give(&mut old, [99]);
    run_until(&mut old, |sink| sink.condition().trouble.contains("replaced"));
    assert_eq!(server.0.lock().rows, [0, 1, 2, 3, 4]);
}
