//! One face for the library's two clients, of MQTT 3.1.1 and of 5.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use bytes::Bytes;
use rumqttc::{
    self as v3, NetworkOptions, Outgoing, TlsConfiguration, Transport,
    v5::{self, mqttbytes::v5 as packets},
};
use weir_model::catalog::Broker;

use super::Credentials;

const KEEPALIVE: Duration = Duration::from_secs(15);
const CONNECT_WAIT_SECONDS: u64 = 10;
const SESSION_EXPIRY_SECONDS: u32 = 86_400;
/// The protocol's own limit. With a lower one, a broker would send the same large message for ever.
const LARGEST_PACKET: u32 = (1 << 28) - 1;
/// Room to acknowledge every packet that can be in flight.
const MOST_REQUESTS: usize = 1 << 16;
const MOST_IN_FLIGHT: u16 = 256;
const GOODBYE_WAIT: Duration = Duration::from_secs(1);

pub enum Client {
    V3(v3::AsyncClient, v3::QoS),
    V5(v5::AsyncClient, v5::mqttbytes::QoS),
}

pub enum Connection {
    V3(Box<v3::EventLoop>),
    V5(Box<v5::EventLoop>),
}

pub enum Received {
    V3(v3::Publish),
    V5(Box<packets::Publish>),
}

pub enum Happening {
    Connected {
        remembered: bool,
    },
    /// By filter, whether the broker allowed it.
    Subscribed(Vec<bool>),
    Received(Received),
    /// With its packet id, which is 0 under QoS 0.
    Sent(u16),
    /// With the broker's reason, if it refused the message.
    Acknowledged(u16, Option<String>),
    /// The next message to send is larger than the broker takes, and the connection is gone.
    TooLarge,
    Other,
}

/// With `lasting`, the broker keeps the subscriptions, and queues messages, between connections.
pub fn open(
    broker: &Broker,
    client_id: &str,
    credentials: Credentials,
    lasting: bool,
) -> (Client, Connection) {
    let secure = |config| Transport::Tls(TlsConfiguration::Rustls(Arc::new(config)));
    let (transport, mut network) = (credentials.tls.map_or(Transport::Tcp, secure), NetworkOptions::new());
    network.set_connection_timeout(CONNECT_WAIT_SECONDS).set_tcp_nodelay(true);
    if broker.version_5 {
        let mut options = v5::MqttOptions::new(client_id, &broker.host, broker.port);
        options
            .set_transport(transport)
            .set_keep_alive(KEEPALIVE)
            .set_manual_acks(true)
            .set_clean_start(!lasting);
        options.set_session_expiry_interval(lasting.then_some(SESSION_EXPIRY_SECONDS));
        options.set_max_packet_size(Some(LARGEST_PACKET)).set_receive_maximum(Some(MOST_IN_FLIGHT));
        options.set_outgoing_inflight_upper_limit(MOST_IN_FLIGHT);
        options.set_connection_timeout(CONNECT_WAIT_SECONDS).set_network_options(network);
        credentials
            .login
            .into_iter()
            .for_each(|(name, password)| _ = options.set_credentials(name, password));
        let (client, connection) = v5::AsyncClient::new(options, MOST_REQUESTS);
        let qos = if broker.acknowledged {
            v5::mqttbytes::QoS::AtLeastOnce
        } else {
            v5::mqttbytes::QoS::AtMostOnce
        };
        return (Client::V5(client, qos), Connection::V5(connection.into()));
    }
    let mut options = v3::MqttOptions::new(client_id, &broker.host, broker.port);
    options
        .set_transport(transport)
        .set_keep_alive(KEEPALIVE)
        .set_manual_acks(true)
        .set_clean_session(!lasting);
    options.set_max_packet_size(LARGEST_PACKET as usize, LARGEST_PACKET as usize);
    credentials.login.into_iter().for_each(|(name, password)| _ = options.set_credentials(name, password));
    let (client, mut connection) = v3::AsyncClient::new(options, MOST_REQUESTS);
    connection.set_network_options(network);
    let qos = if broker.acknowledged { v3::QoS::AtLeastOnce } else { v3::QoS::AtMostOnce };
    (Client::V3(client, qos), Connection::V3(connection.into()))
}

/// The library's error would show the request, with its payload.
fn queued<E>(outcome: Result<(), E>) -> anyhow::Result<()> {
    outcome.map_err(|_| anyhow!("too many requests are waiting"))
}

impl Client {
    pub fn subscribe(&self, filters: &[String]) -> anyhow::Result<()> {
        match self {
            Client::V3(client, qos) => {
                queued(client.try_subscribe_many(
                    filters.iter().map(|path| v3::SubscribeFilter::new(path.clone(), *qos)),
                ))
            }
            Client::V5(client, qos) => {
                queued(client.try_subscribe_many(filters.iter().map(|path| packets::Filter::new(path, *qos))))
            }
        }
    }

