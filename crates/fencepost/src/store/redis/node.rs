//! One primary: the connections to it, and what is known of it.
//!
//! A name or a proxy can move to another server while connections to the last one stay open. What
//! is known of one server, such as that it has no replica to wait for, must never vouch for the
//! other's replies. So each move begins an epoch, and only that epoch's connections count.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Either::{Left, Right};
use futures_util::future::select;
use redis::{Cmd, Value};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::connection::{Connection, HEAD_START, LazyConnection, Task};
use super::dialer::Address;
use super::error;
use super::health::Health;
use super::info::{self, Info};
use super::replication::{FAILOVER_TIME, Replica, ReplicaReport, Replication};
use super::settings::{Deployment, Replicas, Settings};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::store::{Event, Events};

/// After this long, the next request takes an `INFO` along.
const INFO_PERIOD: Duration = Duration::from_millis(250);
/// How long one is relied on without a request: two of the monitor's turns, and a little.
const INFO_LIFE: Duration = Duration::from_millis(2500);

/// Each has a connection of its own, so that none waits behind another's WAIT or large reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Tickets,
    Other,
    Renewals,
}

/// What all the nodes of one client share.
pub(super) struct Common {
    pub settings: Settings,
    pub lease: Duration,
    pub events: Events,
    /// Notified when a request suggests that the routes are out of date.
    pub stale_routes: Notify,
}

pub(super) struct Node {
    pub address: Address,
    /// The lowest that no other primary had when it came, so that the driver's shards are reused.
    pub number: u32,
    this: Weak<Self>,
    common: Arc<Common>,
    state: Mutex<State>,
    /// By [`Role`].
    connections: [LazyConnection; 3],
    /// Held while a renewal is unanswered.
    renewing: tokio::sync::Mutex<()>,
    /// Held while the checks that are due are made.
    pub checking: tokio::sync::Mutex<()>,
}

pub(super) struct State {
    pub health: Health,
    pub replication: Replication,
    /// Until when this client may have a ticket here, and the task that watches for so long.
    pub watch: Option<(Instant, Task)>,
    /// When it was last seen to lose its replicas.
    pub lost_replicas_at: Option<Instant>,
    epoch: u64,
    /// Of the epoch's server, if it says.
    run_id: Option<String>,
    had_replica: bool,
    is_info_due: bool,
    /// Requests that have been sent with an [`InfoRequest`], and are not yet answered.
    infos_in_flight: usize,
}

/// An `INFO` that follows other commands in their round trip, and so speaks for them.
pub(super) struct InfoRequest<'a> {
    node: &'a Node,
    is_full: bool,
}

