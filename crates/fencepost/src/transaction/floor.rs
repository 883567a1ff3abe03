//! The lowest token of a store that the fence table takes, below which its rows can be pruned.
//!
//! A constraint or a trigger keeps it, so it binds every client at every isolation level, also
//! those that know nothing of it, and a fence reads nothing more.

use super::failure::Failure;
use super::schemas::CHANGE_WAIT;
use super::session::{Session, query};
use super::upsert::postgres;
use crate::sql::dialect::SqlDialect;
use crate::sql::transaction_tables::FENCES;

/// How a floor's name starts, and so what the error of a token below it contains.
pub(super) const PREFIX: &str = "fencepost_floor_";

pub(super) const CAUSE: &str = "the fences of tokens that old have been pruned";

/// Makes the database refuse the tokens of `issuer` below `floor`. No floor is ever lowered.
pub(super) async fn raise(
    session: &mut dyn Session,
    issuer: &str,
    floor: i64,
) -> Result<(), Failure> {
    let dialect = session.dialect();
    let prefix = format!("{PREFIX}{issuer}_");
    let names = session.run(vec![listing(dialect)]).await?;
    let floors: Vec<i64> =
        names.iter().filter_map(|name| name.strip_prefix(&prefix)?.parse().ok()).collect();
    if floors.iter().any(|&old| old >= floor) {
        return Ok(());
    }
    let name = format!("{prefix}{floor}");
    let trigger = format!("CREATE TRIGGER {name} BEFORE INSERT ON {FENCES} FOR EACH ROW");
    let is_below = format!("NEW.issuer = '{issuer}' AND NEW.token < {floor}");
    let mut changes = vec![match dialect {
        SqlDialect::Postgres => format!(
            "ALTER TABLE {FENCES} ADD CONSTRAINT {name} \
             CHECK (issuer <> '{issuer}' OR token >= {floor}) NOT VALID"
        ),
        SqlDialect::MySql => format!(
            "{trigger} IF {is_below} \
             THEN SIGNAL SQLSTATE 'FP002' SET MESSAGE_TEXT = '{name}: {CAUSE}'; END IF"
        ),
        SqlDialect::Sqlite => {
            format!("{trigger} WHEN {is_below} BEGIN SELECT RAISE(ABORT, '{name}: {CAUSE}'); END")
        }
    }];
    changes.extend(floors.iter().map(|old| match dialect {
        SqlDialect::Postgres => {
            format!("ALTER TABLE {FENCES} DROP CONSTRAINT IF EXISTS {prefix}{old}")
        }
        _ => format!("DROP TRIGGER IF EXISTS {prefix}{old}"),
    }));
    change(session, changes).await
}

fn listing(dialect: SqlDialect) -> String {
    match dialect {
        SqlDialect::Postgres => {
            format!("SELECT conname FROM pg_constraint WHERE conrelid = '{FENCES}'::regclass")
        }
        SqlDialect::MySql => format!(
            "SELECT trigger_name FROM information_schema.triggers \
             WHERE trigger_schema = DATABASE() AND event_object_table = '{FENCES}'"
        ),
        SqlDialect::Sqlite => format!("SELECT name FROM sqlite_master WHERE tbl_name = '{FENCES}'"),
    }
}

/// New fences queue behind a change that waits for an open transaction, so the wait is short.
async fn change(session: &mut dyn Session, mut changes: Vec<String>) -> Result<(), Failure> {
    const RESTORE: &str = "SET lock_wait_timeout = @fencepost_table_wait";
    let dialect = session.dialect();
    match dialect {
        SqlDialect::Postgres => changes.insert(0, postgres::setting("lock_timeout", CHANGE_WAIT)),
        SqlDialect::MySql => {
            let limit = format!(
                "SET @fencepost_table_wait = @@lock_wait_timeout, lock_wait_timeout = {}",
                CHANGE_WAIT.as_secs()
            );
            changes = [vec![limit], changes, vec![RESTORE.to_owned()]].concat();
        }
        SqlDialect::Sqlite => {}
    }
    let outcome = session.run(changes).await;
    if outcome.is_err() && dialect == SqlDialect::MySql {
        query(session, RESTORE).await?;
    }
    outcome.map(drop)
}
