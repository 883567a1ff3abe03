//! Hears of grants on the client's own channel, and of foreign releases on Redisson's.
//!
//! Nothing depends on it but speed: while it hears nothing, waiters poll.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use redis::{PushInfo, PushKind, Value};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::connection::Connection;
use super::dialer::Address;
use super::topology::Topology;
use super::{error, keys};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::base::ticket::{Ticket, TicketId};
use crate::base::timeout::{PATIENCE, within};
use crate::store::Event;

/// How often the subscriptions are compared with the routes, and a failed one is tried again.
const PERIOD: Duration = Duration::from_millis(500);
/// How often a connection has to prove that it is not silently dead.
const PING_PERIOD: Duration = Duration::from_secs(5);
/// How long to leave a server alone that has refused to subscribe us.
const REFUSAL_PAUSE: Duration = Duration::from_secs(10);
/// How long a new client waits for its subscription before it starts without.
const START_TIME: Duration = Duration::from_secs(1);

pub(super) struct Listener {
    topology: Arc<Topology>,
    client: u64,
    has_tried: watch::Sender<bool>,
    own_channel: String,
    hears: AtomicBool,
    /// By Redisson's channel: the waiters that only a foreign holder keeps out.
    watchers: Mutex<HashMap<String, Vec<Weak<Ticket>>>>,
    changed: Notify,
}

/// The subscriptions on one server.
struct Subscriber {
    connection: Connection,
    channels: HashSet<String>,
    ping_at: Instant,
}

impl Listener {
    pub(super) fn new(topology: Arc<Topology>, client: u64) -> Self {
        let (has_tried, hears, watchers, changed) = Default::default();
        let own_channel = keys::client_channel(client);
        Self { topology, client, has_tried, own_channel, hears, watchers, changed }
    }

    /// Spares a new client's first waiters their polls.
    pub(super) async fn first_attempt(&self) {
        if timeout(START_TIME, self.has_tried.subscribe().wait_for(|it| *it)).await.is_err() {
            self.has_tried.send_replace(true);
        }
    }

    /// Whether grants are being announced to this client.
    pub(super) fn hears(&self) -> bool {
        self.hears.load(Ordering::Relaxed)
    }

    /// Has the ticket checked whenever Redisson releases its name, for as long as it exists.
    pub(super) fn watch(&self, ticket: &Arc<Ticket>) {
        let mut watchers = lock(&self.watchers);
        let ticket_ref = Arc::downgrade(ticket);
        for channel in keys::redisson_channels(&ticket.name) {
            let tickets = watchers.entry(channel).or_insert_with(|| {
                self.changed.notify_one();
                Vec::new()
            });
            if !tickets.iter().any(|watcher| watcher.ptr_eq(&ticket_ref)) {
                tickets.push(ticket_ref.clone());
                // A release may have come between the ticket's reply and now.
                self.send(Event::Check(ticket.id));
            }
        }
    }

    pub(super) async fn listen(self: Arc<Self>) {
        while self.topology.discovered().await.is_err() {
            sleep(PERIOD).await;
        }
        let mut subscribers = HashMap::<Address, Subscriber>::new();
        let mut home: Option<Address> = None;
        // A cluster passes our messages to every node, so any will do. Clients spread over them.
        let mut choice = self.client as usize;
        loop {
            let nodes = self.topology.nodes();
            if !nodes.iter().any(|node| Some(&node.address) == home.as_ref()) {
                choice = choice.wrapping_add(1);
                home = nodes.get(choice % nodes.len().max(1)).map(|node| node.address.clone());
            }
            drop(nodes);
            let wanted = self.wanted(home.as_ref());
            subscribers.retain(|address, Subscriber { connection, .. }| {
                wanted.contains_key(address)
                    && connection.is_usable()
                    && self.is_current(connection.epoch)
            });
            let at_home = home.as_ref().and_then(|home| subscribers.get(home));
            if !at_home.is_some_and(|it| it.channels.contains(&self.own_channel)) {
                self.set_hearing(false);
            }
            let mut pause = None;
            for (address, channels) in wanted {
                let outcome = self.sync(&address, subscribers.remove(&address), channels).await;
                if home.as_ref() == Some(&address) {
                    self.set_hearing(outcome.is_ok());
                    home.take_if(|_| outcome.is_err());
                }
                match outcome {
                    Ok(subscriber) => drop(subscribers.insert(address, subscriber)),
                    Err(error) => {
                        tracing::debug!(%error, %address, "not subscribed, so waiters poll");
                        pause = Some(if error.is_outage() { PERIOD } else { REFUSAL_PAUSE });
                    }
                }
            }
            self.has_tried.send_replace(true);
            match pause {
                Some(pause) => sleep(pause).await,
                None => drop(timeout(PERIOD, self.changed.notified()).await),
            }
        }
    }

    fn send(&self, event: Event) {
        self.topology.common.events.send(event);
    }

    /// Waiters choose how often to poll by it, so they have to hear of a change.
    fn set_hearing(&self, hears: bool) {
        if self.hears.swap(hears, Ordering::Relaxed) != hears {
            self.send(Event::Missed);
        }
    }

    /// Whether a connection of this epoch leads to the same server as the client's others.
    fn is_current(&self, epoch: u64) -> bool {
        self.topology.nodes().iter().all(|node| node.epoch() == epoch)
    }

