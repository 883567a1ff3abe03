//! The stock and the orders, and the statements of a sale.

use anyhow::{Result, ensure};
use fencepost::{Held, transaction};
use sqlx::pool::PoolOptions;
use sqlx::{MySqlPool, PgPool, Pool, QueryBuilder};

/// No round sells out.
const STOCK: i64 = 1_000_000_000;
/// For each process. More would only queue for the row inside the server, which slows the peers.
const CONNECTIONS: u32 = 2;

const READ: &str = "SELECT items FROM sale_stock WHERE id = 1";
const READ_FOR_UPDATE: &str = "SELECT items FROM sale_stock WHERE id = 1 FOR UPDATE";
const TAKE_IF_ANY: &str = "UPDATE sale_stock SET items = items - 1 WHERE id = 1 AND items > 0";

#[derive(Clone)]
pub(super) enum Database {
    Postgres(PgPool),
    MySql(MySqlPool),
}

/// Compiles `$body` for each kind of pool.
macro_rules! on_pool {
    ($database:expr, |$pool:ident| $body:expr) => {
        match $database {
            Database::Postgres($pool) => $body,
            Database::MySql($pool) => $body,
        }
    };
}

impl Database {
    pub(super) async fn connect(url: &str) -> Result<Self> {
        Ok(match url.starts_with("postgres") {
            true => Self::Postgres(pool(url).await?),
            false => Self::MySql(pool(url).await?),
        })
    }

    pub(super) async fn create(&self) -> Result<()> {
        let tables = "CREATE TABLE IF NOT EXISTS sale_stock (id INT PRIMARY KEY, items BIGINT);
            CREATE TABLE IF NOT EXISTS sale_orders (id SERIAL PRIMARY KEY, item INT, buyer BIGINT)";
        on_pool!(self, |pool| {
            sqlx::raw_sql(tables).execute(pool).await?;
            Ok(transaction::create_tables(pool).await?)
        })
    }

    pub(super) async fn restock(&self) -> Result<()> {
        on_pool!(self, |pool| {
            sqlx::raw_sql("TRUNCATE sale_stock; TRUNCATE sale_orders").execute(pool).await?;
            let mut fill = QueryBuilder::new("INSERT INTO sale_stock VALUES (1, ");
            fill.push_bind(STOCK).push(")").build().execute(pool).await?;
        });
        Ok(())
    }

    /// How many items have left the stock, and how many orders there are.
    pub(super) async fn sold(&self) -> Result<(i64, i64)> {
        let look = "SELECT items, (SELECT count(*) FROM sale_orders) FROM sale_stock";
        let (left, orders): (i64, _) =
            on_pool!(self, |pool| sqlx::query_as(look).fetch_one(pool).await?);
        Ok((STOCK - left, orders))
    }

    /// Reads the stock, writes it back, inserts the orders and commits: fenced if a lock is `held`,
    /// and otherwise under the row's own lock. `buyers` is called once that has been granted.
    pub(super) async fn sell(
        &self,
        held: Option<Held>,
        buyers: impl FnOnce() -> Vec<i64>,
    ) -> Result<()> {
        on_pool!(self, |pool| {
            let mut tx = pool.begin().await?;
            if let Some(held) = &held {
                held.fence(&mut tx).await?;
            }
            let read = if held.is_some() { READ } else { READ_FOR_UPDATE };
            let items: i64 = sqlx::query_scalar(read).fetch_one(&mut *tx).await?;
            let buyers = buyers();
            let left = items - i64::try_from(buyers.len())?;
            ensure!(left >= 0, "sold out");
            let mut write = QueryBuilder::new("UPDATE sale_stock SET items = ");
            write.push_bind(left).push(" WHERE id = 1").build().execute(&mut *tx).await?;
            orders(buyers).build().execute(&mut *tx).await?;
            Ok(tx.commit().await?)
        })
    }

    /// The order goes first, so that the row is locked only from the update to the commit.
    pub(super) async fn sell_if_any(&self, buyer: i64) -> Result<()> {
        on_pool!(self, |pool| {
            let mut tx = pool.begin().await?;
            orders(vec![buyer]).build().execute(&mut *tx).await?;
            let taken = sqlx::query(TAKE_IF_ANY).execute(&mut *tx).await?;
            ensure!(taken.rows_affected() == 1, "sold out");
            Ok(tx.commit().await?)
        })
    }
}

/// It does not ping before each use, which would cost every way a round trip.
async fn pool<Db: sqlx::Database>(url: &str) -> sqlx::Result<Pool<Db>> {
    PoolOptions::new().max_connections(CONNECTIONS).test_before_acquire(false).connect(url).await
}

fn orders<Db: sqlx::Database>(buyers: Vec<i64>) -> QueryBuilder<Db>
where
    i64: for<'a> sqlx::Encode<'a, Db> + sqlx::Type<Db>,
{
    let mut insert = QueryBuilder::new("INSERT INTO sale_orders (item, buyer) ");
    insert.push_values(buyers, |mut row, buyer| {
        row.push(1).push_bind(buyer);
    });
    insert
}
