//! Keeps the routes up to date by asking the sentinels or the cluster.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use backon::BackoffBuilder;
use redis::{Pipeline, Value};
use tokio::time::{Instant, sleep, timeout};

use super::connection::{Connection, first_success};
use super::dialer::{Address, Dialer};
use super::error::{self, has_error, parse};
use super::replication::ReplicaReport;
use super::settings::Deployment;
use super::topology::{Shard, Topology};
use super::{keys, sentinel};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::lock;
use crate::base::timeout::{PATIENCE, backoff, within};

/// A primary that was replaced by hand shows no symptom, so the question is asked regularly.
const PERIOD: Duration = Duration::from_secs(1);
/// The least time between two questions, however many requests fail.
const REST: Duration = Duration::from_millis(50);
/// What is added to it while nobody answers, since each question then dials every source.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// How long a sentinel with a quorum is waited for, when one without has answered.
const QUORUM_TIME: Duration = Duration::from_secs(3);
/// A sentinel that has its quorum back hears of a failover with the next hello, every 2 seconds.
const CATCH_UP_TIME: Duration = Duration::from_secs(5);

struct Discovery<'a> {
    topology: &'a Topology,
    /// Whom to ask, in order: the seeds, and the nodes that a cluster last named.
    sources: Vec<Address>,
    /// The connection to the first of them.
    connection: Mutex<Option<Connection>>,
    /// When the only sentinels that answered last lacked a quorum.
    cut_off_at: Option<Instant>,
}

struct Answer {
    /// Its source's place in the list.
    source: usize,
    connection: Connection,
    shards: Vec<Shard>,
    members: Vec<Address>,
    /// False if it comes from a sentinel that is cut off from the majority.
    is_trusted: bool,
}

/// Finds the primaries, and follows them from then on.
pub(super) async fn follow(topology: Arc<Topology>) {
    match topology.settings().deployment {
        Deployment::Single => return,
        Deployment::Cluster => keys::prepare_slot_tags(),
        Deployment::Sentinel { .. } => {}
    }
    let (sources, connection) = (topology.settings().seeds.clone(), Mutex::default());
    let mut discovery = Discovery { topology: &topology, sources, connection, cut_off_at: None };
    let mut pauses = None;
    loop {
        if let Err(error) = discovery.refresh().await {
            tracing::debug!(%error, "the Redis primaries are unknown for now");
            topology.discovery_failed(error);
            let pauses = pauses.get_or_insert_with(|| backoff(LONGEST_PAUSE).build());
            sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
        } else {
            pauses = None;
        }
        sleep(REST).await;
        let is_stale = timeout(PERIOD, topology.common.stale_routes.notified()).await.is_ok();
        // A node that is cut off from its cluster keeps giving its old view.
        if is_stale && topology.is_cluster() {
            discovery.sources.rotate_left(1);
            discovery.connection = Mutex::default();
        }
    }
}

