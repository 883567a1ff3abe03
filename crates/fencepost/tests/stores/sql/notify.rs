//! PostgreSQL wakes its waiters.

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use testkit::proxy::{Direction, Proxy};
use testkit::sql::{Postgres, Server, Settings};

use super::support::*;
use crate::steps::hand_over;

/// `doctor` starts the listener, and waits until it hears.
async fn listening(place: &Place) -> (Client, Proxy) {
    let (client, proxy) = place.proxied(LONG).await;
    assert!(!findings(&client).await.contains(&"wake-ups"));
    (client, proxy)
}

/// A listening client whose first connection, which carries its tickets, has a proxy to itself.
struct Watched {
    client: Client,
    tickets: Proxy,
    others: Proxy,
    _entrance: Proxy,
}

impl Watched {
    async fn new(place: &Place) -> Self {
        place.prepare().await;
        let [tickets, others] = [(); 2].map(|()| Proxy::start(place.database().address()));
        let entrance = Proxy::start(tickets.address());
        let client = connect(&place.database().through(entrance.address()).url(), LONG).await;
        entrance.redirect(others.address());
        assert!(!findings(&client).await.contains(&"wake-ups"));
        Self { client, tickets, others, _entrance: entrance }
    }

    /// Returns once the client has had the answers to all that it has sent about tickets. It
    /// sends one batch at a time, so they come before that to a later request.
    async fn settle(&self) {
        self.client.mutex("other").lock().await.unwrap().release().await.unwrap();
    }

