//! How many connections a client needs, and what it leaves locked on them.

use fencepost::once::IfInterrupted;
use futures_util::future::join_all;
use testkit::proxy::Direction;

use super::support::*;

on_each_server!(
    four_connections_serve_any_number_of_locks,
    a_server_with_no_connection_to_spare_still_renews,
    a_client_that_freezes_between_any_two_messages_blocks_nobody,
    a_client_that_freezes_as_its_batch_fails_keeps_no_counter_locked,
);

const LEASE: Duration = Duration::from_secs(6);

async fn until_renewed(place: &Place, tickets: i64) {
    let renewed = format!(
        "SELECT count(*) FROM fencepost_tickets WHERE expires - joined > {}",
        LEASE.as_micros()
    );
    wait::until("all are renewed", || async { place.database().number(&renewed).await == tickets })
        .await;
}

async fn four_connections_serve_any_number_of_locks(place: Place) {
    let (client, proxy) = place.proxied(LEASE).await;
    let acquires = || (0..500).map(|number| client.mutex(format!("job/{number}")).lock());
    let guards = try_join_all(acquires()).await.unwrap();
    let waiters = tokio::spawn(try_join_all(acquires()));
    run_once(&client, "key").await;
    until_renewed(&place, 1000).await;
    // An overdue renewal takes another for a moment.
    wait::until("four are open at most", || async { proxy.open() <= 4 }).await;

    drop(guards);
    wait::within("the waiters are granted", waiters).await.unwrap().unwrap();
    client.close().await.unwrap();
    wait::until("all connections are closed", || async { proxy.open() == 0 }).await;
}

async fn a_server_with_no_connection_to_spare_still_renews(place: Place) {
    place.client().await;
    let (url, user) = place.user("SELECT, INSERT, UPDATE, DELETE").await;
    let limit = match place.kind {
        Kind::Postgres => "CONNECTION LIMIT 1",
        _ => "WITH MAX_USER_CONNECTIONS 1",
    };
    place.execute(&format!("ALTER USER {user} {limit}")).await;
    let guard = connect(&url, LEASE).await.mutex("stock").lock().await.unwrap();
    until_renewed(&place, 1).await;
    guard.release().await.unwrap();
}

async fn a_client_that_freezes_between_any_two_messages_blocks_nobody(place: Place) {
    let rival = place.client().await;
    // Each gets one more reply than the last before its link stands still, with no close.
    // Bytes are counted, since a MySQL server greets a new connection unasked.
    let frozen = join_all((0..12).map(async |replies| {
        let (client, proxy) = place.proxied(Duration::from_secs(3)).await;
        proxy.hold(Direction::Replies);
        let mut answered = proxy.bytes(Direction::Replies);
        let work = tokio::spawn(async move {
            for round in 0.. {
                drop(client.mutex(format!("stock/{replies}")).try_lock().await);
                let once = client.once("recharge", format!("{replies}/{round}"));
                let _ = once.run(async |_| Ok::<_, Error>(String::new())).await;
            }
        });
        for _ in 0..replies {
            wait::until("a reply comes", || async { proxy.bytes(Direction::Replies) > answered })
                .await;
            answered = proxy.bytes(Direction::Replies);
            proxy.release_held();
        }
        wait::until("a reply comes", || async { proxy.bytes(Direction::Replies) > answered }).await;
        proxy.strand();
        proxy.hold(Direction::Both);
        (proxy, work)
    }))
    .await;

    // So many names use every counter.
    let names = (0..200).map(|number| format!("stock/{number}"));
    let acquires = try_join_all(names.map(|name| rival.mutex(name).lock()));
    wait::within("the rival gets every lock", acquires).await.unwrap();
    let keys = (0..frozen.len()).map(|number| {
        let once = rival.once("recharge", format!("{number}/0"));
        once.if_interrupted(IfInterrupted::Retry).run(async |_| Ok::<_, Error>(String::new()))
    });
    wait::within("the rival gets every key", try_join_all(keys)).await.unwrap();
}

/// A batch locks the counters of all its names, which other clients' names share. Only a failed
/// statement leaves a transaction open while the server waits for the client.
async fn a_client_that_freezes_as_its_batch_fails_keeps_no_counter_locked(place: Place) {
    let ((client, proxy), rival) = (place.proxied(LONG).await, place.client().await);
    place
        .execute("ALTER TABLE fencepost_tickets ADD CONSTRAINT no_readers CHECK (kind >= 0)")
        .await;
    proxy.hold(Direction::Replies);
    let answered = proxy.round_trips();
    let _frozen = tokio::spawn(client.rwlock("stock").read());
    wait::until("its batch has failed", || async { proxy.round_trips() > answered }).await;
    proxy.strand();
    proxy.hold(Direction::Both);
    // The server itself ends this wait after 4 s, which is longer than MySQL keeps such a session.
    let wait = match place.kind {
        Kind::Postgres => "SET lock_timeout = 4000",
        _ => "SET innodb_lock_wait_timeout = 4",
    };

    place.execute(&format!("{wait}; UPDATE fencepost_counters SET highest = highest + 1")).await;

    rival.mutex("stock").try_lock().await.unwrap().unwrap().release().await.unwrap();
}
