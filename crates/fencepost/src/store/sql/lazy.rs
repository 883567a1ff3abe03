//! The way in which one kind of call reaches the database.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_util::TryFutureExt;
use tokio::sync::{Mutex, MutexGuard};

use super::connection::Row;
use super::connector::Connector;
use super::dialect::Durability;
use super::failure::without_tables;
use super::pool::Pool;
use crate::base::error::Result;
use crate::base::timeout::{OPENING, within};
use crate::sql::fault::Fault;

/// How long a server is taken to be as fit as it was.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Borrows a connection for each message, so it connects only when it has to.
pub(super) struct LazyConnection {
    pool: Arc<Pool>,
    turn: Mutex<()>,
    /// A renewal does not wait for an earlier one, which it takes to be overdue.
    renews: bool,
}

impl LazyConnection {
    /// One whose calls take turns.
    pub(super) fn new(pool: &Arc<Pool>) -> Arc<Self> {
        Arc::new(Self { pool: pool.clone(), turn: Mutex::default(), renews: false })
    }

    pub(super) fn for_renewals(pool: &Arc<Pool>) -> Self {
        Self { pool: pool.clone(), turn: Mutex::default(), renews: true }
    }

    pub(super) fn connector(&self) -> &dyn Connector {
        self.pool.connector.as_ref()
    }

    /// Runs `statements` as one transaction.
    pub(super) async fn write(&self, durability: Durability, statements: &str) -> Result<Vec<Row>> {
        self.run(|| self.connector().write(durability, statements)).await
    }

    /// Sends a script that writes or grants as one message, unless locks would not exclude on
    /// this server. It is put together only once the tables have been found, or made.
    pub(super) async fn run(&self, script: impl FnOnce() -> String) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        self.run_into(script, &mut rows).await.map(|()| rows)
    }

    /// The same, and leaves in `rows` those that came before a failure.
    pub(super) async fn run_into(
        &self,
        script: impl FnOnce() -> String,
        rows: &mut Vec<Row>,
    ) -> Result<()> {
        let (_turn, connector) = (self.turn().await, self.connector());
        connector.before_write().await?;
        let mut loan = self.pool.take(self.renews).await?;
        let examined = loan.examined();
        // It looks before it creates, since even `IF NOT EXISTS` needs the right to create.
        if examined.fitness.obstacle.is_some() || !examined.has_tables {
            examined.examine(connector).await?;
        }
        if examined.fitness.obstacle.is_none()
            && (self.pool.lacks_table.swap(false, SeqCst) || !examined.has_tables)
        {
            connector.create_tables(examined.connection.as_mut()).await.map_err(without_tables)?;
            examined.examine(connector).await?;
        }
        if let Some(obstacle) = examined.fitness.obstacle.clone() {
            loan.give_back();
            return Err(obstacle);
        }
        let mut script = std::mem::take(&mut examined.fitness.preparation) + &script();
        if examined.checked.elapsed() >= RECHECK_INTERVAL {
            script.insert_str(0, &examined.fitness.recheck);
            examined.checked = Instant::now();
        }
        loan.send(script, rows).await.map_err(|error| {
            self.pool.lacks_table.fetch_or(Fault::of(&error) == Fault::MissingTable, SeqCst);
            connector.explain(error)
        })
    }

    /// Runs queries on our tables that grant nothing. Tables that are missing have no rows.
    pub(super) async fn read(&self, queries: &str) -> Result<Vec<Row>> {
        let (_turn, connector) = (self.turn().await, self.connector());
        let mut loan = self.pool.take(self.renews).await?;
        let examined = loan.examined();
        if !examined.has_tables {
            examined.examine(connector).await?;
        }
        let mut rows = Vec::new();
        if !examined.has_tables {
            loan.give_back();
            return Ok(rows);
        }
        match loan.send(connector.read(queries), &mut rows).await {
            Ok(()) => Ok(rows),
            Err(error) if Fault::of(&error) == Fault::MissingTable => Ok(Vec::new()),
            Err(error) => Err(connector.explain(error)),
        }
    }

    /// Sends `script` as it is, whatever the server and its tables are like.
    pub(super) async fn query(&self, script: String) -> Result<Vec<Row>> {
        self.query_within(OPENING, script).await
    }

    /// The same, with a limit on how long its answer may keep the next call waiting.
    pub(super) async fn query_within(&self, limit: Duration, script: String) -> Result<Vec<Row>> {
        let (_turn, mut rows) = (self.turn().await, Vec::new());
        let sent = self.pool.take(self.renews).await?.send(script, &mut rows);
        within(limit, sent.map_err(|error| self.connector().explain(error))).await.map(|()| rows)
    }

    pub(super) async fn ping(&self) -> Result<()> {
        let (asked, _turn) = (Instant::now(), self.turn().await);
        let mut loan = self.pool.take(self.renews).await?;
        // A connection that has just been opened has answered already.
        if loan.examined().checked > asked {
            loan.give_back();
            return Ok(());
        }
        let outcome = loan.send("SELECT 1".to_owned(), &mut Vec::new()).await;
        outcome.map_err(|error| self.connector().explain(error))
    }

    /// Looks at the server anew, and also answers whether it has the tables.
    #[cfg(feature = "_sql_server")]
    pub(super) async fn examine(&self) -> Result<(super::connector::Fitness, bool)> {
        let _turn = self.turn().await;
        let mut loan = self.pool.take(self.renews).await?;
        let examined = loan.examined();
        examined.examine(self.connector()).await?;
        let found = (examined.fitness.clone(), examined.has_tables);
        loan.give_back();
        Ok(found)
    }

    async fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        if !self.renews {
            return Some(self.turn.lock().await);
        }
        self.turn.try_lock().inspect_err(|_| self.pool.doubt()).ok()
    }
}
