//! One connection to a broker.
//!
//! The library's own event loop is of no use here: it holds a message of any size in memory, and takes a
//! large one on a slow link for a dead broker.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, sleep_until, timeout},
};
use tokio_rustls::TlsConnector;
use weir_model::catalog::Broker;

use super::{
    Credentials,
    packets::{Dialect, Incoming, Outgoing, Received, SessionTerms, Verdict},
};
use crate::connectors::source_buffer::LARGEST_MESSAGE;

const CONNECT_WAIT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(15);
/// A silent broker gets this long to answer, and the time that the slowest link needs for what it was sent.
const ANSWER_WAIT: Duration = Duration::from_secs(15);
const SLOWEST_BYTES_PER_SECOND: usize = 4000;
const LONGEST_ANSWER_WAIT: Duration = Duration::from_secs(600);
const GOODBYE_WAIT: Duration = Duration::from_secs(1);
/// This much of an oversized packet is decoded, which is enough for the longest topic and its properties.
const HEAD_BYTES: usize = 192 << 10;

/// The broker has ended the connection, as some do to refuse a message.
#[derive(Debug)]
pub struct HungUp(pub String);

impl std::fmt::Display for HungUp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "it has hung up ({})", self.0)
    }
}

impl std::error::Error for HungUp {}

/// A connection cannot be used again after an error.
pub struct Connection {
    pub dialect: Dialect,
    reader: Box<dyn AsyncRead + Send + Unpin>,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    unread: BytesMut,
    unwritten: BytesMut,
    is_flushed: bool,
    /// This holds a message that is too large, and how many of its bytes are still to be skipped.
    skipping: Option<(Received, usize)>,
    /// Each unanswered packet has an entry, which counts its bytes and those sent since the one before.
    unanswered: VecDeque<usize>,
    unasked_bytes: usize,
    /// At this time the broker last sent a byte, or began to owe an answer.
    waiting_since: Instant,
    sent_at: Instant,
    ping_interval: Duration,
    pings_sent: u64,
    pub pings_answered: u64,
}

fn broken(error: io::Error) -> anyhow::Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    if [BrokenPipe, ConnectionReset, UnexpectedEof].contains(&error.kind()) {
        HungUp(error.kind().to_string()).into()
    } else {
        error.into()
    }
}

impl Connection {
    pub async fn open(
        broker: &Broker,
        client_id: &str,
        credentials: Credentials,
        lasting: bool,
    ) -> anyhow::Result<(Connection, SessionTerms)> {
        let open = async {
            let socket = TcpStream::connect((broker.host.as_str(), broker.port)).await?;
            socket.set_nodelay(true)?;
            let dialect = Dialect { version_5: broker.version_5, acknowledged: broker.acknowledged };
            let mut connection = match credentials.tls {
                Some(config) => {
                    let name = broker.host.clone().try_into()?;
                    Connection::over(
                        TlsConnector::from(Arc::new(config)).connect(name, socket).await?,
                        dialect,
                    )
                }
                None => Connection::over(socket, dialect),
            };
            connection.send(Outgoing::Connect { client_id, login: credentials.login, lasting })?;
            let Incoming::Connected(terms) = connection.next(true).await? else {
                bail!("it does not speak MQTT")
            };
            connection.ping_interval =
                PING_INTERVAL.min(Duration::from_secs(terms.keepalive_seconds.into()) / 2);
            Ok((connection, terms))
        };
        timeout(CONNECT_WAIT, open).await.ok().context("it does not answer")?
    }

    pub(super) fn over(socket: impl AsyncRead + AsyncWrite + Send + 'static, dialect: Dialect) -> Connection {
        let (reader, writer) = tokio::io::split(socket);
        Connection {
            dialect,
            reader: Box::new(reader),
            writer: Box::new(writer),
            unread: BytesMut::new(),
            unwritten: BytesMut::new(),
            is_flushed: true,
            skipping: None,
            unanswered: VecDeque::new(),
            unasked_bytes: 0,
            waiting_since: Instant::now(),
            sent_at: Instant::now(),
            ping_interval: PING_INTERVAL,
            pings_sent: 0,
            pings_answered: 0,
        }
    }

