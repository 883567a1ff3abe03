//! Questions that any one primary can answer.

use std::time::{Duration, SystemTime};

use redis::{Cmd, Value};
use tokio::time::Instant;

use super::connection::first_success;
use super::node::{Node, Role};
use super::topology::Topology;
use super::{error, keys};
use crate::base::error::{Error, Result};

/// Makes sure that a primary serves keys, lets us in, and is what the URL says.
pub(super) async fn ping(topology: &Topology) -> Result<()> {
    if !topology.is_cluster() {
        let (started, node) = (Instant::now(), topology.node_for(0)?);
        let (connection, _) = node.connection_or_spare(Role::Tickets).await?;
        // Then opening it has proved all that.
        let is_standalone = node.state().health.info.as_ref().is_some_and(|it| it.is_standalone);
        if is_standalone && connection.opened_at > started {
            return Ok(());
        }
    }
    let probe = |node: &Node| match topology.first_slot_of(node) {
        Some(slot) if topology.is_cluster() => redis::cmd("EXISTS").arg(keys::absent(slot)).take(),
        // Two keys of different slots, which no cluster takes together.
        _ => redis::cmd("EXISTS").arg("fencepost:{a}").arg("fencepost:{b}").take(),
    };
    ask_any(topology, probe, |node, reply| {
        let Value::ServerError(reply) = reply else { return Ok(()) };
        let (text, address) = (error::text_of(&reply), &node.address);
        match reply.code() {
            // The first lock, or `diagnose`, says which right is missing.
            "NOPERM" => Ok(()),
            "MOVED" | "ASK" if topology.is_cluster() => Ok(()),
            "CROSSSLOT" | "MOVED" | "CLUSTERDOWN" if !topology.is_cluster() => {
                Err(error::part_of_a_cluster(address))
            }
            _ if text.contains("unknown command") => Err(Error::invalid(format!(
                "{address} keeps no keys; if it is a sentinel, use redis+sentinel://HOST/MASTER"
            ))),
            _ => Err(error::of_reply(&text)),
        }
    })
    .await
}

pub(super) async fn time(topology: &Topology) -> Result<SystemTime> {
    let (seconds, micros) =
        ask_any(topology, |_| redis::cmd("TIME"), |_, reply| error::parse(reply)).await?;
    let time = Duration::from_secs(seconds).saturating_add(Duration::from_micros(micros));
    SystemTime::UNIX_EPOCH.checked_add(time).ok_or_else(error::unexpected)
}

/// One dead primary of a cluster must not keep clients from starting.
async fn ask_any<T>(
    topology: &Topology,
    command: impl Fn(&Node) -> Cmd,
    read: impl Fn(&Node, Value) -> Result<T>,
) -> Result<T> {
    let mut nodes = topology.nodes();
    nodes.sort_by_cached_key(|node| node.ready(Role::Tickets).is_none());
    let (nodes, command, read) = (&nodes, &command, &read);
    first_success(nodes.len(), |index| async move {
        let node: &Node = &nodes[index];
        let (connection, _) = node.connection_or_spare(Role::Tickets).await?;
        read(node, connection.ask(&command(node)).await?)
    })
    .await
}
