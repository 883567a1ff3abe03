//! Servers that are full, slow, offline or locked by another session.

use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection, PgConnection, SqliteConnection};
use testkit::proxy::Proxy;
use testkit::sql::{MySql, Postgres, Server, Settings};

use super::support::*;
use crate::steps::hand_over;

on_each_server!(and_local: a_loss_to_a_table_lock_names_it_and_the_remedy);

mod connecting {
    use super::*;

    on_each_server!(
        a_holder_whose_other_connections_end_releases_over_the_one_that_is_left,
        a_connection_that_takes_longer_to_open_than_a_call_may_wait_is_used,
        a_busy_holder_survives_a_slow_server_on_one_connection,
    );
}

/// Runs `script` on a connection that stays open for as long as the result lives.
async fn session<C>(url: &str, script: &str) -> Box<dyn Send>
where
    C: Connection + 'static,
    for<'c> &'c mut C: Executor<'c>,
{
    let mut connection = C::connect(url).await.unwrap();
    connection.execute(sqlx::raw_sql(AssertSqlSafe(script))).await.unwrap();
    Box::new(connection)
}

async fn a_loss_to_a_table_lock_names_it_and_the_remedy(place: Place) {
    let (url, client) = (place.url(), connect(&place.url(), Duration::from_secs(9)).await);
    let guard = client.mutex("stock").lock().await.unwrap();
    let (_session, words) = match place.kind {
        Kind::Postgres => (
            session::<PgConnection>(&url, "BEGIN; LOCK fencepost_tickets IN SHARE MODE").await,
            ["table lock", "database of their own"],
        ),
        Kind::MySql => (
            session::<MySqlConnection>(&url, "LOCK TABLES fencepost_tickets READ").await,
            ["table lock", "--single-transaction"],
        ),
        Kind::Sqlite => {
            let url = format!("sqlite:{}/fencepost.db", place.directory().display());
            (session::<SqliteConnection>(&url, "BEGIN IMMEDIATE").await, ["write lock", "resume"])
        }
    };
    let loss = wait::within("the lock is lost", guard.lost()).await.to_string();
    assert!(words.iter().all(|words| loss.contains(words)), "{loss}");
}

