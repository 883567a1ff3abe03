//! The settings of MySQL and MariaDB that weaken a promise.

use super::fitness::not_innodb;
use crate::base::diagnosis::{Finding, Severity};
use crate::base::error::Result;
use crate::store::MAX_RECORD_BYTES;
use crate::store::sql::diagnose::{self as common, Settings};
use crate::store::sql::lazy::LazyConnection;
use crate::store::sql::records::largest_body;

const SETTINGS: &str = "\
    SHOW GLOBAL VARIABLES WHERE Variable_name IN ('version', 'innodb_flush_log_at_trx_commit', \
        'log_bin', 'sync_binlog', 'binlog_format', 'read_only', 'max_allowed_packet') \
        OR Variable_name LIKE 'rpl_semi_sync%';\
    SELECT 'replicas', 'on' FROM information_schema.processlist \
        WHERE command LIKE 'Binlog Dump%' LIMIT 1;\
    SELECT 'not_innodb', table_name FROM information_schema.tables \
        WHERE table_schema = DATABASE() AND engine <> 'InnoDB' \
        AND table_name IN ('fencepost_row_locks', 'fencepost_fences', 'fencepost_once');";

pub(super) async fn run(connection: &LazyConnection) -> Result<(String, Vec<Finding>)> {
    let (fitness, has_tables) = connection.examine().await?;
    let settings = Settings::read(connection, SETTINGS).await?;
    let mut findings = [fitness.findings, durability(&settings), obstacles(&settings)].concat();
    if !settings.is("read_only", "off") {
        findings.push(common::read_only());
    } else if has_tables && !logs_statements(&settings) && fitness.obstacle.is_none() {
        findings.extend(common::missing_rights(connection).await?);
    }
    let server = match settings.get("version").split_once("-MariaDB") {
        Some((version, _)) => format!("MariaDB {version}"),
        None => format!("MySQL {}", settings.get("version")),
    };
    Ok((server, findings))
}

fn durability(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut require = |name: &str, good: &[&str]| {
        let value = settings.get(name);
        if !good.contains(&value) {
            findings
                .push(common::forgetful(&format!("{name} is {value}"), &format!("set {name} = 1")));
        }
    };
    require("innodb_flush_log_at_trx_commit", &["1", "3"]);
    if settings.is("log_bin", "on") {
        require("sync_binlog", &["1"]);
    }
    if settings.is("replicas", "on") && !always_waits_for_a_replica(settings) {
        findings.push(common::unacknowledged_replicas(
            "turn on semi-synchronous replication, with the wait point AFTER_SYNC, a timeout of a \
             day or more, and waiting also while no replica is connected",
        ));
    }
    findings
}

/// By default, semi-synchronous replication stops waiting after 10 s. A primary that is cut off
/// then goes on granting while a replica is promoted.
fn always_waits_for_a_replica(settings: &Settings) -> bool {
    const DAY_MS: u64 = 24 * 60 * 60 * 1000;
    [("master", "slave"), ("source", "replica")].into_iter().any(|(primary, replica)| {
        let name = |setting: &str| format!("rpl_semi_sync_{primary}_{setting}");
        settings.is(&name("enabled"), "on")
            && settings.is(&name("wait_point"), "after_sync")
            && settings.is(&name(&format!("wait_no_{replica}")), "on")
            && settings.get(&name("timeout")).parse().is_ok_and(|ms: u64| ms >= DAY_MS)
    })
}

fn obstacles(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::from_iter(not_innodb(settings.get("not_innodb")));
    if logs_statements(settings) {
        findings.push(Finding::new(
            "binlog-format",
            Severity::Error,
            "binlog_format is STATEMENT, with which InnoDB refuses to write at READ COMMITTED",
            "set binlog_format = ROW",
        ));
    }
    if settings
        .get("max_allowed_packet")
        .parse()
        .map(largest_body)
        .is_ok_and(|most| most < MAX_RECORD_BYTES)
    {
        findings.push(Finding::new(
            "packet-size",
            Severity::Warning,
            "max_allowed_packet is too small for the largest run-once results",
            "set max_allowed_packet to 4M or more",
        ));
    }
    findings
}

fn logs_statements(settings: &Settings) -> bool {
    settings.is("log_bin", "on") && settings.is("binlog_format", "statement")
}

#[test]
fn semi_synchronous_replication_that_can_stop_waiting_does_not_count() {
    let waits = |change: (&str, &str)| {
        let sound = [("enabled", "ON"), ("wait_point", "AFTER_SYNC"), ("wait_no_slave", "ON")];
        let all = sound.into_iter().chain([("timeout", "4294967295"), change]);
        let named = all.map(|(name, value)| (format!("rpl_semi_sync_master_{name}"), value.into()));
        always_waits_for_a_replica(&Settings(named.collect()))
    };
    assert!(waits(("enabled", "ON")));
    for weak in [("timeout", "10000"), ("wait_point", "AFTER_COMMIT"), ("wait_no_slave", "OFF")] {
        assert!(!waits(weak), "{weak:?}");
    }
}
