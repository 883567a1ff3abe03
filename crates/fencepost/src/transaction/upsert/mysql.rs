//! Writes on MySQL and MariaDB, where a conflict ends the transaction and the driver is not told.
//!
//! Only MariaDB runs what is in `/*M! */`, and only MySQL what is in `/*!80000 */`.
//!
//! At REPEATABLE READ, a write goes to the latest row while plain reads stay in their snapshot.
//! MariaDB can be asked to refuse a row that has changed since. Elsewhere we read the row both
//! ways and compare. That takes the snapshot if there was none, which would leave the caller's
//! reads stale after a later wait, so it is skipped if the transaction cannot have read yet.

use std::time::{Duration, Instant};

use super::{GRACE, Purpose, Upsert, first_use};
use crate::sql::fault::Fault;
use crate::transaction::failure::Failure;
use crate::transaction::session::{Session, owned, query};
use crate::transaction::{abandon, engine};

/// Fails outside a transaction, where the row's lock would end with its statement. It counts a
/// warning if the transaction has written to a table that cannot roll back.
const ROLLBACK_PROBE: &[&str] = &[
    "SAVEPOINT fencepost_probe",
    "ROLLBACK TO SAVEPOINT fencepost_probe",
    "SELECT @@warning_count",
    "RELEASE SAVEPOINT fencepost_probe",
];

pub(super) async fn apply(
    upsert: &Upsert,
    session: &mut dyn Session,
    wait: Option<Duration>,
) -> Result<bool, Failure> {
    let failure = match attempt(upsert, session, wait).await {
        Ok(is_written) => return Ok(is_written),
        Err(failure) => failure,
    };
    // The failure skipped the rest of the statements.
    let restore: Vec<_> = wait.map(|_| restore_limits()).into_iter().collect();
    if failure.fault != Fault::Conflict {
        let asking = [restore.clone(), owned(&["SELECT @@innodb_rollback_on_timeout"])].concat();
        let setting = session.run(asking).await;
        if !failure.is_timeout() || setting? != ["1"] {
            return Err(failure);
        }
    }
    session.run([restore, owned(abandon::MYSQL)].concat()).await?;
    Err(failure.taken_as(Fault::Conflict))
}

async fn attempt(
    upsert: &Upsert,
    session: &mut dyn Session,
    wait: Option<Duration>,
) -> Result<bool, Failure> {
    let started = Instant::now();
    let mut outcome = send(upsert, session, wait).await;
    if is_unseen(&outcome) {
        query(session, first_use::START_OVER).await?;
        outcome = send(upsert, session, wait.map(|it| it.saturating_sub(started.elapsed()))).await;
    }
    if is_unseen(&outcome) {
        return Err(Failure::new(Fault::Conflict, "the last holder's commit is not visible yet"));
    }
    // Aria fails the probe, where MyISAM only warns.
    if outcome.as_ref().is_err_and(|failure| failure.fault == Fault::Other) {
        check_engine(upsert, session).await?;
    }
    let [compared @ .., warnings, written] = &outcome?[..] else {
        return Err(Failure::new(Fault::Other, "a reply is incomplete"));
    };
    if warnings != "0" {
        check_engine(upsert, session).await?;
    }
    let (is_written, is_claim) = (written == "1", matches!(upsert.purpose, Purpose::Claim));
    // A new claim has no earlier run to miss, and a refused fence is refused whatever it missed.
    let is_stale = match (is_claim, is_written) {
        (false, true) => differ(compared),
        (true, false) if !compared.is_empty() => {
            differ(&session.run(versions(upsert, "").into()).await?)
        }
        _ => false,
    };
    if is_stale {
        return Err(Failure::new(Fault::Conflict, "its snapshot is older than the last holder"));
    }
    Ok(is_written)
}

async fn send(
    upsert: &Upsert,
    session: &mut dyn Session,
    wait: Option<Duration>,
) -> Result<Vec<String>, Failure> {
    match session.run(Steps { wait, is_old_mariadb: false }.of(upsert)).await {
        Err(failure) if failure.fault == Fault::UnknownSetting => {
            session.run(Steps { wait, is_old_mariadb: true }.of(upsert)).await
        }
        outcome => outcome,
    }
}

