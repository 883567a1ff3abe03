//! Writes on MySQL and MariaDB, where a conflict ends the transaction and the driver is not told.
//!
//! Only MariaDB runs what is in `/*M! */`, and only MySQL what is in `/*!80000 */`.
//!
//! At REPEATABLE READ, a write goes to the latest row while plain reads stay in their snapshot.
//! MariaDB can be asked to refuse a row that has changed since. Elsewhere we read the row both
//! ways and compare. That takes the snapshot if there was none, which would leave the caller's
//! reads stale after a later wait, so it is skipped if the transaction cannot have read yet.

use std::time::Duration;

use super::{GRACE, Purpose, Upsert};
use crate::transaction::session::{Cause, Failure, Session};
use crate::transaction::{abandon, engine};

/// Fails outside a transaction, where the row's lock would end with its statement. It counts a
/// warning if the transaction has written to a table that cannot roll back.
const PROBE: &str = "SAVEPOINT fencepost_probe; ROLLBACK TO SAVEPOINT fencepost_probe; \
    SELECT @@warning_count; RELEASE SAVEPOINT fencepost_probe;";

const RESTORE: &str = "/*M! DO 0 */ /*!80000 SET innodb_lock_wait_timeout = @fencepost_wait */;";

pub(super) async fn apply(
    upsert: &Upsert,
    session: &mut dyn Session,
    wait: Option<Duration>,
) -> Result<bool, Failure> {
    let failure = match attempt(upsert, session, wait).await {
        Ok(is_written) => return Ok(is_written),
        Err(failure) => failure,
    };
    // The failure skipped the rest of the message.
    let restore = wait.map_or("", |_| RESTORE);
    if failure.cause != Cause::Conflict {
        let setting = session.run(format!("{restore} SELECT @@innodb_rollback_on_timeout")).await;
        if failure.cause != Cause::Timeout || setting?.last() != "1" {
            return Err(failure);
        }
    }
    session.run(format!("{restore} {}", abandon::MYSQL)).await?;
    Err(Failure { cause: Cause::Conflict, ..failure })
}

async fn attempt(
    upsert: &Upsert,
    session: &mut dyn Session,
    wait: Option<Duration>,
) -> Result<bool, Failure> {
    let outcome = match session.run(Message { wait, is_old_mariadb: false }.of(upsert)).await {
        Err(failure) if failure.cause == Cause::UnknownSetting => {
            session.run(Message { wait, is_old_mariadb: true }.of(upsert)).await
        }
        outcome => outcome,
    };
    // Aria fails the probe, where MyISAM only warns.
    if outcome.as_ref().is_err_and(|failure| failure.cause == Cause::Other) {
        check_engine(upsert, session).await?;
    }
    let [compared @ .., warnings, written] = &outcome?.values[..] else {
        return Err(Failure::new(Cause::Other, "a reply is incomplete"));
    };
    if warnings != "0" {
        check_engine(upsert, session).await?;
    }
    let (is_written, is_claim) = (written == "1", matches!(upsert.purpose, Purpose::Claim));
    // A new claim has no earlier run to miss, and a refused fence is refused whatever it missed.
    let is_stale = match (is_claim, is_written) {
        (false, true) => differ(compared),
        (true, false) if !compared.is_empty() => {
            differ(&session.run(versions(upsert).join("; ")).await?.values)
        }
        _ => false,
    };
    if is_stale {
        return Err(Failure::new(Cause::Conflict, "its snapshot is older than the last holder"));
    }
    Ok(is_written)
}

async fn check_engine(upsert: &Upsert, session: &mut dyn Session) -> Result<(), Failure> {
    let Upsert { purpose, table, name, proof, .. } = upsert;
    let outcome = engine::check(session, table).await;
    if outcome.is_err() && matches!(purpose, Purpose::Claim) {
        // No rollback would take the claim back, and its key would count as interrupted.
        session.run(format!("DELETE FROM {table} WHERE name = {name} AND {proof}")).await?;
    }
    outcome
}

/// All that is sent for one write. Its last values are the [`PROBE`]'s count and whether the row
/// was written. If the server cannot check the snapshot, pairs of [`versions`] come before them,
/// or for a claim any value, if they are worth reading.
struct Message {
    wait: Option<Duration>,
    /// One without `innodb_snapshot_isolation`, which came in 10.6.18, 10.11.8 and 11.4.2.
    is_old_mariadb: bool,
}

