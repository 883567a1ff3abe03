//! PostgreSQL wakes its waiters.

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use testkit::proxy::{Direction, Proxy};

use super::support::*;
use crate::steps::hand_over;

/// `doctor` starts the listener, and waits until it hears.
async fn listening(place: &Place) -> (Client, Proxy) {
    let (client, proxy) = place.proxied(LONG).await;
    assert!(!findings(&client).await.contains(&"wake-ups"));
    (client, proxy)
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_hands_off_in_one_round_trip_and_the_waiter_sends_nothing() {
    let place = Place::new(Kind::Postgres).await;
    let onlooker = place.client().await;
    let clients = [listening(&place).await, listening(&place).await];
    let (first, mut holders_link) = listening(&place).await;
    let mut guard = first.mutex("stock").lock().await.unwrap();
    for (client, link) in clients {
        let waiter = Waiter::queue(&onlooker, "stock", client.mutex("stock").lock()).await;
        let (asked, before) = (link.bytes(Direction::Requests), holders_link.round_trips());
        guard.release().await.unwrap();
        guard = waiter.granted().await;
        assert_eq!(holders_link.round_trips() - before, 1);
        assert_eq!(link.bytes(Direction::Requests), asked);
        assert_eq!(onlooker.status("stock").await.unwrap().holders[0].token, Some(guard.token()));
        holders_link = link;
    }
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_wakes_every_reader_that_a_release_admits() {
    let place = Place::new(Kind::Postgres).await;
    let ((writer, _link), (reader, _other_link)) =
        (listening(&place).await, listening(&place).await);
    let guard = writer.rwlock("config").write().await.unwrap();
    // More than one read of the queue shows, and than one notification holds.
    let readers = tokio::spawn(try_join_all((0..100).map(|_| reader.rwlock("config").read())));
    let all_wait = || async { writer.status("config").await.unwrap().waiters.len() == 100 };
    wait::until("all wait", all_wait).await;
    guard.release().await.unwrap();
    wait::within("all are granted", readers).await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_grants_a_waiter_whose_listener_was_cut_off() {
    let place = Place::new(Kind::Postgres).await;
    let (holder, (client, link)) = (place.client().await, listening(&place).await);
    let guard = holder.mutex("stock").lock().await.unwrap();
    let waiter = Waiter::queue(&holder, "stock", client.mutex("stock").lock()).await;
    link.cut();
    guard.release().await.unwrap();
    link.heal();
    drop(waiter.granted().await);
}

/// Sends each ticket's client what `news` makes of the ticket's row, with only the right to read.
async fn forge(place: &Place, news: &str) {
    let mut reader = PgConnection::connect(&place.user("SELECT").await.0).await.unwrap();
    let forgery = format!(
        "SELECT pg_notify('fencepost_' || lpad(to_hex(client), 16, '0'), serial || '=' || {news}) \
         FROM fencepost_tickets"
    );
    sqlx::raw_sql(AssertSqlSafe(forgery)).execute(&mut reader).await.unwrap();
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_role_that_can_only_read_neither_grants_a_lock_nor_ends_one() {
    let place = Place::new(Kind::Postgres).await;
    let (onlooker, (client, _link)) = (place.client().await, listening(&place).await);
    let guard = client.mutex("stock").lock().await.unwrap();
    let waiter = Waiter::queue(&onlooker, "stock", client.mutex("stock").lock()).await;
    let guess = "'after:' || repeat('0', 32) || ' ' || serial || '=' || token";
    for news in ["token", guess, "'gone'"] {
        forge(&place, news).await;
        // Notices arrive in order, so the forgery has been heard once this true one has.
        let other = onlooker.mutex("other").lock().await.unwrap();
        let next = Waiter::queue(&onlooker, "other", client.mutex("other").lock()).await;
        hand_over(other, next).await.release().await.unwrap();
        assert!(waiter.is_waiting() && guard.check().is_ok(), "{news}");
    }
    drop(hand_over(guard, waiter).await);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_waiter_that_gives_up_does_not_hand_over_what_it_never_held() {
    let place = Place::new(Kind::Postgres).await;
    let (onlooker, (quitter, _link)) = (place.client().await, listening(&place).await);
    let (client, _link) = listening(&place).await;
    let guard = onlooker.mutex("stock").lock().await.unwrap();
    let waiters = || async { onlooker.status("stock").await.unwrap().waiters.len() };
    let quitting = tokio::spawn(quitter.mutex("stock").lock());
    wait::until("it waits", || async { waiters().await == 1 }).await;
    let waiter = Waiter::queue(&onlooker, "stock", client.mutex("stock").lock()).await;
    quitting.abort();
    wait::until("it has left", || async { waiters().await == 1 }).await;
    drop(hand_over(guard, waiter).await);
}
