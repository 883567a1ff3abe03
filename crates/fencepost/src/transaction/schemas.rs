//! Keeping the users of one PostgreSQL database on one set of tables.
//!
//! Our statements find the tables by the caller's search path, as the caller's own do. Two roles,
//! or a setting that leaks through a pooler, could so be led to two sets that exclude nothing.

use super::schema::{CREATION_LOCK, FENCES, ONCE, POSTGRES, ROW_LOCKS};
use crate::sql::schemas::{holding, marking};

/// The SQLSTATE of the refusal.
pub(super) const ELSEWHERE: &str = "FP001";

/// The schema in which the session finds the tables, or would make them.
const OURS: &str = "coalesce((SELECT nspname FROM pg_class, pg_namespace AS n \
    WHERE pg_class.oid = to_regclass('fencepost_fences') AND n.oid = relnamespace), current_schema())";

/// Whether the caller chose that schema. A path from the URL cannot be another client's.
const IS_NAMED: &str = "(current_setting('fencepost.schema', true) = ours \
    OR (SELECT source = 'client' FROM pg_settings WHERE name = 'search_path')) IS TRUE";

/// Whether the session began in schema `nspname`, and so has been moved if it is elsewhere now.
const WAS_NAMED: &str = "quote_ident(nspname) = \
    (SELECT split_part(reset_val, ',', 1) FROM pg_settings WHERE name = 'search_path')";

/// A PL/pgSQL block that fails if the session is not where the database's other users are.
pub(super) fn check() -> String {
    block("")
}

/// Statements that create the missing tables, safely beside others who do the same.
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
    format!("SELECT pg_advisory_xact_lock({CREATION_LOCK}); DO $make$ {} $make$", block(&making))
}

fn block(then: &str) -> String {
    format!(
        "DECLARE ours text := {OURS}; elsewhere text; BEGIN \
         SELECT string_agg(quote_ident(nspname), ', ') INTO elsewhere FROM ({}) AS sets \
         WHERE nspname IS DISTINCT FROM ours AND CASE WHEN is_extra THEN {WAS_NAMED} ELSE true END; \
         IF elsewhere IS NOT NULL THEN IF NOT {IS_NAMED} THEN \
             RAISE SQLSTATE '{ELSEWHERE}' USING MESSAGE = format(\
                 'they are in schema %s, and the search path leads to %s', \
                 elsewhere, coalesce(quote_ident(ours), 'none')); \
         END IF; END IF; {then} END",
        holding(&[ROW_LOCKS, FENCES, ONCE])
    )
}
