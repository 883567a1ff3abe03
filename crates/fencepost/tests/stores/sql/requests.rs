//! What the common operations cost, in round trips and bytes.

use futures_util::FutureExt;
use testkit::proxy::{Direction, Proxy};

use super::support::*;

on_each_server!(
    a_lock_a_release_and_a_replay_take_a_round_trip_each,
    operations_that_arrive_during_a_round_trip_share_one_commit,
    a_release_reads_no_more_for_a_longer_queue,
);

/// The outcome of `operation`, and its round trips.
async fn counted<T>(proxy: &Proxy, operation: impl Future<Output = T>) -> (T, u64) {
    let before = proxy.round_trips();
    (operation.await, proxy.round_trips() - before)
}

/// Lets no reply through until every operation has been asked for.
async fn at_once<T>(
    proxy: &Proxy,
    operations: impl Iterator<Item = impl Future<Output = Result<T, Error>>>,
) -> Result<Vec<T>, Error> {
    proxy.hold(Direction::Replies);
    let mut operations: Vec<_> = operations.map(Box::pin).collect();
    for operation in &mut operations {
        assert!(tokio::task::unconstrained(operation).now_or_never().is_none());
    }
    proxy.heal();
    try_join_all(operations).await
}

async fn a_lock_a_release_and_a_replay_take_a_round_trip_each(place: Place) {
    let (client, proxy) = place.proxied(LONG).await;
    let (guard, locking) = counted(&proxy, client.mutex("stock").lock()).await;
    let (released, releasing) = counted(&proxy, guard.unwrap().release()).await;
    released.unwrap();
    run_once(&place.client().await, "key").await;
    // This opens the connection for records.
    run_once(&client, "key").await;
    let (outcome, replaying) = counted(&proxy, run_once(&client, "key")).await;
    assert!(outcome.is_replayed());
    assert_eq!([locking, releasing, replaying], [1, 1, 1]);
}

async fn operations_that_arrive_during_a_round_trip_share_one_commit(place: Place) {
    let (client, proxy) = place.proxied(LONG).await;
    let acquires = (0..64).map(|number| client.mutex(format!("job/{number}")).lock());
    let (guards, locking) = counted(&proxy, at_once(&proxy, acquires)).await;
    if place.kind == Kind::Postgres {
        let commits = "SELECT count(DISTINCT xmin::text) FROM fencepost_tickets";
        assert_eq!(place.database().number(commits).await, locking.cast_signed());
    }
    let releases = at_once(&proxy, guards.unwrap().into_iter().map(Guard::release));
    let (released, releasing) = counted(&proxy, releases).await;
    released.unwrap();
    assert!(locking <= 2 && releasing <= 2, "{locking} and {releasing} round trips");
}

async fn a_release_reads_no_more_for_a_longer_queue(place: Place) {
    let (client, proxy) = place.proxied(LONG).await;
    let mut costs = Vec::new();
    for digits in [2, 4] {
        let guard = client.mutex(digits.to_string()).lock().await.unwrap();
        place.crowd(digits, &format!("'{digits}'")).await;
        let before = proxy.bytes(Direction::Both);
        let (released, round_trips) = counted(&proxy, guard.release()).await;
        released.unwrap();
        costs.push((round_trips, proxy.bytes(Direction::Both) - before));
    }
    let [(few_trips, few_bytes), (many_trips, many_bytes)] = costs[..] else { unreachable!() };
    // Either may carry the check of the server that is due each second. A byte for each further
    // waiter would be five times this.
    assert!(many_trips == few_trips && many_bytes < few_bytes + 2000, "{costs:?}");
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_waiters_of_many_names_poll_together() {
    let place = Place::new(Kind::MySql).await;
    let (holder, (client, proxy)) = (place.client().await, place.proxied(LONG).await);
    let mut queues = Vec::new();
    // One by one, so that their timers start at different times.
    for name in (0..20).map(|number| format!("job/{number}")) {
        let guard = holder.mutex(&name).lock().await.unwrap();
        queues.push((guard, Waiter::queue(&holder, &name, client.mutex(&name).lock()).await));
    }
    let asked_per_query = async |queries: u64| {
        let (trips, bytes) = (proxy.round_trips(), proxy.bytes(Direction::Requests));
        wait::until("it polls", || async { proxy.round_trips() >= trips + queries }).await;
        (proxy.bytes(Direction::Requests) - bytes) / (proxy.round_trips() - trips)
    };
    // A name adds about 200 bytes to a query. The polls of a young wait are quicker, and alone.
    // Later they fall into at most six groups, which merge only by chance.
    wait::until("a query covers several", || async { asked_per_query(10).await > 500 }).await;
    for (guard, waiter) in queues {
        drop(guard);
        drop(waiter.granted().await);
    }
}
