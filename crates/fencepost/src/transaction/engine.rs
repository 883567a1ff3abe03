//! The refusal of MySQL tables that have no row locks and no rollback.

use super::failure::Failure;
use super::session::{Session, query};
use crate::base::error::ErrorKind;
use crate::sql::fault::Fault;

/// A query for the engine of `table`, with no row if that is InnoDB.
pub(super) fn unless_innodb(table: &str) -> String {
    format!(
        "SELECT engine FROM information_schema.tables \
         WHERE table_schema = DATABASE() AND table_name = '{table}' AND engine <> 'InnoDB'"
    )
}

pub(super) async fn check(session: &mut dyn Session, table: &str) -> Result<(), Failure> {
    let Some(engine) = query(session, unless_innodb(table)).await? else { return Ok(()) };
    let remedy = format!("it is {engine}, so run: ALTER TABLE {table} ENGINE = InnoDB");
    Err(Failure::new(Fault::Other, remedy)
        .meaning(ErrorKind::Refused, "only an InnoDB table can exclude others"))
}
