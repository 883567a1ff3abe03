//! Takes commands to the primaries of their slots, follows redirections, and waits for replicas.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use backon::BackoffBuilder;
use futures_util::future::join_all;
use redis::{Cmd, Pipeline, Value};
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::dialer::Address;
use super::node::{InfoRequest, Node, Role};
use super::scripts::Script;
use super::topology::Topology;
use super::{checks, error, monitor};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::timeout::backoff;

/// How often a command is sent before a redirection is reported as a failure. Most slots have
/// moved by then, and the driver waits for the others.
const ROUNDS: u32 = 7;
const LONGEST_PAUSE: Duration = Duration::from_millis(32);

/// What the requests of one call are for.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    /// The function says whether the request with this index asks for a grant, and so counts only
    /// from a server that is fit to make one.
    Tickets(&'a (dyn Fn(usize) -> bool + Sync)),
    Renewals,
    /// These have a command each. The others share one for each slot, whose reply is an array
    /// with an element for each request, or a sole request's number.
    Records,
    Break,
    Read,
}

/// A command, and its script if it runs one.
pub(super) type Command = (Cmd, Option<&'static Script>);

/// Makes the command for the requests with these indices, all of one slot and for this node.
pub(super) type Build<'a> = &'a (dyn Fn(&Node, u16, &[usize]) -> Command + Sync);

struct Call<'a> {
    topology: &'a Arc<Topology>,
    purpose: Purpose<'a>,
    build: Build<'a>,
    /// Each request's main key.
    keys: Vec<&'a str>,
}

/// The requests that share one command.
struct Group {
    slot: u16,
    requests: Vec<usize>,
    /// Where the cluster has sent it.
    redirect: Option<Arc<Node>>,
    is_asking: bool,
    with_source: bool,
}

/// What became of a group in one round.
enum Outcome {
    Answered(Vec<Result<Value>>),
    Failed(Error),
    /// An error reply, which may call for another round.
    Refused(String),
}

/// Sends requests, given by their main keys. One that comes as an error keeps it as its result.
pub(super) async fn send<'a>(
    topology: &'a Arc<Topology>,
    purpose: Purpose<'a>,
    requests: Vec<Result<&'a str>>,
    build: Build<'a>,
) -> Vec<Result<Value>> {
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    let (mut keys, mut results) = (Vec::new(), Vec::new());
    for (index, key) in requests.into_iter().enumerate() {
        if let Ok(key) = key {
            let apart = if let Purpose::Records = purpose { index } else { 0 };
            groups.entry((apart, topology.slot(key))).or_default().push(index);
        }
        keys.push(*key.as_ref().unwrap_or(&""));
        results.push(key.map(|_| Value::Nil));
    }
    let groups = groups.into_iter().map(|((_, slot), requests)| Group::new(slot, requests));
    let groups = groups.collect();
    Call { topology, purpose, build, keys }.run(groups, results).await
}

impl Purpose<'_> {
    fn asks_for_grant(self, index: usize) -> bool {
        matches!(self, Self::Tickets(asks) if asks(index))
    }

    /// Whether a result counts only once the replicas have it.
    fn needs_acks(self, result: &Value) -> bool {
        match (self, result) {
            (Self::Read, _) => false,
            // A failover could take back a replay.
            (Self::Records, Value::BulkString(_)) => true,
            // A token, or a yes. A renewal that only a cut-off primary has would let its holder
            // overlap the next primary's. A release is safe to lose: the next grant waits itself.
            _ => matches!(result, Value::Int(1..)),
        }
    }
}

