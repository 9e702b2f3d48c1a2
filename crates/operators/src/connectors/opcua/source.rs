//! Keeps one subscription, and acknowledges a notification once it is on disk.
//!
//! The source asks for each notification itself. So under backpressure, and while the link is cut, changes wait in
//! the server's queues, and what the server has sent in vain can be asked for again.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::anyhow;
use opcua_client::{
    Session, UARequest,
    services::{
        CreateMonitoredItems, CreateSubscription, DeleteSubscriptions, Publish, Republish,
        TransferSubscriptions,
    },
};
use opcua_types::{
    AttributeId, MonitoredItemCreateRequest, MonitoringMode, MonitoringParameters, NodeId,
    NotificationMessage, StatusCode, SubscriptionAcknowledgement, TimestampsToReturn, VariableId,
};
use tokio::time::Instant;
use weir_mesh::{Backoff, Shutdown};
use weir_model::catalog::Decoding;
use weir_proto::v1 as pb;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Node, OpcUaSource,
    changes::{self, News},
    nodes::{self, Finder, MOST_IN_A_REQUEST},
    session::{Connection, LASTS, REQUEST_SECONDS},
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Condition,
        background::Job,
        clock,
        host::Host,
        probe::{Failure, Probe},
    },
    connectors::{
        buffered_source::BufferedSource,
        source_buffer::{Arrival, DedupKey, SourceBuffer, Subscriptions},
    },
};

const MOST_CHANGES_IN_A_NOTIFICATION: u32 = 2000;
const ARRIVAL_BYTES: usize = 256 << 10;
/// A server that has just started may still be making its nodes, so missing ones are asked for this often.
const MISSING_RETRY: Duration = Duration::from_secs(5);

impl Build for OpcUaSource {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let (config, host) = (self.clone(), args.context.host.clone());
        let job = |buffer: &Arc<SourceBuffer>| {
            buffer.hear(clock::Nanos::MIN);
            let subscriber = Subscriber {
                quiet_seconds: config.interval_seconds,
                config,
                buffer: buffer.clone(),
                taken: None,
                acks: Vec::new(),
                warning: String::new(),
            };
            Job::start(async move |stop| subscriber.run(&host, stop).await)
        };
        let news = Box::new(News(args.context.store.clone()));
        let source = BufferedSource::start_with(
            &args.spec.name,
            (&Decoding::default(), Some(news)),
            None,
            args.state,
            args.context,
            job,
        );
        Ok(BuiltOperator::source(source?))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        self.server.client(host).map(drop)
    }

    fn probe(&self, host: &Host, _: bool) -> Option<Probe> {
        let (config, host) = (self.clone(), host.clone());
        Some(Box::pin(async move {
            let asked = async {
                let connection = config.server.connect(&host).await?;
                let checked = config.check_nodes(&connection.session).await;
                connection.leave().await;
                checked
            };
            asked.await.map_err(|failure: Failure| {
                failure.context(format!("cannot read from {}", config.server.url))
            })
        }))
    }
}

fn about(node: &Node, failure: Failure) -> Failure {
    failure.context(format!("the node `{}`", node.written))
}

impl OpcUaSource {
    async fn check_nodes(&self, session: &Session) -> Result<(), Failure> {
        let (mut finder, mut ids) = (Finder::new(session), Vec::new());
        for node in &self.nodes {
            ids.push(finder.find(&node.address).await.map_err(|failure| about(node, failure))?);
        }
        for (node, value) in self.nodes.iter().zip(nodes::read(session, &ids, AttributeId::Value).await?) {
            let cause = match value.status() {
                StatusCode::BadNodeIdUnknown | StatusCode::BadNodeIdInvalid => {
                    "the server has no such node; `weir browse` lists them"
                }
                StatusCode::BadAttributeIdInvalid => "it is not a variable",
                StatusCode::BadNotReadable | StatusCode::BadUserAccessDenied => "the user may not read it",
                _ if value.value.is_some_and(|own| changes::to_json(&own).is_none()) => {
                    "it is a structure; name its members"
                }
                _ => continue,
            };
            return Err(about(node, Failure::Refused(anyhow!(cause))));
        }
        Ok(())
    }
}

