//! Takes commands to the primaries of their slots, follows redirections, and waits for replicas.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use redis::{Cmd, Pipeline, Value};
use tokio::time::Instant;

use super::connection::Connection;
use super::node::{Duty, Look, Node};
use super::scripts::Script;
use super::settings::Address;
use super::topology::Topology;
use super::{checks, error, monitor};
use crate::base::error::{Error, ErrorKind, Result};

/// How often a command is sent before a redirection is reported as a failure.
const ROUNDS: u32 = 7;
/// Doubled each round. Most slots have moved by the last, and the driver waits for the others.
const FIRST_PAUSE: Duration = Duration::from_millis(2);

pub(super) struct Router {
    pub topology: Arc<Topology>,
    /// How long WAIT may take for a grant: less than the driver gives a call.
    ack_time: Duration,
}

/// How to send one kind of request.
pub(super) struct Errand<'a> {
    pub duty: Duty,
    pub purpose: Purpose<'a>,
    /// Whether a request's result counts only once the replicas have it.
    pub needs_acks: fn(&Value) -> bool,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    /// It only reads, for an operator.
    Survey,
    Renewal,
    /// Any other. The function says whether the request with this index asks for a grant, and so
    /// counts only from a server that is fit to make one.
    Change(&'a (dyn Fn(usize) -> bool + Sync)),
}

/// One command, for one or more requests of the same slot.
struct Parcel {
    slot: u16,
    requests: Vec<usize>,
    detour: Option<Detour>,
    with_source: bool,
}

struct Detour {
    node: Arc<Node>,
    asking: bool,
}

