//! MariaDB frees a row that a transaction inserted just before readers see that commit. Whoever
//! locks the row in that instant does not wait, and then reads what was there before.
//!
//! Every later lock on the row is explicit and ends in time, so it is enough to have seen the row
//! before locking it. That read would take the caller's snapshot. But a rollback to a savepoint from
//! before the transaction used InnoDB gives the snapshot up again, so a call that comes first can look.

use super::Upsert;

/// Gives up the snapshot and the row's lock, if the call came first in its transaction.
pub(super) const START_OVER: &str = "ROLLBACK TO SAVEPOINT fencepost_first";

/// What [`verdict`] gives if another transaction inserted the row, and it had not been seen.
pub(super) const UNSEEN: &str = "unseen";

/// Looks for the row, and then locks it. `settings` is a `SET STATEMENT ... FOR`, or empty.
pub(super) fn look_and_lock(upsert: &Upsert, settings: &str) -> Vec<String> {
    // A savepoint raises this only once the transaction has used InnoDB.
    const COUNT: &str = "(SELECT variable_value FROM information_schema.session_status \
        WHERE variable_name = 'Handler_savepoint')";
    let Upsert { table, name, .. } = upsert;
    vec![
        // A server that lacks one of the settings fails here, before anything is done.
        format!("{settings} SET @fencepost_savepoints = {COUNT}, @fencepost_existed = FALSE"),
        "SAVEPOINT fencepost_first".to_owned(),
        // At SERIALIZABLE every read is of the latest rows, and this one would lock a gap.
        format!(
            "SET @fencepost_is_first = \
             @@tx_isolation <> 'SERIALIZABLE' AND @fencepost_savepoints = {COUNT}"
        ),
        format!(
            "{settings} SELECT COUNT(*) INTO @fencepost_seen FROM {table} \
             WHERE name = {name} AND @fencepost_is_first"
        ),
        START_OVER.to_owned(),
        format!(
            "{settings} {} ON DUPLICATE KEY UPDATE name = IF(@fencepost_existed := TRUE, name, name)",
            upsert.insert()
        ),
    ]
}

pub(super) fn verdict() -> String {
    format!(
        "SELECT '{UNSEEN}' FROM DUAL \
         WHERE @fencepost_is_first AND @fencepost_existed AND NOT @fencepost_seen"
    )
}