struct Subscriber {
    config: OpcUaSource,
    buffer: Arc<SourceBuffer>,
    /// This is the sequence number of the last notification that is on disk.
    taken: Option<u32>,
    acks: Vec<SubscriptionAcknowledgement>,
    /// The server may take this long to say that nothing has changed.
    quiet_seconds: f64,
    warning: String,
}

impl Subscriber {
    async fn run(mut self, host: &Host, stop: Shutdown) {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        while let Some(connected) = stop.run_until_cancelled(self.config.server.connect(host)).await {
            match connected {
                Ok(connection) => {
                    let failure = stop.run_until_cancelled(self.follow(&connection, &mut backoff)).await;
                    failure.into_iter().for_each(|failure| self.note_outage(failure));
                    connection.leave().await;
                }
                Err(failure) => self.note_outage(failure),
            }
            stop.run_until_cancelled(tokio::time::sleep(backoff.next_wait())).await;
        }
    }

    fn tell(&self, trouble: &str) {
        let (trouble, warning) = (trouble.to_owned(), self.warning.clone());
        self.buffer.notice.tell(Condition { trouble, warning, ..Condition::default() });
    }

    fn note_outage(&self, failure: Failure) {
        self.buffer.hear(clock::Nanos::MIN);
        let (url, cause) = (&self.config.server.url, failure.into_error());
        self.buffer.notice.trouble(format!("cannot read from {url}, and trying again: {cause:#}"));
    }

    /// Stays with one session for as long as it can be reconnected, since an anonymous one cannot hand anything over.
    async fn follow(&mut self, connection: &Connection, backoff: &mut Backoff) -> Failure {
        let mut id = None;
        loop {
            let Err(failure) = self.receive(&connection.session, &mut id, backoff).await;
            self.note_outage(failure);
            tokio::time::sleep(backoff.next_wait()).await;
            let on_down = |status: StatusCode| {
                self.note_outage(status.into());
                Ok(())
            };
            if let Err(failure) = connection.until_up(on_down).await {
                return failure;
            }
        }
    }

    /// Takes over the subscription that the source had, or else makes one. Returns its id.
    async fn subscribe(&mut self, session: &Session) -> Result<u32, Failure> {
        let OpcUaSource { server, nodes, interval_seconds, queue_size } = &self.config;
        // After a restart, the server may have given the same id to another client.
        let run = format!(
            "{} {}",
            server.url,
            nodes::value_of(session, VariableId::Server_ServerStatus_StartTime).await?
        );
        let nodes = Vec::from_iter(nodes.iter().map(|node| [&node.name, &node.written]));
        let terms = format!(
            "{:x}",
            xxh3_64(serde_json::json!([nodes, interval_seconds, queue_size]).to_string().as_bytes())
        );
        let known = self.buffer.subscriptions.lock().session.clone();
        let known = known.strip_prefix(&run).and_then(|rest| rest.trim().split_once(' '));
        if let Some((id, old_terms)) = known.and_then(|(id, terms)| Some((id.parse().ok()?, terms))) {
            let transfer = TransferSubscriptions::new(session).subscription(id).send_initial_values(true);
            let is_taken = match transfer.send(session.channel()).await {
                Ok(answer) => answer.results.iter().flatten().any(|own| own.status_code.is_good()),
                Err(error)
                    if [
                        StatusCode::BadTimeout,
                        StatusCode::BadNotConnected,
                        StatusCode::BadConnectionClosed,
                    ]
                    .contains(&error.status()) =>
                {
                    return Err(error.into());
                }
                Err(_) => false,
            };
            match (is_taken, old_terms == terms) {
                (true, true) => return Ok(id),
                (true, false) => {
                    _ = DeleteSubscriptions::new(session).subscription(id).send(session.channel()).await
                }
                (false, true) => self.buffer.notice.loss(
                    0,
                    "the server has not kept its subscription, nor the changes meanwhile".to_owned(),
                ),
                (false, false) => {}
            }
        }
        let intervals_in = |span: Duration| (span.as_secs_f64() / interval_seconds).ceil() as u32;
        let create = CreateSubscription::new(session)
            .publishing_interval(Duration::from_secs_f64(*interval_seconds))
            // A server may lengthen the interval, and the count must still come to less than a request's wait.
            .max_keep_alive_count(intervals_in(Duration::from_secs(1)).min(5))
            .max_lifetime_count(intervals_in(LASTS).max(3))
            .max_notifications_per_publish(MOST_CHANGES_IN_A_NOTIFICATION)
            .publishing_enabled(true);
        let created = create.send(session.channel()).await?;
        let quiet_seconds =
            created.revised_publishing_interval / 1e3 * f64::from(created.revised_max_keep_alive_count);
        let id = created.subscription_id;
        self.quiet_seconds = self.quiet_seconds.max(quiet_seconds.min(LASTS.as_secs_f64()));
        *self.buffer.subscriptions.lock() =
            Subscriptions { session: format!("{run} {id} {terms}"), ..Default::default() };
        (self.taken, self.acks) = (Some(0), Vec::new());
        Ok(id)
    }