impl Node {
    pub(super) fn new(address: Address, number: u32, common: Arc<Common>) -> Arc<Self> {
        let settings = &common.settings;
        let report = match settings.deployment {
            Deployment::Single => ReplicaReport::Unwatched,
            _ => ReplicaReport::Unknown,
        };
        let lease = (!settings.ignore_data_loss).then_some(common.lease);
        let state = State {
            health: Health::new(lease, matches!(settings.deployment, Deployment::Cluster)),
            replication: Replication::new(report),
            watch: None,
            lost_replicas_at: None,
            epoch: 0,
            run_id: None,
            had_replica: false,
            is_info_due: false,
            infos_in_flight: 0,
        };
        let (connections, renewing, checking) = Default::default();
        Arc::new_cyclic(|this| {
            let (this, state) = (this.clone(), Mutex::new(state));
            Self { address, number, this, common, state, connections, renewing, checking }
        })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// How many replicas must acknowledge a write.
    pub(super) fn acks(&self) -> u16 {
        match self.common.settings.replicas {
            Replicas::Exactly(count) => count,
            Replicas::Auto => self.state().replication.acks(),
        }
    }

    /// The role's connection, if it can be used at once.
    pub(super) fn ready(&self, role: Role) -> Option<Arc<Connection>> {
        self.connections[role as usize].ready(self.epoch())
    }

    pub(super) fn epoch(&self) -> u64 {
        self.state().epoch
    }

    /// Fails if the address has moved since the connection was opened, so that its replies are void.
    pub(super) fn check_epoch(&self, connection: &Connection) -> Result<()> {
        if connection.epoch == self.epoch() {
            return Ok(());
        }
        Err(Error::unreachable(format_args!("{} now leads to another server", self.address)))
    }

    /// Whether the address may come to lead to another server. Sentinels and clusters name each one.
    pub(super) fn may_move(&self) -> bool {
        matches!(self.common.settings.deployment, Deployment::Single)
    }

    /// Takes the reply to the `INFO` of a new connection, and gives that its epoch. Until then it
    /// must have the one from before it was dialled. `role` is `None` for a subscriber.
    pub(super) fn greeted(
        &self,
        connection: &mut Connection,
        reply: Value,
        role: Option<Role>,
    ) -> Result<()> {
        let text = error::if_allowed::<String>(reply.clone())?;
        let run_id = text.as_deref().and_then(|text| info::field(text, "run_id"));
        let has_moved = self.may_move() && {
            let state = self.state();
            match run_id {
                Some(new) => state.run_id.as_ref().is_some_and(|old| old != new),
                // Nothing tells the servers apart, so any reconnection may have reached a replica.
                None => role == Some(Role::Tickets) && state.knows_of_replicas(),
            }
        };
        if has_moved || matches!(role, Some(Role::Tickets | Role::Other)) {
            self.take_info_reply(reply, role == Some(Role::Tickets))?;
        }
        let mut state = self.state();
        state.epoch += u64::from(has_moved);
        if has_moved || run_id.is_some() {
            state.run_id = run_id.map(str::to_owned);
            connection.epoch = state.epoch;
        }
        Ok(())
    }

    /// Has the role's next call use a new connection.
    pub(super) fn retire(&self, role: Role) {
        self.ready(role).inspect(|connection| connection.retire());
    }

    pub(super) fn retire_all(&self) {
        [Role::Tickets, Role::Other, Role::Renewals].into_iter().for_each(|role| self.retire(role));
    }

    /// Fails if it has lately been found unfit to grant.
    pub(super) fn check_before_asking(&self) -> Result<()> {
        let (state, now) = (self.state(), Instant::now());
        if state.health.is_fresh(INFO_LIFE, now) {
            state.health.check(&self.address, now)?;
        }
        Ok(())
    }

    /// Whether a message that announces a grant of this node's needs no poll to confirm it.
    pub(super) fn is_believed(&self) -> bool {
        let is_plain = self.acks() == 0 && self.ready(Role::Tickets).is_some();
        let (state, now) = (self.state(), Instant::now());
        let health = &state.health;
        is_plain
            && health.is_fresh(INFO_LIFE, now)
            && health.is_settled()
            && health.check(&self.address, now).is_ok()
            // The message may have overtaken the news of an eviction.
            && !(health.may_evict() && state.infos_in_flight > 0)
    }

    /// The `INFO` that the next request should take along, if any.
    pub(super) fn info_request(&self, asks_for_grant: bool) -> Option<InfoRequest<'_>> {
        let mut state = self.state();
        let health = &state.health;
        let is_full = state.is_info_due || !health.is_fresh(INFO_PERIOD, Instant::now());
        health.info.as_ref().filter(|_| is_full || asks_for_grant && health.may_evict())?;
        state.infos_in_flight += 1;
        Some(InfoRequest { node: self, is_full })
    }

    /// Has the next request take an `INFO` along.
    pub(super) fn request_info(&self) {
        self.state().is_info_due = true;
    }

    /// Takes the reply to a full `INFO`.
    pub(super) fn take_info_reply(&self, reply: Value, reconnected: bool) -> Result<()> {
        let text = error::if_allowed::<String>(reply)?;
        // Until then it says that it has no AOF.
        if text.as_ref().is_some_and(|text| info::field(text, "loading") == Some("1")) {
            let address = &self.address;
            return Err(
                Error::unreachable(format_args!("{address} is loading its data")).answered()
            );
        }
        let info = text.map(|text| Info::parse(&text));
        self.state().is_info_due = false;
        if let Some((info, best)) = info.as_ref().and_then(|info| Some((info, info.replica?))) {
            let is_suspect = self.may_have_been_replaced(info);
            self.saw_replica(if is_suspect { Replica::Silent(Duration::ZERO) } else { best });
        }
        let current = info.as_ref().and_then(|info| info.current_replicas);
        self.state().replication.ack_count.seen_by_primary(current, Instant::now());
        self.take_info(info, reconnected);
        Ok(())
    }

    /// A stale name can lead back to a primary whose replica took over while it was down.
    fn may_have_been_replaced(&self, info: &Info) -> bool {
        let mut state = self.state();
        if !info.is_back_alone {
            // One that has served alone for so long counts as a single server from now on.
            state.lost_replicas_at.take_if(|at| at.elapsed() > FAILOVER_TIME);
        }
        self.may_move() && info.is_back_alone && state.knows_of_replicas()
    }

    pub(super) fn saw_replica(&self, best: Replica) {
        let (mut state, now) = (self.state(), Instant::now());
        let has_replica = best != Replica::Absent;
        if std::mem::replace(&mut state.had_replica, has_replica) != has_replica {
            state.lost_replicas_at = (!has_replica).then_some(now);
        }
        state.replication.seen_by_primary(Some(best), now);
    }

    pub(super) fn take_info(&self, info: Option<Info>, reconnected: bool) {
        if self.state().health.update(info, reconnected, Instant::now()) {
            self.common.events.send(Event::Reconnected);
        }
    }

