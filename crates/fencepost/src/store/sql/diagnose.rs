//! What `doctor` asks of PostgreSQL and MySQL alike.

use std::collections::HashMap;

use super::connection::Row;
use super::connector::Fitness;
use super::lazy::LazyConnection;
use crate::base::diagnosis::{Finding, Severity};
use crate::base::error::{Error, ErrorKind, Result};

/// The tables that clients write, each with a column.
const WRITTEN: [(&str, &str); 3] = [
    ("fencepost_tickets", "expires"),
    ("fencepost_counters", "highest"),
    ("fencepost_records", "expires"),
];

/// What a server says of itself.
pub(super) struct Settings(pub HashMap<String, String>);

impl Settings {
    /// Runs queries whose rows are a name and a value.
    pub(super) async fn read(connection: &LazyConnection, queries: &str) -> Result<Self> {
        Self::of(&connection.query(queries.to_owned()).await?)
    }

    pub(super) fn of(rows: &[Row]) -> Result<Self> {
        let pairs = rows.iter().map(|row| Ok((row.text(0)?, row.text(1)?)));
        pairs.collect::<Result<_>>().map(Self)
    }

    /// Empty if the server has no such setting.
    pub(super) fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub(super) fn is(&self, name: &str, value: &str) -> bool {
        self.get(name).eq_ignore_ascii_case(value)
    }
}

/// Tries each kind of statement on no rows.
pub(super) async fn missing_rights(connection: &LazyConnection) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for (table, column) in WRITTEN {
        let statements = format!(
            "INSERT INTO {table} SELECT * FROM {table} WHERE 1 = 0;\
             UPDATE {table} SET {column} = {column} WHERE 1 = 0;\
             DELETE FROM {table} WHERE 1 = 0;"
        );
        match connection.query(connection.connector().standalone(&statements)).await {
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::Refused => findings.push(Finding::new(
                "rights",
                Severity::Error,
                error.to_string(),
                format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO this user"),
            )),
            Err(error) => return Err(error),
        }
    }
    Ok(findings)
}

impl Fitness {
    /// The first finding that is an error is the obstacle.
    pub(super) fn of(findings: Vec<Finding>, recheck: String) -> Self {
        let first = findings.iter().find(|finding| finding.severity == Severity::Error);
        let obstacle = first.map(|Finding { problem, remedy, .. }| {
            Error::new(ErrorKind::Refused, format!("{problem}: {remedy}"))
        });
        Self { obstacle, findings, recheck, ..Self::default() }
    }
}

pub(super) fn read_only() -> Finding {
    Finding::new(
        "read-only",
        Severity::Error,
        "the server is read-only or a replica, so no lock can be taken",
        "point the URL at the primary",
    )
}

/// `cause` is the setting as it stands.
pub(super) fn forgetful(cause: &str, remedy: &str) -> Finding {
    let problem = format!(
        "{cause}, so a crash can lose commits: a lock can then be granted twice, and run-once \
         work can run again"
    );
    Finding::new("persistence", Severity::Warning, problem, remedy)
}

pub(super) fn unacknowledged_replicas(remedy: &str) -> Finding {
    Finding::new(
        "replication",
        Severity::Warning,
        "commits do not wait for the replicas, so a failover can lose a held lock or a run-once \
         record",
        remedy,
    )
}
