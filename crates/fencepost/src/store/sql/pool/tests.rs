//! The order in which calls get a client's only connection.

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::*;
use crate::sql::dialect::SqlDialect;
use crate::store::sql::connection::Connection;
use crate::store::sql::dialect::{Dialect, Durability};
use crate::store::sql::lazy::LazyConnection;

/// Lets one client in, and takes a second for each answer.
struct SlowServer(Semaphore);

struct SlowConnection;

impl Dialect for SlowServer {
    fn sql(&self) -> SqlDialect {
        SqlDialect::Sqlite
    }

    fn write(&self, _: Durability, statements: &str) -> String {
        statements.to_owned()
    }
}

#[async_trait]
impl Connector for SlowServer {
    async fn open(&self) -> Result<Box<dyn Connection>> {
        self.0.acquire().await.unwrap().forget();
        Ok(Box::new(SlowConnection))
    }

    async fn create_tables(&self, _: &mut dyn Connection) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Connection for SlowConnection {
    async fn run_into(&mut self, _: String, _: &mut Vec<Row>) -> sqlx::Result<()> {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(())
    }

    async fn end(self: Box<Self>) {}
}

/// Makes the calls as the driver does: from one task, and with one renewal in flight.
async fn order_of_answers(calls: &[&'static str]) -> Vec<&'static str> {
    let pool = Pool::new(Arc::new(SlowServer(Semaphore::new(1))));
    let (tickets, others) = (LazyConnection::new(&pool), LazyConnection::new(&pool));
    let renewals = LazyConnection::for_renewals(&pool);
    others.ping().await.unwrap();
    let make = async |call: &'static str| {
        let connection = match call {
            "renewal" | "next renewal" => &renewals,
            "release" => &tickets,
            _ => &others,
        };
        connection.query(String::new()).await.unwrap();
        call
    };
    let (mut running, mut order) = (FuturesUnordered::new(), Vec::new());
    for call in calls.iter().filter(|call| **call != "next renewal") {
        running.push(make(call));
    }
    while let Some(call) = running.next().await {
        order.push(call);
        if call == "renewal" && calls.contains(&"next renewal") {
            running.push(make("next renewal"));
        }
    }
    order
}

#[tokio::test(start_paused = true)]
async fn a_renewal_goes_first_and_the_others_keep_their_order() {
    let order = order_of_answers(&["status", "release", "renewal", "next status"]).await;
    assert_eq!(order, ["status", "renewal", "release", "next status"]);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_waited_for_another_goes_first_too() {
    let order = order_of_answers(&["renewal", "release", "status", "next renewal"]).await;
    assert_eq!(order[..2], ["renewal", "next renewal"]);
}