/// `open` makes a connection, or finds that the server has none left.
async fn a_full_server_is_named_and_waited_for<C: Connection>(
    url: &str,
    open: impl AsyncFn() -> sqlx::Result<C>,
) {
    let holder = connect(url, LONG).await;
    let guard = holder.mutex("stock").lock().await.unwrap();
    let (mut crowd, client) = (Vec::new(), Client::builder(url).connect_lazy().unwrap());
    // The server may not have noticed yet that an earlier connection has closed.
    let refusal = loop {
        while let Ok(connection) = open().await {
            crowd.push(connection);
        }
        let probe = Client::builder(url).connect_lazy().unwrap();
        match probe.ping().await {
            Ok(()) => probe.close().await.unwrap(),
            refusal => break refusal,
        }
    };
    assert!(refusal.as_ref().is_err_and(Error::was_answered));
    assert_fails(refusal, ErrorKind::Unreachable, "connection limit");
    let waiter = tokio::spawn(client.mutex("stock").lock());
    assert_fails(client.ping().await, ErrorKind::Unreachable, "connection limit");
    holder.status("stock").await.unwrap();
    guard.release().await.unwrap();
    assert!(!waiter.is_finished());
    drop(crowd);
    drop(wait::within("the waiter is granted", waiter).await.unwrap().unwrap());
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_full_postgres_is_named_and_waited_for() {
    let server = Postgres::launch(Settings::quick().set("max_connections", "6")).await;
    let url = server.database().url();
    a_full_server_is_named_and_waited_for(&url, async || PgConnection::connect(&url).await).await;
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn a_full_mysql_is_named_and_waited_for() {
    let server = MySql::launch(Settings::quick().set("max-connections", "10")).await;
    let url = server.database().url();
    a_full_server_is_named_and_waited_for(&url, async || MySqlConnection::connect(&url).await)
        .await;
}

async fn a_holder_whose_other_connections_end_releases_over_the_one_that_is_left(place: Place) {
    let (first, client, entrance) = with_two_connections(place.database()).await;
    let guard = client.mutex("stock").lock().await.unwrap();
    entrance.refuse_new();
    first.close();
    guard.release().await.unwrap();
    assert!(place.client().await.mutex("stock").try_lock().await.unwrap().is_some());
}

async fn a_connection_that_takes_longer_to_open_than_a_call_may_wait_is_used(place: Place) {
    place.prepare().await;
    let proxy = Proxy::start(place.database().address());
    // Logging in and examining the server are five round trips or more.
    proxy.delay(Duration::from_millis(600));
    let client = Client::builder(place.database().through(proxy.address()).url());
    let client = client.lease(Duration::from_secs(10)).connect_lazy().unwrap();
    wait::within("a grant", client.mutex("stock").lock()).await.unwrap().release().await.unwrap();
}

/// A slow server is slower still to log in to, so renewals share a connection with all else.
async fn a_busy_holder_survives_a_slow_server_on_one_connection(place: Place) {
    let proxy = Proxy::start(place.database().address());
    let url = place.database().through(proxy.address()).url();
    let client = connect(&url, Duration::from_secs(12)).await;
    proxy.stall_new();
    let guard = client.mutex("stock").lock().await.unwrap();
    // Each answer takes a fifth of the guard's validity.
    proxy.delay(guard.remaining() / 10);
    let keep_asking = async {
        loop {
            drop(client.status("other").await);
        }
    };
    let keep_trying = async {
        loop {
            drop(client.mutex("other").try_lock().await);
        }
    };
    tokio::select! {
        _ = tokio::time::timeout(2 * client.lease(), guard.lost()) => guard.check().unwrap(),
        () = keep_asking => {}
        () = keep_trying => {}
    }
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn waiters_wait_while_mysql_is_offline() {
    let server = MySql::launch(Settings::quick()).await;
    let database = server.database();
    database
        .execute("CREATE USER app IDENTIFIED BY 'secret'; GRANT ALL ON fencepost.* TO app")
        .await;
    let holder = connect(&database.url(), LONG).await;
    let client = connect(&database.url_as("app", "secret"), LONG).await;
    let guard = holder.mutex("stock").lock().await.unwrap();
    let waiter = Waiter::queue(&holder, "stock", client.mutex("stock").lock()).await;
    // MariaDB has no such mode, so there a trigger raises its error.
    let [offline, online] = if MySql::is_oracle() {
        ["SET GLOBAL offline_mode = ON", "SET GLOBAL offline_mode = OFF"]
    } else {
        [
            "CREATE TRIGGER down BEFORE INSERT ON fencepost_counters FOR EACH ROW \
             SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 3032, MESSAGE_TEXT = 'in offline mode'",
            "DROP TRIGGER down",
        ]
    };
    database.execute(offline).await;
    let newcomer = tokio::spawn(client.mutex("other").lock());
    assert_fails(client.mutex("third").try_lock().await, ErrorKind::Unreachable, "offline mode");
    database.execute(online).await;
    drop(wait::within("the newcomer is granted", newcomer).await.unwrap().unwrap());
    drop(hand_over(guard, waiter).await);
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn results_are_kept_as_far_as_mysql_takes_them() {
    let server = MySql::launch(Settings::quick().set("max-allowed-packet", "1M")).await;
    let client = connect(&server.database().url(), LONG).await;
    let run = |key: usize, bytes| {
        client.once("export", key.to_string()).run(async move |_| Ok::<_, Error>("x".repeat(bytes)))
    };
    let sizes = [500_000, 100_000, 100_000, 500_000, 100_000];
    for is_replayed in [false, true] {
        let runs = try_join_all((0..).zip(sizes).map(|(key, bytes)| run(key, bytes)));
        assert!(runs.await.unwrap().iter().all(|outcome| outcome.is_replayed() == is_replayed));
    }
    let error = run(9, 600_000).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::ResultNotKept && !error.to_string().contains("packet"),
        "{error}"
    );
}