    /// Queues a packet, which is written while [`Connection::next`] is awaited.
    pub fn send(&mut self, packet: Outgoing) -> anyhow::Result<()> {
        let is_answered = match packet {
            Outgoing::Publish { .. } => self.dialect.acknowledged,
            Outgoing::Acknowledge(_) | Outgoing::Disconnect => false,
            _ => true,
        };
        let bytes = self.dialect.encode(packet)?;
        (self.unasked_bytes, self.sent_at) = (self.unasked_bytes + bytes.len(), Instant::now());
        if is_answered {
            if self.unanswered.is_empty() {
                self.waiting_since = Instant::now();
            }
            self.unanswered.push_back(std::mem::take(&mut self.unasked_bytes));
        }
        self.unwritten.unsplit(bytes);
        Ok(())
    }

    /// Returns the ping's number. Once `pings_answered` reaches it, the broker has read all that came before.
    pub fn ping(&mut self) -> anyhow::Result<u64> {
        self.pings_sent += 1;
        self.send(Outgoing::Ping).map(|()| self.pings_sent)
    }

    pub fn awaits_pong(&self) -> bool {
        self.pings_answered < self.pings_sent
    }

    /// Waits for a packet. Without `reads`, it only writes and keeps the connection alive. It is cancel-safe.
    pub async fn next(&mut self, reads: bool) -> anyhow::Result<Incoming> {
        loop {
            if let Some(packet) = reads.then(|| self.take_packet()).transpose()?.flatten() {
                return Ok(packet);
            }
            let owed_seconds = self.unanswered.iter().sum::<usize>() / SLOWEST_BYTES_PER_SECOND;
            let patience = LONGEST_ANSWER_WAIT.min(ANSWER_WAIT + Duration::from_secs(owed_seconds as u64));
            self.unread.reserve(16 << 10);
            let is_writing = !self.unwritten.is_empty() || !self.is_flushed;
            let write = async {
                match self.unwritten.is_empty() {
                    true => self.writer.flush().await.map(|()| true),
                    false => self.writer.write_buf(&mut self.unwritten).await.map(|_| false),
                }
            };
            tokio::select! {
                biased;
                read = self.reader.read_buf(&mut self.unread), if reads => {
                    if read.map_err(broken)? == 0 {
                        return Err(HungUp("it gave no reason".to_owned()).into());
                    }
                    self.waiting_since = Instant::now();
                }
                written = write, if is_writing => self.is_flushed = written.map_err(broken)?,
                () = sleep_until(self.sent_at + self.ping_interval) => drop(self.ping()?),
                () = sleep_until(self.waiting_since + patience), if reads && !self.unanswered.is_empty() => {
                    bail!("it has stopped answering")
                }
            }
        }
    }