    pub fn unsubscribe(&self, filter: &str) -> anyhow::Result<()> {
        match self {
            Client::V3(client, _) => queued(client.try_unsubscribe(filter)),
            Client::V5(client, _) => queued(client.try_unsubscribe(filter)),
        }
    }

    pub fn acknowledge(&self, received: &Received) -> anyhow::Result<()> {
        match (self, received) {
            (Client::V3(client, _), Received::V3(message)) => queued(client.try_ack(message)),
            (Client::V5(client, _), Received::V5(message)) => queued(client.try_ack(message)),
            _ => Ok(()),
        }
    }

    pub fn publish(&self, topic: String, retain: bool, payload: Vec<u8>) -> anyhow::Result<()> {
        match self {
            Client::V3(client, qos) => queued(client.try_publish(topic, *qos, retain, payload)),
            Client::V5(client, qos) => queued(client.try_publish(topic, *qos, retain, payload)),
        }
    }

    /// Sends what is queued, such as acknowledgements, and disconnects.
    pub async fn leave(&self, mut connection: Connection) {
        let asked = match self {
            Client::V3(client, _) => client.try_disconnect().is_ok(),
            Client::V5(client, _) => client.try_disconnect().is_ok(),
        };
        // It reads on until the broker hangs up: closing with unread input could undo what was sent.
        let goodbye = async {
            while asked && connection.next().await.is_ok_and(|next| !matches!(next, Happening::TooLarge)) {}
        };
        let _ = tokio::time::timeout(GOODBYE_WAIT, goodbye).await;
    }
}

impl Received {
    pub fn topic(&self) -> String {
        match self {
            Received::V3(message) => message.topic.clone(),
            Received::V5(message) => String::from_utf8_lossy(&message.topic).into_owned(),
        }
    }

    /// Its packet id, which is 0 under QoS 0, and whether the broker may have sent it before.
    pub fn packet(&self) -> (u16, bool) {
        match self {
            Received::V3(message) => (message.pkid, message.dup),
            Received::V5(message) => (message.pkid, message.dup),
        }
    }

    pub fn payload(&self) -> &Bytes {
        match self {
            Received::V3(message) => &message.payload,
            Received::V5(message) => &message.payload,
        }
    }
}

fn of_outgoing(outgoing: Outgoing) -> Happening {
    match outgoing {
        Outgoing::Publish(id) => Happening::Sent(id),
        _ => Happening::Other,
    }
}

fn refusal(code: impl std::fmt::Debug) -> anyhow::Error {
    anyhow!("it refuses the connection ({code:?})")
}

impl Connection {
    /// The first call connects. After an error it is of no more use.
    pub async fn next(&mut self) -> anyhow::Result<Happening> {
        Ok(match self {
            Connection::V3(connection) => match connection.poll().await {
                Ok(v3::Event::Outgoing(outgoing)) => of_outgoing(outgoing),
                Ok(v3::Event::Incoming(packet)) => match packet {
                    v3::Packet::ConnAck(answer) => {
                        Happening::Connected { remembered: answer.session_present }
                    }
                    v3::Packet::SubAck(answer) => Happening::Subscribed(
                        answer
                            .return_codes
                            .iter()
                            .map(|code| *code != v3::SubscribeReasonCode::Failure)
                            .collect(),
                    ),
                    v3::Packet::Publish(message) => Happening::Received(Received::V3(message)),
                    v3::Packet::PubAck(answer) => Happening::Acknowledged(answer.pkid, None),
                    _ => Happening::Other,
                },
                Err(v3::ConnectionError::ConnectionRefused(code)) => return Err(refusal(code)),
                Err(error) => return Err(anyhow!("{}", anyhow::Error::from(error).root_cause())),
            },
            Connection::V5(connection) => match connection.poll().await {
                Ok(v5::Event::Outgoing(outgoing)) => of_outgoing(outgoing),
                Ok(v5::Event::Incoming(packet)) => match packet {
                    packets::Packet::ConnAck(answer) => {
                        Happening::Connected { remembered: answer.session_present }
                    }
                    packets::Packet::SubAck(answer) => Happening::Subscribed(
                        answer
                            .return_codes
                            .iter()
                            .map(|code| matches!(code, packets::SubscribeReasonCode::Success(_)))
                            .collect(),
                    ),
                    packets::Packet::Publish(message) => Happening::Received(Received::V5(message.into())),
                    packets::Packet::PubAck(answer) => Happening::Acknowledged(
                        answer.pkid,
                        match answer.reason {
                            packets::PubAckReason::Success | packets::PubAckReason::NoMatchingSubscribers => {
                                None
                            }
                            reason => Some(format!("the broker refused it ({reason:?})")),
                        },
                    ),
                    _ => Happening::Other,
                },
                Err(v5::ConnectionError::MqttState(v5::StateError::OutgoingPacketTooLarge { .. })) => {
                    Happening::TooLarge
                }
                Err(v5::ConnectionError::ConnectionRefused(code)) => return Err(refusal(code)),
                Err(error) => return Err(anyhow!("{}", anyhow::Error::from(error).root_cause())),
            },
        })
    }
}