fn is_unseen(outcome: &Result<Vec<String>, Failure>) -> bool {
    outcome.as_ref().is_ok_and(|values| values.last().is_some_and(|it| it == first_use::UNSEEN))
}

async fn check_engine(upsert: &Upsert, session: &mut dyn Session) -> Result<(), Failure> {
    let Upsert { purpose, table, name, proof, .. } = upsert;
    let outcome = engine::check(session, table).await;
    if outcome.is_err() && matches!(purpose, Purpose::Claim) {
        // No rollback would take the claim back, and its key would count as interrupted.
        query(session, format!("DELETE FROM {table} WHERE name = {name} AND {proof}")).await?;
    }
    outcome
}

/// The statements of one write. Their last values are the [`ROLLBACK_PROBE`]'s count and whether
/// the row was written. If the server cannot check the snapshot, pairs of [`versions`] come before
/// them, or for a claim any value, if they are worth reading. [`first_use::UNSEEN`] may follow.
struct Steps {
    wait: Option<Duration>,
    /// One without `innodb_snapshot_isolation`, which came in 10.6.18, 10.11.8 and 11.4.2.
    is_old_mariadb: bool,
}

impl Steps {
    fn of(&self, upsert: &Upsert) -> Vec<String> {
        let Upsert { table, name, .. } = upsert;
        let settings = if self.is_old_mariadb { self.settings() } else { String::new() };
        let lock = |upsert| format!("{settings} {}", locking(upsert));
        let comparison = match &upsert.purpose {
            Purpose::Lock => [&[lock(upsert)][..], &versions(upsert, "")].concat(),
            // Both rows are locked before the first plain read.
            Purpose::Fence { counter } => [
                &[lock(upsert), lock(counter)][..],
                &versions(counter, ""),
                &versions(upsert, ""),
                &[writing(counter)],
            ]
            .concat(),
            Purpose::Claim => owned(&["SELECT 0 FROM DUAL WHERE @fencepost_has_read"]),
        };
        let (before, after) = self.tracking();
        // A claim gives the stored result, and has nothing more to read.
        let (look, verdict) = match upsert.purpose {
            Purpose::Claim => Default::default(),
            _ => (first_use::look_and_lock(upsert, &self.settings()), vec![first_use::verdict()]),
        };
        let (before, after) = if self.is_old_mariadb {
            ([&before[..], &look, &comparison].concat(), [vec![after], verdict].concat())
        } else {
            (by_server(&look, &[&before[..], &comparison].concat()), by_server(&verdict, &[after]))
        };

        let mut steps: Vec<_> = self.wait.map(set_limits).into_iter().collect();
        steps.extend(before);
        steps.push(format!("/*M! {} */ {}", self.settings(), writing(upsert)));
        steps.extend(self.wait.map(|_| restore_limits()));
        steps.extend(owned(ROLLBACK_PROBE));
        let proof = upsert.in_our_format(&upsert.proof);
        steps.push(format!("SELECT {proof} FROM {table} WHERE name = {name} FOR UPDATE"));
        steps.extend(after);
        steps
    }

    /// What goes before and after the write, to know whether the transaction may have a snapshot.
    ///
    /// The session counts each statement on an InnoDB table, and each savepoint once the
    /// transaction has used one. So there is no snapshot if a savepoint is not counted, or if no
    /// statement has been since the end of a call that found none.
    fn tracking(&self) -> ([String; 3], String) {
        let schema = if self.is_old_mariadb { "information_schema" } else { "performance_schema" };
        let status = format!(
            "FROM {schema}.session_status \
             WHERE variable_name IN ('Handler_commit', 'Handler_rollback', 'Handler_savepoint')"
        );
        let [statements, savepoints] = ["<>", "="].map(|is| {
            format!("SUM(IF(variable_name {is} 'Handler_savepoint', variable_value, 0))")
        });
        let before = [
            format!(
                "SELECT {statements}, {savepoints} \
                 INTO @fencepost_count, @fencepost_savepoints {status}"
            ),
            "SAVEPOINT fencepost_probe".to_owned(),
            format!(
                "SET @fencepost_has_read = (@fencepost_count = @fencepost_unread \
                 OR @fencepost_savepoints = (SELECT {savepoints} {status})) IS NOT TRUE"
            ),
        ];
        let count = format!("(SELECT {statements} {status})");
        (before, format!("SET @fencepost_unread = IF(@fencepost_has_read, NULL, {count})"))
    }