/// A command, and how its reply divides among its requests.
pub(super) enum Command {
    /// Its reply is an array with an element for each request, or a sole request's number.
    Batch(&'static Script, Cmd),
    Script(&'static Script, Cmd),
    Plain(Cmd),
}

/// Makes the command for the requests with these indices, all of one slot and for this node.
pub(super) type Build<'a> = &'a (dyn Fn(&Node, u16, &[usize]) -> Command + Sync);

/// What became of a parcel in one round.
enum Outcome {
    Answered(Vec<Result<Value>>),
    Failed(Error),
    /// An error reply, which may call for another round.
    Refused(String),
}

impl Router {
    pub(super) fn new(topology: Arc<Topology>) -> Self {
        let lease = topology.common.lease;
        let ack_time = (lease / 10).clamp(Duration::from_millis(250), Duration::from_secs(1));
        Self { topology, ack_time }
    }

    /// Sends requests, given by their slots, with one command for all those of a slot.
    pub(super) async fn send_batched(
        &self,
        errand: &Errand<'_>,
        slots: impl Iterator<Item = Result<u16>>,
        build: Build<'_>,
    ) -> Vec<Result<Value>> {
        let mut by_slot = BTreeMap::<u16, Vec<usize>>::new();
        let results = slots.enumerate().map(|(index, slot)| {
            by_slot.entry(slot?).or_default().push(index);
            Ok(Value::Nil)
        });
        let results = results.collect();
        let parcels = by_slot.into_iter().map(|(slot, requests)| Parcel::new(slot, requests));
        self.deliver(errand, parcels.collect(), results, build).await
    }

    /// Sends requests, given by their slots, with a command for each.
    pub(super) async fn send_each(
        &self,
        errand: &Errand<'_>,
        slots: &[u16],
        build: &(dyn Fn(&Node, usize) -> Command + Sync),
    ) -> Vec<Result<Value>> {
        let build = &|node: &Node, _, indices: &[usize]| build(node, indices[0]);
        let parcels = slots.iter().enumerate().map(|(index, slot)| Parcel::new(*slot, vec![index]));
        self.deliver(errand, parcels.collect(), vec![Ok(Value::Nil); slots.len()], build).await
    }

    /// Every request is in one parcel until it has its result, which replaces the one given.
    async fn deliver(
        &self,
        errand: &Errand<'_>,
        mut parcels: Vec<Parcel>,
        mut results: Vec<Result<Value>>,
        build: Build<'_>,
    ) -> Vec<Result<Value>> {
        for round in 1..=ROUNDS {
            let mut loads: Vec<(Arc<Node>, Vec<Parcel>)> = Vec::new();
            for parcel in parcels.drain(..) {
                match self.node_for(&parcel) {
                    Err(error) => parcel.fail(&error, &mut results),
                    Ok(node) => match loads.iter_mut().find(|load| Arc::ptr_eq(&load.0, &node)) {
                        Some((_, load)) => load.push(parcel),
                        None => loads.push((node, vec![parcel])),
                    },
                }
            }
            let visits = loads.iter().map(|(node, load)| self.visit(errand, node, load, build));
            let outcomes = join_all(visits).await;

            let mut migrating = false;
            for ((node, load), outcomes) in loads.into_iter().zip(outcomes) {
                for (parcel, outcome) in load.into_iter().zip(outcomes) {
                    match outcome {
                        Outcome::Answered(values) => parcel.answer(values, &mut results),
                        Outcome::Failed(error) => parcel.fail(&error, &mut results),
                        Outcome::Refused(text) => {
                            migrating |= text.starts_with("TRYAGAIN");
                            parcel.fail(&self.error_of(&text), &mut results);
                            parcels.extend(self.try_otherwise(parcel, &text, &node));
                        }
                    }
                }
            }
            if parcels.is_empty() || round == ROUNDS {
                break;
            }
            // The renewals of other slots must not wait for this one.
            if migrating && errand.duty != Duty::Renew {
                tokio::time::sleep(FIRST_PAUSE * (1 << round)).await;
            }
        }
        results
    }

    fn node_for(&self, parcel: &Parcel) -> Result<Arc<Node>> {
        match &parcel.detour {
            Some(detour) => Ok(detour.node.clone()),
            None => self.topology.node_for(parcel.slot),
        }
    }

    fn error_of(&self, text: &str) -> Error {
        let is_for_a_cluster = text.starts_with("MOVED") || text.starts_with("CROSSSLOT");
        if is_for_a_cluster && !self.topology.is_cluster() {
            return Error::invalid("this server is part of a cluster: use redis+cluster://");
        }
        error::of_reply(text)
    }

    /// The parcels to send next, after `node` has answered this one with an error.
    fn try_otherwise(&self, mut parcel: Parcel, text: &str, node: &Node) -> Vec<Parcel> {
        let mut words = text.split(' ');
        let code = words.next().unwrap_or_default();
        if matches!(code, "MOVED" | "CLUSTERDOWN" | "READONLY") {
            self.topology.common.doubt.notify_one();
        }
        match code {
            "NOSCRIPT" => {
                // Behind a proxy, this may be the only sign of a restart.
                node.doubt();
                parcel.with_source = true;
            }
            "MOVED" | "ASK" if self.topology.is_cluster() => {
                let target = words.nth(1).and_then(|target| target.rsplit_once(':'));
                let Some((host, Ok(port))) = target.map(|(host, port)| (host, port.parse())) else {
                    return Vec::new();
                };
                let node = self.topology.node_at(Address::announced(host, port, &node.address));
                parcel.detour = Some(Detour { node, asking: code == "ASK" });
            }
            // The cause may be the keys of just one request.
            "NOPERM" | "TRYAGAIN" if parcel.requests.len() > 1 => {
                let alone = |index| Parcel::new(parcel.slot, vec![index]);
                return parcel.requests.iter().copied().map(alone).collect();
            }
            "TRYAGAIN" => parcel.detour = None,
            _ => return Vec::new(),
        }
        vec![parcel]
    }

    /// One round trip to one node, and a second if replicas have to acknowledge it.
    async fn visit(
        &self,
        errand: &Errand<'_>,
        node: &Arc<Node>,
        load: &[Parcel],
        build: Build<'_>,
    ) -> Vec<Outcome> {
        if !matches!(errand.purpose, Purpose::Survey) {
            monitor::keep(&self.topology, node);
        }
        let by = |line| async move {
            let connection = node.connection(line).await?;
            let mut outcomes = match errand.purpose {
                Purpose::Change(asks) => self.change(node, &connection, load, build, asks).await?,
                _ => exchange(node, &connection, load.iter(), build, None).await?,
            };
            if node.acks() > 0
                && unacknowledged(&mut outcomes, errand).next().is_some()
                && let Err(error) = self.await_replicas(node, &connection, line).await
            {
                unacknowledged(&mut outcomes, errand).for_each(|value| *value = Err(error.clone()));
            }
            // Last, since the number of replicas to wait for was that of the newest server.
            node.check_epoch(&connection)?;
            Ok(outcomes)
        };
        let visited = if errand.duty == Duty::Renew && node.ready(Duty::Renew).is_none() {
            let target = node.clone();
            let open = async move { target.connection(Duty::Renew).await.map(drop) };
            // Boxed, to keep the future of every request small.
            Box::pin(node.opener.renew(open, by(Duty::Renew), by(Duty::Work))).await
        } else {
            by(errand.duty).await
        };
        visited.unwrap_or_else(|error: Error| {
            load.iter().map(|_| Outcome::Failed(error.clone())).collect()
        })
    }

    /// An exchange that leaves out stranded slots, and withholds grants that do not count.
    async fn change(
        &self,
        node: &Node,
        connection: &Connection,
        load: &[Parcel],
        build: Build<'_>,
        asks: &(dyn Fn(usize) -> bool + Sync),
    ) -> Result<Vec<Outcome>> {
        checks::vet(&self.topology, node, connection).await?;
        let check = |parcel: &Parcel| {
            if parcel.requests.iter().all(|&index| asks(index)) {
                node.check_before_asking()?;
            }
            node.state().condition.check_slot(parcel.slot, &node.address)
        };
        let checks: Vec<_> = load.iter().map(check).collect();
        let sent: Vec<_> =
            load.iter().zip(&checks).filter(|it| it.1.is_ok()).map(|it| it.0).collect();
        let look = node.look_for(load.iter().flat_map(|it| &it.requests).any(|&index| asks(index)));
        let mut answers =
            exchange(node, connection, sent.into_iter(), build, look).await?.into_iter();

        let unfit = node.state().condition.check_grant(&node.address, Instant::now()).err();
        let outcomes = load.iter().zip(checks).map(|(parcel, check)| {
            let answer = check.and_then(|()| answers.next().ok_or_else(error::unexpected));
            let mut outcome = answer.unwrap_or_else(Outcome::Failed);
            if let (Outcome::Answered(values), Some(error)) = (&mut outcome, &unfit) {
                let asking = values.iter_mut().zip(&parcel.requests).filter(|it| asks(*it.1));
                asking.for_each(|(value, _)| *value = Err(error.clone()));
            }
            outcome
        });
        Ok(outcomes.collect())
    }

    async fn await_replicas(&self, node: &Node, connection: &Connection, duty: Duty) -> Result<()> {
        // Nothing waits behind a renewal, and giving up on a slow replica would lose the lock.
        let turns = if duty == Duty::Renew { 4 } else { 1 };
        let is_unaided = self.topology.finds_replicas_unaided();
        let mut acks = 0;
        for _ in 0..turns {
            let asked = node.acks();
            let wait = redis::cmd("WAIT").arg(asked).arg(self.ack_time.as_millis()).take();
            acks = match connection.query::<u16>(&wait).await {
                Ok(acks) => acks,
                // Nobody has asked for replicas, and the server or the user cannot have them.
                Err(error) if is_unaided && !error.is_outage() => {
                    tracing::warn!(%error, "a failover can lose locks, since WAIT is refused");
                    node.state().replication.cannot_wait = true;
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::Refused => {
                    return Err(error.noting("allow WAIT, or do without replicas by ?replicas=0"));
                }
                Err(error) => return Err(error),
            };
            node.state().replication.tally.acknowledged(acks, asked, Instant::now());
            // The primary may have been excused meanwhile.
            if acks >= node.acks() {
                return Ok(());
            }
            node.doubt();
            self.topology.common.doubt.notify_one();
            // Behind a name or a proxy, a new connection may reach a new primary.
            if is_unaided {
                connection.retire();
                node.retire(Duty::Work);
            }
        }
        Err(Error::unreachable(format_args!(
            "{acks} of the {} replicas needed acknowledged within {:?}",
            node.acks().max(1),
            turns * self.ack_time
        )))
    }
}

async fn exchange<'a>(
    node: &Node,
    connection: &Connection,
    load: impl ExactSizeIterator<Item = &'a Parcel> + Clone,
    build: Build<'_>,
    look: Option<Look<'_>>,
) -> Result<Vec<Outcome>> {
    let mut pipeline = Pipeline::with_capacity(load.len() + 1);
    let mut is_batch = Vec::with_capacity(load.len());
    // The text is sent once. The commands behind it then find the script by its digest.
    let mut source_sent = false;
    for parcel in load.clone() {
        if parcel.is_asking() {
            pipeline.cmd("ASKING");
        }
        let command = build(node, parcel.slot, &parcel.requests);
        is_batch.push(matches!(command, Command::Batch(..)));
        pipeline.add_command(match command {
            Command::Batch(script, call) | Command::Script(script, call)
                if parcel.with_source && !source_sent =>
            {
                source_sent = true;
                script.with_source(&call)
            }
            Command::Batch(_, call) | Command::Script(_, call) | Command::Plain(call) => call,
        });
    }

    if pipeline.is_empty() {
        return Ok(Vec::new());
    }
    if let Some(look) = &look {
        pipeline.add_command(look.command());
    }

    let mut replies = connection.exchange(&pipeline, pipeline.len()).await?.into_iter();
    node.check_epoch(connection)?;
    if let Some(look) = look {
        look.answered(replies.next_back().ok_or_else(error::unexpected)?)?;
    }
    let outcomes =
        load.zip(is_batch).map(|(parcel, is_batch)| match replies.nth(parcel.is_asking().into()) {
            Some(Value::ServerError(error)) => Outcome::Refused(error::text_of(&error)),
            Some(value) if !is_batch => Outcome::Answered(vec![Ok(value)]),
            Some(value @ Value::Int(_)) if parcel.requests.len() == 1 => {
                Outcome::Answered(vec![Ok(value)])
            }
            Some(Value::Array(values)) if values.len() == parcel.requests.len() => {
                Outcome::Answered(values.into_iter().map(Ok).collect())
            }
            _ => Outcome::Failed(error::unexpected()),
        });
    let outcomes: Vec<_> = outcomes.collect();
    // Behind a name or a proxy, a new connection may reach the new primary.
    if outcomes.iter().any(Outcome::is_from_a_replica) {
        connection.retire();
    }
    Ok(outcomes)
}

fn unacknowledged<'a>(
    outcomes: &'a mut [Outcome],
    errand: &Errand<'_>,
) -> impl Iterator<Item = &'a mut Result<Value>> + use<'a> {
    let needs_acks = errand.needs_acks;
    let answers = outcomes.iter_mut().filter_map(|outcome| match outcome {
        Outcome::Answered(values) => Some(values),
        _ => None,
    });
    answers.flatten().filter(move |value| value.as_ref().is_ok_and(needs_acks))
}

impl Outcome {
    fn is_from_a_replica(&self) -> bool {
        match self {
            Self::Refused(text) => text.starts_with("READONLY"),
            Self::Answered(values) => values.iter().any(
                |value| matches!(value, Ok(Value::BulkString(text)) if text.starts_with(b"READONLY")),
            ),
            Self::Failed(_) => false,
        }
    }
}

impl Parcel {
    fn new(slot: u16, requests: Vec<usize>) -> Self {
        Self { slot, requests, detour: None, with_source: false }
    }

    fn is_asking(&self) -> bool {
        self.detour.as_ref().is_some_and(|detour| detour.asking)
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
