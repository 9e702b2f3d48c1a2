//! An agent for each node of a fleet file, each with connections of its own. They run no events:
//! they say that they do what they are told, and report a made-up load.

mod fake_reports;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use clap::Parser;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use weir_mesh::{
    Backoff, Channel, Dialer, MAX_MESSAGE_BYTES, Role,
    tls::{
        CA_FILE, CERT_FILE, KEY_FILE, TlsArgs,
        authority::{self, Applicant, Authority, Subject},
    },
};
use weir_model::{files::Document, units::parse_duration};
use weir_proto::v1::{
    self as pb, attach_request, attach_response, control_service_client::ControlServiceClient,
    monitor_service_client::MonitorServiceClient,
};

/// This is a busy agent's pace.
const HEARTBEAT: Duration = Duration::from_secs(20);

#[derive(Parser)]
struct Args {
    fleet: PathBuf,
    #[arg(long)]
    analyzer: String,
    #[arg(long)]
    monitor: String,
    /// Use TLS, with an identity for each agent that is issued here and kept in this directory
    #[arg(long)]
    ca_dir: Option<PathBuf>,
    #[arg(long, value_parser = parse_duration, default_value = "5s")]
    report_interval: Duration,
    /// Keep each pipeline's load where it starts
    #[arg(long)]
    steady: bool,
    /// Play only every second node, from the first or the second, since a process may have too few sockets for all
    #[arg(long, value_parser = clap::value_parser!(u8).range(0..2))]
    half: Option<u8>,
}

struct Agent {
    node: pb::Node,
    assignment: Mutex<pb::Assignment>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (args, mut agents) = (Args::parse(), tokio::task::JoinSet::new());
    weir_mesh::allow_many_connections();
    let nodes = Document::open(&args.fleet)?.fleet_message()?.nodes.into_iter();
    for node in
        nodes.skip(args.half.unwrap_or_default().into()).step_by(if args.half.is_some() { 2 } else { 1 })
    {
        let tls_dir = args.ca_dir.as_ref().map(|ca_dir| issue(ca_dir, &node.name)).transpose()?;
        let dialer = Dialer::new(&TlsArgs { tls_dir, ..TlsArgs::default() })?;
        let agent = Arc::new(Agent { node, assignment: Mutex::default() });
        agents.spawn(agent.clone().follow(dialer.channel(&args.analyzer)?));
        agents.spawn(agent.report(dialer.channel(&args.monitor)?, args.report_interval, args.steady));
    }
    agents.join_all().await;
    Ok(())
}

fn issue(ca_dir: &Path, name: &str) -> anyhow::Result<PathBuf> {
    let (issuer, key, directory) = (Authority::open(ca_dir)?, authority::new_key()?, ca_dir.join(name));
    let subject = Subject {
        role: &Role::Agent(name.to_owned()),
        name,
        hosts: Vec::new(),
        site: None,
        valid_for: Duration::from_secs(86_400),
        limits: Default::default(),
    };
    let certificate =
        issuer.certify(&Applicant::from_request(&authority::signing_request(&key)?)?, subject)?;
    authority::write_files(
        &directory,
        &[(CA_FILE, &issuer.certificates), (KEY_FILE, &key), (CERT_FILE, &certificate)],
    )?;
    Ok(directory)
}

impl Agent {
    fn capacity(&self) -> pb::Capacity {
        pb::Capacity {
            millicores: (1000.0 * self.node.cores.unwrap_or(1.0)) as u32,
            memory_bytes: 1 << 30,
            speed: 1.0,
        }
    }

    async fn follow(self: Arc<Self>, analyzer: Channel) {
        let mut backoff = Backoff::default();
        loop {
            if let Err(error) = self.attach(&analyzer).await {
                eprintln!("{} is not attached: {error}", self.node.name);
            }
            tokio::time::sleep(backoff.next_wait()).await;
        }
    }

    async fn attach(&self, analyzer: &Channel) -> anyhow::Result<()> {
        let (name, (outgoing, requests)) = (&self.node.name, mpsc::channel(4));
        let send = |message| outgoing.send(pb::AttachRequest { message: Some(message) });
        send(attach_request::Message::Hello(pb::AgentHello {
            checkpoint_format: weir_proto::CHECKPOINT_FORMAT,
            id: name.clone(),
            name: name.clone(),
            site: self.node.site.clone(),
            address: format!("{name}.invalid:7704"),
            capacity_millicores: self.capacity().millicores,
            version: "simulated".to_owned(),
            ..Default::default()
        }))
        .await?;
        let mut client =
            ControlServiceClient::new(analyzer.for_streams()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut incoming = client.attach(ReceiverStream::new(requests)).await?.into_inner();
        let mut beats = tokio::time::interval(HEARTBEAT);
        loop {
            let response = tokio::select! {
                response = incoming.message() => response?,
                _ = beats.tick() => {
                    send(attach_request::Message::Heartbeat(pb::Heartbeat { next_seconds: HEARTBEAT.as_secs_f64() })).await?;
                    continue;
                }
            };
            let Some(pb::AttachResponse { message }) = response else { return Ok(()) };
            match message {
                Some(attach_response::Message::Assignment(assignment)) => {
                    let status = fake_reports::status(name, &assignment);
                    *self.assignment.lock() = assignment;
                    send(attach_request::Message::Status(status)).await?;
                }
                Some(attach_response::Message::Check(check)) => {
                    send(attach_request::Message::CheckResult(pb::CheckResult {
                        id: check.id,
                        ..Default::default()
                    }))
                    .await?
                }
                _ => {}
            }
        }
    }

    async fn report(self: Arc<Self>, monitor: Channel, interval: Duration, is_steady: bool) {
        tokio::time::sleep(interval.mul_f64(rand::random())).await;
        let (mut client, mut ticks, started) =
            (MonitorServiceClient::new(monitor), tokio::time::interval(interval), Instant::now());
        loop {
            ticks.tick().await;
            let report = fake_reports::report(
                &self.node,
                &self.assignment.lock(),
                if is_steady { 0.0 } else { started.elapsed().as_secs_f64() },
                interval.as_secs_f64(),
            );
            if let Err(status) =
                client.report(pb::ReportRequest { capacity: Some(self.capacity()), ..report }).await
            {
                eprintln!("{} cannot report: {}", self.node.name, status.message());
            }
        }
    }
}
