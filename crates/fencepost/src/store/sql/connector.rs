//! How a database is connected to, and what is found out about each new connection.

use std::time::Instant;

use async_trait::async_trait;

use super::connection::Connection;
use super::dialect::Dialect;
use super::failure::{to_error, without_tables};
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, Result};
use crate::sql::fault::Fault;
use crate::sql::store_tables::FORMAT;

#[async_trait]
pub(super) trait Connector: Dialect + 'static {
    async fn open(&self) -> Result<Box<dyn Connection>>;

    /// Called for each new connection, before any table is used. It writes nothing.
    async fn examine(&self, _connection: &mut dyn Connection) -> Result<Fitness> {
        Ok(Fitness::default())
    }

    /// Called before a connection is taken for a write.
    async fn before_write(&self) -> Result<()> {
        Ok(())
    }

    /// Creates whichever tables are missing, safely while other clients do the same.
    async fn create_tables(&self, connection: &mut dyn Connection) -> Result<()>;

    /// How many connections may go on waiting for the answer to a call that has timed out.
    fn late_answers(&self) -> usize {
        2
    }

    fn explain(&self, error: sqlx::Error) -> Error {
        to_error(error)
    }
}

/// Whether locks would exclude on the server at the end of one connection.
#[derive(Clone, Default)]
pub(super) struct Fitness {
    /// Why they would not. The connection then only reads.
    pub obstacle: Option<Error>,
    /// What `doctor` says of it.
    #[cfg_attr(not(feature = "_sql_server"), allow(dead_code))]
    pub findings: Vec<Finding>,
    /// Statements that yield no rows, and fail if an obstacle has come up since.
    pub recheck: String,
    /// Statements that yield no rows, and go before the connection's first write.
    pub preparation: String,
    /// Tells the server from others that have had, or will have, the same address. Empty for a
    /// server that takes no writes.
    pub server: String,
}

/// A connection, and what was last found at its other end.
pub(super) struct Examined {
    pub connection: Box<dyn Connection>,
    pub fitness: Fitness,
    pub has_tables: bool,
    pub checked: Instant,
}

impl Examined {
    pub(super) async fn open(connector: &dyn Connector) -> Result<Self> {
        let (connection, fitness) = (connector.open().await?, Fitness::default());
        let mut this = Self { connection, fitness, has_tables: false, checked: Instant::now() };
        this.examine(connector).await?;
        Ok(this)
    }

    pub(super) async fn examine(&mut self, connector: &dyn Connector) -> Result<()> {
        self.fitness = connector.examine(self.connection.as_mut()).await?;
        let query = "SELECT version FROM fencepost_format ORDER BY version DESC LIMIT 1";
        let format = match self.connection.run(connector.standalone(query)).await {
            Ok(rows) => rows.first().map(|row| row.int(0)).transpose()?,
            Err(error) if Fault::of(&error) == Fault::MissingTable => None,
            Err(error) => return Err(without_tables(connector.explain(error))),
        };
        (self.has_tables, self.checked) = (format.is_some(), Instant::now());
        check_format(format)
    }
}

pub(super) fn check_format(found: Option<i64>) -> Result<()> {
    let Some(newer) = found.filter(|found| *found > FORMAT.into()) else { return Ok(()) };
    let newer = newer.try_into().unwrap_or(u32::MAX);
    Err(Error::newer_format("the database's fencepost schema", newer, FORMAT))
}