    pub(super) async fn connection(&self, role: Role) -> Result<Arc<Connection>> {
        let open = |replaces| {
            // Whatever ended the last one may have been a failover.
            if replaces {
                self.common.stale_routes.notify_one();
            }
            // Boxed, to keep the future of every request small.
            Box::pin(self.open(role))
        };
        let opened = self.connections[role as usize].get(|| self.epoch(), open).await;
        opened.inspect_err(|_| self.common.stale_routes.notify_one())
    }

    /// A server that is out of connections, or refuses a new login, still serves those that it has.
    /// So another role's stands in, and comes with the reason.
    pub(super) async fn connection_or_spare(
        &self,
        role: Role,
    ) -> Result<(Arc<Connection>, Option<Error>)> {
        self.connection(role).await.map(|own| (own, None)).or_else(|error| {
            match self.connections.iter().find_map(|other| other.ready(self.epoch())) {
                Some(spare) => Ok((spare, Some(error))),
                None => Err(error),
            }
        })
    }

    /// Sends renewals on their own connection, and also on that for tickets if theirs is slow to
    /// open. Either may have gone silent, so neither is waited for alone.
    pub(super) async fn renew<T, F>(&self, send: impl Fn(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let turn = timeout(HEAD_START, self.renewing.lock()).await;
        if turn.is_err() {
            // The overdue call keeps its connection, in case that is only slow.
            self.retire(Role::Renewals);
        }
        let mut own = pin!(self.connection_or_spare(Role::Renewals));
        if let Ok(own) = timeout(HEAD_START, &mut own).await {
            return send(own?.0).await;
        }
        let spare = pin!(async { send(self.connection(Role::Tickets).await?).await });
        // On a server that is only slow, the spare's answer is just behind the new connection.
        let own = pin!(own.then(|own| sleep(2 * HEAD_START).map(|()| own)));
        match select(spare, own).await {
            Left((Ok(renewed), _)) => Ok(renewed),
            Left((Err(_), own)) => send(own.await?.0).await,
            Right((Err(_), spare)) => spare.await,
            // Dropping that call would retire the new connection, so it is seen through.
            Right((Ok((own, _)), spare)) => match select(pin!(send(own)), spare).await {
                Left((outcome, _)) => outcome,
                Right((spared, own)) => own.await.or(spared),
            },
        }
    }

    /// It fails if the server is no primary: a sentinel can be out of date, and a replica can be
    /// writable. Sentinel closes a server's connections when it demotes it, so one check is enough.
    fn open(&self, role: Role) -> impl Future<Output = Result<Connection>> + use<> {
        let (this, common, epoch) = (self.this.clone(), self.common.clone(), self.epoch());
        let address = self.address.clone();
        let mut greeting = redis::pipe();
        greeting.cmd(if role == Role::Renewals && !self.may_move() { "PING" } else { "INFO" });
        if let Deployment::Sentinel { .. } = common.settings.deployment {
            greeting.cmd("ROLE");
        }
        async move {
            let (mut connection, replies) =
                common.settings.dialer.dial(&address, &greeting).await?;
            let replaced =
                || Error::unreachable(format_args!("{address} is no longer the primary"));
            let (node, mut replies) = (this.upgrade().ok_or_else(replaced)?, replies.into_iter());
            let info = replies.next().ok_or_else(error::unexpected)?;
            if let Some(Value::Array(role)) = replies.next()
                && !matches!(role.first(), Some(Value::BulkString(role)) if role == b"master")
            {
                // Or they would stand in for this one.
                node.retire_all();
                return Err(replaced());
            }
            connection.epoch = epoch;
            node.greeted(&mut connection, info, Some(role))?;
            Ok(connection)
        }
    }
}

impl State {
    fn knows_of_replicas(&self) -> bool {
        self.had_replica || self.lost_replicas_at.is_some()
    }
}

impl InfoRequest<'_> {
    pub(super) fn command(&self) -> Cmd {
        redis::cmd("INFO").arg((!self.is_full).then_some("stats")).take()
    }

    pub(super) fn answered(&self, reply: Value) -> Result<()> {
        if self.is_full {
            return self.node.take_info_reply(reply, false);
        }
        let text = error::if_allowed::<String>(reply)?;
        let evicted = text.and_then(|text| info::number(&text, "evicted_keys"));
        let known = self.node.state().health.info.clone();
        if let Some((evicted, known)) = evicted.zip(known).filter(|(new, old)| *new != old.evicted)
        {
            self.node.take_info(Some(Info { evicted, ..known }), false);
        }
        Ok(())
    }
}

impl Drop for InfoRequest<'_> {
    fn drop(&mut self) {
        self.node.state().infos_in_flight -= 1;
    }
}
