//! A real Mosquitto, and a client of it.

use std::{
    net::TcpStream,
    path::PathBuf,
    process::Command,
    sync::mpsc::{Receiver, channel},
    time::Duration,
};

use rumqttc::{Client, Event, MqttOptions, Packet, QoS};
use serde_json::Value;

use super::{Process, Workspace, eventually, free_port, skip};

pub struct Broker {
    /// Open to all.
    pub port: u16,
    pub files: Workspace,
    program: PathBuf,
    process: Option<Process>,
}

pub struct Peer {
    client: Client,
    packets: Receiver<Packet>,
    messages: Receiver<(String, Value)>,
}

impl Broker {
    /// Not started yet. `None` after saying that the test is skipped.
    pub fn find() -> Option<Broker> {
        let path = format!("{}:/usr/sbin:/usr/local/sbin", std::env::var("PATH").unwrap_or_default());
        let program = std::env::split_paths(&path)
            .map(|folder| folder.join("mosquitto"))
            .find(|program| program.is_file());
        let Some(program) = program else {
            skip("it needs mosquitto");
            return None;
        };
        Some(Broker { port: free_port(), files: Workspace::new(), program, process: None })
    }

    /// Without persistence. `more` is added to its configuration.
    pub fn start(&mut self, more: &str) {
        // With settings for each listener, some versions queue nothing for a client that is away.
        let (port, apart) = (self.port, !more.is_empty());
        // As root it would change to a user who cannot read the test's files.
        let settings = format!(
            "user root\nlog_dest none\nmax_queued_messages 100000\nper_listener_settings {apart}\nlistener {port} 127.0.0.1\nallow_anonymous true\n{more}"
        );
        let settings = self.files.write("mosquitto.conf", &settings);
        self.process = Some(Process::spawn(Command::new(&self.program).args(["-c", &settings])));
        eventually("the broker listens", || TcpStream::connect(("127.0.0.1", port)).ok());
    }

    pub fn kill(&mut self) {
        self.process.take().unwrap().end(rustix::process::Signal::KILL);
    }

    /// Returns once it is subscribed.
    pub fn peer(&self, filter: &str) -> Peer {
        let mut options = MqttOptions::new(format!("test{}", free_port()), "127.0.0.1", self.port);
        options.set_max_packet_size(16 << 20, 256 << 20);
        let (client, mut connection) = Client::new(options, 64);
        let ((packet, packets), (message, messages)) = (channel(), channel());
        std::thread::spawn(move || {
            for event in connection.iter().map_while(Result::ok) {
                match event {
                    Event::Incoming(Packet::Publish(got)) => {
                        drop(message.send((got.topic, serde_json::from_slice(&got.payload).unwrap())))
                    }
                    Event::Incoming(answer @ (Packet::SubAck(_) | Packet::PubAck(_))) => {
                        drop(packet.send(answer))
                    }
                    _ => {}
                }
            }
        });
        client.subscribe(filter, QoS::AtLeastOnce).unwrap();
        packets.recv_timeout(Duration::from_secs(60)).unwrap();
        Peer { client, packets, messages }
    }
}

impl Peer {
    /// Returns once the broker has them.
    pub fn publish(&self, topic: &str, retain: bool, payloads: impl IntoIterator<Item = impl Into<Vec<u8>>>) {
        let sent = payloads
            .into_iter()
            .map(|payload| self.client.publish(topic, QoS::AtLeastOnce, retain, payload).unwrap())
            .count();
        (0..sent).for_each(|_| drop(self.packets.recv_timeout(Duration::from_secs(60)).unwrap()));
    }

    /// With its topic.
    #[track_caller]
    pub fn next(&self) -> (String, Value) {
        self.messages.recv_timeout(Duration::from_secs(60)).expect("no message came")
    }
}