impl Discovery<'_> {
    async fn refresh(&mut self) -> Result<()> {
        let answer = self.ask_around().await?;
        if !answer.is_trusted {
            self.cut_off_at = Some(Instant::now());
        }
        self.topology.update(answer.shards);
        let members = [answer.members, self.topology.settings().seeds.clone()].concat();
        // The order is kept, so that rotating it reaches every member in turn.
        self.sources.rotate_left(answer.source);
        let is_member = self.sources.first().is_some_and(|first| members.contains(first));
        self.connection = Mutex::new(is_member.then_some(answer.connection));
        self.sources.retain(|source| members.contains(source));
        for member in members {
            if !self.sources.contains(&member) {
                self.sources.push(member);
            }
        }
        Ok(())
    }

    /// The first trusted answer, or else any.
    async fn ask_around(&self) -> Result<Answer> {
        let untrusted = &Mutex::new(None);
        let mut asking = pin!(first_success(self.sources.len(), |source| async move {
            // Enough for the login and the question.
            let answer = within(2 * PATIENCE, self.ask(source)).await?;
            if answer.is_trusted {
                return Ok(answer);
            }
            *lock(untrusted) = Some(answer);
            Err(Error::unreachable("the sentinels have no quorum"))
        }));
        loop {
            let outcome = timeout(QUORUM_TIME, &mut asking).await;
            match (outcome, lock(untrusted).take()) {
                (Ok(Ok(answer)), _) | (_, Some(answer)) => return Ok(answer),
                (Ok(Err(error)), None) => return Err(error),
                (Err(_), None) => {}
            }
        }
    }

    async fn ask(&self, source: usize) -> Result<Answer> {
        let (settings, address) = (self.topology.settings(), &self.sources[source]);
        let Deployment::Sentinel { master, dialer } = &settings.deployment else {
            let question = redis::pipe().cmd("CLUSTER").arg("SLOTS").clone();
            let (connection, mut replies) = self.send(source, &settings.dialer, &question).await?;
            let (shards, members) = read_slots(replies.pop().unwrap_or(Value::Nil), address)?;
            return Ok(Answer { source, connection, shards, members, is_trusted: true });
        };
        let asked_at = Instant::now();
        let caught_up = self.cut_off_at.is_none_or(|moment| moment.elapsed() > CATCH_UP_TIME);
        let answer = self.send(source, dialer, &sentinel::questions(master)).await;
        let answer = answer.and_then(|(connection, replies)| {
            let (shard, is_trusted) =
                sentinel::read(replies, asked_at, address, master, caught_up)?;
            Ok(Answer { source, connection, shards: vec![shard], members: Vec::new(), is_trusted })
        });
        answer.map_err(|error| match error.kind() {
            ErrorKind::Refused => error.noting(format_args!(
                "sentinel {address}; its login is given by sentinel_user and sentinel_password"
            )),
            _ => error,
        })
    }

    async fn send(
        &self,
        source: usize,
        dialer: &Dialer,
        questions: &Pipeline,
    ) -> Result<(Connection, Vec<Value>)> {
        let open = lock(&self.connection).take_if(|it| source == 0 && it.is_usable());
        let Some(connection) = open else {
            return dialer.dial(&self.sources[source], questions).await;
        };
        let replies = connection.exchange(questions, questions.len()).await?;
        Ok((connection, replies))
    }
}

/// The shards and the members in a reply to `CLUSTER SLOTS`.
fn read_slots(reply: Value, source: &Address) -> Result<(Vec<Shard>, Vec<Address>)> {
    if has_error(&reply, "cluster support disabled") {
        return Err(Error::invalid(format!("{source} is not part of a cluster: use redis://")));
    }
    let (mut shards, mut members) = (Vec::new(), Vec::new());
    for range in parse::<Vec<Value>>(reply)? {
        let Value::Array(range) = range else { return Err(error::unexpected()) };
        let [first, last, nodes @ ..] = range.as_slice() else { return Err(error::unexpected()) };
        // The primary, then those replicas that the majority has not declared failed.
        let nodes: Vec<_> = nodes.iter().filter_map(|node| address_of(node, source)).collect();
        shards.push(Shard {
            slots: parse(first.clone())?..=parse(last.clone())?,
            primary: nodes.first().ok_or_else(error::unexpected)?.clone(),
            replicas: if nodes.len() > 1 { ReplicaReport::Following } else { ReplicaReport::Gone },
            candidates: nodes.len().saturating_sub(1).try_into().ok(),
            confirmed_at: None,
        });
        members.extend(nodes);
    }
    if shards.is_empty() {
        return Err(Error::unreachable(format_args!("{source} knows of no slots yet")));
    }
    Ok((shards, members))
}

fn address_of(node: &Value, source: &Address) -> Option<Address> {
    let [host, port, ..] = node.as_sequence()? else { return None };
    let host: Option<String> = parse(host.clone()).ok()?;
    Some(Address::announced(&host.unwrap_or_default(), parse(port.clone()).ok()?, source))
}