    /// Adds the nodes that the subscription lacks. Returns what is wrong with those that it still does.
    async fn monitor(&mut self, session: &Session, id: u32) -> Result<Vec<Failure>, Failure> {
        let OpcUaSource { nodes, interval_seconds, queue_size, .. } = &self.config;
        let known =
            std::collections::HashSet::<String>::from_iter(self.buffer.subscriptions.lock().filters.clone());
        let (mut finder, mut found, mut faults) =
            (Finder::new(session), Vec::<(usize, NodeId)>::new(), Vec::new());
        for (index, node) in nodes.iter().enumerate().filter(|(_, node)| !known.contains(&node.name)) {
            match finder.find(&node.address).await {
                Ok(own) => found.push((index, own)),
                Err(refusal @ Failure::Refused(_)) => faults.push(about(node, refusal)),
                Err(failure) => return Err(failure),
            }
        }
        for some in found.chunks(MOST_IN_A_REQUEST) {
            let item = |(index, node): &(usize, NodeId)| {
                let parameters = MonitoringParameters {
                    // The library takes 0 for a handle that it should choose.
                    client_handle: *index as u32 + 1,
                    sampling_interval: interval_seconds * 1e3,
                    queue_size: *queue_size,
                    discard_oldest: true,
                    ..Default::default()
                };
                MonitoredItemCreateRequest::new(node.clone().into(), MonitoringMode::Reporting, parameters)
            };
            let create =
                CreateMonitoredItems::new(id, session).timestamps_to_return(TimestampsToReturn::Both);
            let answer =
                create.items_to_create(some.iter().map(item).collect()).send(session.channel()).await?;
            for ((index, _), created) in some.iter().zip(answer.results) {
                // With a queue of one, a server does not tell when it overflows.
                if created.result.status_code.is_good()
                    && created.result.revised_queue_size == 1
                    && *queue_size > 1
                {
                    self.warning =
                        "the server queues only a node's last change, so others can be missed".to_owned();
                }
                match created.result.status_code {
                    status if status.is_bad() => faults.push(about(&nodes[*index], status.into())),
                    _ => self.buffer.subscriptions.lock().filters.push(nodes[*index].name.clone()),
                }
            }
        }
        Ok(faults)
    }

