//! The set-ups of MySQL and MariaDB on which we grant nothing.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::base::diagnosis::{Finding, Severity};
use crate::base::error::{Error, Result};
use crate::store::sql::connection::{Connection, Row};
use crate::store::sql::connector::Fitness;
use crate::store::sql::diagnose::Settings;
use crate::store::sql::dialect::joined;
use crate::store::sql::failure::to_error;
use crate::store::sql::statements::STRIPES;

/// The URL option of those who see to it themselves that all clients use one server.
pub(super) const IGNORE_OTHER_PRIMARIES: &str = "ignore_other_primaries";

const NOT_INNODB: &str = "FROM information_schema.tables WHERE table_schema = DATABASE() \
    AND table_name IN ('fencepost_tickets', 'fencepost_counters', 'fencepost_records') \
    AND engine <> 'InnoDB'";

/// What any user may ask.
const VARIABLES: &str = "\
    SHOW GLOBAL VARIABLES WHERE Variable_name IN ('version', 'read_only', \
        'group_replication_single_primary_mode', 'group_replication_group_name', \
        'hostname', 'port', 'server_id', 'max_allowed_packet');\
    SHOW GLOBAL STATUS WHERE Variable_name IN ('Slaves_running', 'wsrep_cluster_size');";

/// The same counts in a form that a subquery can use, which only MariaDB has.
const OTHER_PRIMARIES: &str = "FROM information_schema.global_status \
    WHERE variable_name = 'SLAVES_RUNNING' AND variable_value <> '0' \
    OR variable_name = 'WSREP_CLUSTER_SIZE' AND variable_value NOT IN ('0', '1')";

/// Also sets `message_bytes` to what the server takes.
pub(super) async fn examine(
    connection: &mut dyn Connection,
    ignores_others: bool,
    message_bytes: &AtomicUsize,
) -> Result<Fitness> {
    let rows =
        connection.run(format!("{VARIABLES}SELECT 'engine', table_name {NOT_INNODB};")).await;
    let settings = Settings::of(&rows.map_err(to_error)?)?;
    message_bytes.store(settings.get("max_allowed_packet").parse().unwrap_or(usize::MAX), Relaxed);
    let is_mariadb = settings.get("version").contains("MariaDB");
    // This shows more, but takes a right that few users have.
    let sources = if is_mariadb { "SHOW ALL SLAVES STATUS" } else { "SHOW REPLICA STATUS" };
    let has_source = match connection.run(sources.to_owned()).await {
        Ok(sources) => sources.iter().any(|source| is_followed(source, is_mariadb)),
        Err(sqlx::Error::Database(_)) => false,
        Err(error) => return Err(to_error(error)),
    };
    let severity = if ignores_others { Severity::Warning } else { Severity::Error };
    let mut findings = Vec::from_iter(not_innodb(settings.get("engine")));
    if has_source || !["", "0"].contains(&settings.get("Slaves_running")) {
        findings.push(replica(severity));
    }
    let is_galera = !["", "0", "1"].contains(&settings.get("wsrep_cluster_size"));
    let is_group = settings.is("group_replication_single_primary_mode", "off")
        && !settings.get("group_replication_group_name").is_empty();
    if is_galera || is_group {
        findings.push(several_primaries(severity));
    }

    // It fails once the subquery has a second row.
    let mut rows = format!("SELECT 1 UNION ALL SELECT 2 {NOT_INNODB}");
    if is_mariadb && !ignores_others {
        rows += &format!(" UNION ALL SELECT 3 {OTHER_PRIMARIES}");
    }
    let preparation = fill_counters();
    let recheck = format!("SET @fencepost = ({rows});{preparation}");
    let mut fitness = Fitness { preparation, ..Fitness::of(findings, recheck) };
    if settings.is("read_only", "off") {
        fitness.server = ["hostname", "port", "server_id"].map(|name| settings.get(name)).join(" ");
    } else {
        // In a failover, clients may reach the next primary before it is promoted.
        fitness.obstacle = fitness.obstacle.map(|it| Error::unreachable(it).answered());
    }
    Ok(fitness)
}

/// A statement that makes the counters that are missing, in a transaction of its own.
///
/// A join must find its counter there. MariaDB frees a row that a transaction has inserted a moment
/// before readers see that commit, so the next join could overlook the ticket ahead of it.
fn fill_counters() -> String {
    let stripes = joined((1..STRIPES).map(|stripe| format!("UNION ALL SELECT {stripe}")), " ");
    format!(
        "INSERT INTO fencepost_counters (stripe, highest) \
         SELECT n, 0 FROM (SELECT 0 AS n {stripes}) AS stripes, \
         (SELECT COUNT(*) AS found FROM fencepost_counters) AS counters \
         WHERE found < {STRIPES} AND CONCAT(@@global.read_only) IN ('0', 'OFF') ORDER BY n \
         ON DUPLICATE KEY UPDATE highest = highest;"
    )
}

/// A promoted server often keeps its old source, with both threads stopped by hand. One that
/// stopped at an error is still a replica.
fn is_followed(source: &Row, is_mariadb: bool) -> bool {
    // Their names differ between servers, and MariaDB has two more columns in front.
    let [receiver, applier, error] =
        [10, 11, 18].map(|column| column + 2 * usize::from(is_mariadb));
    let says = |column, value| source.text(column).is_ok_and(|text| text == value);
    !(says(receiver, "No") && says(applier, "No") && says(error, "0"))
}

fn replica(severity: Severity) -> Finding {
    let problem = "this server replicates from another, whose clients would not see a lock that is taken here";
    let remedy = format!(
        "point the URL at the primary, or if this server has taken over, run STOP REPLICA and \
         RESET REPLICA ALL on it. If all clients only ever use this server, add \
         {IGNORE_OTHER_PRIMARIES}=true to the URL"
    );
    Finding::new("replica", severity, problem, remedy)
}

fn several_primaries(severity: Severity) -> Finding {
    let problem =
        "several servers of this cluster take writes, and a lock needs them all in one order";
    let remedy = format!(
        "send every client to the same server, and add {IGNORE_OTHER_PRIMARIES}=true to the URL"
    );
    Finding::new("several-primaries", severity, problem, remedy)
}

/// `table` is empty if there is no such table.
pub(super) fn not_innodb(table: &str) -> Option<Finding> {
    let problem =
        format!("{table} is not an InnoDB table, and without transactions locks do not exclude");
    let remedy = format!("ALTER TABLE {table} ENGINE = InnoDB");
    (!table.is_empty()).then(|| Finding::new("engine", Severity::Error, problem, remedy))
}
