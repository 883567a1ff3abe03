//! Makes the checks that a server's [health](super::health) calls for: after it has started,
//! evicted keys or been promoted. Nothing here is done for each lock.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::health::{Findings, Start};
use super::node::{Node, Role};
use super::replication::Replica;
use super::topology::Topology;
use super::{error, keys, migration, scripts};
use crate::base::error::Result;

/// How long a client that has noticed an event of unknown age waits for a witness to confirm it.
/// It is well over the time that a monitor takes to reconnect, or to see an eviction.
const WITNESS_TIME: Duration = Duration::from_secs(1);
/// How long a replica has to show itself, where the primary does not list them.
const REPLICA_PROBE_MS: &str = "20";
/// A server that is evicting sinks to about this percentage of its memory when a large key or a
/// client's buffer goes.
const LATELY_FULL: u64 = 80;

struct Checker<'a> {
    topology: &'a Topology,
    node: &'a Node,
    connection: &'a Connection,
}

/// As notice.lua gives it.
struct Note {
    date: u64,
    /// Until when grants do not count, if a witness has confirmed the event.
    pause: Option<Instant>,
}

/// Makes the checks that are due, if any.
pub(super) async fn run_due(
    topology: &Topology,
    node: &Node,
    connection: &Connection,
) -> Result<()> {
    if node.state().health.due().is_none() {
        return Ok(());
    }
    // Boxed, to keep the future of every request small.
    Box::pin(Checker { topology, node, connection }.run()).await
}

/// Looks again at slots that are refused, since no event tells of their repair. Requests need not
/// wait for this: only another failover can add to them.
pub(super) async fn recheck_half_moved(topology: &Topology, node: &Node) -> Result<()> {
    if node.state().health.refuses_slots() {
        let (connection, _) = node.connection_or_spare(Role::Other).await?;
        let _turn = node.checking.lock().await;
        let found = migration::half_moved(topology, node, &connection).await?;
        node.state().health.rechecked(found);
    }
    Ok(())
}

/// Whether a server with an AOF has each write on disk before it answers. `None` if it will not say.
pub(super) async fn syncs_every_write(connection: &Connection) -> Result<Option<bool>> {
    let config = config(connection, "*appendfsync*").await?;
    let pauses = config.get("no-appendfsync-on-rewrite").is_some_and(|it| it == "yes");
    Ok(config.get("appendfsync").map(|policy| policy == "always" && !pauses))
}

/// The settings that match the pattern, if the server will say.
pub(super) async fn config(
    connection: &Connection,
    pattern: &str,
) -> Result<HashMap<String, String>> {
    Ok(connection.query_if_allowed(&["CONFIG", "GET", pattern]).await?.unwrap_or_default())
}

impl Checker<'_> {
    async fn run(self) -> Result<()> {
        let _turn = self.node.checking.lock().await;
        let Some((checks, mut found)) = self.node.state().health.due() else { return Ok(()) };
        if let Some(start) = checks.start {
            self.date_start(start, &mut found).await?;
        }
        if let Some((count, is_witness)) = checks.evictions {
            found.evicted_until = found.evicted_until.max(self.date(count, is_witness).await?);
        }
        if checks.migrations {
            found.half_moved =
                migration::half_moved(self.topology, self.node, self.connection).await?;
        }
        if checks.replicas && self.topology.detects_replicas() {
            let acks: Option<u64> =
                self.connection.query_if_allowed(&["WAIT", "1", REPLICA_PROBE_MS]).await?;
            self.node.saw_replica(if acks > Some(0) { Replica::Current } else { Replica::Absent });
            self.node.state().replication.cannot_wait = acks.is_none();
        }
        self.node.state().health.checked(checks, found);
        Ok(())
    }

    async fn date_start(&self, start: Start, found: &mut Findings) -> Result<()> {
        if start.safe_at.is_none() {
            let known = found.start_notice.filter(|_| start.is_witness);
            let note = self.notice(keys::STARTED, None, known).await?;
            found.start_notice = note.as_ref().map(|note| note.date);
            found.started_until = note.and_then(|note| note.pause);
            return Ok(());
        }
        let has_aof = self.node.state().health.info.as_ref().is_some_and(|info| info.has_aof);
        if !has_aof || syncs_every_write(self.connection).await? != Some(true) {
            found.started_until = start.safe_at;
            // For the sake of users who may not ask.
            if start.is_witness {
                self.notice(keys::STARTED, None, Some(0)).await?;
            }
        }
        Ok(())
    }

    /// Until when grants do not count, because the number of evictions has come to `count`.
    async fn date(&self, count: u64, is_witness: bool) -> Result<Option<Instant>> {
        let info = self.node.state().health.info.clone();
        // A full server keeps evicting, and the next client need not wait to hear that.
        let is_recent = is_witness || info.is_some_and(|info| info.fullness(LATELY_FULL).is_some());
        let note = self.notice(keys::EVICTED, Some(count), is_recent.then_some(0)).await?;
        Ok(note.and_then(|note| note.pause))
    }

    /// Runs notice.lua, for a start unless `evictions` is given. `None` if no note can be kept.
    async fn notice(
        &self,
        key: &str,
        evictions: Option<u64>,
        mut known: Option<u64>,
    ) -> Result<Option<Note>> {
        let key = match self.topology.first_slot_of(self.node) {
            Some(slot) if self.topology.is_cluster() => keys::in_slot(key, slot),
            _ => key.to_owned(),
        };
        let mut has_waited = false;
        loop {
            let witness = known.take().map(|date| date.to_string()).unwrap_or_default();
            let call = |is_news: bool| {
                let mut call = scripts::NOTICE.call(1);
                call.arg(&key).arg(evictions.unwrap_or(0)).arg(is_news).arg(&witness).take()
            };
            let mut reply = self.connection.ask(&call(false)).await?;
            // A snapshot brings back the note, but no server keeps its scripts over a restart.
            if error::has_error(&reply, "NOSCRIPT") {
                let call = scripts::NOTICE.with_source(&call(evictions.is_none()));
                reply = self.connection.ask(&call).await?;
            }
            let (date, age, is_confirmed) = match error::parse::<(u64, u64, bool)>(reply) {
                Ok((date, age, is_confirmed)) => (date, Duration::from_millis(age), is_confirmed),
                Err(error) if error::is_starting(&error) => return Err(error),
                Err(_) => return Ok(None),
            };
            if is_confirmed || age >= WITNESS_TIME || std::mem::replace(&mut has_waited, true) {
                let left = self.topology.common.lease.saturating_sub(age);
                return Ok(Some(Note { date, pause: is_confirmed.then(|| Instant::now() + left) }));
            }
            sleep(WITNESS_TIME - age).await;
        }
    }
}
