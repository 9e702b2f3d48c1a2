//! Takes the lead when nobody has it, keeps it while the store can be reached, and else follows whoever does.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use tokio::task::block_in_place;
use weir_mesh::{Role, Shutdown, Usage};
use weir_model::files::Document;
use weir_proto::v1 as pb;

use super::{Seat, Seats, Setting, Term, forward::Leader};
use crate::{
    Args,
    store::postgres::{Holder, LEASE, Lease, Server},
};

const LOOK_INTERVAL: Duration = Duration::from_millis(400);
/// A standby reads the tokens and the revoked keys at every so many looks.
const LOOKS_PER_ACCESS: u64 = 5;

pub struct Analyzer<'a> {
    pub args: &'a Args,
    pub fleet: Option<&'a (Document, pb::Fleet)>,
    pub setting: &'a Arc<Setting>,
    pub seats: &'a Seats,
}

/// Renews the lease on a thread of its own until `lost` is cancelled, and cancels that if it cannot. It then gives the
/// lease up, and returns the store's error if that was the cause.
fn keep_lease(lease: Lease, term: i64, lost: &Shutdown) -> Option<anyhow::Error> {
    let (mut renewed, mut failure) = (Instant::now(), None);
    while !lost.is_cancelled() {
        let asked = Instant::now();
        match lease.renew(term) {
            Ok(true) => renewed = asked,
            Ok(false) => lost.cancel(),
            Err(error) if renewed.elapsed() >= LEASE => {
                failure = Some(error);
                lost.cancel();
            }
            Err(_) => {}
        }
        let _ =
            tokio::runtime::Handle::current().block_on(tokio::time::timeout(LOOK_INTERVAL, lost.cancelled()));
    }
    let _ = lease.release(term);
    failure
}

impl Analyzer<'_> {
    /// Does what can fail before the analyzer says that it listens. With SQLite, it returns the only term.
    pub fn prepare(&self) -> anyhow::Result<Option<Arc<Term>>> {
        let Some(server) = &self.setting.server else {
            let term = Term::begin(self, None, Shutdown::new())?;
            self.seats.send_replace(Seat { term: Some(term.clone()), ..Seat::default() });
            return Ok(Some(term));
        };
        // A server that is only away may yet come.
        let lasting = Lease::prepare(server).err().filter(Server::is_misconfigured);
        lasting.map_or(Ok(None), Err).context("cannot use --store")
    }

    /// Returns when the analyzer is to stop.
    pub async fn run(&self, only_term: Option<Arc<Term>>) -> anyhow::Result<()> {
        if let Some(term) = only_term {
            term.run(self).await;
        }
        let (Some(server), shutdown) = (&self.setting.server, &self.setting.shutdown) else { return Ok(()) };
        let mut lease = Lease::new(server);
        for look in (0..).take_while(|_| !shutdown.is_cancelled()) {
            let outcome = match block_in_place(|| self.look(server, &lease, look)) {
                Ok(Some(holder)) => {
                    self.lead(std::mem::replace(&mut lease, Lease::new(server)), holder).await
                }
                outcome => outcome.map(drop),
            };
            match outcome {
                Err(error) if error.is::<Usage>() => return Err(error),
                Err(error) => self.note_trouble(&error),
                Ok(()) => {}
            }
            shutdown.run_until_cancelled(tokio::time::sleep(LOOK_INTERVAL)).await;
        }
        Ok(())
    }

    fn note_trouble(&self, error: &anyhow::Error) {
        let trouble = format!("no analyzer leads, since the store cannot be used: {error:#}");
        self.seats.send_modify(|seat| {
            seat.term.iter().for_each(|term| term.api.trouble.lock().clone_from(&trouble));
            if seat.trouble.replace(trouble.clone()).is_none() {
                tracing::warn!("{trouble}");
            }
        });
    }

    /// Finds out who leads, and returns the lease if this analyzer has won it.
    fn look(&self, server: &Arc<Server>, lease: &Lease, number: u64) -> anyhow::Result<Option<Holder>> {
        let (known, Setting { address, dialer, services, .. }) =
            (self.seats.borrow().clone(), &**self.setting);
        let Ok(Some(holder)) = lease.holder() else {
            Lease::prepare(server)?;
            let won = lease.take(address)?;
            self.seats.send_replace(Seat { access: known.access(), ..Seat::default() });
            return Ok(won);
        };
        let is_known = known.leader.as_ref().is_some_and(|leader| leader.holder == holder);
        if is_known && known.trouble.is_none() && !number.is_multiple_of(LOOKS_PER_ACCESS) {
            return Ok(None);
        }
        let access = Arc::new(lease.access()?);
        services.tls.iter().for_each(|own| own.revoke(access.revoked_keys()));
        let leader = match known.leader.filter(|_| is_known) {
            // This lease is of this analyzer's last run, or of a term that it has lost, and will soon end.
            None if holder.address == *address => None,
            None => {
                tracing::info!("the analyzer at {} leads", holder.address);
                let channel = dialer.channel_to(Role::Analyzer, &holder.address);
                Some(Leader { channel: channel.map_err(|error| anyhow::anyhow!("{error}"))?, holder })
            }
            known => known,
        };
        self.seats.send_replace(Seat { leader, access, ..Seat::default() });
        Ok(None)
    }

    async fn lead(&self, lease: Lease, holder: Holder) -> anyhow::Result<()> {
        let (lost, number) = (Shutdown::new(), holder.term);
        let kept = lost.clone();
        let keeper = tokio::task::spawn_blocking(move || keep_lease(lease, number, &kept));
        let term = block_in_place(|| Term::begin(self, Some(holder), lost.clone()));
        if let Ok(term) = &term {
            tracing::info!("this analyzer leads, in term {number}");
            self.seats.send_replace(Seat { term: Some(term.clone()), ..Seat::default() });
            term.run(self).await;
            tracing::info!("this analyzer leads no more");
        }
        lost.cancel();
        keeper.await?.map_or(term.map(drop), Err)
    }
}