    /// The bytes sent so far, but for the listener's heartbeats, which go by the clock.
    fn sent(&self) -> [u64; 2] {
        const HEARTBEAT: u64 = b"Q\0\0\0\x0dSELECT 1\0".len() as u64;
        let [tickets, others] =
            [&self.tickets, &self.others].map(|it| it.bytes(Direction::Requests));
        [tickets, others % HEARTBEAT]
    }
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_hands_off_in_one_round_trip_and_the_waiter_sends_nothing() {
    let place = Place::new(Kind::Postgres).await;
    let observer = place.client().await;
    let mut holder = Watched::new(&place).await;
    let mut guard = holder.client.mutex("stock").lock().await.unwrap();
    for _ in 0..2 {
        let next = Watched::new(&place).await;
        let waiter = Waiter::queue(&observer, "stock", next.client.mutex("stock").lock()).await;
        // Others see the ticket before its client has read which ticket it follows.
        next.settle().await;
        let (sent, round_trips, [_, other_bytes]) =
            (next.sent(), holder.tickets.round_trips(), holder.sent());
        guard.release().await.unwrap();
        guard = waiter.granted().await;
        assert_eq!(holder.tickets.round_trips() - round_trips, 1);
        assert_eq!((next.sent(), holder.sent()[1]), (sent, other_bytes));
        assert_eq!(observer.status("stock").await.unwrap().holders[0].token, Some(guard.token()));
        holder = next;
    }
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_notice_that_overtakes_the_answer_to_the_join_is_not_lost() {
    let place = Place::new(Kind::Postgres).await;
    let (holder, next) = (Watched::new(&place).await, Watched::new(&place).await);
    let guard = holder.client.mutex("stock").lock().await.unwrap();
    next.settle().await;
    next.tickets.hold(Direction::Replies);
    let answers = next.tickets.round_trips();
    let waiter = Waiter::queue(&holder.client, "stock", next.client.mutex("stock").lock()).await;
    wait::until("the join is answered", || async { next.tickets.round_trips() > answers }).await;
    let heard = next.others.bytes(Direction::Replies);
    guard.release().await.unwrap();
    wait::until("the notice passes", || async { next.others.bytes(Direction::Replies) > heard })
        .await;
    // This follows the notice through the proxies and the client's thread.
    next.client.status("stock").await.unwrap();
    next.tickets.heal();
    drop(waiter.granted().await);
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
    let (observer, (client, _link)) = (place.client().await, listening(&place).await);
    let guard = client.mutex("stock").lock().await.unwrap();
    let waiter = Waiter::queue(&observer, "stock", client.mutex("stock").lock()).await;
    let guess = "'after:' || repeat('0', 32) || ' ' || serial || '=' || token";
    for news in ["token", guess, "'gone'"] {
        forge(&place, news).await;
        // Notices arrive in order, so the forgery has been heard once this true one has.
        let other = observer.mutex("other").lock().await.unwrap();
        let next = Waiter::queue(&observer, "other", client.mutex("other").lock()).await;
        hand_over(other, next).await.release().await.unwrap();
        assert!(waiter.is_waiting() && guard.check().is_ok(), "{news}");
    }
    drop(hand_over(guard, waiter).await);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_waiter_that_gives_up_does_not_hand_over_what_it_never_held() {
    let place = Place::new(Kind::Postgres).await;
    let (observer, (quitter, _link)) = (place.client().await, listening(&place).await);
    let (client, _link) = listening(&place).await;
    let guard = observer.mutex("stock").lock().await.unwrap();
    let waiters = || async { observer.status("stock").await.unwrap().waiters.len() };
    let quitting = tokio::spawn(quitter.mutex("stock").lock());
    wait::until("it waits", || async { waiters().await == 1 }).await;
    let waiter = Waiter::queue(&observer, "stock", client.mutex("stock").lock()).await;
    quitting.abort();
    wait::until("it has left", || async { waiters().await == 1 }).await;
    drop(hand_over(guard, waiter).await);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_notice_that_cannot_be_sent_fails_no_release() {
    let place = Place::new(Kind::Postgres).await;
    let has_small_queue = place.database().number("SHOW server_version_num").await >= 170_000;
    let settings = Settings::quick();
    let server = Postgres::launch(if has_small_queue {
        settings.set("max_notify_queue_pages", "64")
    } else {
        settings
    })
    .await;
    let database = server.database();
    prepare(&database.url()).await;
    database
        .execute(
            "CREATE USER app PASSWORD 'secret'; GRANT ALL ON ALL TABLES IN SCHEMA public TO app",
        )
        .await;
    let holder = connect(&database.url_as("app", "secret"), LONG).await;
    assert!(!findings(&holder).await.contains(&"wake-ups"));
    let guard = holder.mutex("stock").lock().await.unwrap();
    let client = connect(&database.url(), 3 * crate::steps::SHORT).await;
    let waiter = Waiter::queue(&holder, "stock", client.mutex("stock").lock()).await;

    // A listener inside a transaction lets the queue fill. Before version 17 that takes 8 GB, so
    // there the notice fails for want of a right.
    let mut stuck = PgConnection::connect(&database.url()).await.unwrap();
    for statement in ["LISTEN other", "BEGIN"] {
        sqlx::raw_sql(statement).execute(&mut stuck).await.unwrap();
    }
    if has_small_queue {
        let mut sender = PgConnection::connect(&database.url()).await.unwrap();
        for notice in ["SELECT pg_notify('other', repeat('x', 7000))", "NOTIFY other"] {
            while sqlx::raw_sql(notice).execute(&mut sender).await.is_ok() {}
        }
    } else {
        database.execute("REVOKE EXECUTE ON FUNCTION pg_notify FROM PUBLIC").await;
    }
    guard.release().await.unwrap();
    drop(waiter.granted().await);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_detached_lock_is_handed_over_only_once_it_is_released() {
    let place = Place::new(Kind::Postgres).await;
    let ((holder, _link), (client, _other_link)) =
        (listening(&place).await, listening(&place).await);
    let guard = holder.mutex("stock").lock().await.unwrap();
    let waiter = Waiter::queue(&holder, "stock", client.mutex("stock").lock()).await;
    let handle = guard.detach(LONG).await.unwrap();
    // Notices arrive in order, so any of the detach has been heard once this one has.
    let other = holder.mutex("other").lock().await.unwrap();
    let next = Waiter::queue(&holder, "other", client.mutex("other").lock()).await;
    drop(hand_over(other, next).await);
    drop(hand_over(place.client().await.resume(&handle).await.unwrap(), waiter).await);
}
