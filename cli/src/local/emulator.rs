//! Emulates a fleet's links. Agents reach each other through this HTTP CONNECT proxy, which holds
//! bytes back by their route's latency and makes all that share a hop share its bandwidth.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::{Instant, sleep_until, timeout},
};
use weir_model::scenario::{
    fleet::{Fleet, NodeIndex},
    network::HopIndex,
};

/// Timers fire on the next whole millisecond, so half of one late on average.
const TIMER_LAG: Duration = Duration::from_micros(500);
/// A sender may be this far ahead of its slowest hop, which keeps that hop busy between timers.
const SEND_AHEAD: Duration = Duration::from_millis(5);
const PIECES_IN_FLIGHT: usize = 1024;
const HEADER_WAIT: Duration = Duration::from_secs(10);
/// Longer would be no different to a call, and could overflow a clock.
const LONGEST_DELAY_SECONDS: f64 = 3600.0;

pub struct Emulator {
    pub address: String,
    pub fleet: Fleet,
    /// It connects to these and to nothing else, whatever a caller asks for.
    agents: Mutex<HashMap<NodeIndex, String>>,
    /// When each hop will have sent all that it has been given.
    busy_until: Mutex<Vec<Instant>>,
    wan_bytes: AtomicU64,
}

fn delay(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.min(LONGEST_DELAY_SECONDS))
}

impl Emulator {
    pub async fn start(fleet: Fleet) -> anyhow::Result<Arc<Emulator>> {
        let listener = TcpListener::bind(super::ANY_PORT).await?;
        let emulator = Arc::new(Emulator {
            address: listener.local_addr()?.to_string(),
            busy_until: Mutex::new(vec![Instant::now(); fleet.network.hops.len()]),
            fleet,
            agents: Mutex::default(),
            wan_bytes: AtomicU64::new(0),
        });
        let serving = emulator.clone();
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((caller, _)) => drop(tokio::spawn(serving.clone().connect(caller))),
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(emulator)
    }

    pub fn register(&self, node: NodeIndex, address: String) {
        self.agents.lock().insert(node, address);
    }

    /// All that has crossed between sites, in both directions, with its framing.
    pub fn wan_bytes(&self) -> u64 {
        self.wan_bytes.load(Ordering::Relaxed)
    }

    fn route(&self, from: NodeIndex, to: NodeIndex) -> Option<Vec<HopIndex>> {
        let mut hops = Vec::new();
        self.fleet.network.route(from, to, &mut hops).then_some(hops)
    }

    async fn connect(self: Arc<Self>, mut caller: TcpStream) -> io::Result<()> {
        caller.set_nodelay(true)?;
        let (caller_in, mut caller_out) = caller.split();
        let mut caller_in = BufReader::new(caller_in);
        let mut header = String::new();
        let read_header = async {
            while !header.ends_with("\r\n\r\n")
                && header.len() < 4096
                && (&mut caller_in).take(4096).read_line(&mut header).await? > 0
            {}
            io::Result::Ok(())
        };
        timeout(HEADER_WAIT, read_header).await??;
        let mut fields = [httparse::EMPTY_HEADER; 16];
        httparse::Request::new(&mut fields).parse(header.as_bytes()).map_err(io::Error::other)?;
        let node = |name: &str| {
            let field = fields.iter().find(|field| field.name.eq_ignore_ascii_case(name))?;
            self.fleet.node(std::str::from_utf8(field.value).ok()?)
        };
        let ends = node("weir-from").zip(node("weir-to"));
        let way = ends.and_then(|(from, to)| {
            Some((self.route(from, to)?, self.route(to, from)?, self.agents.lock().get(&to)?.clone()))
        });
        let Some((there, back, address)) = way else {
            return caller_out.write_all(b"HTTP/1.1 502 No route in the fleet\r\n\r\n").await;
        };
        let mut agent = TcpStream::connect(address).await?;
        agent.set_nodelay(true)?;
        caller_out.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        let (agent_in, agent_out) = agent.split();
        tokio::try_join!(self.carry(caller_in, agent_out, &there), self.carry(agent_in, caller_out, &back))
            .map(drop)
    }

    /// When the last of these bytes has left the route's most loaded hop.
    fn transmit(&self, route: &[HopIndex], bytes: usize) -> Instant {
        // Two hops are the access links within one site.
        if route.len() > 2 {
            self.wan_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        }
        let (now, mut busy_until) = (Instant::now(), self.busy_until.lock());
        let occupy = |&hop: &HopIndex| {
            busy_until[hop] = busy_until[hop].max(now)
                + delay(self.fleet.network.hops[hop].transmission_seconds(bytes as f64));
            busy_until[hop]
        };
        route.iter().map(occupy).max().unwrap_or(now)
    }

    async fn carry(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        route: &[HopIndex],
    ) -> io::Result<()> {
        let hops = || route.iter().map(|&hop| self.fleet.network.hops[hop]);
        let latency = delay(hops().map(|hop| hop.latency_seconds).sum());
        let narrowest_bps = hops().map(|hop| hop.bandwidth_bps).fold(f64::INFINITY, f64::min);
        let mut buffer =
            vec![0; (narrowest_bps / 8.0 * SEND_AHEAD.as_secs_f64()).clamp(1500.0, 131_072.0) as usize];
        let wait_until = async |moment: Instant| {
            if moment > Instant::now() {
                sleep_until(moment).await;
            }
        };
        let (in_flight, mut arriving) = mpsc::channel(PIECES_IN_FLIGHT);
        let send = async move {
            while let read @ 1.. = from.read(&mut buffer).await? {
                let sent_at = self.transmit(route, read);
                in_flight
                    .send((sent_at + latency, buffer[..read].to_vec()))
                    .await
                    .map_err(io::Error::other)?;
                wait_until(sent_at - SEND_AHEAD).await;
            }
            io::Result::Ok(())
        };
        let deliver = async move {
            while let Some((arrival, piece)) = arriving.recv().await {
                wait_until(arrival - TIMER_LAG).await;
                to.write_all(&piece).await?;
            }
            to.shutdown().await
        };
        tokio::try_join!(send, deliver).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn streams_wait_for_the_latency_and_share_the_bandwidth() {
        let text = super::super::DEFAULT_FLEET.replace("20ms, bandwidth: 1Gbps", "500ms, bandwidth: 8Mbps");
        let emulator =
            Emulator::start(weir_model::files::Document::parse("test", &text).unwrap().fleet().unwrap())
                .await
                .unwrap();
        let (megabyte, start) = (vec![7; 1_000_000], Instant::now());
        let send = async |from, to| {
            let mut arrived = Vec::new();
            emulator.carry(&megabyte[..], &mut arrived, &emulator.route(from, to).unwrap()).await.unwrap();
            assert!(arrived == megabyte);
            (start.elapsed().as_secs_f64() * 10.0).round() / 10.0
        };
        // On the runtime's simulated clock: two up the same link, and one down it.
        assert_eq!(tokio::join!(send(0, 2), send(1, 2), send(2, 0)), (2.5, 2.5, 1.5));
        assert_eq!(emulator.wan_bytes(), 3_000_000);
    }
}
