//! Each command prints one JSON object.

use std::{
    hint::black_box,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Context;
use bytes::Bytes;
use clap::Parser;
use futures_util::{StreamExt, stream, stream::BoxStream};
use serde_json::json;
use tonic::{
    Request, Response, Status, Streaming,
    transport::{Endpoint, Server, server::TcpIncoming},
};
use weir_proto::v1::{
    self as pb,
    peer_message::Message,
    peer_service_client::PeerServiceClient,
    peer_service_server::{PeerService, PeerServiceServer},
};

/// As between agents.
const WINDOW_BYTES: u32 = 8 << 20;

#[derive(Parser)]
enum Command {
    /// Parses the JSON of RIoTBench rows into `serde_json::Value`, round and round, from memory
    Parse { file: PathBuf, seconds: u64 },
    /// Receives one stream of messages, after printing its address
    Receive,
    /// Sends messages that each hold `batch` events of `bytes` bytes, until the receiver has them all
    Send { address: String, seconds: u64, bytes: usize, batch: usize },
}

struct Receiver;

#[tonic::async_trait]
impl PeerService for Receiver {
    type ExchangeStream = BoxStream<'static, Result<pb::ExchangeResponse, Status>>;

    type RelayStream = BoxStream<'static, Result<pb::RelayResponse, Status>>;

    async fn relay(
        &self,
        _: Request<Streaming<pb::RelayRequest>>,
    ) -> Result<Response<Self::RelayStream>, Status> {
        Err(Status::unimplemented("the echo relays for nobody"))
    }

    async fn exchange(
        &self,
        request: Request<Streaming<pb::ExchangeRequest>>,
    ) -> Result<Response<Self::ExchangeStream>, Status> {
        let mut messages = request.into_inner();
        while black_box(messages.message().await?).is_some() {}
        Ok(Response::new(stream::empty().boxed()))
    }
}

fn parse(file: PathBuf, length: Duration) -> anyhow::Result<f64> {
    let text = std::fs::read_to_string(file)?;
    let rows: Vec<&str> = text.lines().filter_map(|row| Some(row.split_once(',')?.1)).collect();
    let (start, mut parsed) = (Instant::now(), 0);
    while start.elapsed() < length {
        for row in &rows {
            black_box(serde_json::from_str::<serde_json::Value>(row)?);
        }
        parsed += rows.len();
    }
    Ok(parsed as f64 / start.elapsed().as_secs_f64())
}

async fn receive() -> anyhow::Result<()> {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
    println!("{}", json!({"address": incoming.local_addr()?.to_string()}));
    let mut server = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES);
    Ok(server.add_service(PeerServiceServer::new(Receiver)).serve_with_incoming(incoming).await?)
}

async fn send(address: String, length: Duration, frame: Bytes) -> anyhow::Result<f64> {
    let channel = Endpoint::from_shared(format!("http://{address}"))?.connect().await?;
    let message = Some(Message::Packet(pb::Packet { frame, ..Default::default() }));
    let request = pb::ExchangeRequest { message: Some(pb::PeerMessage { message }) };
    let (start, (counter, count)) = (Instant::now(), tokio::sync::watch::channel(0u64));
    let goes_on = move |sent: &u64| {
        !sent.is_multiple_of(1024) || (counter.send_replace(*sent), start.elapsed() < length).1
    };
    let requests = (0..).take_while(goes_on).map(move |_| request.clone());
    PeerServiceClient::new(channel).exchange(stream::iter(requests)).await.context("the stream failed")?;
    let sent = *count.borrow();
    Ok(sent as f64 / start.elapsed().as_secs_f64())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let rate = match Command::parse() {
        Command::Parse { file, seconds } => parse(file, Duration::from_secs(seconds))?,
        Command::Receive => return receive().await,
        Command::Send { address, seconds, bytes, batch } => {
            batch as f64
                * send(address, Duration::from_secs(seconds), vec![b'x'; bytes * batch].into()).await?
        }
    };
    println!("{}", json!({"per_second": rate}));
    Ok(())
}
