//! The PostgreSQL database that workers write to under their locks. No fault touches it.

use std::time::Duration;

use anyhow::Result;
use fencepost::{Held, transaction};
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use tokio::time::{sleep, timeout};

use crate::history::{Event, Id};

#[derive(Clone)]
pub(crate) struct Ledger(PgPool);

impl Ledger {
    pub(crate) fn at(url: &str) -> Self {
        Self(PgPoolOptions::new().max_connections(4).connect_lazy(url).unwrap())
    }

    /// The tables have no constraint, so only the library keeps them right.
    pub(crate) async fn create(&self) -> Result<()> {
        let tables = "CREATE TABLE credits (account text, balance bigint, token bigint);
                      CREATE INDEX ON credits (account, balance);
                      CREATE TABLE effects (key text);
                      CREATE TABLE requests (worker bigint, number bigint, token bigint)";
        sqlx::raw_sql(tables).execute(&self.0).await?;
        Ok(transaction::create_tables(&self.0).await?)
    }

    /// Reads a balance, dawdles, and writes it back one higher, with a row for each request.
    /// Like a process that is paused after its last check, it never looks whether it still holds the lock.
    pub(crate) async fn credit(
        &self,
        account: &str,
        requests: &[Id],
        held: &Held,
        fence: bool,
        dawdle: Duration,
    ) -> Result<()> {
        let mut tx = self.0.begin().await?;
        if fence {
            held.fence(&mut tx).await?;
        }
        let read = "SELECT coalesce(max(balance), 0) FROM credits WHERE account = $1";
        let balance: i64 = sqlx::query_scalar(read).bind(account).fetch_one(&mut *tx).await?;
        sleep(dawdle).await;
        let write = sqlx::query("INSERT INTO credits VALUES ($1, $2, $3)");
        write
            .bind(account)
            .bind(balance + 1)
            .bind(i64::from(held.token()))
            .execute(&mut *tx)
            .await?;
        for &Id(worker, number) in requests {
            let row = sqlx::query("INSERT INTO requests VALUES ($1, $2, $3)");
            let row = row.bind(i64::from(worker)).bind(number.cast_signed());
            row.bind(i64::from(held.token())).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Has an effect once for `key`. If it is cancelled after `patience`, it rolls back.
    pub(crate) async fn affect_once(&self, key: &str, patience: Duration) -> Result<()> {
        let mut tx = self.0.begin().await?;
        let once = transaction::once(&mut tx, "torture", key).run(async |tx| -> Result<()> {
            sqlx::query("INSERT INTO effects VALUES ($1)").bind(key).execute(&mut **tx).await?;
            Ok(())
        });
        let Ok(outcome) = timeout(patience, once).await else { return Ok(()) };
        outcome?.into_inner();
        Ok(tx.commit().await?)
    }

    /// Every row, as an event.
    pub(crate) async fn rows(&self) -> Result<Vec<Event>> {
        let credits = sqlx::query_as("SELECT * FROM credits").fetch_all(&self.0).await?;
        let effects = sqlx::query_scalar("SELECT key FROM effects").fetch_all(&self.0).await?;
        let credits = credits.into_iter().map(|(account, balance, token)| Event::Credited {
            account,
            balance,
            token,
        });
        let effects = effects.into_iter().map(|key| Event::Effect { key });
        let requests: Vec<(i64, i64, i64)> =
            sqlx::query_as("SELECT * FROM requests").fetch_all(&self.0).await?;
        let requests = requests.into_iter().map(|(worker, number, token)| Event::Applied {
            id: Id(worker as u32, number.cast_unsigned()),
            token: token.cast_unsigned(),
        });
        Ok(credits.chain(effects).chain(requests).collect())
    }
}
