//! Keeps the routes up to date by asking the sentinels or the cluster.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::Value;
use tokio::time::{Instant, sleep, timeout};

use super::connection::{Connection, Task};
use super::error::{self, has_error, parse};
use super::node::Duty;
use super::replication::Verdict;
use super::sentinel;
use super::settings::{Address, Deployment};
use super::topology::{Shard, Topology};
use crate::base::error::{Error, Result};
use crate::driver::within;

/// A primary that was replaced by hand shows no symptom, so the question is asked regularly.
const PERIOD: Duration = Duration::from_secs(1);
/// The least time between two questions, however many requests fail.
const REST: Duration = Duration::from_millis(50);
/// How long one server has to answer before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);
const ANSWER_TIME: Duration = Duration::from_secs(3);
/// A sentinel that has its quorum back hears of a failover with the next hello, every 2 seconds.
const CATCH_UP_TIME: Duration = Duration::from_secs(5);

struct Discovery {
    topology: Arc<Topology>,
    /// Whom to ask, in order: the seeds, and the nodes that a cluster last named.
    informants: Vec<Address>,
    /// The connection to the first of them.
    connection: Option<Connection>,
    /// When the only sentinels that answered last lacked a quorum.
    cut_off_at: Option<Instant>,
}

struct Report {
    shards: Vec<Shard>,
    members: Vec<Address>,
    /// False if it comes from a sentinel that is cut off from the majority.
    trusted: bool,
}

/// Finds the primaries, and returns the task that follows them from then on.
pub(super) async fn start(topology: &Arc<Topology>) -> Result<Option<Task>> {
    let informants = topology.settings().seeds.clone();
    if let Deployment::Single = topology.settings().deployment {
        topology.update(
            informants.into_iter().map(|seed| Shard::whole(seed, Verdict::Unwatched)).collect(),
        );
        return Ok(None);
    }
    let mut discovery =
        Discovery { topology: topology.clone(), informants, connection: None, cut_off_at: None };
    discovery.refresh().await?;
    Ok(Some(Task::spawn(discovery.follow())))
}

/// Makes sure that the primary answers, lets us in, and is what the URL says.
pub(super) async fn greet(topology: &Topology) -> Result<()> {
    // A cluster has answered already, and one dead primary must not keep clients from starting.
    if topology.is_cluster() {
        return Ok(());
    }
    let node = topology.node_for(0)?;
    let connection = node.connection(Duty::Work).await?;
    if node.state().condition.info.as_ref().is_some_and(|info| info.is_standalone) {
        return Ok(());
    }
    // Two keys of different slots, which no cluster takes together.
    let mut probe = redis::pipe();
    probe.cmd("EXISTS").arg("fencepost:{a}").arg("fencepost:{b}");
    let [Value::ServerError(error)] = &*connection.exchange(&probe, 1).await? else {
        return Ok(());
    };
    let (text, address) = (error::text_of(error), &node.address);
    match error.code() {
        // The first lock, or `diagnose`, says which right is missing.
        "NOPERM" => Ok(()),
        "CROSSSLOT" | "MOVED" | "CLUSTERDOWN" => {
            Err(Error::invalid(format!("{address} is part of a cluster: use redis+cluster://")))
        }
        _ if text.contains("unknown command") => Err(Error::invalid(format!(
            "{address} keeps no keys; if it is a sentinel, use redis+sentinel://HOST/MASTER"
        ))),
        _ => Err(error::of_reply(&text)),
    }
}

impl Discovery {
    async fn follow(mut self) {
        loop {
            sleep(REST).await;
            let doubted = timeout(PERIOD, self.topology.common.doubt.notified()).await.is_ok();
            // A node that is cut off from its cluster keeps giving its old view.
            if doubted && self.topology.is_cluster() {
                self.informants.rotate_left(1);
                self.connection = None;
            }
            if let Err(error) = self.refresh().await {
                tracing::debug!(%error, "the Redis primaries are unknown for now");
            }
        }
    }

    async fn refresh(&mut self) -> Result<()> {
        let (informant, connection, report) = self.ask_around().await?;
        if !report.trusted {
            self.cut_off_at = Some(Instant::now());
        }
        self.topology.update(report.shards);
        let members = [report.members, self.topology.settings().seeds.clone()].concat();
        let known = std::mem::take(&mut self.informants);
        let first = known.iter().position(|address| *address == informant).unwrap_or(0);
        // The order is kept, so that rotating it reaches every member in turn.
        let kept = known.iter().cycle().skip(first).take(known.len());
        for address in kept.filter(|address| members.contains(address)).chain(&members) {
            if !self.informants.contains(address) {
                self.informants.push(address.clone());
            }
        }
        self.connection = Some(connection).filter(|_| self.informants.first() == Some(&informant));
        Ok(())
    }

