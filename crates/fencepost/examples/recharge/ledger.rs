//! Orders and accounts, and the count of those that were credited wrongly.

use std::cmp::Ordering::{Equal, Greater, Less};

use anyhow::{Result, ensure};
use fencepost::{Client, transaction};
use futures_util::future::try_join_all;
use sqlx::{Executor, Pool, QueryBuilder, Transaction};

use super::Db;
use super::callback::Callback;
use crate::Options;

/// What each order pays into the account that has its number.
const AMOUNT: i64 = 100;

pub(crate) async fn compare(url: &str, client: &Client, options: &Options) -> Result<()> {
    let pool = Pool::<Db>::connect(url).await?;
    transaction::create_tables(&pool).await?;
    if <Db as sqlx::Database>::NAME == "SQLite" {
        // Readers need not wait for a writer then, as on the other databases.
        pool.execute("PRAGMA journal_mode = WAL").await?;
    }
    println!("{} orders, {} callbacks at once for each\n", options.orders, options.callbacks);
    println!("                                credited once  twice or more  never");
    let trial = Trial { pool, client, options };
    trial.run("no protection", async |it| it.unprotected().await).await?;
    trial
        .run("lock released before the commit", async |it| it.unlocked_before_the_commit().await)
        .await?;
    let fenced = trial.run("lock + fence", async |it| it.locked_and_fenced().await).await?;
    let once = trial.run("transaction::once", async |it| it.once().await).await?;
    ensure!(fenced && once, "a protected balance is wrong");
    Ok(())
}

pub(super) async fn is_paid(db: impl Executor<'_, Database = Db>, order: i64) -> Result<bool> {
    let mut query = with_id("SELECT paid FROM recharge_orders", order);
    Ok(query.build_query_scalar().fetch_one(db).await?)
}

pub(super) async fn credit(tx: &mut Transaction<'_, Db>, order: i64) -> Result<()> {
    for update in [
        "UPDATE recharge_orders SET paid = true",
        "UPDATE recharge_accounts SET balance = balance + \
         (SELECT amount FROM recharge_orders WHERE recharge_orders.id = recharge_accounts.id)",
    ] {
        with_id(update, order).build().execute(&mut **tx).await?;
    }
    Ok(())
}

/// The builder writes `$1` or `?`, whichever the database wants.
fn with_id(statement: &str, id: i64) -> QueryBuilder<Db> {
    let mut query = QueryBuilder::new(statement);
    query.push(" WHERE id = ").push_bind(id);
    query
}

struct Trial<'a> {
    pool: Pool<Db>,
    client: &'a Client,
    options: &'a Options,
}

impl Trial<'_> {
    /// Sends every callback to `handle`, prints the tally, and says whether all of it is right.
    async fn run(
        &self,
        title: &str,
        handle: impl AsyncFn(&Callback) -> Result<()>,
    ) -> Result<bool> {
        let Self { pool, client, options } = self;
        self.open_orders().await?;
        // `once` remembers a payment for good, so each run needs new ones.
        let batch = fastrand::u64(..);
        for order in 0..options.orders.into() {
            let callback =
                Callback { pool, client, order, payment: format!("payment/{batch}-{order}") };
            let copy = async |_| loop {
                match handle(&callback).await {
                    // Nothing was committed, so the whole transaction can run again.
                    Err(error) if transaction::should_retry(error.as_ref()) => {}
                    outcome => return outcome,
                }
            };
            try_join_all((0..options.callbacks).map(&copy)).await?;
        }
        let balances: Vec<i64> =
            sqlx::query_scalar("SELECT balance FROM recharge_accounts").fetch_all(pool).await?;
        let count = |ordering| balances.iter().filter(|it| AMOUNT.cmp(it) == ordering).count();
        let [twice, once, never] = [Less, Equal, Greater].map(count);
        println!("{title:<31} {once:>13} {twice:>14} {never:>6}");
        Ok(once == balances.len())
    }

    async fn open_orders(&self) -> Result<()> {
        let fresh = "DROP TABLE IF EXISTS recharge_orders; DROP TABLE IF EXISTS recharge_accounts;
            CREATE TABLE recharge_orders (id BIGINT PRIMARY KEY, amount BIGINT, paid BOOLEAN);
            CREATE TABLE recharge_accounts (id BIGINT PRIMARY KEY, balance BIGINT)";
        self.pool.execute(fresh).await?;
        let mut orders = QueryBuilder::<Db>::new("INSERT INTO recharge_orders ");
        orders.push_values(0..self.options.orders, |mut row, id| {
            row.push(id).push(AMOUNT).push(false);
        });
        orders.build().execute(&self.pool).await?;
        self.pool
            .execute("INSERT INTO recharge_accounts SELECT id, 0 FROM recharge_orders")
            .await?;
        Ok(())
    }
}