    /// The channels to listen to on each server. A sharded one is heard only on its slot's.
    fn wanted(&self, home: Option<&Address>) -> HashMap<Address, HashSet<String>> {
        let mut wanted = HashMap::<_, HashSet<_>>::new();
        if let Some(home) = home {
            wanted.entry(home.clone()).or_default().insert(self.own_channel.clone());
        }
        lock(&self.watchers).retain(|channel, tickets| {
            tickets.retain(|ticket| ticket.strong_count() > 0);
            if !tickets.is_empty()
                && let Ok(node) = self.topology.node_for(self.topology.slot(channel))
            {
                wanted.entry(node.address.clone()).or_default().insert(channel.clone());
            }
            !tickets.is_empty()
        });
        wanted
    }

    /// Makes a server's subscriptions those that are wanted.
    async fn sync(
        self: &Arc<Self>,
        address: &Address,
        subscriber: Option<Subscriber>,
        wanted: HashSet<String>,
    ) -> Result<Subscriber> {
        let mut subscriber = match subscriber {
            Some(subscriber) => subscriber,
            None => within(2 * PATIENCE, self.open(address)).await?,
        };
        for channel in subscriber.channels.difference(&wanted) {
            within(PATIENCE, self.unsubscribe(&subscriber.connection, channel)).await?;
        }
        for channel in wanted.difference(&subscriber.channels) {
            within(PATIENCE, self.subscribe(&subscriber.connection, channel)).await?;
        }
        subscriber.channels = wanted;
        if subscriber.ping_at <= Instant::now() {
            // Any answer will do, even a refusal.
            within(PATIENCE, subscriber.connection.ask(&redis::cmd("PING"))).await?;
            subscriber.ping_at = Instant::now() + PING_PERIOD;
        }
        Ok(subscriber)
    }

    async fn open(self: &Arc<Self>, address: &Address) -> Result<Subscriber> {
        let epoch = Arc::new(OnceLock::new());
        let (this, its_epoch) = (self.clone(), epoch.clone());
        let receiver = move |push| {
            this.receive(&push, its_epoch.get().copied());
            Ok::<(), ()>(())
        };
        let movable = self.topology.nodes().into_iter().find(|node| node.may_move());
        let before = movable.as_ref().map_or(0, |node| node.epoch());
        let mut greeting = redis::pipe();
        if movable.is_some() {
            greeting.cmd("INFO");
        }
        let dialer = &self.topology.settings().dialer;
        let (mut connection, mut info) =
            dialer.dial_subscriber(address, &greeting, receiver).await?;
        connection.epoch = before;
        if let Some((node, info)) = movable.zip(info.pop()) {
            node.greeted(&mut connection, info, None)?;
        }
        epoch.get_or_init(|| connection.epoch);
        Ok(Subscriber {
            connection,
            channels: HashSet::new(),
            ping_at: Instant::now() + PING_PERIOD,
        })
    }

    async fn subscribe(&self, connection: &Connection, channel: &str) -> Result<()> {
        let mut commands = redis::pipe();
        commands.cmd("SUBSCRIBE").arg(channel);
        if channel == self.own_channel {
            // If this user may not publish, then most likely its peers may not either.
            commands.cmd("PUBLISH").arg(channel).arg("");
            for reply in connection.exchange(&commands, 2).await? {
                error::parse::<Value>(reply)?;
            }
            return Ok(());
        }
        // Redisson uses either kind on a cluster. A refusal leaves the waiter to poll.
        if self.topology.is_cluster() {
            commands.cmd("SSUBSCRIBE").arg(channel);
        }
        connection.exchange(&commands, commands.len()).await?;
        self.check_watchers(channel.as_bytes());
        Ok(())
    }

    async fn unsubscribe(&self, connection: &Connection, channel: &str) -> Result<()> {
        let mut commands = redis::pipe();
        commands.cmd("UNSUBSCRIBE").arg(channel);
        connection.exchange(&commands, 1).await?;
        if !self.topology.is_cluster() || channel == self.own_channel {
            return Ok(());
        }
        // The client library drops SUNSUBSCRIBE's confirmation, so PING's reply stands in for it.
        // After any other reply, the connection is out of step.
        match &*connection
            .exchange(redis::pipe().cmd("SUNSUBSCRIBE").arg(channel).cmd("PING"), 1)
            .await?
        {
            [Value::SimpleString(_)] => Ok(()),
            _ => Err(Error::unreachable("a sharded channel could not be left")),
        }
    }

    fn receive(&self, push: &PushInfo, epoch: Option<u64>) {
        let is_believed =
            || epoch.is_some_and(|it| self.is_current(it)) && self.topology.believes_messages();
        match (&push.kind, push.data.as_slice()) {
            (PushKind::Disconnection, _) => self.changed.notify_one(),
            (
                PushKind::Message | PushKind::SMessage,
                [Value::BulkString(channel), Value::BulkString(message)],
            ) => {
                if channel != self.own_channel.as_bytes() {
                    self.check_watchers(channel);
                } else if let Some(event) = parse_event(message) {
                    self.send(match event {
                        // A poll waits for the replicas, and is checked against the server's state.
                        Event::Granted(id, _) if !is_believed() => Event::Check(id),
                        event => event,
                    });
                }
            }
            _ => {}
        }
    }

    fn check_watchers(&self, channel: &[u8]) {
        let watchers = lock(&self.watchers);
        let tickets = str::from_utf8(channel).ok().and_then(|channel| watchers.get(channel));
        for ticket in tickets.into_iter().flatten().filter_map(Weak::upgrade) {
            self.send(Event::Check(ticket.id));
        }
    }
}

fn parse_event(message: &[u8]) -> Option<Event> {
    let mut words = str::from_utf8(message).ok()?.split(' ');
    let (news, id) = (words.next()?, TicketId::parse(words.next()?)?);
    Some(match news {
        "granted" => Event::Granted(id, words.next()?.parse().ok()?),
        // Even `gone` is checked, since it is rare and a message proves little.
        _ => Event::Check(id),
    })
}
