//! Keeping the users of one PostgreSQL database on one set of tables.
//!
//! Our statements find the tables by the caller's search path, as the caller's own do. Two roles,
//! or a setting that leaks through a pooler, could so be led to two sets that exclude nothing.

use std::time::Duration;

use super::failure::Failure;
use crate::base::error::ErrorKind;
use crate::sql::fault::OTHER_SCHEMA;
use crate::sql::schemas::{holding, marking};
use crate::sql::transaction_tables::{CREATION_LOCK, FENCES, ONCE, POSTGRES, ROW_LOCKS};

/// How long a change to the tables waits for other transactions. One of them may be the caller's
/// own, further out, which the database cannot see to be waiting in turn.
pub(super) const CHANGE_WAIT: Duration = Duration::from_secs(5);

/// The schema in which the session finds the tables, or would make them.
pub(super) const OURS: &str = "coalesce((SELECT nspname FROM pg_class, pg_namespace AS n \
    WHERE pg_class.oid = to_regclass('fencepost_fences') AND n.oid = relnamespace), current_schema())";

/// Whether the caller chose that schema. A path from the URL cannot be another client's.
const IS_NAMED: &str = "(current_setting('fencepost.schema', true) = ours \
    OR (SELECT source = 'client' FROM pg_settings WHERE name = 'search_path')) IS TRUE";

/// The first schema of the path with which the session began.
const FIRST: &str =
    "(SELECT split_part(reset_val, ',', 1) FROM pg_settings WHERE name = 'search_path')";

/// A PL/pgSQL block that fails if the session is not where the database's other users are.
///
/// A `DO` block is planned anew each time. So the usual case, one set that the session finds, is
/// told by a query that is cheap to plan.
pub(super) fn check() -> String {
    format!(
        "BEGIN IF (SELECT min(relnamespace) = max(relnamespace) \
         AND bool_or(oid = to_regclass('{FENCES}')) \
         FROM pg_catalog.pg_class WHERE relname IN ('{ROW_LOCKS}', '{FENCES}', '{ONCE}')) \
         IS NOT TRUE THEN {}; END IF; END",
        block(IS_NAMED, "")
    )
}

/// The same for a function with a path of its own, which hides where the session's came from.
pub(super) fn check_in_function() -> String {
    let is_named = format!(
        "(current_setting('fencepost.schema', true) = ours OR quote_ident(ours) = {FIRST})"
    );
    block(&format!("{is_named} IS TRUE"), "")
}

/// A statement that creates the missing tables, safely beside others who do the same.
pub(super) fn creation() -> String {
    // An older snapshot would hide a set that was made while we waited for the lock.
    let making = format!(
        "IF current_setting('transaction_isolation') NOT LIKE 'read %' AND NOT {IS_NAMED} \
            AND (SELECT count(*) > 1 FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema$)') \
         THEN RAISE undefined_table USING MESSAGE = 'above READ COMMITTED they are not made for you'; \
         END IF; \
         {POSTGRES} \
         IF elsewhere IS NOT NULL THEN {} END IF;",
        [ROW_LOCKS, FENCES, ONCE].map(marking).concat()
    );
    let making = block(IS_NAMED, &making);
    format!("DO $make$ BEGIN PERFORM pg_advisory_xact_lock({CREATION_LOCK}); {making}; END $make$")
}

/// Says what a [`creation`] that ran out of time was waiting for.
pub(super) fn creation_failed(failure: Failure) -> Failure {
    if !failure.is_timeout() {
        return failure;
    }
    failure.meaning(
        ErrorKind::Busy,
        "another transaction is creating fencepost's tables and has not committed: call \
         fencepost::transaction::create_tables at start-up, before any transaction",
    )
}

/// An extra set counts only for a session that began there, and so has been moved.
fn block(is_named: &str, then: &str) -> String {
    format!(
        "DECLARE ours text := {OURS}; elsewhere text; BEGIN \
         SELECT string_agg(quote_ident(nspname), ', ') INTO elsewhere FROM ({}) AS sets \
         WHERE nspname IS DISTINCT FROM ours \
         AND CASE WHEN is_extra THEN quote_ident(nspname) = {FIRST} ELSE true END; \
         IF elsewhere IS NOT NULL THEN IF NOT {is_named} THEN \
             RAISE SQLSTATE '{OTHER_SCHEMA}' USING MESSAGE = format(\
                 'they are in schema %s, and the search path leads to %s', \
                 elsewhere, coalesce(quote_ident(ours), 'none')); \
         END IF; END IF; {then} END",
        holding(&[ROW_LOCKS, FENCES, ONCE])
    )
}
