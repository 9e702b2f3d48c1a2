//! Subscribes, and acknowledges a message once it is on disk.

use std::sync::Arc;

use anyhow::{anyhow, bail};
use tokio::sync::{Semaphore, mpsc};
use weir_mesh::Shutdown;
use weir_model::catalog::MqttSource;

use super::{Dialer, session::Happening};
use crate::{
    background::Job,
    connectors::intake::{Arrival, Intake, Receipt, Subscriptions},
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

fn matches(filter: &str, topic: &str) -> bool {
    let shared = filter.strip_prefix("$share/").and_then(|group| Some(group.split_once('/')?.1));
    // Some brokers have other prefixes of their own, which they take off.
    if shared.is_none() && filter.starts_with('$') && !topic.starts_with('$') {
        return true;
    }
    let mut levels = topic.split('/');
    for wanted in shared.unwrap_or(filter).split('/') {
        match (wanted, levels.next()) {
            ("#", _) => return true,
            (_, Some(level)) if wanted == "+" || wanted == level => {}
            _ => return false,
        }
    }
    levels.next().is_none()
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
    let session = format!("{} {}", dialer.broker.url, dialer.client_id);
    let known = Some(intake.subscriptions.lock().clone()).filter(|known| known.session == session);
    let known = known.unwrap_or_default().filters;
    known
        .iter()
        .filter(|old| remembered && !filters.contains(old))
        .try_for_each(|old| client.unsubscribe(old))?;
    // Subscribing again would bring the retained messages again.
    let new: Vec<String> =
        filters.iter().filter(|filter| !remembered || !known.contains(filter)).cloned().collect();
    let subscribed = || {
        *intake.subscriptions.lock() = Subscriptions { session: session.clone(), filters: filters.to_vec() };
        intake.notice.all_is_well();
    };
    if new.is_empty() {
        subscribed();
    } else {
        // If the connection breaks now, the broker remembers a session without them.
        intake.subscriptions.lock().filters.retain(|filter| remembered && filters.contains(filter));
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
    // Many go to disk at once, and are acknowledged in order.
    let (offered, mut on_the_way) = mpsc::unbounded_channel();
    let offer = async move {
        while let Some((message, share)) = held.recv().await {
            // A session can hold subscriptions from before this operator's time.
            let (topic, (id, is_resent), mut pending) = (message.topic(), message.packet(), None);
            if filters.iter().any(|filter| matches(filter, &topic)) {
                let arrival = Arrival::new(message.payload(), topic);
                let receipt = Receipt::of_packet(id, is_resent, &arrival);
                pending = Some(intake.offer(vec![arrival], receipt).await);
            }
            let _ = offered.send((message, share, pending));
        }
        Ok(())
    };
    let acknowledge = async {
        while let Some((message, _share, pending)) = on_the_way.recv().await {
            if let Some(mut pending) = pending {
                pending
                    .accepted()
                    .await
                    .map_err(|why| anyhow!("a message is not acknowledged, since {why}"))?;
            }
            client.acknowledge(&message)?;
        }
        anyhow::Ok(())
    };
    let take = async move {
        tokio::select! {
            served = serve => served,
            offered = offer => offered,
        }
    };
    tokio::try_join!(take, acknowledge)?;
    client.leave(connection).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn filters_match_as_the_standard_says() {
        for (filter, topic) in
            [("a/#", "a"), ("a/+/c", "a//c"), ("$SYS/#", "$SYS/x"), ("$share/g/a/+", "a/b")]
        {
            assert!(matches(filter, topic), "{filter}");
        }
        for (filter, topic) in [("a/+", "a"), ("a/+", "a/b/c"), ("a", "A"), ("$share/g/a", "g/a")] {
            assert!(!matches(filter, topic), "{filter}");
        }
    }
}
