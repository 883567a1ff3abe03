//! Checks the primaries' settings against the promises.

use redis::Value;

use super::connection::Connection;
use super::info::{self, Info};
use super::node::{Node, Role};
use super::settings::Replicas;
use super::{Redis, checks, cluster_nodes, error};
use crate::base::diagnosis::Finding;
use crate::base::diagnosis::Severity::{Error, Note, Warning};
use crate::base::error::Result;

const FULL_COVERAGE: &str = "cluster-require-full-coverage";

impl Redis {
    pub(super) async fn examine(&self) -> Result<(String, Vec<Finding>)> {
        let topology = &self.topology;
        let mut server = "Redis".to_owned();
        let mut findings: Vec<Finding> = Vec::new();
        for node in topology.nodes() {
            let found = match self.examine_node(&node, &mut server).await {
                Err(error) if error.is_outage() && topology.is_cluster() => {
                    let problem = format!("a primary does not serve its locks: {error}");
                    vec![Finding::new("shard", Error, problem, "restart it, or fail it over")]
                }
                found => found?,
            };
            // The nodes of a cluster are usually set up alike.
            for mut finding in found {
                if !findings.iter().any(|seen| seen.problem.starts_with(&finding.problem)) {
                    if topology.is_cluster() {
                        finding.problem += &format!(" (first seen on {})", node.address);
                    }
                    findings.push(finding);
                }
            }
        }
        if topology.settings().ignore_data_loss {
            findings.push(Finding::new(
                "data-loss",
                Warning,
                "the URL has ignore_data_loss=true, so a restart or an eviction lets in a second holder",
                "remove the option, unless this is a throwaway server",
            ));
        }
        if !self.listener.hears() {
            findings.push(Finding::new(
                "wake-ups",
                Note,
                "pub/sub is not available, so waiters poll and hand-offs are slower",
                "allow this user HELLO, PUBLISH and SUBSCRIBE, and the channels fencepost:*",
            ));
        }
        Ok((server, findings))
    }

    async fn examine_node(&self, node: &Node, server: &mut String) -> Result<Vec<Finding>> {
        let connection = &*node.connection_or_spare(Role::Other).await?.0;
        let mut found = Vec::new();
        if let Some(text) = &connection.query_if_allowed::<String>(&["INFO"]).await? {
            *server = version(text);
            let info = Info::parse(text);
            found.extend(memory(&info));
            found.extend(persistence(connection, &info).await?);
            let may_wait = allows(connection, &["WAIT", "0", "0"]).await?;
            let asked = self.topology.settings().replicas;
            found.extend(replication(text, asked, node.acks(), may_wait));
        } else {
            found.push(Finding::new(
                "unchecked",
                Warning,
                "INFO is refused, so evictions go unseen, and a restart is noticed only by a client \
                 that was connected: either can let in a second holder",
                "allow this user INFO",
            ));
        }
        if self.topology.is_cluster() && cluster_nodes::ask(connection).await?.is_none() {
            found.push(Finding::new(
                "unchecked",
                Warning,
                "CLUSTER NODES is refused, so a failover during a slot's migration goes unseen, and \
                 can let in a second holder",
                "allow this user CLUSTER NODES",
            ));
        }
        if self.topology.is_cluster()
            && checks::config(connection, FULL_COVERAGE).await?.values().any(|it| it == "yes")
        {
            found.push(Finding::new(
                "coverage",
                Warning,
                format!(
                    "{FULL_COVERAGE} is yes, so one dead shard ends the locks of all the others"
                ),
                format!("set {FULL_COVERAGE} no on every node"),
            ));
        }
        if !allows(connection, &["SCAN", "0", "COUNT", "1"]).await? {
            let problem = "SCAN is refused, so locks can be looked at by name but not listed";
            found.push(Finding::new("rights", Note, problem, "allow this user SCAN"));
        }
        Ok(found)
    }
}

async fn allows(connection: &Connection, words: &[&str]) -> Result<bool> {
    let reply = connection.ask(redis::Cmd::new().arg(words)).await?;
    // A replica has its own way of refusing WAIT, and a finding of its own.
    Ok(error::has_error(&reply, "replica") || error::if_allowed::<Value>(reply)?.is_some())
}

fn version(text: &str) -> String {
    match (info::field(text, "valkey_version"), info::field(text, "redis_version")) {
        (Some(version), _) => format!("Valkey {}", version.escape_debug()),
        (None, Some(version)) => format!("Redis {}", version.escape_debug()),
        (None, None) => "Redis".to_owned(),
    }
}

fn memory(info: &Info) -> Option<Finding> {
    if matches!(&*info.policy, "" | "noeviction") {
        return (1..=info.used_memory).contains(&info.max_memory).then(|| {
            let problem = "memory has reached maxmemory, so no new lock can be taken";
            Finding::new("memory", Error, problem, "raise maxmemory, or delete other data")
        });
    }
    Some(Finding::new(
        "eviction",
        // Without a limit nothing is evicted, but a hosted server may hide its limit.
        if info.may_evict() { Warning } else { Note },
        format!(
            "maxmemory-policy is {}: once memory nears maxmemory, nothing is granted, and a holder \
             whose key is evicted loses its lock",
            info.policy.escape_debug()
        ),
        "set maxmemory-policy noeviction, or keep locks on a server that is not a cache",
    ))
}

async fn persistence(connection: &Connection, info: &Info) -> Result<Option<Finding>> {
    let syncs =
        if info.has_aof { checks::syncs_every_write(connection).await? } else { Some(false) };
    let cause = match syncs {
        Some(true) => return Ok(None),
        Some(false) if info.has_aof => {
            "not every write is synced, so a crash of the host can forget the latest run-once records"
        }
        Some(false) => "appendonly is off, so a restart can forget run-once records",
        None => {
            let problem = "CONFIG GET is refused, so appendfsync could not be checked, and nothing \
                           is granted for a lease after each start";
            return Ok(Some(Finding::new(
                "unchecked",
                Note,
                problem,
                "allow this user CONFIG GET",
            )));
        }
    };
    Ok(Some(Finding::new(
        "persistence",
        Warning,
        format!(
            "{cause}, whose work then runs again; and nothing is granted for a lease after each start"
        ),
        "set appendonly yes, appendfsync always and no-appendfsync-on-rewrite no",
    )))
}

fn replication(text: &str, asked: Replicas, acks: u16, may_wait: bool) -> Option<Finding> {
    if info::field(text, "role")? != "master" {
        let problem = "this server is a replica, so it cannot grant locks";
        let remedy = "give the primary's address, or a redis+sentinel:// URL";
        return Some(Finding::new("read-only", Error, problem, remedy));
    }
    let connected = info::number(text, "connected_slaves")?;
    let acks = if may_wait || asked != Replicas::Auto { u64::from(acks) } else { 0 };
    let (severity, problem, remedy) = if connected < acks {
        (
            Error,
            format!(
                "a grant needs {acks} replicas to acknowledge it, and {connected} are connected"
            ),
            "bring the replicas back, or lower the URL's replicas option".to_owned(),
        )
    } else if connected > acks {
        (
            if acks == 0 { Warning } else { Note },
            format!(
                "a grant waits for {acks} of {connected} replicas, so a failover to one that lags \
                 can forget it and let in a second holder"
            ),
            if may_wait {
                format!("add replicas={connected} to the URL, or protect writes with the token")
            } else {
                "allow this user WAIT, or protect writes with the token".to_owned()
            },
        )
    } else {
        return None;
    };
    Some(Finding::new("replicas", severity, problem, remedy))
}