    /// The first trusted report, or else any.
    async fn ask_around(&mut self) -> Result<(Address, Connection, Report)> {
        let mut open = self.connection.take().filter(Connection::is_usable);
        let caught_up = self.cut_off_at.is_none_or(|moment| moment.elapsed() > CATCH_UP_TIME);
        let mut unasked = self.informants.iter();
        let mut asking = FuturesUnordered::new();
        let mut outcome = Err(Error::unreachable("there is no server to ask"));
        loop {
            if let Some(address) = unasked.next() {
                let answer = ask(&self.topology, address, open.take(), caught_up);
                asking.push(within(ANSWER_TIME, answer));
            }
            match timeout(HEAD_START, asking.next()).await {
                Ok(None) => return outcome,
                Ok(Some(Ok(answer))) if answer.2.trusted => return Ok(answer),
                Ok(Some(Ok(answer))) => outcome = Ok(answer),
                // A refusal says more than a server that is down.
                Ok(Some(Err(error))) if outcome.as_ref().is_err_and(Error::is_transient) => {
                    outcome = Err(error);
                }
                _ => {}
            }
        }
    }
}

async fn ask(
    topology: &Topology,
    address: &Address,
    open: Option<Connection>,
    caught_up: bool,
) -> Result<(Address, Connection, Report)> {
    let (dialer, master) = match &topology.settings().deployment {
        Deployment::Sentinel { master, dialer } => (dialer, Some(master)),
        _ => (&topology.settings().dialer, None),
    };
    let asked = async {
        let connection = match open {
            Some(connection) => connection,
            None => dialer.dial(address).await?,
        };
        let report = match master {
            Some(master) => {
                let (shard, trusted) =
                    sentinel::ask(&connection, address, master, caught_up).await?;
                Report { shards: vec![shard], members: Vec::new(), trusted }
            }
            None => ask_cluster(&connection, address).await?,
        };
        Ok((address.clone(), connection, report))
    };
    asked.await.map_err(|error: Error| match (error.kind(), master) {
        (crate::ErrorKind::Refused, Some(_)) => error.noting(format_args!(
            "sentinel {address}; its login is given by sentinel_user and sentinel_password"
        )),
        _ => error,
    })
}

async fn ask_cluster(connection: &Connection, address: &Address) -> Result<Report> {
    let reply = connection.exchange(redis::pipe().cmd("CLUSTER").arg("SLOTS"), 1).await?.pop();
    let reply = reply.ok_or_else(error::unexpected)?;
    if has_error(&reply, "cluster support disabled") {
        return Err(Error::invalid(format!("{address} is not part of a cluster: use redis://")));
    }
    let mut report = Report { shards: Vec::new(), members: Vec::new(), trusted: true };
    for range in parse::<Vec<Value>>(reply)? {
        let Value::Array(range) = range else { return Err(error::unexpected()) };
        let [first, last, nodes @ ..] = range.as_slice() else { return Err(error::unexpected()) };
        // The primary, then those replicas that the majority has not declared failed.
        let nodes: Vec<_> = nodes.iter().filter_map(|node| address_of(node, address)).collect();
        report.shards.push(Shard {
            slots: parse(first.clone())?..=parse(last.clone())?,
            primary: nodes.first().ok_or_else(error::unexpected)?.clone(),
            replicas: if nodes.len() > 1 { Verdict::Following } else { Verdict::Gone },
            candidates: nodes.len().saturating_sub(1).try_into().ok(),
            confirmed_at: None,
        });
        report.members.extend(nodes);
    }
    if report.shards.is_empty() {
        return Err(Error::unreachable(format_args!("{address} knows of no slots yet")));
    }
    Ok(report)
}

fn address_of(node: &Value, informant: &Address) -> Option<Address> {
    let [host, port, ..] = node.as_sequence()? else { return None };
    let host: Option<String> = parse(host.clone()).ok()?;
    Some(Address::announced(&host.unwrap_or_default(), parse(port.clone()).ok()?, informant))
}
