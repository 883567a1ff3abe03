//! Checks a primary for as long as this client may have a ticket there.
//!
//! A holder renews only every third of its lease. This reconnects at once and asks often, so that
//! a holder hears of a restart or an eviction long before that.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::connection::{Connection, Task};
use super::node::{Node, Role};
use super::replication::{FAILOVER_TIME, Replica};
use super::topology::Topology;
use super::{checks, cluster_nodes};
use crate::base::error::Result;
use crate::base::timeout::{OPENING, PATIENCE, within};

const PERIOD: Duration = Duration::from_secs(1);
/// While the server may evict, or writes are stuck for want of a replica.
const SHORT_PERIOD: Duration = Duration::from_millis(400);
/// The least time between two turns, and so between two attempts to reconnect.
const REST: Duration = Duration::from_millis(100);

/// Has the node watched for a lease from now.
pub(super) fn keep(topology: &Arc<Topology>, node: &Arc<Node>) {
    let until = Instant::now() + topology.common.lease;
    match &mut node.state().watch {
        Some((end, _)) => *end = until,
        idle => {
            let task = Task::spawn(watch(Arc::downgrade(topology), Arc::downgrade(node)));
            *idle = Some((until, task));
        }
    }
}

async fn watch(topology: Weak<Topology>, weak: Weak<Node>) {
    loop {
        sleep(REST).await;
        let Some(node) = weak.upgrade() else { return };
        let is_urgent = {
            let state = node.state();
            state.health.may_evict() || state.replication.needs_confirming()
        };
        let closing = node.ready(Role::Tickets).map(|connection| connection.closing());
        drop(node);
        if let Some(closing) = closing {
            let _ = timeout(if is_urgent { SHORT_PERIOD } else { PERIOD } - REST, closing).await;
        }
        let Some((topology, node)) = topology.upgrade().zip(weak.upgrade()) else { return };
        if node.state().watch.take_if(|(until, _)| *until <= Instant::now()).is_some() {
            return node.state().health.unwatched();
        }
        let turned = turn(&topology, &node).await;
        // Also if the turn got no connection: a server that is full still serves another of ours.
        let rechecked = within(OPENING, checks::recheck_half_moved(&topology, &node)).await;
        if let Err(error) = turned.and(rechecked) {
            tracing::trace!(%error, address = %node.address, "no news of a Redis primary");
        }
    }
}

async fn turn(topology: &Topology, node: &Node) -> Result<()> {
    let lost_at = node.state().lost_replicas_at;
    // Only its name can tell: a new connection reaches whichever server is the primary now.
    if topology.detects_replicas() && lost_at.is_some_and(|at| at.elapsed() < FAILOVER_TIME) {
        node.retire_all();
    }
    let connection = within(PATIENCE, node.connection(Role::Tickets)).await?;
    within(PATIENCE, refresh(topology, node, &connection)).await?;
    within(OPENING, checks::run_due(topology, node, &connection)).await?;
    if topology.is_cluster() && node.state().replication.needs_confirming() {
        within(2 * PATIENCE, confirm(node, &connection)).await?;
    }
    Ok(())
}

async fn refresh(topology: &Topology, node: &Node, connection: &Connection) -> Result<()> {
    let (may_ask, may_wait) = {
        let state = node.state();
        (state.health.info.is_some(), !state.replication.cannot_wait)
    };
    if may_ask {
        let reply = connection.ask(&redis::cmd("INFO")).await?;
        node.check_epoch(connection)?;
        return node.take_info_reply(reply, false);
    }
    if may_wait && topology.detects_replicas() {
        if connection.query_if_allowed::<u64>(&["WAIT", "0", "0"]).await? > Some(0) {
            node.saw_replica(Replica::Current);
        }
    } else {
        // Any answer will do, and every user of ours has this right.
        connection.ask(&redis::cmd("TIME")).await?;
    }
    node.take_info(None, false);
    Ok(())
}

/// Finds out when a cluster's primary last heard from a majority of those that could replace it.
async fn confirm(node: &Node, connection: &Connection) -> Result<()> {
    let asked_at = Instant::now();
    let Some(table) = cluster_nodes::ask(connection).await? else {
        node.state().replication.ack_count.cannot_confirm = true;
        return Ok(());
    };
    let (seconds, micros): (u64, u64) = connection.query(&redis::cmd("TIME")).await?;
    let now = seconds.saturating_mul(1000).saturating_add(micros / 1000);
    let age = cluster_nodes::majority_heard(&table, now).map(Duration::from_millis);
    if let Some(at) = age.and_then(|age| asked_at.checked_sub(age)) {
        node.state().replication.confirmed(at);
    }
    Ok(())
}