impl Message {
    fn of(&self, upsert: &Upsert) -> String {
        let Upsert { table, name, .. } = upsert;
        let comparison = match &upsert.purpose {
            Purpose::Lock => self.comparison(upsert),
            Purpose::Fence { counter, .. } => {
                // Both rows are locked before the first plain read.
                let ([lock, read], counted) = (self.steps(upsert), self.comparison(counter));
                [lock, counted, read, self.unless_checked(&write(counter))].concat()
            }
            Purpose::Claim => self.unless_checked("SELECT 0 FROM DUAL WHERE @fencepost_has_read"),
        };
        let (limit, restore) = self.wait.map_or((String::new(), ""), |it| (limit(it), RESTORE));
        let [before, after] = self.tracking();
        format!(
            "{limit} {before} {comparison} {} {}; {restore} {PROBE} \
             SELECT {} FROM {table} WHERE name = {name} FOR UPDATE; {after}",
            self.settings(),
            write(upsert),
            upsert.in_our_format(&upsert.proof),
        )
    }

    /// What goes before and after the write, to know whether the transaction may have a snapshot.
    ///
    /// The session's count rises with each statement on an InnoDB table, and with a savepoint once
    /// the transaction has used one. So there is no snapshot if a savepoint leaves the count as it
    /// was, or if the count is still that at the end of a call that found none.
    fn tracking(&self) -> [String; 2] {
        let schema = if self.is_old_mariadb { "information_schema" } else { "performance_schema" };
        let count = format!(
            "(SELECT SUM(variable_value) FROM {schema}.session_status \
             WHERE variable_name IN ('Handler_commit', 'Handler_rollback', 'Handler_savepoint'))"
        );
        let before = [
            &format!("SET @fencepost_count = {count}"),
            "SAVEPOINT fencepost_probe",
            &format!(
                "SET @fencepost_has_read = \
                 (@fencepost_count = @fencepost_unread OR @fencepost_count = {count}) IS NOT TRUE"
            ),
        ];
        let after = format!("SET @fencepost_unread = IF(@fencepost_has_read, NULL, {count})");
        [before.map(|it| self.unless_checked(it)).concat(), self.unless_checked(&after)]
    }

    fn comparison(&self, upsert: &Upsert) -> String {
        self.steps(upsert).concat()
    }

    /// Locking the row without changing it, since a transaction sees its own changes, and
    /// reading its versions.
    fn steps(&self, upsert: &Upsert) -> [String; 2] {
        let settings = if self.is_old_mariadb { self.settings() } else { String::new() };
        let lock = format!("{settings} {} ON DUPLICATE KEY UPDATE name = name", upsert.insert());
        [self.unless_checked(&lock), versions(upsert).map(|it| self.unless_checked(&it)).concat()]
    }

    /// A statement for servers that cannot check the snapshot.
    fn unless_checked(&self, statement: &str) -> String {
        if self.is_old_mariadb {
            format!("{statement};")
        } else {
            format!("/*M! DO 0 */ /*!80000 {statement} */;")
        }
    }

    /// Goes before a statement on MariaDB.
    fn settings(&self) -> String {
        let snapshot = (!self.is_old_mariadb).then(|| "innodb_snapshot_isolation = ON".to_owned());
        let limits = self.wait.map(|wait| {
            let whole = if wait.is_zero() { wait } else { wait.max(GRACE) }.as_secs_f64();
            format!("innodb_lock_wait_timeout = {}, max_statement_time = {whole:.3}", seconds(wait))
        });
        let settings: Vec<_> = snapshot.into_iter().chain(limits).collect();
        if settings.is_empty() {
            return String::new();
        }
        format!("/*M! SET STATEMENT {} FOR */", settings.join(", "))
    }
}

/// Servers and clusters notice only a write that changes the row, so each lock and fence does.
fn write(upsert: &Upsert) -> String {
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

/// Queries for the row's latest version, and for the one in the snapshot if there may be one.
fn versions(upsert: &Upsert) -> [String; 2] {
    let Upsert { table, name, .. } = upsert;
    let column = match upsert.purpose {
        Purpose::Lock => "used_ms",
        Purpose::Fence { .. } => "token",
        Purpose::Claim => "attempt",
    };
    ["FOR UPDATE", ""].map(|way| {
        format!(
            "SELECT COALESCE(MAX({column}), -1) FROM {table} \
             WHERE name = {name} AND @fencepost_has_read {way}"
        )
    })
}

fn differ(versions: &[String]) -> bool {
    versions.chunks(2).any(|pair| pair.first() != pair.last())
}

/// MySQL has only a session's limit.
fn limit(wait: Duration) -> String {
    format!(
        "/*!80000 SET @fencepost_wait = @@innodb_lock_wait_timeout, \
         innodb_lock_wait_timeout = {} */ /*M! DO 0 */;",
        seconds(wait).max(1)
    )
}

fn seconds(wait: Duration) -> u128 {
    wait.as_millis().div_ceil(1000)
}