    /// `id` is that of the subscription which the session is believed to have.
    async fn receive(
        &mut self,
        session: &Session,
        id: &mut Option<u32>,
        backoff: &mut Backoff,
    ) -> Result<Infallible, Failure> {
        let mut is_first = id.is_none();
        let own = match *id {
            Some(own) => own,
            None => *id.insert(self.subscribe(session).await?),
        };
        let wait = Duration::from_secs_f64(2.0 * self.quiet_seconds + REQUEST_SECONDS as f64);
        let (mut retry_at, mut trouble, mut is_caught_up) = (Some(Instant::now()), String::new(), false);
        loop {
            if retry_at.is_some_and(|at| at <= Instant::now()) {
                let faults = self.monitor(session, own).await.inspect_err(|_| *id = None)?;
                retry_at = (!faults.is_empty()).then(|| Instant::now() + MISSING_RETRY);
                let more =
                    if faults.len() > 1 { format!(", and {} more", faults.len() - 1) } else { String::new() };
                trouble = faults
                    .into_iter()
                    .next()
                    .map(|first| format!("cannot read {:#}{more}", first.into_error()))
                    .unwrap_or_default();
            }
            if std::mem::take(&mut is_first) {
                self.tell(&trouble);
            }
            let publish = Publish::new(session).acks(self.acks.clone()).timeout(wait).send(session.channel());
            let answer = tokio::select! {
                answer = publish => answer,
                never = self.keep_hearing(session), if is_caught_up => match never {},
            };
            match answer.as_ref().map_err(|error| error.status()) {
                Err(StatusCode::BadNoSubscription) => *id = None,
                // Some servers serve a subscription that has been taken over only once the session has reconnected.
                Err(StatusCode::BadTimeout) => session.channel().close_channel().await,
                _ => {}
            }
            let answer = answer?;
            self.acks.clear();
            if answer.subscription_id != own {
                DeleteSubscriptions::new(session)
                    .subscription(answer.subscription_id)
                    .send(session.channel())
                    .await?;
                continue;
            }
            self.catch_up(
                session,
                own,
                answer.notification_message.sequence_number,
                answer.available_sequence_numbers.unwrap_or_default(),
            )
            .await?;
            self.take(own, answer.notification_message).await?;
            is_caught_up = !answer.more_notifications;
            if is_caught_up {
                self.buffer.hear(clock::now());
            }
            self.tell(&trouble);
            backoff.reset();
        }
    }

    /// Shows that the server is there whenever a timer downstream needs to know, since it may be quiet for long.
    async fn keep_hearing(&self, session: &Session) -> Infallible {
        loop {
            self.buffer.doubted.notified().await;
            let at = clock::now();
            if nodes::value_of(session, VariableId::Server_ServerStatus_State).await.is_ok() {
                self.buffer.hear(at);
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// Asks again for the notifications before `current` that the server has sent and the source has not got.
    async fn catch_up(
        &mut self,
        session: &Session,
        id: u32,
        current: u32,
        mut available: Vec<u32>,
    ) -> Result<(), Failure> {
        // Sequence numbers wrap around.
        self.taken.take_if(|taken| *taken > current);
        available.sort_unstable();
        for number in available.into_iter().filter(|number| *number < current) {
            if self.taken >= Some(number) {
                self.acks.push(SubscriptionAcknowledgement { subscription_id: id, sequence_number: number });
                continue;
            }
            match Republish::new(id, number, session).send(session.channel()).await {
                Ok(answer) => self.take(id, answer.notification_message).await?,
                Err(error) if error.status() == StatusCode::BadMessageNotAvailable => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    async fn take(&mut self, id: u32, message: NotificationMessage) -> Result<(), Failure> {
        let (number, time) = (message.sequence_number, message.publish_time.ticks());
        // A message without data only shows that the server is there.
        if message.notification_data.as_ref().is_none_or(Vec::is_empty) {
            return Ok(());
        }
        if self.taken.is_some_and(|taken| number > taken.saturating_add(1)) {
            self.buffer
                .notice
                .loss(0, "the server no longer has some notifications that did not arrive".to_owned());
        }
        let (mut texts, changes) = (vec![String::new()], message.into_notifications().unwrap_or_default().0);
        for change in changes.iter().flat_map(|some| some.monitored_items.iter().flatten()) {
            let Some(node) = self.config.nodes.get((change.client_handle as usize).wrapping_sub(1)) else {
                continue;
            };
            if change.value.status().overflow() {
                self.buffer.notice.loss(
                    0,
                    format!("the server's queue for `{}` has overflowed; raise `queue_size`", node.name),
                );
            }
            let line = changes::line(&node.name, &change.value);
            match texts.last_mut().filter(|text| text.len() + line.len() <= ARRIVAL_BYTES) {
                Some(text) => *text += &line,
                None => texts.push(line),
            }
        }
        let arrivals = texts
            .iter()
            .filter(|text| !text.is_empty())
            .map(|text| Arrival::new(text.as_bytes(), String::new()))
            .collect();
        let key = DedupKey::of_key(Some(format!("{id} {number} {time}").as_bytes()));
        self.buffer
            .offer(arrivals, key)
            .await
            .accepted()
            .await
            .map_err(|why| anyhow!("a notification is not acknowledged, since {why}"))?;
        self.taken = Some(number);
        self.acks.push(SubscriptionAcknowledgement { subscription_id: id, sequence_number: number });
        Ok(())
    }
}
