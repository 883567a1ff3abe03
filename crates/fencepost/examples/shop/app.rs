//! The shop's routes. Each is safe to call again, whatever it answered.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use fencepost::{Batch, Client, ErrorKind, transaction};
use serde::Deserialize;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{PgConnection, PgPool};

/// So many buyers of one item may wait in each copy of the shop. The rest are turned away.
pub(crate) const MAX_WAITERS: usize = 1000;
const LONGEST_WAIT: Duration = Duration::from_secs(30);

type Answer = (StatusCode, &'static str);
/// Takes the buyers of one item.
type Sales = Batch<i64, Answer>;

#[derive(Clone)]
struct Shop {
    locks: Client,
    pool: PgPool,
    /// By item, for as long as it has a buyer.
    sales: Arc<Mutex<HashMap<i64, Weak<Sales>>>>,
}

pub(crate) fn router(locks: Client, pool: PgPool) -> Router {
    Router::new()
        .route("/items/{item}/buyers/{buyer}", post(buy))
        .route("/recharges", post(recharge))
        .route("/ready", get(ready))
        .with_state(Shop { locks, pool, sales: Arc::default() })
}

/// A copy that freezes in a transaction keeps its row locks, so the server ends it after a lease.
pub(crate) fn pool(url: &str, lease: Duration) -> sqlx::Result<PgPool> {
    let idle = [("idle_in_transaction_session_timeout", lease.as_millis())];
    let options = url.parse::<PgConnectOptions>()?.options(idle);
    Ok(PgPoolOptions::new().acquire_timeout(LONGEST_WAIT).connect_lazy_with(options))
}

pub(crate) async fn migrate(pool: &PgPool) -> anyhow::Result<()> {
    transaction::create_tables(pool).await?;
    sqlx::raw_sql(include_str!("schema.sql")).execute(pool).await?;
    Ok(())
}

/// The flash sale. All who wait for an item in this copy share one grant and one commit.
async fn buy(
    State(shop): State<Shop>,
    Path((item, buyer)): Path<(i64, i64)>,
) -> Result<Answer, Failure> {
    let sales = shop.sales_of(item);
    Ok(sales.submit(buyer).timeout(LONGEST_WAIT).await?)
}

impl Shop {
    fn sales_of(&self, item: i64) -> Arc<Sales> {
        let mut open = self.sales.lock().unwrap_or_else(PoisonError::into_inner);
        open.get(&item).and_then(Weak::upgrade).unwrap_or_else(|| {
            open.retain(|_, sales| sales.strong_count() > 0);
            let sales = Arc::new(self.open_sales(item));
            open.insert(item, Arc::downgrade(&sales));
            sales
        })
    }

    /// The commit is inside the lock, and the fence is first in the transaction.
    fn open_sales(&self, item: i64) -> Sales {
        let (stock, pool) = (self.locks.mutex(format!("stock/{item}")), self.pool.clone());
        let sales = stock.batch(async move |held, buyers: Vec<i64>| {
            let mut tx = pool.begin().await?;
            held.fence(&mut tx).await?;
            let answers = sell(&mut tx, item, &buyers).await?;
            tx.commit().await?;
            anyhow::Ok(answers)
        });
        sales.max_queue(MAX_WAITERS)
    }
}

/// Reads, decides and writes back, which is right only while batches take turns. A refusal is that
/// buyer's answer, since an error would fail them all.
async fn sell(db: &mut PgConnection, item: i64, buyers: &[i64]) -> sqlx::Result<Vec<Answer>> {
    let look = "SELECT stock, ARRAY(SELECT buyer FROM orders WHERE item = $1 AND buyer = ANY($2)) \
                FROM items WHERE id = $1";
    let found: Option<(i64, Vec<i64>)> =
        sqlx::query_as(look).bind(item).bind(buyers).fetch_optional(&mut *db).await?;
    let Some((mut stock, owners)) = found else {
        return Ok(vec![(StatusCode::NOT_FOUND, "no such item\n"); buyers.len()]);
    };
    let (mut owners, mut orders) = (HashSet::<i64>::from_iter(owners), Vec::new());
    let decide = |&buyer: &i64| {
        if owners.contains(&buyer) {
            return (StatusCode::OK, "already yours\n");
        } else if stock <= 0 {
            return (StatusCode::GONE, "sold out\n");
        }
        stock -= 1;
        // A buyer who asked twice may be in this batch twice.
        owners.insert(buyer);
        orders.push(buyer);
        (StatusCode::CREATED, "yours\n")
    };
    let answers = buyers.iter().map(decide).collect();
    if !orders.is_empty() {
        let update = sqlx::query("UPDATE items SET stock = $2 WHERE id = $1");
        update.bind(item).bind(stock).execute(&mut *db).await?;
        let insert = sqlx::query("INSERT INTO orders SELECT $1, unnest($2::bigint[])");
        insert.bind(item).bind(orders).execute(db).await?;
    }
    Ok(answers)
}

#[derive(Deserialize)]
struct Payment {
    /// The provider's, and the same in every copy of the callback.
    id: String,
    account: i64,
    cents: u32,
}

/// The payment callback. It needs no lock: the record of the payment commits with the credit.
/// A real shop checks the provider's signature first.
async fn recharge(
    State(shop): State<Shop>,
    Json(Payment { id, account, cents }): Json<Payment>,
) -> Result<String, Failure> {
    let credit = "INSERT INTO accounts VALUES ($1, $2) ON CONFLICT (id) \
                  DO UPDATE SET cents = accounts.cents + $2 RETURNING cents";
    let mut tx = shop.pool.begin().await?;
    let outcome = transaction::once(&mut tx, "recharge", &id)
        .fingerprint(&(account, cents))
        .run(async |tx| {
            let credit = sqlx::query_scalar(credit).bind(account).bind(i64::from(cents));
            Ok::<i64, Failure>(credit.fetch_one(&mut **tx).await?)
        })
        .await?;
    tx.commit().await?;
    Ok(format!("the balance became {}\n", outcome.into_inner()))
}

/// For the load balancer. It takes no lock, so a crowd of buyers does not make it fail.
async fn ready(State(shop): State<Shop>) -> Result<&'static str, Failure> {
    shop.locks.ping().await?;
    sqlx::query("SELECT 1").execute(&shop.pool).await?;
    Ok("ready\n")
}

/// What the caller is told. The cause goes to the log.
struct Failure(StatusCode);

impl From<fencepost::Error> for Failure {
    fn from(error: fencepost::Error) -> Self {
        Self(match error.kind() {
            ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::FingerprintMismatch => StatusCode::CONFLICT,
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            // After a lost lock or a failed batch the sale may have committed. Asking again tells.
            _ => {
                tracing::warn!(%error, "a request failed");
                StatusCode::SERVICE_UNAVAILABLE
            }
        })
    }
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        tracing::warn!(%error, "a request failed");
        Self(StatusCode::SERVICE_UNAVAILABLE)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let may_pass = matches!(self.0.as_u16(), 429 | 503);
        let retry = may_pass.then_some([(header::RETRY_AFTER, "1")]);
        (self.0, retry, format!("{}\n", self.0)).into_response()
    }
}
