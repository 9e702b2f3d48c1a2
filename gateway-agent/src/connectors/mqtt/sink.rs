//! Publishes records in order. Under QoS 1 it keeps each until the broker has acknowledged it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use anyhow::bail;
use parking_lot::Mutex;
use weir_mesh::Shutdown;
use weir_model::catalog::{MqttSink, is_topic};

use super::{
    Dialer,
    session::{Client, Connection, Happening},
};
use crate::{
    background::Job,
    connectors::outlet::{Outlet, Parcel},
    formats::encode,
    record::{Record, Value},
};

/// At a stop, so that what is in flight need not be sent again.
const ACKNOWLEDGEMENT_WAIT: Duration = Duration::from_millis(700);

enum Progress {
    Queued,
    Sent(u16),
    /// With the reason, if it was refused.
    Done(Option<String>),
}

struct Flights<'a> {
    outlet: &'a Outlet,
    /// Oldest first.
    parcels: Mutex<VecDeque<(Parcel, Progress)>>,
}

pub fn publish(config: &MqttSink, mut dialer: Dialer, outlet: &Arc<Outlet>) -> anyhow::Result<Job> {
    let (config, outlet) = (config.clone(), outlet.clone());
    Job::start(async move |stop| {
        // The records that ended a connection by being too large.
        let too_large = Mutex::new(Vec::new());
        while !stop.is_cancelled() {
            let Err(failure) = send(&mut dialer, &config, &outlet, &too_large, &stop).await else { return };
            dialer.rest_after(failure, &outlet.notice, &stop).await;
        }
    })
}

/// Ends well only when told to stop.
async fn send(
    dialer: &mut Dialer,
    config: &MqttSink,
    outlet: &Outlet,
    too_large: &Mutex<Vec<u64>>,
    stop: &Shutdown,
) -> anyhow::Result<()> {
    let (client, mut connection) = dialer.dial(false)?;
    let Some(connected) = stop.run_until_cancelled(connection.next()).await else { return Ok(()) };
    connected?;
    outlet.notice.all_is_well();
    let (flights, refused) = (Flights { outlet, parcels: Mutex::default() }, too_large.lock().clone());
    let feed = async {
        stop.run_until_cancelled(flights.feed(config, &client, &refused)).await.transpose()?;
        let landed = async {
            while !flights.parcels.lock().is_empty() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let _ = tokio::time::timeout(ACKNOWLEDGEMENT_WAIT, landed).await;
        anyhow::Ok(())
    };
    tokio::select! {
        fed = feed => fed?,
        followed = flights.follow(&mut connection, too_large) => followed?,
    }
    client.leave(connection).await;
    Ok(())
}

fn topic(template: &[String], record: &Record) -> Result<String, String> {
    let mut topic = String::new();
    for (index, piece) in template.iter().enumerate() {
        match (index % 2 == 1).then(|| record.require(piece)).transpose()? {
            None => topic += piece,
            Some(Value::Null) => return Err(format!("the field `{piece}` is null")),
            Some(value) => topic += &value.key(),
        }
    }
    // A broker hangs up on those who send it such characters.
    let is_noncharacter = |c: char| matches!(c as u32, 0xfdd0..=0xfdef) || c as u32 & 0xfffe == 0xfffe;
    if is_topic(&topic) && !topic.contains(is_noncharacter) {
        Ok(topic)
    } else {
        Err(format!("{topic:?} cannot be a topic"))
    }
}

impl Flights<'_> {
    async fn feed(&self, config: &MqttSink, client: &Client, too_large: &[u64]) -> anyhow::Result<()> {
        let mut next = 0;
        loop {
            for parcel in self.outlet.next(next, usize::MAX, false).await {
                next = parcel.sequence + 1;
                let mut payload = Vec::new();
                let written = encode::write_row(&config.encoding, &parcel.record, &mut payload);
                let progress = match written.and_then(|()| topic(&config.topic, &parcel.record)) {
                    _ if too_large.contains(&parcel.sequence) => {
                        Progress::Done(Some("it is larger than the broker takes".to_owned()))
                    }
                    Ok(topic) => client.publish(topic, config.retain, payload).map(|()| Progress::Queued)?,
                    Err(reason) => Progress::Done(Some(reason)),
                };
                self.parcels.lock().push_back((parcel, progress));
            }
            self.land();
        }
    }

    async fn follow(&self, connection: &mut Connection, too_large: &Mutex<Vec<u64>>) -> anyhow::Result<()> {
        loop {
            let happening = connection.next().await?;
            let mut parcels = self.parcels.lock();
            let find = |wanted: Option<u16>| {
                let is_wanted = |progress: &Progress| match progress {
                    Progress::Queued => wanted.is_none(),
                    Progress::Sent(id) => wanted == Some(*id),
                    Progress::Done(_) => false,
                };
                parcels.iter().position(|(_, progress)| is_wanted(progress))
            };
            let (index, progress) = match happening {
                Happening::Sent(0) => (find(None), Progress::Done(None)),
                Happening::Sent(id) => (find(None), Progress::Sent(id)),
                Happening::Acknowledged(id, refusal) => (find(Some(id)), Progress::Done(refusal)),
                Happening::TooLarge => {
                    too_large.lock().retain(|sequence| *sequence >= self.outlet.positions()[1]);
                    too_large.lock().extend(find(None).map(|index| parcels[index].0.sequence));
                    bail!("a record is larger than it takes");
                }
                _ => continue,
            };
            if let Some(index) = index {
                parcels[index].1 = progress;
            }
            drop(parcels);
            self.land();
        }
    }

    /// Tells the outlet of those at the front that are done.
    fn land(&self) {
        let is_done = |(_, progress): &mut (Parcel, Progress)| matches!(progress, Progress::Done(_));
        while let Some((parcel, progress)) = self.parcels.lock().pop_front_if(is_done) {
            match progress {
                Progress::Done(Some(reason)) => self.outlet.refuse(parcel, reason),
                _ => self.outlet.delivered_before(parcel.sequence + 1),
            }
        }
    }
}
