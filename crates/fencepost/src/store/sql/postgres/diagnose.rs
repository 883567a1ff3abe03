//! The settings of PostgreSQL that weaken a promise.

use std::sync::Arc;

use super::listener::Listener;
use crate::base::diagnosis::{Finding, Severity};
use crate::base::error::Result;
use crate::store::sql::diagnose::{self as common, Settings};
use crate::store::sql::lazy::LazyConnection;

const SETTINGS: &str = "\
    SELECT name, setting FROM pg_settings WHERE name IN ('server_version', 'fsync', \
        'full_page_writes', 'synchronous_commit', 'synchronous_standby_names', \
        'transaction_read_only', 'autovacuum');\
    SELECT 'replicas', 'on' FROM pg_stat_replication LIMIT 1;\
    SELECT 'unlogged', oid::regclass::text FROM pg_class WHERE relpersistence = 'u' \
        AND relname IN ('fencepost_fences', 'fencepost_once');";

pub(super) async fn run(
    connection: &Arc<LazyConnection>,
    listener: &Listener,
) -> Result<(String, Vec<Finding>)> {
    let (fitness, has_tables) = connection.examine().await?;
    let settings = Settings::read(connection, &connection.connector().standalone(SETTINGS)).await?;
    let mut findings = weaknesses(&settings);
    if settings.is("transaction_read_only", "on") {
        findings.push(common::read_only());
    } else if fitness.obstacle.is_none() {
        if has_tables {
            findings.extend(common::missing_rights(connection).await?);
        }
        if !listener.works(connection).await {
            findings.push(Finding::new(
                "wake-ups",
                Severity::Note,
                "LISTEN does not work here, as is usual behind a pooler, so waiters poll",
                "for quicker hand-offs and fewer queries, connect to PostgreSQL directly",
            ));
        }
    }
    findings.extend(fitness.findings);
    Ok((format!("PostgreSQL {}", settings.get("server_version")), findings))
}

fn weaknesses(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    for name in ["fsync", "full_page_writes"].into_iter().filter(|name| settings.is(name, "off")) {
        findings.push(common::forgetful(&format!("{name} is off"), &format!("set {name} = on")));
    }
    let unlogged = settings.get("unlogged");
    if !unlogged.is_empty() {
        let remedy = format!("ALTER TABLE {unlogged} SET LOGGED");
        findings.push(common::forgetful(&format!("{unlogged} is unlogged"), &remedy));
    }
    if settings.is("synchronous_commit", "off") {
        findings.push(Finding::new(
            "synchronous-commit",
            Severity::Warning,
            "synchronous_commit is off. Locks turn it on for their own commits, but a crash can \
             lose your transactions, with their fences and run-once records, after they commit",
            "set synchronous_commit = on",
        ));
    }
    if settings.is("synchronous_commit", "local") && settings.is("replicas", "on") {
        findings.push(Finding::new(
            "synchronous-commit",
            Severity::Warning,
            "synchronous_commit is local. Locks turn it on for their own commits, but a failover \
             can lose your transactions, with their fences and run-once records, after they commit",
            "set synchronous_commit = on",
        ));
    }
    if settings.is("replicas", "on") && settings.get("synchronous_standby_names").is_empty() {
        findings.push(common::unacknowledged_replicas(
            "name the standbys that may be promoted in synchronous_standby_names",
        ));
    }
    if settings.is("autovacuum", "off") {
        findings.push(Finding::new(
            "autovacuum",
            Severity::Note,
            "autovacuum is off, so fencepost's tables grow and locks slow down",
            "set autovacuum = on",
        ));
    }
    findings
}
