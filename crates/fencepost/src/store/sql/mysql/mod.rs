//! `mysql://` and `mariadb://`. They cannot wake a client, so waiters poll.

mod diagnose;
mod dialer;
mod fitness;
mod login;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;

use self::dialer::Dialer;
use self::fitness::IGNORE_OTHER_PRIMARIES;
use super::backend::Backend;
use super::connection::Connection;
use super::connector::{Connector, Fitness};
use super::dialect::{Cell, Dialect, Durability, LOCK_WAIT, joined, renewal_lock_wait};
use super::failure::to_error;
use super::lazy::LazyConnection;
use super::store::SqlStore;
use super::wakeup::Inbox;
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::sql::dialect::SqlDialect;
use crate::sql::schema;
use crate::store::{Context, Store, StoreUrl};

/// `read_only` does not bind an administrator, who could go on locking on a demoted primary. No
/// plain statement raises an error on a condition, but a subquery with two rows does.
const UNLESS_READ_ONLY: &str = "SET @fencepost = (SELECT 1 UNION ALL \
    SELECT 2 FROM DUAL WHERE CONCAT(@@global.read_only) NOT IN ('0', 'OFF'));";

struct MySql {
    dialer: Dialer,
    ignores_others: bool,
    lease: Duration,
    message_bytes: AtomicUsize,
}

pub(crate) fn open(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let Context { identity, lease, events, access } = context;
    let dialer = Dialer::parse(url, access)?;
    let ignores_others = dialer.address().flag(IGNORE_OTHER_PRIMARIES)?.unwrap_or(false);
    let backend = MySql { dialer, ignores_others, lease, message_bytes: usize::MAX.into() };
    let inbox = Arc::new(Inbox::new(identity.client, events));
    Ok(SqlStore::open(Arc::new(backend), identity, inbox))
}

impl MySql {
    /// READ COMMITTED takes no gap locks, with which joins of different names would deadlock. The
    /// wait for a table lock is a renewal's, in whole seconds. The rest undoes whatever the
    /// server's defaults could change in the meaning of our statements.
    fn session(&self) -> String {
        format!(
            "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;\
             SET SESSION innodb_lock_wait_timeout = {}, lock_wait_timeout = {}, autocommit = 1, \
             completion_type = 'NO_CHAIN', sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', \
             sql_safe_updates = 0, sql_select_limit = 18446744073709551615;",
            LOCK_WAIT.as_secs(),
            renewal_lock_wait(self.lease).as_secs().max(1),
        )
    }
}

impl Dialect for MySql {
    fn sql(&self) -> SqlDialect {
        SqlDialect::MySql
    }

    /// A statement that fails leaves the transaction open, with its locks. If the client is
    /// frozen just then, the short timeout stays in force and ends its session.
    fn write(&self, _: Durability, statements: &str) -> String {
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
impl Connector for MySql {
    async fn open(&self) -> Result<Box<dyn Connection>> {
        let mut connection = Box::new(self.dialer.connect().await?);
        connection.run(self.session()).await.map_err(to_error)?;
        Ok(connection)
    }

    async fn examine(&self, connection: &mut dyn Connection) -> Result<Fitness> {
        fitness::examine(connection, self.ignores_others, &self.message_bytes).await
    }

    async fn create_tables(&self, connection: &mut dyn Connection) -> Result<()> {
        connection.run(schema::tables(SqlDialect::MySql)).await.map(drop).map_err(to_error)
    }
}

#[async_trait]
impl Backend for MySql {
    fn kind(&self) -> &'static str {
        "mysql"
    }

    fn message_bytes(&self) -> usize {
        self.message_bytes.load(Relaxed)
    }

    async fn diagnose(&self, connection: &Arc<LazyConnection>) -> Result<(String, Vec<Finding>)> {
        diagnose::run(connection).await
    }
}
