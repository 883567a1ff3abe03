//! What each operation costs, in commands and connections. Unlike times, these do not vary.

use fencepost::{Client, Outcome};
use futures_util::future::{join_all, try_join_all};
use testkit::deployment::Deployment;
use testkit::proxy::Proxy;
use testkit::redis::{Layout, Monitor, Options, Server};
use testkit::wait;

use super::support::*;

in_both_layouts!(
    a_free_lock_takes_one_command_each_way,
    an_acquisition_takes_two_commands_however_many_wait,
    a_hand_over_is_no_more_work_for_the_server_when_thousands_wait,
    a_release_tells_only_the_client_that_it_admits,
    concurrent_calls_share_commands,
    thousands_of_locks_are_renewed_in_batches_on_four_connections,
    a_replayed_run_takes_one_command,
    the_checks_of_a_lone_cache_cost_no_round_trip,
);

/// A client that has loaded its scripts and opened its connections.
async fn warm(server: &Server, url: &str) -> Client {
    let subscribers = || async { server.call::<Vec<String>>(&["PUBSUB", "CHANNELS"]).await.len() };
    let before = subscribers().await;
    let client = connect(url, LONG).await;
    // On a busy machine, a client starts without its subscription, and its waiters poll.
    wait::until("the client subscribes", || async { subscribers().await > before }).await;
    let guard = lock(&client, "warm-up").await;
    hand_over(guard, Waiter::for_mutex(&client, "warm-up").await).await.release().await.unwrap();
    client
}

/// The commands since the last look, but for those that go by the clock and not with each lock.
async fn sent(monitor: &mut Monitor<'_>) -> Vec<String> {
    let mut commands = monitor.commands().await;
    commands.retain(|command| command != "PING" && command != "INFO");
    commands
}

async fn number(server: &Server, field: &str) -> usize {
    server.info(field).await.unwrap().parse().unwrap()
}

async fn a_free_lock_takes_one_command_each_way(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = warm(&server, &url).await;
    let mut monitor = Monitor::start(&server).await;
    let (rwlock, semaphore) = (client.rwlock("job"), client.semaphore("job", 3));
    for acquire in [client.mutex("job").lock(), rwlock.write(), rwlock.read(), semaphore.acquire()]
    {
        let guard = acquire.await.unwrap();
        assert_eq!(sent(&mut monitor).await, ["EVALSHA"]);
        guard.release().await.unwrap();
        assert_eq!(sent(&mut monitor).await, ["EVALSHA"]);
    }
}

async fn an_acquisition_takes_two_commands_however_many_wait(layout: Layout) {
    const ROUNDS: usize = 10;
    let (server, url) = launch(layout, Options::new()).await;
    let mut clients = Vec::new();
    for _ in 0..4 {
        clients.push(warm(&server, &url).await);
    }
    let mut monitor = Monitor::start(&server).await;
    for tasks in [4, 64] {
        join_all(clients.iter().cycle().take(tasks).map(async |client| {
            for _ in 0..ROUNDS {
                lock(client, "job").await.release().await.unwrap();
            }
        }))
        .await;
        let commands = sent(&mut monitor).await.len();
        assert!(commands <= 2 * tasks * ROUNDS, "{commands} commands with {tasks} tasks");
    }
}

async fn a_hand_over_is_no_more_work_for_the_server_when_thousands_wait(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = warm(&server, &url).await;
    let mut costs = Vec::new();
    for (name, crowd) in [("few", 10), ("many", 3000)] {
        let guard = lock(&client, name).await;
        let next = Waiter::for_mutex(&client, name).await;
        let _crowd: Vec<_> = (0..crowd).map(|_| tokio::spawn(client.mutex(name).lock())).collect();
        let all_wait = || async { client.status(name).await.unwrap().waiters.len() > crowd };
        wait::until("the crowd has queued", all_wait).await;

        // This figure includes the commands that scripts run.
        let before = number(&server, "total_commands_processed").await;
        let successor = hand_over(guard, next).await;
        costs.push((number(&server, "total_commands_processed").await - before, successor));
    }
    assert!(costs[1].0 <= 2 * costs[0].0, "{costs:?}");
}

async fn a_release_tells_only_the_client_that_it_admits(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let (a, b, c) =
        (warm(&server, &url).await, warm(&server, &url).await, warm(&server, &url).await);
    let guard = lock(&a, "job").await;
    let (next, last) = (Waiter::for_mutex(&b, "job").await, Waiter::for_mutex(&c, "job").await);

    server.run(&["CONFIG", "RESETSTAT"]).await;
    let mut monitor = Monitor::start(&server).await;
    let guard = hand_over(guard, next).await;
    assert_eq!(sent(&mut monitor).await, ["EVALSHA"], "the message carries the grant");
    let for_java = if layout == Layout::Redisson { 2 } else { 0 };
    assert!(calls(&server, "publish").await <= 1 + for_java);
    hand_over(guard, last).await.release().await.unwrap();
}

async fn concurrent_calls_share_commands(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = warm(&server, &url).await;
    let mut monitor = Monitor::start(&server).await;
    let locks = (0..64).map(|index| client.mutex(format!("job/{index}")).lock());
    let guards = try_join_all(locks).await.unwrap();
    try_join_all(guards.into_iter().map(|guard| guard.release())).await.unwrap();
    let commands = sent(&mut monitor).await.len();
    assert!(commands <= 16, "{commands} commands for 64 locks");
}

async fn thousands_of_locks_are_renewed_in_batches_on_four_connections(layout: Layout) {
    const LOCKS: usize = 2000;
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, 2 * SHORT).await;
    let locks = (0..LOCKS).map(|index| client.mutex(format!("job/{index}")).lock());
    let guards = try_join_all(locks).await.unwrap();

    server.run(&["CONFIG", "RESETSTAT"]).await;
    // Time itself is under test: unrenewed, every guard would be lost by the end.
    tokio::time::sleep(2 * SHORT).await;
    guards.iter().for_each(|guard| guard.check().unwrap());
    let scripts = calls(&server, "evalsha").await;
    assert!(scripts < LOCKS / 10, "{scripts} commands to renew {LOCKS} locks thrice");
    let connections: String = server.call(&["CLIENT", "LIST"]).await;
    assert!(connections.matches("user=default").count() <= 4, "{connections}");
}

async fn a_replayed_run_takes_one_command(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let (a, b) = (warm(&server, &url).await, warm(&server, &url).await);
    assert!(matches!(run_once(&a, "order 7", 1).await.unwrap(), Outcome::Ran(1)));
    a.close().await.unwrap();

    let mut monitor = Monitor::start(&server).await;
    assert!(matches!(run_once(&b, "order 7", 2).await.unwrap(), Outcome::Replayed(1)));
    let commands = sent(&mut monitor).await;
    assert_eq!(commands.len(), 1, "{commands:?}");
}

async fn the_checks_of_a_lone_cache_cost_no_round_trip(layout: Layout) {
    const LOCKS: u64 = 100;
    let options = Options::new().config("maxmemory 1gb").config("maxmemory-policy volatile-lru");
    let server = Server::launch(options).await;
    let link = Proxy::start(server.address());
    let client = warm(&server, &layout.url(&server.url_through(&[link.address()]))).await;
    let before = link.round_trips();
    for _ in 0..LOCKS {
        lock(&client, "job").await.release().await.unwrap();
    }
    let trips = link.round_trips() - before;
    assert!(trips < 2 * LOCKS + LOCKS / 2, "{trips} round trips for {LOCKS} locks");
    assert_eq!(calls(&server, "wait").await, 0);
}
