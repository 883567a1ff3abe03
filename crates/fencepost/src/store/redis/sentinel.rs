//! What one sentinel says of a primary and its replicas.

use std::collections::HashMap;
use std::time::Duration;

use redis::{Pipeline, Value};
use tokio::time::Instant;

use super::cluster_nodes::oldest_of_majority;
use super::dialer::Address;
use super::error::{self, has_error, parse};
use super::replication::ReplicaReport;
use super::topology::Shard;
use crate::base::error::{Error, Result};

/// A sentinel pings each peer once a second, at moments of its own. So one that is cut off may
/// take a replica for dead that much before it misses its quorum.
const SURELY_MS: u64 = 2000;

/// A primary, a replica or another sentinel.
type Peer = HashMap<String, String>;

pub(super) fn questions(master: &str) -> Pipeline {
    let mut questions = redis::pipe();
    for question in ["get-master-addr-by-name", "master", "replicas", "ckquorum", "sentinels"] {
        questions.cmd("SENTINEL").arg(question).arg(master);
    }
    questions
}

/// The shard, and whether the sentinel has a quorum, from its replies to the [`questions`].
pub(super) fn read(
    replies: Vec<Value>,
    asked_at: Instant,
    address: &Address,
    master: &str,
    caught_up: bool,
) -> Result<(Shard, bool)> {
    let [primary, summary, replicas, quorum, sentinels] =
        replies.try_into().map_err(|_| error::unexpected())?;
    if has_error(&primary, "unknown command") {
        return Err(Error::invalid(format!("{address} is not a sentinel")));
    }
    let (host, port) = parse::<Option<(String, u16)>>(primary)?.ok_or_else(|| {
        Error::invalid(format!("sentinel {address} watches no master named {master:?}"))
    })?;
    let has_quorum = !has_error(&quorum, "NOQUORUM");
    // To a sentinel that is cut off, replicas look down just when one is about to take over.
    let is_quorate = parse::<String>(quorum).is_ok();
    let is_informed = caught_up && is_quorate;
    let summary = parse::<Peer>(summary).unwrap_or_default();
    // One with `replica-announced no` is counted but not listed, and can be promoted all the same.
    let replicas = parse::<Vec<Peer>>(replicas).ok();
    let replicas = replicas.filter(|all| number(&summary, "num-slaves") == Some(all.len() as u64));
    let report = match &replicas {
        Some(all) if all.is_empty() => ReplicaReport::Gone,
        _ if !is_informed => ReplicaReport::Unknown,
        Some(all) if all.iter().all(is_down) => ReplicaReport::Gone,
        Some(all) if all.iter().all(is_behind) => ReplicaReport::Behind,
        _ => ReplicaReport::Following,
    };
    let sentinels = parse::<Vec<Peer>>(sentinels).ok();
    let can_confirm = sentinels.is_some() && (is_quorate || !has_quorum);
    let age = last_confirmed(&summary, replicas.as_deref(), sentinels);
    // A new client need not wait to see for itself that the primary has outlived these.
    let is_lost = |replica: &&Peer| {
        let outlived = age.is_some_and(|age| absence(replica) > age.saturating_add(SURELY_MS));
        is_informed && (outlived || is_down(replica))
    };
    let lost = replicas.iter().flatten().filter(is_lost).count() as u64;
    let candidates = number(&summary, "num-slaves").filter(|_| can_confirm);
    let candidates = candidates.and_then(|all| all.saturating_sub(lost).try_into().ok());
    let confirmed_at = age.and_then(|age| asked_at.checked_sub(Duration::from_millis(age)));
    let shard = Shard::whole(Address::announced(&host, port, address), report);
    Ok((Shard { candidates, confirmed_at, ..shard }, has_quorum))
}

/// How many milliseconds ago the sentinel had heard both the primary and those without whom it
/// cannot be replaced: a majority of the sentinels, or else all the replicas.
fn last_confirmed(
    primary: &Peer,
    replicas: Option<&[Peer]>,
    sentinels: Option<Vec<Peer>>,
) -> Option<u64> {
    // Any other flag means that it is suspect, or is being replaced.
    primary.get("flags").filter(|flags| *flags == "master")?;
    let majority =
        sentinels.and_then(|all| oldest_of_majority(all.iter().map(silence).chain([0]).collect()));
    let replicas = replicas.and_then(|all| all.iter().filter(|it| !is_down(it)).map(silence).max());
    Some(majority.into_iter().chain(replicas).min()?.max(silence(primary)))
}

fn number(peer: &Peer, field: &str) -> Option<u64> {
    peer.get(field)?.parse().ok()
}

fn silence(peer: &Peer) -> u64 {
    number(peer, "last-ok-ping-reply").unwrap_or(u64::MAX)
}

/// For how many milliseconds the replica has been silent, or without its primary.
fn absence(replica: &Peer) -> u64 {
    silence(replica).max(number(replica, "master-link-down-time").unwrap_or(0))
}

fn is_down(replica: &Peer) -> bool {
    number(replica, "s-down-time").is_some_and(|time| time >= SURELY_MS)
}

fn is_behind(replica: &Peer) -> bool {
    let says = |field, value| replica.get(field).is_some_and(|it| it == value);
    silence(replica) >= SURELY_MS
        || says("role-reported", "master")
        || says("master-link-status", "err")
}