    /// Goes before a statement on MariaDB.
    fn settings(&self) -> String {
        let snapshot = (!self.is_old_mariadb).then(|| "innodb_snapshot_isolation = ON".to_owned());
        let limits = self.wait.map(|wait| {
            let whole = if wait.is_zero() { wait } else { wait.max(GRACE) }.as_secs_f64();
            format!("{}, max_statement_time = {whole:.3}", lock_waits(seconds(wait)))
        });
        let settings: Vec<_> = snapshot.into_iter().chain(limits).collect();
        if settings.is_empty() {
            return String::new();
        }
        format!("SET STATEMENT {} FOR", settings.join(", "))
    }
}

/// Servers and clusters notice only a write that changes the row, so each lock and fence does.
pub(in crate::transaction) fn writing(upsert: &Upsert) -> String {
    let only_if = upsert.in_our_format(&upsert.only_if);
    let assignments = upsert.assignments(|column, value| {
        let value = match upsert.purpose {
            Purpose::Lock => format!("GREATEST({value}, {column} + 1)"),
            Purpose::Fence { .. } => format!("VALUES({column})"),
            Purpose::Claim => value.to_owned(),
        };
        format!("IF({only_if}, {value}, {column})")
    });
    let insert = match upsert.purpose {
        // The row has no column to spare, so the token goes down and up again in one statement.
        Purpose::Fence { .. } => {
            format!("{} {}, {}", upsert.insert_into(), upsert.row(" - 1"), upsert.row(""))
        }
        _ => upsert.insert(),
    };
    format!("{insert} ON DUPLICATE KEY UPDATE {assignments}")
}

/// Locks the row without changing it, since a transaction sees its own changes.
pub(in crate::transaction) fn locking(upsert: &Upsert) -> String {
    format!("{} ON DUPLICATE KEY UPDATE name = name", upsert.insert())
}

/// Queries for the row's latest version, and for the one in the snapshot if there may be one.
/// `into` goes after their column.
pub(in crate::transaction) fn versions(upsert: &Upsert, into: &str) -> [String; 2] {
    let Upsert { table, name, .. } = upsert;
    let column = match upsert.purpose {
        Purpose::Lock => "used_ms",
        Purpose::Fence { .. } => "token",
        Purpose::Claim => "attempt",
    };
    ["FOR UPDATE", ""].map(|way| {
        format!(
            "SELECT COALESCE(MAX({column}), -1) {into} FROM {table} \
             WHERE name = {name} AND @fencepost_has_read {way}"
        )
    })
}

fn differ(versions: &[String]) -> bool {
    versions.chunks(2).any(|pair| pair.first() != pair.last())
}

/// Each statement is one of the first list to MariaDB, and one of the second to MySQL.
fn by_server(mariadb: &[String], oracle: &[String]) -> Vec<String> {
    let pair = |index| {
        let [mariadb, oracle] =
            [mariadb, oracle].map(|it| it.get(index).map_or("DO 0", String::as_str));
        format!("/*M! {mariadb} */ /*!80000 {oracle} */")
    };
    (0..mariadb.len().max(oracle.len())).map(pair).collect()
}

fn on_oracle(statement: &str) -> String {
    format!("/*M! DO 0 */ /*!80000 {statement} */")
}

/// The first covers a row, and the second a table that a dump or an `ALTER` has locked.
fn lock_waits(seconds: u128) -> String {
    format!("innodb_lock_wait_timeout = {seconds}, lock_wait_timeout = {seconds}")
}

/// MySQL has only a session's limits.
fn set_limits(wait: Duration) -> String {
    on_oracle(&format!(
        "SET @fencepost_row_wait = @@innodb_lock_wait_timeout, \
         @fencepost_table_wait = @@lock_wait_timeout, {}",
        lock_waits(seconds(wait).max(1))
    ))
}

fn restore_limits() -> String {
    on_oracle(
        "SET innodb_lock_wait_timeout = @fencepost_row_wait, \
         lock_wait_timeout = @fencepost_table_wait",
    )
}

fn seconds(wait: Duration) -> u128 {
    wait.as_millis().div_ceil(1000)
}
