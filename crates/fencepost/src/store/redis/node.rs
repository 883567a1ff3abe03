//! One primary: the connections to it, and what is known of it.
//!
//! A name or a proxy can move to another server while connections to the last one stay open. What
//! is known of one server, such as that it has no replica to wait for, must never vouch for the
//! other's replies. So each move begins an epoch, and only that epoch's connections count.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use redis::{Cmd, Value};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::connection::{Connection, Task};
use super::error;
use super::health::Condition;
use super::info::{self, Info};
use super::replication::{Replica, Replication, Verdict};
use super::settings::{Address, Deployment, Replicas, Settings};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::store::opener::Opener;
use crate::store::{Event, Events};

/// After this long, the next request takes an `INFO` along.
const LOOK_PERIOD: Duration = Duration::from_millis(250);
/// How long a look is relied on without a request: two of the watcher's turns, and a little.
const LOOK_LIFE: Duration = Duration::from_millis(2500);

/// Each has a connection of its own, so that none waits behind another's WAIT or large reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Duty {
    Work,
    Renew,
    Other,
}

/// What all the nodes of one client share.
pub(super) struct Common {
    pub settings: Settings,
    pub lease: Duration,
    pub events: Events,
    /// Notified when a request suggests that the routes are out of date.
    pub doubt: Notify,
}

pub(super) struct Node {
    pub address: Address,
    common: Arc<Common>,
    state: Mutex<State>,
    /// By [`Duty`].
    lines: [Line; 3],
    /// Opens the line for renewals.
    pub opener: Opener,
    /// Held while the checks that are due are made.
    pub vetting: tokio::sync::Mutex<()>,
}

pub(super) struct State {
    pub condition: Condition,
    pub replication: Replication,
    /// Until when this client may have a ticket here, and the task that watches for so long.
    pub watch: Option<(Instant, Task)>,
    /// When it was last seen to lose its replicas.
    pub lost_replicas_at: Option<Instant>,
    epoch: u64,
    /// Of the epoch's server, if it says.
    run_id: Option<String>,
    had_replica: bool,
    is_look_due: bool,
    /// Requests that have been sent with a [`Look`], and are not yet answered.
    looks_under_way: usize,
}

/// Opened when first needed. The lock is fair, so calls are sent in the order in which they came.
type Line = tokio::sync::Mutex<Option<Arc<Connection>>>;

/// An `INFO` that follows other commands in their round trip, and so speaks for them.
pub(super) struct Look<'a> {
    node: &'a Node,
    is_full: bool,
}

