//! The set-ups of PostgreSQL on which we grant nothing.

use crate::base::diagnosis::{Finding, Severity};
use crate::base::error::Result;
use crate::sql::fault::Fault;
use crate::store::sql::connection::Connection;
use crate::store::sql::connector::Fitness;
use crate::store::sql::diagnose::Settings;
use crate::store::sql::dialect::Dialect;
use crate::store::sql::failure::to_error;

/// A row for each table that a crash would empty, or that another database writes too.
const UNFIT_TABLES: &str = "\
    SELECT CASE relpersistence WHEN 'u' THEN 'emptied' ELSE 'subscribed' END, \
        relnamespace::regnamespace || '.' || relname \
    FROM pg_class WHERE oid IN (to_regclass('fencepost_tickets'), to_regclass('fencepost_records')) \
        AND (relpersistence = 'u' OR oid IN (SELECT srrelid FROM pg_subscription_rel))";

/// A standby shares nearly all else with its primary.
const STARTED: &str = "SELECT 'started', extract(epoch FROM pg_postmaster_start_time())::text \
    WHERE NOT pg_is_in_recovery()";

pub(super) async fn examine(
    dialect: &dyn Dialect,
    connection: &mut dyn Connection,
) -> Result<Fitness> {
    let queries = format!("{UNFIT_TABLES};{STARTED}");
    let settings = match connection.run(dialect.standalone(&queries)).await {
        Ok(rows) => Settings::of(&rows)?,
        // The catalog is open to all, unless an administrator has closed it.
        Err(error) if Fault::of(&error) == Fault::Refused => return Ok(Fitness::default()),
        Err(error) => return Err(to_error(error)),
    };
    // It yields no row, and fails once the subquery has a second.
    let recheck =
        format!("SELECT WHERE 0 = (SELECT 1 UNION ALL SELECT 2 FROM ({UNFIT_TABLES}) AS unfit);");
    let server = settings.get("started").to_owned();
    Ok(Fitness { server, ..Fitness::of(obstacles(&settings), dialect.read(&recheck)) })
}

fn obstacles(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    let (subscribed, emptied) = (settings.get("subscribed"), settings.get("emptied"));
    if !subscribed.is_empty() {
        findings.push(Finding::new(
            "replica",
            Severity::Error,
            format!(
                "a subscription copies {subscribed} from another database, whose clients would \
                 not see a lock that is taken here"
            ),
            "point the URL at the publisher, or if this database has taken over, DROP SUBSCRIPTION",
        ));
    }
    if !emptied.is_empty() {
        findings.push(Finding::new(
            "persistence",
            Severity::Error,
            format!(
                "{emptied} is unlogged, so any crash or failover would empty it: locks would be \
                 granted twice, and run-once work would run again"
            ),
            format!("ALTER TABLE {emptied} SET LOGGED"),
        ));
    }
    findings
}
