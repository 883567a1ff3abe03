//! The refusal of MySQL tables that have no row locks and no rollback.

use super::session::{Cause, Failure, Session};

pub(super) async fn check(session: &mut dyn Session, table: &str) -> Result<(), Failure> {
    let query = format!(
        "SELECT engine FROM information_schema.tables \
         WHERE table_schema = DATABASE() AND table_name = '{table}' AND engine <> 'InnoDB'"
    );
    match session.run(query).await?.values.pop() {
        None => Ok(()),
        Some(engine) => Err(Failure::new(
            Cause::NotInnoDb,
            format!("it is {engine}, so run: ALTER TABLE {table} ENGINE = InnoDB"),
        )),
    }
}