impl Node {
    pub(super) fn new(address: Address, common: Arc<Common>) -> Self {
        let settings = &common.settings;
        let verdict = match settings.deployment {
            Deployment::Single => Verdict::Unwatched,
            _ => Verdict::Unknown,
        };
        let lease = (!settings.ignore_data_loss).then_some(common.lease);
        let state = State {
            condition: Condition::new(lease, matches!(settings.deployment, Deployment::Cluster)),
            replication: Replication::new(verdict),
            watch: None,
            lost_replicas_at: None,
            epoch: 0,
            run_id: None,
            had_replica: false,
            is_look_due: false,
            looks_under_way: 0,
        };
        let (lines, opener, vetting) = Default::default();
        Self { address, common, state: Mutex::new(state), lines, opener, vetting }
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

    /// The line's connection, if it can be used at once.
    pub(super) fn ready(&self, duty: Duty) -> Option<Arc<Connection>> {
        self.lines[duty as usize].try_lock().ok()?.clone().filter(|it| self.may_use(it))
    }

    pub(super) fn epoch(&self) -> u64 {
        self.state().epoch
    }

    fn may_use(&self, connection: &Connection) -> bool {
        connection.is_usable() && connection.epoch == self.epoch()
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
    /// must have the one from before it was dialled. `duty` is `None` for a subscriber.
    pub(super) fn greeted(
        &self,
        connection: &mut Connection,
        reply: Value,
        duty: Option<Duty>,
    ) -> Result<()> {
        let text = error::if_allowed::<String>(reply.clone())?;
        let run_id = text.as_deref().and_then(|text| info::field(text, "run_id"));
        let has_moved = self.may_move() && {
            let state = self.state();
            match run_id {
                Some(new) => state.run_id.as_ref().is_some_and(|old| old != new),
                // Nothing tells the servers apart, so any reconnection may have reached a replica.
                None => {
                    duty == Some(Duty::Work)
                        && (state.had_replica || state.lost_replicas_at.is_some())
                }
            }
        };
        if has_moved || matches!(duty, Some(Duty::Work | Duty::Other)) {
            self.looked(reply, duty == Some(Duty::Work))?;
        }
        let mut state = self.state();
        state.epoch += u64::from(has_moved);
        if has_moved || run_id.is_some() {
            state.run_id = run_id.map(str::to_owned);
            connection.epoch = state.epoch;
        }
        Ok(())
    }

    /// Has the line's next call use a new connection.
    pub(super) fn retire(&self, duty: Duty) {
        self.ready(duty).inspect(|connection| connection.retire());
    }

    /// Fails if it has lately been found unfit to grant.
    pub(super) fn check_before_asking(&self) -> Result<()> {
        let (state, now) = (self.state(), Instant::now());
        if state.condition.is_fresh(LOOK_LIFE, now) {
            state.condition.check(&self.address, now)?;
        }
        Ok(())
    }

    /// Whether a message that announces a grant of this node's needs no poll to confirm it.
    pub(super) fn is_believed(&self) -> bool {
        let is_plain = self.acks() == 0 && self.ready(Duty::Work).is_some();
        let (state, now) = (self.state(), Instant::now());
        let condition = &state.condition;
        is_plain
            && condition.is_fresh(LOOK_LIFE, now)
            && condition.is_settled()
            && condition.check(&self.address, now).is_ok()
            // The message may have overtaken the news of an eviction.
            && !(condition.may_evict() && state.looks_under_way > 0)
    }

    /// The look that the next request should take along, if any.
    pub(super) fn look_for(&self, asks_for_grant: bool) -> Option<Look<'_>> {
        let mut state = self.state();
        let condition = &state.condition;
        let is_full = state.is_look_due || !condition.is_fresh(LOOK_PERIOD, Instant::now());
        condition.info.as_ref().filter(|_| is_full || asks_for_grant && condition.may_evict())?;
        state.looks_under_way += 1;
        Some(Look { node: self, is_full })
    }

    /// Has the next request take a look along.
    pub(super) fn doubt(&self) {
        self.state().is_look_due = true;
    }

    /// Takes the reply to a full `INFO`.
    pub(super) fn looked(&self, reply: Value, reconnected: bool) -> Result<()> {
        let text = error::if_allowed::<String>(reply)?;
        // Until then it says that it has no AOF.
        if text.as_ref().is_some_and(|text| info::field(text, "loading") == Some("1")) {
            return Err(Error::unreachable(format_args!("{} is loading its data", self.address)));
        }
        let info = text.map(|text| Info::parse(&text));
        self.state().is_look_due = false;
        if let Some(best) = info.as_ref().and_then(|info| info.replica) {
            self.saw_replica(best);
        }
        let current = info.as_ref().and_then(|info| info.current_replicas);
        self.state().replication.tally.seen_by_primary(current, Instant::now());
        self.take(info, reconnected);
        Ok(())
    }

    pub(super) fn saw_replica(&self, best: Replica) {
        let (mut state, now) = (self.state(), Instant::now());
        let has_replica = best != Replica::Absent;
        if std::mem::replace(&mut state.had_replica, has_replica) != has_replica {
            state.lost_replicas_at = (!has_replica).then_some(now);
        }
        state.replication.seen_by_primary(Some(best), now);
    }

    pub(super) fn take(&self, info: Option<Info>, reconnected: bool) {
        if self.state().condition.look(info, reconnected, Instant::now()) {
            self.common.events.send(Event::Reconnected);
        }
    }

    pub(super) async fn connection(&self, duty: Duty) -> Result<Arc<Connection>> {
        let mut line = self.lines[duty as usize].lock().await;
        if let Some(connection) = line.as_ref().filter(|connection| self.may_use(connection)) {
            return Ok(connection.clone());
        }
        let doubt = &self.common.doubt;
        // Whatever ended the last one may have been a failover.
        if line.take().is_some() {
            doubt.notify_one();
        }
        // Boxed, to keep the future of every request small.
        let opened = Box::pin(self.open(duty)).await;
        if let Some(connection) = opened.inspect_err(|_| doubt.notify_one())? {
            return Ok(line.insert(Arc::new(connection)).clone());
        }
        doubt.notify_one();
        // Renewals would fall back on this one.
        self.retire(Duty::Work);
        Err(Error::unreachable(format_args!("{} is no longer the primary", self.address)))
    }

    /// `None` if it is no primary: a sentinel can be out of date, and a replica can be writable.
    /// Sentinel closes a server's connections when it demotes it, so one check for each is enough.
    async fn open(&self, duty: Duty) -> Result<Option<Connection>> {
        let settings = &self.common.settings;
        let epoch = self.epoch();
        let mut connection = settings.dialer.dial(&self.address).await?;
        connection.epoch = epoch;
        // The kernel accepts a connection also for a server that is full or will not serve it.
        let greeting = if duty == Duty::Renew && !self.may_move() { "PING" } else { "INFO" };
        let reply = connection.ask(&redis::cmd(greeting)).await?;
        if matches!(settings.deployment, Deployment::Sentinel { .. })
            && let Value::Array(role) = connection.ask(&redis::cmd("ROLE")).await?
            && !matches!(role.first(), Some(Value::BulkString(role)) if role == b"master")
        {
            return Ok(None);
        }
        self.greeted(&mut connection, reply, Some(duty))?;
        Ok(Some(connection))
    }
}

impl Look<'_> {
    pub(super) fn command(&self) -> Cmd {
        redis::cmd("INFO").arg((!self.is_full).then_some("stats")).take()
    }

    pub(super) fn answered(&self, reply: Value) -> Result<()> {
        if self.is_full {
            return self.node.looked(reply, false);
        }
        let text = error::if_allowed::<String>(reply)?;
        let evicted = text.and_then(|text| info::number(&text, "evicted_keys"));
        let known = self.node.state().condition.info.clone();
        if let Some((evicted, known)) = evicted.zip(known).filter(|(new, old)| *new != old.evicted)
        {
            self.node.take(Some(Info { evicted, ..known }), false);
        }
        Ok(())
    }
}

impl Drop for Look<'_> {
    fn drop(&mut self) {
        self.node.state().looks_under_way -= 1;
    }
}
