//! Subscribes, and acknowledges a message once the intake has it.

use std::sync::Arc;

use anyhow::bail;
use tokio::sync::{Semaphore, mpsc};
use weir_mesh::Shutdown;
use weir_model::catalog::MqttSource;

use super::{Dialer, session::Happening};
use crate::{
    background::Job,
    connectors::intake::{Arrival, Intake},
};

/// Beyond this much that the intake has no room for, nothing more is read.
const HELD_BYTES: u32 = 4 << 20;

pub fn subscribe(config: &MqttSource, mut dialer: Dialer, intake: &Arc<Intake>) -> anyhow::Result<Job> {
    let (filters, intake) = (config.topics.clone(), intake.clone());
    Job::start(async move |stop| {
        while !stop.is_cancelled() {
            let Err(failure) = receive(&mut dialer, &filters, &intake, &stop).await else { return };
            dialer.rest_after(failure, &intake.notice, &stop).await;
        }
    })
}

/// Ends well only when told to stop.
async fn receive(
    dialer: &mut Dialer,
    filters: &[String],
    intake: &Intake,
    stop: &Shutdown,
) -> anyhow::Result<()> {
    let (client, mut connection) = dialer.dial(dialer.broker.acknowledged)?;
    let Some(connected) = stop.run_until_cancelled(connection.next()).await else { return Ok(()) };
    let remembered = matches!(connected?, Happening::Connected { remembered: true });
    let known = intake.subscriptions.lock().clone();
    known
        .iter()
        .filter(|old| remembered && !filters.contains(old))
        .try_for_each(|old| client.unsubscribe(old))?;
    // Subscribing again would bring the retained messages again.
    let new: Vec<String> =
        filters.iter().filter(|filter| !remembered || !known.contains(filter)).cloned().collect();
    let subscribed = || {
        *intake.subscriptions.lock() = filters.to_vec();
        intake.notice.all_is_well();
    };
    if new.is_empty() {
        subscribed();
    } else {
        // If the connection breaks now, the broker remembers a session without them.
        intake.subscriptions.lock().retain(|_| remembered);
        client.subscribe(&new)?;
    }
    // The connection is served while messages wait for the intake, so that it stays alive. A broker
    // sends only so many that are not acknowledged.
    let (room, (hold, mut held)) = (Semaphore::new(HELD_BYTES as usize), mpsc::unbounded_channel());
    let serve = async {
        while let Some(happening) = stop.run_until_cancelled(connection.next()).await {
            match happening? {
                Happening::Subscribed(allowed) => {
                    match allowed.iter().zip(&new).find(|(allowed, _)| !**allowed) {
                        Some((_, filter)) => bail!("it does not allow a subscription to `{filter}`"),
                        None => subscribed(),
                    }
                }
                Happening::Received(message) => {
                    let weight = (message.payload().len() as u32).saturating_add(512).min(HELD_BYTES);
                    let _ = hold.send((message, stop.run_until_cancelled(room.acquire_many(weight)).await));
                }
                _ => {}
            }
        }
        Ok(())
    };
    let accept = async {
        while let Some((message, _share)) = held.recv().await {
            intake.accept(vec![Arrival::new(message.payload(), message.topic())]).await;
            client.acknowledge(&message)?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        served = serve => served?,
        accepted = accept => accepted?,
    }
    client.leave(connection).await;
    Ok(())
}
