//! `mysql://` and `mariadb://`. They cannot wake a client, so waiters poll.

mod diagnose;
mod dialer;
mod fitness;
mod login;

use std::sync::Arc;

use async_trait::async_trait;

use self::dialer::Dialer;
use self::fitness::IGNORE_OTHER_PRIMARIES;
use super::address::{Address, STATEMENT_CACHE, Spellings};
use super::backend::{Backend, Fitness};
use super::connection::Link;
use super::dialect::{Cell, Dialect, Lasting, joined};
use super::lazy::Line;
use super::store::SqlStore;
use super::wakeup::Waiters;
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, Result};
use crate::sql::dialect::SqlDialect;
use crate::sql::schema;
use crate::store::{Context, Store, StoreUrl};

/// The last four are sqlx's, and change nothing where all text is sent as bytes.
const OPTIONS: &[Spellings] = &[
    &["ssl-mode", "sslmode"],
    &["socket"],
    &[IGNORE_OTHER_PRIMARIES],
    &["charset"],
    &["collation"],
    &["timezone", "time-zone"],
    STATEMENT_CACHE,
];
const FILES: &[Spellings] =
    &[&["ssl-ca", "sslca"], &["ssl-cert", "sslcert"], &["ssl-key", "sslkey"]];

/// READ COMMITTED takes no gap locks, with which joins of different names would deadlock. The
/// timeouts end a blocked statement that its client has given up. The rest undoes whatever the
/// server's defaults could change in the meaning of our statements.
const SESSION: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;\
    SET SESSION innodb_lock_wait_timeout = 4, lock_wait_timeout = 4, autocommit = 1, \
    completion_type = 'NO_CHAIN', sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', \
    sql_safe_updates = 0, sql_select_limit = 18446744073709551615;";

/// `read_only` does not bind an administrator, who could go on locking on a demoted primary. No
/// plain statement raises an error on a condition, but a subquery with two rows does.
const UNLESS_READ_ONLY: &str = "SET @fencepost = (SELECT 1 UNION ALL \
    SELECT 2 FROM DUAL WHERE CONCAT(@@global.read_only) NOT IN ('0', 'OFF'));";

struct MySql {
    dialer: Dialer,
    ignores_others: bool,
}

pub(in crate::store) async fn connect(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let address = Address::of(url, OPTIONS, FILES)?;
    let ignores_others = address.get(IGNORE_OTHER_PRIMARIES).map_or(Ok(false), str::parse);
    let ignores_others = ignores_others.map_err(|_| {
        Error::invalid(format!("option {IGNORE_OTHER_PRIMARIES} must be true or false"))
    })?;
    let backend = Arc::new(MySql { dialer: Dialer::new(address)?, ignores_others });
    let waiters = Arc::new(Waiters::new(context.identity.client, context.events));
    SqlStore::connect(backend, context.identity, waiters).await
}

impl Dialect for MySql {
    fn now(&self) -> String {
        "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))".to_owned()
    }

    /// A statement that fails leaves the transaction open, with its locks. If the client is
    /// frozen just then, the short timeout stays in force and ends its session.
    fn write(&self, _: Lasting, statements: &str) -> String {
        format!(
            "SET wait_timeout = 1;BEGIN;{statements}{UNLESS_READ_ONLY}COMMIT;SET wait_timeout = DEFAULT;"
        )
    }

    /// MySQL and MariaDB share no form of `VALUES`.
    fn table(&self, rows: &[Vec<Cell<'_>>]) -> String {
        let selects = rows.iter().enumerate().map(|(index, row)| {
            let cells = row.iter().map(|cell| self.literal(cell));
            let named = |(column, cell)| format!("{cell} AS column{column}");
            if index == 0 { joined((1..).zip(cells).map(named), ",") } else { joined(cells, ",") }
        });
        format!("(SELECT {})", joined(selects, " UNION ALL SELECT "))
    }

    fn or_update(&self, _: &str) -> String {
        "ON DUPLICATE KEY UPDATE".to_owned()
    }

    /// `INSERT IGNORE` would hide other errors too.
    fn or_skip(&self, table: &str) -> String {
        format!("ON DUPLICATE KEY UPDATE {table}.expires = {table}.expires")
    }

    fn returns_deleted_rows(&self) -> bool {
        false
    }
}

#[async_trait]
impl Backend for MySql {
    fn kind(&self) -> &'static str {
        "mysql"
    }

    async fn open(&self) -> sqlx::Result<Box<dyn Link>> {
        let mut link = Box::new(self.dialer.dial().await?);
        link.run(SESSION.to_owned()).await?;
        Ok(link)
    }

    async fn examine(&self, link: &mut dyn Link) -> Result<Fitness> {
        fitness::examine(link, self.ignores_others).await
    }

    async fn create_tables(&self, link: &mut dyn Link) -> sqlx::Result<()> {
        link.run(schema::tables(SqlDialect::MySql)).await.map(drop)
    }

    async fn diagnose(&self, line: &Arc<Line>) -> Result<(String, Vec<Finding>)> {
        diagnose::run(line).await
    }
}
