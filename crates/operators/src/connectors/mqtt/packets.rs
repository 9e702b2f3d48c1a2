//! One interface to the packets of MQTT 3.1.1 and 5, which the library encodes and decodes.

use anyhow::bail;
use bytes::{Bytes, BytesMut};
use rumqttc::{
    mqttbytes::{self as v3_common, v4 as v3},
    v5::mqttbytes::{self as v5_common, v5},
};

/// The broker is told this keepalive. No ping can be sent in the middle of a packet, so this has to cover a
/// large message on a slow link.
const KEEPALIVE_SECONDS: u16 = 300;
const SESSION_EXPIRY_SECONDS: u32 = 86_400;
pub const MOST_IN_FLIGHT: u16 = 256;

#[derive(Clone, Copy)]
pub struct Dialect {
    pub version_5: bool,
    /// True means QoS 1, and false means QoS 0.
    pub acknowledged: bool,
}

pub enum Outgoing<'a> {
    /// With `lasting`, the broker keeps the subscriptions, and queues messages, between connections.
    Connect {
        client_id: &'a str,
        login: Option<(String, String)>,
        lasting: bool,
    },
    Subscribe(u16, &'a str),
    Unsubscribe(u16, &'a str),
    Publish {
        id: u16,
        topic: &'a str,
        retain: bool,
        payload: Bytes,
    },
    Acknowledge(u16),
    Ping,
    Disconnect,
}

pub enum Incoming {
    Connected(SessionTerms),
    /// The flag says whether the broker grants QoS 1. It is `None` if the broker refuses the filter.
    Subscribed(u16, Option<bool>),
    Received(Received),
    Acknowledged(u16, Verdict),
    Pong,
    /// The broker is about to hang up.
    Dismissed(Verdict),
    Other,
}

/// A broker states these terms when it accepts a connection.
#[derive(Clone, Copy)]
pub struct SessionTerms {
    pub remembered: bool,
    pub largest_packet: usize,
    pub most_in_flight: usize,
    pub keepalive_seconds: u16,
}

pub struct Received {
    /// The id is 0 under QoS 0.
    pub id: u16,
    pub is_resent: bool,
    pub is_retained: bool,
    pub topic: String,
    pub payload: Bytes,
    /// Only the start of the payload was read.
    pub is_cut: bool,
}

/// Every verdict but `StoredEvent` holds the broker's reason.
pub enum Verdict {
    Taken,
    /// The broker objects to the message itself.
    Refused(String),
    /// The trouble is with the broker or the connection, and may pass.
    Later(String),
}

impl Dialect {
    pub fn encode(self, packet: Outgoing) -> anyhow::Result<BytesMut> {
        let mut bytes = BytesMut::new();
        match self.version_5 {
            true => self.packet_5(packet).write(&mut bytes, None)?,
            false => self.packet_3(packet).write(&mut bytes, usize::MAX)?,
        };
        Ok(bytes)
    }

    fn packet_3(self, packet: Outgoing) -> v3::Packet {
        let qos = if self.is_acknowledged(&packet) {
            v3_common::QoS::AtLeastOnce
        } else {
            v3_common::QoS::AtMostOnce
        };
        match packet {
            Outgoing::Connect { client_id, login, lasting } => v3::Packet::Connect(v3::Connect {
                keep_alive: KEEPALIVE_SECONDS,
                clean_session: !lasting,
                login: login.map(|(name, password)| v3::Login::new(name, password)),
                ..v3::Connect::new(client_id)
            }),
            Outgoing::Subscribe(pkid, filter) => {
                v3::Packet::Subscribe(v3::Subscribe { pkid, ..v3::Subscribe::new(filter, qos) })
            }
            Outgoing::Unsubscribe(pkid, filter) => {
                v3::Packet::Unsubscribe(v3::Unsubscribe { pkid, ..v3::Unsubscribe::new(filter) })
            }
            Outgoing::Publish { id, topic, retain, payload } => v3::Packet::Publish(v3::Publish {
                pkid: id,
                retain,
                ..v3::Publish::from_bytes(topic, qos, payload)
            }),
            Outgoing::Acknowledge(id) => v3::Packet::PubAck(v3::PubAck::new(id)),
            Outgoing::Ping => v3::Packet::PingReq,
            Outgoing::Disconnect => v3::Packet::Disconnect,
        }
    }

    /// A message without an id goes out under QoS 0.
    fn is_acknowledged(self, packet: &Outgoing) -> bool {
        self.acknowledged && !matches!(packet, Outgoing::Publish { id: 0, .. })
    }

    fn packet_5(self, packet: Outgoing) -> v5::Packet {
        let qos = if self.is_acknowledged(&packet) {
            v5_common::QoS::AtLeastOnce
        } else {
            v5_common::QoS::AtMostOnce
        };
        match packet {
            Outgoing::Connect { client_id, login, lasting } => {
                // The client states no largest packet, since the broker would then drop larger ones silently.
                let properties = Some(v5::ConnectProperties {
                    session_expiry_interval: lasting.then_some(SESSION_EXPIRY_SECONDS),
                    receive_maximum: Some(MOST_IN_FLIGHT),
                    ..v5::ConnectProperties::new()
                });
                let (keep_alive, client_id) = (KEEPALIVE_SECONDS, client_id.to_owned());
                let connect = v5::Connect { keep_alive, client_id, clean_start: !lasting, properties };
                v5::Packet::Connect(
                    connect,
                    None,
                    login.map(|(name, password)| v5::Login::new(name, password)),
                )
            }
            Outgoing::Subscribe(pkid, filter) => v5::Packet::Subscribe(v5::Subscribe {
                pkid,
                ..v5::Subscribe::new(v5::Filter::new(filter, qos), None)
            }),
            Outgoing::Unsubscribe(pkid, filter) => {
                v5::Packet::Unsubscribe(v5::Unsubscribe { pkid, ..v5::Unsubscribe::new(filter, None) })
            }
            Outgoing::Publish { id, topic, retain, payload } => v5::Packet::Publish(v5::Publish {
                pkid: id,
                retain,
                ..v5::Publish::new(topic, qos, payload, None)
            }),
            Outgoing::Acknowledge(id) => v5::Packet::PubAck(v5::PubAck::new(id, None)),
            Outgoing::Ping => v5::Packet::PingReq(v5::PingReq),
            Outgoing::Disconnect => {
                v5::Packet::Disconnect(v5::Disconnect::new(v5::DisconnectReasonCode::NormalDisconnection))
            }
        }
    }

    /// `frame` is one whole packet.
    pub fn decode(self, mut frame: BytesMut) -> anyhow::Result<Incoming> {
        if !self.version_5 {
            return decode_3(v3::Packet::read(&mut frame, usize::MAX)?);
        }
        // The standard lets a DISCONNECT end after its reason, which the library does not.
        if let [0xe0, 1, reason] = frame[..] {
            frame = [0xe0, 2, reason, 0][..].into();
        }
        decode_5(v5::Packet::read(&mut frame, None)?)
    }
}

fn usual_terms(remembered: bool) -> SessionTerms {
    SessionTerms {
        remembered,
        largest_packet: usize::MAX,
        most_in_flight: MOST_IN_FLIGHT.into(),
        keepalive_seconds: KEEPALIVE_SECONDS,
    }
}

fn decode_3(packet: v3::Packet) -> anyhow::Result<Incoming> {
    Ok(match packet {
        v3::Packet::ConnAck(answer) if answer.code == v3::ConnectReturnCode::Success => {
            Incoming::Connected(usual_terms(answer.session_present))
        }
        v3::Packet::ConnAck(answer) => bail!("it refuses the connection ({:?})", answer.code),
        v3::Packet::SubAck(answer) => Incoming::Subscribed(
            answer.pkid,
            match answer.return_codes[..] {
                [v3::SubscribeReasonCode::Success(qos)] => Some(qos != v3_common::QoS::AtMostOnce),
                _ => None,
            },
        ),
        v3::Packet::Publish(v3::Publish {
            pkid: id,
            dup: is_resent,
            retain: is_retained,
            topic,
            payload,
            ..
        }) => Incoming::Received(Received { id, is_resent, is_retained, topic, payload, is_cut: false }),
        v3::Packet::PubAck(answer) => Incoming::Acknowledged(answer.pkid, Verdict::Taken),
        v3::Packet::PingResp => Incoming::Pong,
        _ => Incoming::Other,
    })
}

fn decode_5(packet: v5::Packet) -> anyhow::Result<Incoming> {
    use v5::{DisconnectReasonCode as Dismissal, PubAckReason as Reason};
    Ok(match packet {
        v5::Packet::ConnAck(answer) if answer.code == v5::ConnectReturnCode::Success => {
            let usual = usual_terms(answer.session_present);
            Incoming::Connected(answer.properties.map_or(usual, |stated| SessionTerms {
                largest_packet: stated.max_packet_size.map_or(usual.largest_packet, |bytes| bytes as usize),
                most_in_flight: stated.receive_max.unwrap_or(MOST_IN_FLIGHT).clamp(1, MOST_IN_FLIGHT).into(),
                keepalive_seconds:
                    stated.server_keep_alive.filter(|seconds| *seconds > 0).unwrap_or(KEEPALIVE_SECONDS),
                ..usual
            }))
        }
        v5::Packet::ConnAck(answer) => bail!("it refuses the connection ({:?})", answer.code),
        v5::Packet::SubAck(answer) => Incoming::Subscribed(
            answer.pkid,
            match answer.return_codes[..] {
                [v5::SubscribeReasonCode::Success(qos)] => Some(qos != v5_common::QoS::AtMostOnce),
                _ => None,
            },
        ),
        v5::Packet::Publish(v5::Publish {
            pkid: id,
            dup: is_resent,
            retain: is_retained,
            topic,
            payload,
            ..
        }) => {
            let topic = String::from_utf8_lossy(&topic).into_owned();
            Incoming::Received(Received { id, is_resent, is_retained, topic, payload, is_cut: false })
        }
        v5::Packet::PubAck(v5::PubAck { pkid, reason, .. }) => Incoming::Acknowledged(
            pkid,
            match reason {
                Reason::Success | Reason::NoMatchingSubscribers => Verdict::Taken,
                Reason::QuotaExceeded | Reason::PacketIdentifierInUse => {
                    Verdict::Later(format!("{reason:?}"))
                }
                _ => Verdict::Refused(format!("{reason:?}")),
            },
        ),
        v5::Packet::PingResp(_) => Incoming::Pong,
        v5::Packet::Disconnect(v5::Disconnect { reason_code: reason, .. }) => {
            Incoming::Dismissed(match reason {
                Dismissal::UnspecifiedError
                | Dismissal::MalformedPacket
                | Dismissal::ProtocolError
                | Dismissal::ImplementationSpecificError
                | Dismissal::NotAuthorized
                | Dismissal::TopicNameInvalid
                | Dismissal::PacketTooLarge
                | Dismissal::PayloadFormatInvalid => Verdict::Refused(format!("{reason:?}")),
                _ => Verdict::Later(format!("{reason:?}")),
            })
        }
        _ => Incoming::Other,
    })
}