impl Call<'_> {
    /// Every request is in one group until it has its result, which replaces the one given.
    async fn run(
        &self,
        mut groups: Vec<Group>,
        mut results: Vec<Result<Value>>,
    ) -> Vec<Result<Value>> {
        let mut pauses = None;
        for round in 1..=ROUNDS {
            let mut by_node: Vec<(Arc<Node>, Vec<Group>)> = Vec::new();
            for group in groups.drain(..) {
                match group.redirect.clone().map_or_else(|| self.topology.node_for(group.slot), Ok)
                {
                    Err(error) => group.fail(&error, &mut results),
                    Ok(node) => match by_node.iter_mut().find(|it| Arc::ptr_eq(&it.0, &node)) {
                        Some((_, others)) => others.push(group),
                        None => by_node.push((node, vec![group])),
                    },
                }
            }
            let outcomes = join_all(by_node.iter().map(|it| self.send_to(&it.0, &it.1))).await;

            let mut is_migrating = false;
            for ((node, sent), outcomes) in by_node.into_iter().zip(outcomes) {
                for (group, outcome) in sent.into_iter().zip(outcomes) {
                    match outcome {
                        Outcome::Answered(values) => group.answer(values, &mut results),
                        Outcome::Failed(error) => group.fail(&error, &mut results),
                        Outcome::Refused(text) => {
                            is_migrating |= text.starts_with("TRYAGAIN");
                            group.fail(&self.error_of(&text, &node), &mut results);
                            groups.extend(self.retry(group, &text, &node));
                        }
                    }
                }
            }
            if groups.is_empty() || round == ROUNDS {
                break;
            }
            // The renewals of other slots must not wait for this one.
            if is_migrating && !matches!(self.purpose, Purpose::Renewals) {
                let pauses = pauses.get_or_insert_with(|| backoff(LONGEST_PAUSE).build());
                sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
            }
        }
        results
    }

    fn error_of(&self, text: &str, node: &Node) -> Error {
        match error::code(text) {
            "MOVED" | "CROSSSLOT" if !self.topology.is_cluster() => {
                error::part_of_a_cluster(&node.address)
            }
            _ => error::of_reply(text),
        }
    }

    /// The groups to send next, after `node` has answered this one with an error.
    fn retry(&self, mut group: Group, text: &str, node: &Node) -> Vec<Group> {
        let code = error::code(text);
        if matches!(code, "MOVED" | "CLUSTERDOWN" | "READONLY") {
            self.topology.common.stale_routes.notify_one();
        }
        // The permits of one name must join together, so they are never parted.
        let names = group.requests.chunk_by(|a, b| self.keys[*a] == self.keys[*b]);
        match code {
            "NOSCRIPT" => {
                // Behind a proxy, this may be the only sign of a restart.
                node.request_info();
                group.with_source = true;
            }
            "MOVED" | "ASK" if self.topology.is_cluster() => {
                let target = text.split(' ').nth(2).and_then(|target| target.rsplit_once(':'));
                let Some((host, Ok(port))) = target.map(|(host, port)| (host, port.parse())) else {
                    return Vec::new();
                };
                let node = self.topology.node_at(Address::announced(host, port, &node.address));
                (group.redirect, group.is_asking) = (Some(node), code == "ASK");
            }
            // The cause may be the keys of just one name.
            "NOPERM" | "TRYAGAIN" if names.clone().count() > 1 => {
                return names.map(|requests| Group::new(group.slot, requests.to_vec())).collect();
            }
            "TRYAGAIN" => (group.redirect, group.is_asking) = (None, false),
            _ => return Vec::new(),
        }
        vec![group]
    }

    async fn send_to(&self, node: &Arc<Node>, groups: &[Group]) -> Vec<Outcome> {
        if !matches!(self.purpose, Purpose::Read) {
            monitor::keep(self.topology, node);
        }
        let send_as = |role| async move {
            let (connection, own_failed) = node.connection_or_spare(role).await?;
            self.send_on(node, &connection, groups, own_failed).await
        };
        let renew = |connection: Arc<Connection>| async move {
            self.send_on(node, &connection, groups, None).await
        };
        let outcomes = match self.purpose {
            // Boxed, to keep the future of every request small.
            Purpose::Renewals => Box::pin(node.renew(renew)).await,
            Purpose::Tickets(_) => send_as(Role::Tickets).await,
            _ => send_as(Role::Other).await,
        };
        outcomes.unwrap_or_else(|error: Error| {
            groups.iter().map(|_| Outcome::Failed(error.clone())).collect()
        })
    }

    /// One round trip, and a second if replicas have to acknowledge it.
    async fn send_on(
        &self,
        node: &Node,
        connection: &Connection,
        groups: &[Group],
        own_failed: Option<Error>,
    ) -> Result<Vec<Outcome>> {
        let mut outcomes = match self.purpose {
            Purpose::Renewals | Purpose::Read => {
                self.exchange(node, connection, groups.iter().collect(), None).await?
            }
            _ => self.change(node, connection, groups, own_failed).await?,
        };
        let mut unacknowledged = Vec::new();
        if node.acks() > 0 {
            unacknowledged.extend(outcomes.iter_mut().flat_map(Outcome::values));
            unacknowledged.retain(|it| it.as_ref().is_ok_and(|it| self.purpose.needs_acks(it)));
        }
        if !unacknowledged.is_empty()
            && let Err(error) = self.await_replicas(node, connection).await
        {
            unacknowledged.into_iter().for_each(|value| *value = Err(error.clone()));
        }
        // Last, since the number of replicas to wait for was that of the newest server.
        node.check_epoch(connection)?;
        Ok(outcomes)
    }

    /// An exchange that leaves out half-moved slots, and withholds grants that do not count. None
    /// does on a spare connection, since only opening the usual one shows every restart.
    async fn change(
        &self,
        node: &Node,
        connection: &Connection,
        groups: &[Group],
        own_failed: Option<Error>,
    ) -> Result<Vec<Outcome>> {
        checks::run_due(self.topology, node, connection).await?;
        let asks = |index: &usize| self.purpose.asks_for_grant(*index);
        let check_slot = |group: &Group| node.state().health.check_slot(group.slot, &node.address);
        let check = |group: &Group| {
            if group.requests.iter().all(asks) {
                own_failed.clone().map_or_else(|| node.check_before_asking(), Err)?;
            }
            check_slot(group)
        };
        let checks: Vec<_> = groups.iter().map(check).collect();
        let sent = groups.iter().zip(&checks).filter(|it| it.1.is_ok()).map(|it| it.0).collect();
        let info = node.info_request(groups.iter().flat_map(|it| &it.requests).any(asks));
        let mut answers = self.exchange(node, connection, sent, info).await?.into_iter();

        let unfit = node.state().health.check_grant(&node.address, Instant::now()).err();
        let unfit = own_failed.or(unfit);
        let outcomes = groups.iter().zip(checks).map(|(group, check)| {
            let answer = check.and_then(|()| answers.next().ok_or_else(error::unexpected));
            // The news of a failover may have come while it was in flight.
            let answer = answer.and_then(|answer| check_slot(group).map(|()| answer));
            let mut outcome = answer.unwrap_or_else(Outcome::Failed);
            if let Some(error) = &unfit {
                let asking = outcome.values().iter_mut().zip(&group.requests);
                asking.filter(|it| asks(it.1)).for_each(|it| *it.0 = Err(error.clone()));
            }
            outcome
        });
        Ok(outcomes.collect())
    }

    async fn exchange(
        &self,
        node: &Node,
        connection: &Connection,
        groups: Vec<&Group>,
        info: Option<InfoRequest<'_>>,
    ) -> Result<Vec<Outcome>> {
        if groups.is_empty() {
            return Ok(Vec::new());
        }
        // There, a round trip for NOSCRIPT could cost a lock. A server may also turn slow later.
        let is_urgent = connection.round_trip > self.topology.common.lease / 10
            || matches!(self.purpose, Purpose::Renewals);
        let mut pipeline = Pipeline::with_capacity(groups.len() + 1);
        // The text is sent once. The commands behind it then find the script by its digest.
        let mut source_sent = false;
        for group in &groups {
            if group.is_asking {
                pipeline.cmd("ASKING");
            }
            let (command, script) = (self.build)(node, group.slot, &group.requests);
            let unknown = script.filter(|script| {
                !source_sent
                    && (group.with_source || is_urgent && connection.is_first_use(&script.digest))
            });
            source_sent |= unknown.is_some();
            pipeline.add_command(unknown.map(|it| it.with_source(&command)).unwrap_or(command));
        }
        if let Some(info) = &info {
            pipeline.add_command(info.command());
        }

        let mut replies = connection.exchange(&pipeline, pipeline.len()).await?.into_iter();
        node.check_epoch(connection)?;
        if let Some(info) = info {
            info.answered(replies.next_back().ok_or_else(error::unexpected)?)?;
        }
        let outcome = |group: &&Group| match replies.nth(group.is_asking.into()) {
            Some(Value::ServerError(error)) => Outcome::Refused(error::text_of(&error)),
            Some(value) if matches!(self.purpose, Purpose::Records) => {
                Outcome::Answered(vec![Ok(value)])
            }
            Some(value @ Value::Int(_)) if group.requests.len() == 1 => {
                Outcome::Answered(vec![Ok(value)])
            }
            Some(Value::Array(values)) if values.len() == group.requests.len() => {
                Outcome::Answered(values.into_iter().map(Ok).collect())
            }
            _ => Outcome::Failed(error::unexpected()),
        };
        let outcomes: Vec<_> = groups.iter().map(outcome).collect();
        // Behind a name or a proxy, a new connection may reach the new primary.
        if outcomes.iter().any(|outcome| self.is_from_a_replica(outcome)) {
            connection.retire();
        }
        Ok(outcomes)
    }

    fn is_from_a_replica(&self, outcome: &Outcome) -> bool {
        let says_so = |text: &str| error::code(text) == "READONLY";
        match outcome {
            Outcome::Refused(text) => says_so(text),
            // A record is the user's text, and not an error's.
            Outcome::Answered(values) if !matches!(self.purpose, Purpose::Records) => {
                values.iter().flatten().any(|value| {
                    matches!(value, Value::BulkString(it) if str::from_utf8(it).is_ok_and(says_so))
                })
            }
            _ => false,
        }
    }

    async fn await_replicas(&self, node: &Node, connection: &Connection) -> Result<()> {
        // Less than the driver gives a call.
        let time = (self.topology.common.lease / 10).as_millis().clamp(250, 1000);
        // Nothing waits behind a renewal, and giving up on a slow replica would lose the lock.
        let turns = if let Purpose::Renewals = self.purpose { 4 } else { 1 };
        let is_detected = self.topology.detects_replicas();
        let mut acks = 0;
        for _ in 0..turns {
            let asked = node.acks();
            acks = match connection.query(redis::cmd("WAIT").arg(asked).arg(time)).await {
                Ok(acks) => acks,
                // Nobody has asked for replicas, and the server or the user cannot have them.
                Err(error) if is_detected && !error.is_outage() => {
                    tracing::warn!(%error, "a failover can lose locks, since WAIT is refused");
                    node.state().replication.cannot_wait = true;
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::Refused => {
                    return Err(error.noting("allow WAIT, or do without replicas by ?replicas=0"));
                }
                Err(error) => return Err(error),
            };
            node.state().replication.ack_count.acknowledged(acks, asked, Instant::now());
            // The wait may have been waived meanwhile.
            if acks >= node.acks() {
                return Ok(());
            }
            node.request_info();
            self.topology.common.stale_routes.notify_one();
            // Behind a name or a proxy, a new connection may reach a new primary.
            if is_detected {
                connection.retire();
                node.retire(Role::Tickets);
            }
        }
        let is_back_alone = node.state().health.info.as_ref().is_some_and(|it| it.is_back_alone);
        let hint =
            if is_back_alone { ", and none has followed the server since it started" } else { "" };
        Err(Error::unreachable(format_args!(
            "{acks} of the {} replicas needed acknowledged within {} ms{hint}",
            node.acks().max(1),
            turns * time
        )))
    }
}

impl Outcome {
    fn values(&mut self) -> &mut [Result<Value>] {
        match self {
            Self::Answered(values) => values,
            _ => &mut [],
        }
    }
}

impl Group {
    fn new(slot: u16, requests: Vec<usize>) -> Self {
        Self { slot, requests, redirect: None, is_asking: false, with_source: false }
    }

    fn answer(&self, values: Vec<Result<Value>>, results: &mut [Result<Value>]) {
        for (&index, value) in self.requests.iter().zip(values) {
            results[index] = value;
        }
    }

    fn fail(&self, error: &Error, results: &mut [Result<Value>]) {
        self.answer(vec![Err(error.clone()); self.requests.len()], results);
    }
}
