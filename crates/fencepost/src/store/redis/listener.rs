//! Hears of grants on the client's own channel, and of foreign releases on Redisson's.
//!
//! Nothing depends on it but speed: while it hears nothing, waiters poll.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use redis::{PushInfo, PushKind, Value};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::connection::{Connection, Task};
use super::keys;
use super::settings::Address;
use super::topology::Topology;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::base::ticket::{Ticket, TicketId};
use crate::driver::within;
use crate::store::{Event, Events};

/// How often the subscriptions are compared with the routes, and a failed one is tried again.
const PERIOD: Duration = Duration::from_millis(500);
/// How often a connection has to prove that it is not silently dead.
const PING_PERIOD: Duration = Duration::from_secs(5);
/// How long to leave a server alone that has refused to subscribe us.
const REFUSAL_PAUSE: Duration = Duration::from_secs(10);
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// How long a new client waits for its subscription before it starts without.
const START_TIME: Duration = Duration::from_secs(1);

pub(super) struct Listener {
    shared: Arc<Shared>,
    task: Task,
}

struct Shared {
    topology: Arc<Topology>,
    events: Events,
    own_channel: String,
    hears: AtomicBool,
    /// By Redisson's channel: the waiters that only a foreign holder keeps out.
    watchers: Mutex<HashMap<String, Vec<Weak<Ticket>>>>,
    changed: Notify,
}

/// The subscriptions on one server.
struct Post {
    connection: Connection,
    channels: HashSet<String>,
    ping_at: Instant,
}

impl Listener {
    pub(super) async fn start(topology: Arc<Topology>, events: Events, client: u64) -> Self {
        let shared = Arc::new(Shared {
            topology,
            events,
            own_channel: keys::client_channel(client),
            hears: AtomicBool::new(false),
            watchers: Mutex::default(),
            changed: Notify::new(),
        });
        let (started, start) = oneshot::channel::<()>();
        let task = Task::spawn(listen(shared.clone(), client, started));
        let _ = timeout(START_TIME, start).await;
        Self { shared, task }
    }

    /// Whether grants are being announced to this client.
    pub(super) fn hears(&self) -> bool {
        self.shared.hears.load(Ordering::Relaxed)
    }

    /// Has the ticket checked whenever Redisson releases its name, for as long as it exists.
    pub(super) fn watch(&self, ticket: &Arc<Ticket>) {
        let mut watchers = lock(&self.shared.watchers);
        let ticket_ref = Arc::downgrade(ticket);
        for channel in keys::redisson_channels(&ticket.name) {
            let tickets = watchers.entry(channel).or_insert_with(|| {
                self.shared.changed.notify_one();
                Vec::new()
            });
            if !tickets.iter().any(|watcher| watcher.ptr_eq(&ticket_ref)) {
                tickets.push(ticket_ref.clone());
                // A release may have come between the ticket's reply and now.
                self.shared.events.send(Event::Check(ticket.id));
            }
        }
    }

    pub(super) fn stop(&self) {
        self.task.stop();
    }
}

async fn listen(shared: Arc<Shared>, client: u64, started: oneshot::Sender<()>) {
    let mut started = Some(started);
    let mut posts = HashMap::<Address, Post>::new();
    let mut home: Option<Address> = None;
    // A cluster passes our messages to every node, so any will do. Clients spread over them.
    let mut choice = client as usize;
    loop {
        let nodes = shared.topology.nodes();
        if !nodes.iter().any(|node| Some(&node.address) == home.as_ref()) {
            choice = choice.wrapping_add(1);
            home = nodes.get(choice % nodes.len().max(1)).map(|node| node.address.clone());
        }
        let wanted = shared.wanted(home.as_ref());
        posts.retain(|address, post| {
            wanted.contains_key(address)
                && post.connection.is_usable()
                && shared.is_current(post.connection.epoch)
        });
        let mut pause = None;
        for (address, channels) in wanted {
            let tending = shared.tend(&address, posts.remove(&address), channels);
            let outcome = within(ANSWER_TIME, tending).await;
            if home.as_ref() == Some(&address) {
                shared.set_hearing(outcome.is_ok());
                home.take_if(|_| outcome.is_err());
            }
            match outcome {
                Ok(post) => drop(posts.insert(address, post)),
                Err(error) => {
                    tracing::debug!(%error, %address, "not subscribed, so waiters poll");
                    pause = Some(if error.is_outage() { PERIOD } else { REFUSAL_PAUSE });
                }
            }
        }
        drop(started.take());
        match pause {
            Some(pause) => sleep(pause).await,
            None => drop(timeout_at(Instant::now() + PERIOD, shared.changed.notified()).await),
        }
    }
}

impl Shared {
    /// Waiters choose how often to poll by it, so they have to hear of a change.
    fn set_hearing(&self, hears: bool) {
        if self.hears.swap(hears, Ordering::Relaxed) != hears {
            self.events.send(Event::Missed);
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
    async fn tend(
        self: &Arc<Self>,
        address: &Address,
        post: Option<Post>,
        wanted: HashSet<String>,
    ) -> Result<Post> {
        let mut post = match post {
            Some(post) => post,
            None => self.open(address).await?,
        };
        for channel in post.channels.difference(&wanted) {
            self.unsubscribe(&post.connection, channel).await?;
        }
        for channel in wanted.difference(&post.channels) {
            self.subscribe(&post.connection, channel).await?;
        }
        post.channels = wanted;
        if post.ping_at <= Instant::now() {
            // Any answer will do, even a refusal.
            post.connection.exchange(redis::pipe().cmd("PING"), 1).await?;
            post.ping_at = Instant::now() + PING_PERIOD;
        }
        Ok(post)
    }

    async fn open(self: &Arc<Self>, address: &Address) -> Result<Post> {
        let epoch = Arc::new(OnceLock::new());
        let (shared, its_epoch) = (self.clone(), epoch.clone());
        let receiver = move |push| {
            shared.receive(&push, its_epoch.get().copied());
            Ok::<(), ()>(())
        };
        let movable = self.topology.nodes().into_iter().find(|node| node.may_move());
        let before = movable.as_ref().map_or(0, |node| node.epoch());
        let mut connection =
            self.topology.settings().dialer.dial_subscriber(address, receiver).await?;
        connection.epoch = before;
        if let Some(node) = movable {
            let reply = connection.ask(&redis::cmd("INFO")).await?;
            node.greeted(&mut connection, reply, None)?;
        }
        epoch.get_or_init(|| connection.epoch);
        Ok(Post { connection, channels: HashSet::new(), ping_at: Instant::now() + PING_PERIOD })
    }

    async fn subscribe(&self, connection: &Connection, channel: &str) -> Result<()> {
        let mut commands = redis::pipe();
        commands.cmd("SUBSCRIBE").arg(channel);
        if channel == self.own_channel {
            // If this user may not publish, then most likely its peers may not either.
            commands.cmd("PUBLISH").arg(channel).arg("");
            for reply in connection.exchange(&commands, 2).await? {
                super::error::parse::<Value>(reply)?;
            }
            self.events.send(Event::Missed);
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
                    self.events.send(match event {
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
            self.events.send(Event::Check(ticket.id));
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