    fn take_packet(&mut self) -> anyhow::Result<Option<Incoming>> {
        if let Some((_, left)) = &mut self.skipping {
            let passed = self.unread.len().min(*left);
            self.unread.advance(passed);
            *left -= passed;
            return Ok(self
                .skipping
                .take_if(|(_, left)| *left == 0)
                .map(|(start, _)| Incoming::Received(start)));
        }
        // After its first byte a packet has its length, written as in protobuf.
        let mut body = self.unread.get(1..).unwrap_or_default();
        let length = match prost::decode_length_delimiter(&mut body) {
            Ok(length) if self.unread.len() - body.len() <= 5 => length,
            Err(_) if self.unread.len() < 5 => return Ok(None),
            _ => bail!("it does not speak MQTT"),
        };
        let header = self.unread.len() - body.len();
        if length > LARGEST_MESSAGE + HEAD_BYTES {
            let Some(head) = body.get(..HEAD_BYTES) else { return Ok(None) };
            let mut frame = BytesMut::from(&self.unread[..1]);
            prost::encode_length_delimiter(HEAD_BYTES, &mut frame)?;
            frame.extend_from_slice(head);
            let Incoming::Received(start) = self.dialect.decode(frame)? else {
                bail!("it does not speak MQTT")
            };
            self.skipping = Some((Received { is_cut: true, ..start }, header + length));
            return self.take_packet();
        }
        if body.len() < length {
            return Ok(None);
        }
        let packet = self.dialect.decode(self.unread.split_to(header + length))?;
        match &packet {
            Incoming::Dismissed(Verdict::Refused(reason)) => return Err(HungUp(reason.clone()).into()),
            Incoming::Dismissed(Verdict::Later(reason)) => bail!("it has ended the connection ({reason})"),
            Incoming::Received(_) => {}
            answer => {
                self.pings_answered += u64::from(matches!(answer, Incoming::Pong));
                self.unanswered.pop_front();
            }
        }
        Ok(Some(packet))
    }

    /// Sends what is queued, such as acknowledgements, and disconnects.
    pub async fn leave(mut self) {
        let _ = self.send(Outgoing::Disconnect);
        // The client reads until the broker hangs up: closing with unread input could undo what was sent.
        let _ = timeout(GOODBYE_WAIT, async { while self.next(true).await.is_ok() {} }).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIALECT: Dialect = Dialect { version_5: false, acknowledged: true };

    fn publish(id: u16, bytes: usize) -> Outgoing<'static> {
        Outgoing::Publish { id, topic: "t", retain: false, payload: vec![b'x'; bytes].into() }
    }

    /// Emulates a link of 256 kbit/s each way, with a large buffer at its near end.
    fn slow_link() -> (Connection, Connection) {
        let ((near, near_end), (far, far_end)) = (tokio::io::duplex(4 << 20), tokio::io::duplex(4 << 20));
        let ((from_near, to_near), (from_far, to_far)) =
            (tokio::io::split(near_end), tokio::io::split(far_end));
        for (mut from, mut to) in [(from_near, to_far), (from_far, to_near)] {
            tokio::spawn(async move {
                let mut piece = [0; 3200];
                while let Ok(read @ 1..) = from.read(&mut piece).await {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    to.write_all(&piece[..read]).await.unwrap();
                }
            });
        }
        (Connection::over(near, DIALECT), Connection::over(far, DIALECT))
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_message_crosses_a_slow_link_and_a_silent_broker_is_still_noticed() {
        let (mut sender, _broker) = slow_link();
        sender.send(publish(1, 1 << 20)).unwrap();
        assert!(tokio::time::timeout(Duration::from_secs(60), sender.next(true)).await.is_err());
        let (mut receiver, mut broker) = slow_link();
        broker.writer.write_all(&DIALECT.encode(publish(1, 1 << 20)).unwrap()).await.unwrap();
        assert!(
            matches!(receiver.next(true).await.unwrap(), Incoming::Received(whole) if whole.payload.len() == 1 << 20)
        );
        let (mut alone, _silent) = slow_link();
        assert_eq!(alone.next(true).await.err().unwrap().to_string(), "it has stopped answering");
    }

    #[tokio::test]
    async fn a_message_past_the_limit_is_passed_over_without_being_held() {
        let (near, mut far) = tokio::io::duplex(64 << 10);
        let packets = [publish(1, 32 << 20), publish(2, 5)].map(|packet| DIALECT.encode(packet).unwrap());
        tokio::spawn(async move { far.write_all(&packets.concat()).await });
        let mut connection = Connection::over(near, DIALECT);
        for expected in [(1, true), (2, false)] {
            let Ok(Incoming::Received(message)) = connection.next(true).await else { panic!() };
            assert_eq!(((message.id, message.is_cut), &*message.topic), (expected, "t"));
            assert!(message.payload.len() + connection.unread.capacity() < 1 << 20);
        }
    }
}
