//! Subscribes, and acknowledges a message once the intake has it.

use std::sync::Arc;

use anyhow::bail;
use weir_mesh::Shutdown;
use weir_model::catalog::MqttSource;

use super::{Dialer, session::Happening};
use crate::{
    background::Job,
    connectors::intake::{Arrival, Intake},
};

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
    while let Some(happening) = stop.run_until_cancelled(connection.next()).await {
        match happening? {
            Happening::Subscribed(allowed) => {
                match allowed.iter().zip(&new).find(|(allowed, _)| !**allowed) {
                    Some((_, filter)) => bail!("it does not allow a subscription to `{filter}`"),
                    None => subscribed(),
                }
            }
            Happening::Received(message) => {
                // While this waits nothing is read, and the broker holds what follows.
                let accept = intake.accept(vec![Arrival::new(message.payload(), message.topic())]);
                if stop.run_until_cancelled(accept).await.is_some() {
                    client.acknowledge(&message)?;
                }
            }
            _ => {}
        }
    }
    client.leave(connection).await;
    Ok(())
}
