//! An external operator for the tests. It numbers each sensor's records like `running-count`, and
//! misbehaves when a record's `act` says to.
#![allow(clippy::unwrap_used)]

use std::{collections::BTreeMap, io::Read, sync::Mutex, time::Duration};

use serde_json::Value;
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::{Request, Response, Status, Streaming};
use weir_proto::v1::{
    self as pb,
    operator_service_server::{OperatorService, OperatorServiceServer},
};

/// With this key in its state it can make no snapshot.
const SPOILT: &str = "spoilt";

#[derive(Default)]
struct Counter(Mutex<BTreeMap<String, u64>>);

impl Counter {
    fn handle(&self, input: &pb::OperatorInput) -> pb::OperatorResult {
        let mut record: Value = serde_json::from_str(&input.record).unwrap();
        match record["act"].as_str() {
            Some("crash") => std::process::exit(3),
            Some("hang") => std::thread::sleep(Duration::MAX),
            Some("spoil") => drop(self.0.lock().unwrap().insert(SPOILT.into(), 1)),
            Some("reject") => {
                return pb::OperatorResult { records: Vec::new(), rejection: "as asked".into() };
            }
            Some("babble") => {
                return pb::OperatorResult { records: vec!["{".into()], rejection: String::new() };
            }
            _ => {}
        }
        record["n"] = (*self
            .0
            .lock()
            .unwrap()
            .entry(record["sensor"].to_string())
            .and_modify(|n| *n += 1)
            .or_insert(1))
        .into();
        pb::OperatorResult { records: vec![record.to_string()], rejection: String::new() }
    }
}

/// Leaves the counts with Weir. A key that has had no record for `silence` seconds is reported and forgotten.
fn count_by_key(
    inputs: &[pb::OperatorInput],
    states: &[pb::KeyState],
    silence: Option<f64>,
) -> pb::ProcessResponse {
    let mut counts: Vec<u64> =
        states.iter().map(|state| serde_json::from_slice(&state.value).unwrap_or(0)).collect();
    let mut handle = |input: &pb::OperatorInput| {
        let (count, key) = (&mut counts[input.state as usize], &states[input.state as usize].key);
        let mut record =
            serde_json::from_str(&input.record).unwrap_or(serde_json::json!({"silent": key, "after": count}));
        *count = if input.is_timer { 0 } else { *count + 1 };
        record["n"] = (*count).into();
        pb::OperatorResult { records: vec![record.to_string()], rejection: String::new() }
    };
    let results = inputs.iter().map(&mut handle).collect();
    let change = |(count, state): (u64, u32)| pb::KeyChange {
        state,
        value: Some(if count > 0 { count.to_string().into() } else { Default::default() }),
        timer: silence.filter(|_| count > 0).map(pb::key_change::Timer::TimerSeconds),
    };
    pb::ProcessResponse { results, changes: counts.into_iter().zip(0..).map(change).collect() }
}

#[tonic::async_trait]
impl OperatorService for Counter {
    type SnapshotStream = tokio_stream::Iter<std::vec::IntoIter<Result<pb::SnapshotResponse, Status>>>;

    async fn process(
        &self,
        request: Request<pb::ProcessRequest>,
    ) -> Result<Response<pb::ProcessResponse>, Status> {
        let pb::ProcessRequest { inputs, states } = request.into_inner();
        let settings: Value =
            serde_json::from_str(&std::env::var("WEIR_SETTINGS").unwrap_or_default()).unwrap_or_default();
        std::thread::sleep(
            Duration::from_secs_f64(settings["sleep"].as_f64().unwrap_or_default()) * inputs.len() as u32,
        );
        let cpu_time =
            || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime)).unwrap();
        let until = cpu_time()
            + Duration::from_secs_f64(settings["spin"].as_f64().unwrap_or_default()) * inputs.len() as u32;
        while cpu_time() < until {}
        if !states.is_empty() {
            return Ok(Response::new(count_by_key(&inputs, &states, settings["silence"].as_f64())));
        }
        let results = inputs.iter().map(|input| self.handle(input)).collect();
        Ok(Response::new(pb::ProcessResponse { results, changes: Vec::new() }))
    }

    async fn snapshot(
        &self,
        _: Request<pb::SnapshotRequest>,
    ) -> Result<Response<Self::SnapshotStream>, Status> {
        if self.0.lock().unwrap().contains_key(SPOILT) {
            return Err(Status::internal("this state cannot be saved"));
        }
        let counts = self.0.lock().unwrap();
        let state = if counts.is_empty() { Vec::new() } else { serde_json::to_vec(&*counts).unwrap() };
        let pieces: Vec<_> =
            state.chunks(100).map(|data| Ok(pb::SnapshotResponse { data: data.to_vec().into() })).collect();
        Ok(Response::new(tokio_stream::iter(pieces)))
    }

    async fn restore(
        &self,
        request: Request<Streaming<pb::RestoreRequest>>,
    ) -> Result<Response<pb::RestoreResponse>, Status> {
        let pieces: Vec<_> = request.into_inner().map(|piece| piece.unwrap().data).collect().await;
        *self.0.lock().unwrap() = if pieces.is_empty() {
            BTreeMap::new()
        } else {
            serde_json::from_slice(&pieces.concat()).unwrap()
        };
        Ok(Response::new(pb::RestoreResponse {}))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let Ok(greeting) = std::fs::read_to_string("data/greeting") else {
        eprintln!("there is no greeting");
        std::process::exit(4);
    };
    let secrets = std::env::vars().filter(|(name, _)| name.contains("SECRET")).count();
    println!(
        "{greeting} with {} and {secrets} secrets, as pid {}",
        variable("WEIR_SETTINGS"),
        std::process::id()
    );
    if let Ok(password) = std::env::var("DB_PASSWORD") {
        println!("its password has {} characters", password.len());
    }
    if greeting == "slow" {
        std::thread::sleep(Duration::from_secs(5));
        std::process::exit(4);
    }
    std::thread::spawn(|| std::process::exit(std::io::stdin().read(&mut [0]).unwrap() as i32));
    let socket = UnixListenerStream::new(tokio::net::UnixListener::bind(variable("WEIR_SOCKET")).unwrap());
    let service = OperatorServiceServer::new(Counter::default());
    tonic::transport::Server::builder().add_service(service).serve_with_incoming(socket).await.unwrap();
}
