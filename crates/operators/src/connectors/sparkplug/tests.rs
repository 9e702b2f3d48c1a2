//! The decoder is built anew for each message, so all that it knows must be in its store.

use futures_util::FutureExt;

use super::{payload::Template, *};
use crate::api::{background::JobStatus, state::MemoryStore};

struct Bench(State, Arc<SourceBuffer>);

impl Bench {
    fn new() -> Bench {
        Bench(
            MemoryStore::default().shared(),
            SourceBuffer::new(Default::default(), JobStatus::new(Arc::new(|| {})), Default::default()),
        )
    }

    /// Returns each record as `device event metric=value`, then any rejection, and then any request.
    fn send(&self, topic: &str, seq: u64, metrics: Vec<Metric>) -> Vec<String> {
        let payload = Payload { timestamp: Some(1), metrics, seq: Some(seq), uuid: None }.encode_to_vec();
        let (arrival, mut out) = (Arrival::new(&payload, format!("spBv1.0/g/{topic}")), Vec::new());
        let bad = decoder(&self.0).decode(&arrival, &self.1, &mut out).unwrap();
        let show = |record: &Record| {
            let [device, event, metric, value] = ["device", "event", "metric", "value"]
                .map(|name| record.get(name).map_or("".into(), |own| own.key()));
            format!("{device} {event} {metric}={value}")
        };
        let request = self.1.next_reply().now_or_never().map(|(topic, _)| topic);
        out.iter().map(show).chain(bad.map(|_| "rejected".to_owned())).chain(request).collect()
    }
}

fn born(name: &str, alias: u64, datatype: u32, datum: Datum) -> Metric {
    Metric { name: Some(name.into()), datatype: Some(datatype), ..changed(alias, datum) }
}

fn changed(alias: u64, datum: Datum) -> Metric {
    Metric { alias: Some(alias), datum: Some(datum), ..Metric::default() }
}

fn birth_number(number: u64) -> Metric {
    born("bdSeq", 0, 4, Datum::Long(number))
}

#[test]
fn aliases_hold_from_a_birth_to_its_own_death() {
    let bench = Bench::new();
    assert_eq!(bench.send("NBIRTH/n", 0, vec![birth_number(7)]), [""; 0]);
    assert_eq!(bench.send("DBIRTH/n/d", 1, vec![born("t", 5, 2, Datum::Int(0xffff))]), ["d birth t=-1"]);
    assert_eq!(bench.send("NDEATH/n", 0, vec![birth_number(6)]), [""; 0]);
    assert_eq!(bench.send("DDATA/n/d", 2, vec![changed(5, Datum::Int(0xffff_fffe))]), ["d data t=-2"]);
    assert_eq!(bench.send("NDEATH/n", 0, vec![birth_number(7)]), ["d death =", "null death ="]);
    assert_eq!(bench.send("DDATA/n/d", 3, vec![changed(5, Datum::Int(1))]), ["rejected", "spBv1.0/g/NCMD/n"]);
}

#[test]
fn a_gap_asks_for_births_once_and_a_wrap_does_not() {
    let (bench, data) = (Bench::new(), || vec![changed(1, Datum::Float(21.3))]);
    bench.send("NBIRTH/n", 255, vec![birth_number(0), born("t", 1, 9, Datum::Float(0.0))]);
    assert_eq!(bench.send("NDATA/n", 0, data()), ["null data t=21.3"]);
    assert!(bench.1.notice.loss.lock().is_none());
    assert_eq!(bench.send("NDATA/n", 2, data()), ["null data t=21.3", "spBv1.0/g/NCMD/n"]);
    assert_eq!(bench.send("NDATA/n", 4, data()), ["null data t=21.3"]);
    assert!(bench.1.notice.loss.lock().is_some());
}

#[test]
fn templates_and_arrays_are_taken_apart() {
    let bench = Bench::new();
    let member = |datatype| Metric {
        name: Some("rpm".into()),
        datatype,
        datum: Some(Datum::Int(0xff)),
        ..Metric::default()
    };
    let motor =
        |datatype| Datum::Template(Template { metrics: vec![member(datatype)], is_definition: false });
    let metrics = vec![
        born("motor", 1, 19, motor(Some(1))),
        born("levels", 2, 23, Datum::Bytes(vec![0xfe, 0xff, 1, 0])),
        born("flags", 3, 32, Datum::Bytes(vec![3, 0, 0, 0, 0b1010_0000])),
    ];
    assert_eq!(
        bench.send("NBIRTH/n", 0, metrics),
        ["null birth motor/rpm=-1", "null birth levels=[-2,1]", "null birth flags=[true,false,true]"]
    );
    assert_eq!(
        bench.send("NDATA/n", 1, vec![changed(1, motor(None)), changed(2, Datum::Bytes(vec![1]))]),
        ["null data motor/rpm=-1", "rejected"]
    );
}
