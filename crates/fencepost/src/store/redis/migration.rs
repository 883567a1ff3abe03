//! Finds the slots whose migration a failover has cut into.
//!
//! Replicas are not told of a migration. So one that is promoted takes the keys that have moved to
//! be absent, and only the target's mark shows otherwise.

use std::time::Duration;

use futures_util::future::join_all;

use super::cluster_nodes::{self, IMPORTING, MIGRATING, Primary};
use super::connection::Connection;
use super::dialer::Address;
use super::health::HalfMoved;
use super::node::{Node, Role};
use super::topology::Topology;
use crate::base::error::{Error, Result};
use crate::base::timeout::within;

/// How long another primary has to say which slots it imports.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// Asks every other primary that the cluster has not marked as failed. Silence is no answer: one
/// that this client cannot reach may serve others.
pub(super) async fn half_moved(
    topology: &Topology,
    node: &Node,
    connection: &Connection,
) -> Result<HalfMoved> {
    let Some(own) = cluster_nodes::ask(connection).await? else { return Ok(HalfMoved::default()) };
    // A login and a question, where every answer is as slow as this node's.
    let limit = ANSWER_TIME + 3 * connection.round_trip;
    let others = cluster_nodes::other_primaries(&own, &node.address.host);
    let imports = join_all(others.iter().map(|other| async move {
        let address = Address::announced(other.host, other.port, &node.address);
        within(limit, imports_of(topology, other, &address)).await.map_err(|cause| {
            Error::unreachable(format_args!(
                "{} has taken over, perhaps in a slot's migration, so it is not used until \
                 {address} says which slots it imports, or the cluster marks that node as failed",
                node.address
            ))
            .noting(cause)
        })
    }));
    let imports: Result<Vec<_>> = imports.await.into_iter().collect();
    let migrating = cluster_nodes::marked(&own, MIGRATING);
    Ok(imports.map_or_else(HalfMoved::Unknown, |imports| {
        HalfMoved::Slots(
            imports.into_iter().flatten().filter(|it| !migrating.contains(it)).collect(),
        )
    }))
}

async fn imports_of(
    topology: &Topology,
    other: &Primary<'_>,
    address: &Address,
) -> Result<Vec<u16>> {
    let node = match other.first_slot {
        Some(slot) => topology.node_for(slot)?,
        // A target that owns no slot yet is in no route.
        None => topology.node_at(address.clone()),
    };
    let (connection, _) = node.connection_or_spare(Role::Other).await?;
    let Some(table) = cluster_nodes::ask(&connection).await? else { return Ok(Vec::new()) };
    if cluster_nodes::own_id(&table) != Some(other.id) {
        topology.common.stale_routes.notify_one();
        return Err(Error::unreachable(format_args!("{} is another node", node.address)));
    }
    Ok(cluster_nodes::marked(&table, IMPORTING))
}
