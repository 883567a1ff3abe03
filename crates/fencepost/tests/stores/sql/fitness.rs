//! Set-ups on which locks would not exclude, and that are therefore refused.

use testkit::deployment::Deployment;

use testkit::sql::{Database, Dialect, MySql, Postgres, Server, Settings};

use super::support::*;

/// Nothing is granted or run, `doctor` has the finding, and `status` still works.
async fn assert_unfit(url: &str, code: &str, words: &str) {
    let client = connect(url, LONG).await;
    assert_fails(client.mutex("free").lock().await, ErrorKind::Refused, words);
    let work = async |_| Ok::<_, Error>(());
    assert_fails(client.once("recharge", "key").run(work).await, ErrorKind::Refused, words);
    assert!(findings(&client).await.contains(&code));
    client.list("").await.unwrap();
}

/// A client that was connected before the change notices it.
async fn until_refused(client: &Client, words: &str) {
    let refusal = wait::until_some("it is refused", || async { attempt(client).await.err() });
    assert_fails(Err::<(), _>(refusal.await), ErrorKind::Refused, words);
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_tables_without_transactions_are_refused() {
    let place = Place::new(Kind::MySql).await;
    let earlier = place.client().await;
    place.execute("ALTER TABLE fencepost_tickets ENGINE = MyISAM").await;
    let remedy = "ALTER TABLE fencepost_tickets ENGINE = InnoDB";
    assert_unfit(&place.url(), "engine", remedy).await;
    until_refused(&earlier, remedy).await;
    place.execute(remedy).await;
    attempt(&earlier).await.unwrap();
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_tables_that_a_crash_empties_are_refused() {
    let place = Place::new(Kind::Postgres).await;
    let earlier = place.client().await;
    place.execute("ALTER TABLE fencepost_records SET UNLOGGED").await;
    let remedy = "ALTER TABLE public.fencepost_records SET LOGGED";
    assert_unfit(&place.url(), "persistence", remedy).await;
    until_refused(&earlier, remedy).await;
    place.execute(remedy).await;
    attempt(&earlier).await.unwrap();
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn a_writable_mysql_replica_grants_nothing_until_it_is_promoted() {
    let logging = Settings::quick().set("log-bin", "binlog").set("server-id", "1");
    let (primary, replica) = tokio::join!(
        MySql::launch(logging),
        MySql::launch(Settings::quick().set("server-id", "2"))
    );
    let (database, url) = (replica.database(), replica.url());
    // MySQL tells only a user with this right, and only when it connects.
    let right = if MySql::is_oracle() { "REPLICATION CLIENT" } else { "USAGE" };
    let account = format!(
        "CREATE DATABASE own; CREATE USER app IDENTIFIED BY 'secret'; GRANT {right} ON *.* TO app;\
         GRANT ALL ON fencepost.* TO app; GRANT ALL ON own.* TO app"
    );
    database.execute(&account).await;
    let humble = database.url_as("app", "secret");
    let earlier = connect(&database.named("own").url_as("app", "secret"), LONG).await;
    attempt(&earlier).await.unwrap();

    replica.replicate_from(&primary).await;
    let _guard = connect(&primary.url(), LONG).await.mutex("stock").lock().await.unwrap();
    let tickets = async || database.try_rows("SELECT name FROM fencepost_tickets").await.ok();
    let replicated = Some(vec!["stock".to_owned()]);
    wait::until("the ticket is replicated", || async { tickets().await == replicated }).await;
    assert_unfit(&humble, "replica", "replicates from another").await;
    assert_eq!(tickets().await, replicated);
    if !MySql::is_oracle() {
        until_refused(&earlier, "replicates from another").await;
    }
    attempt(&connect(&format!("{url}?ignore_other_primaries=true"), LONG).await).await.unwrap();

    // A failover looks like this, so waiters must not give up.
    database.execute("SET GLOBAL read_only = ON").await;
    let client = connect(&url, LONG).await;
    assert_fails(client.mutex("other").try_lock().await, ErrorKind::Unreachable, "replicates");
    database.execute("SET GLOBAL read_only = OFF; STOP REPLICA SQL_THREAD").await;
    assert_unfit(&url, "replica", "RESET REPLICA ALL").await;
    database.execute("STOP REPLICA").await;
    attempt(&client).await.unwrap();
}

/// As in a failover that leaves the old primary running, with some connections to it intact.
async fn a_client_keeps_to_one_server(old: &Database, new: &Database) {
    let (first, client, entrance) = with_two_connections(old).await;
    let rival = connect(&new.url(), LONG).await;
    run_once(&rival, "after").await;
    let _guard = rival.mutex("after").lock().await.unwrap();
    entrance.redirect(new.address());
    first.close();
    let is_seen = || async { client.list("after").await.is_ok_and(|found| found.len() == 1) };
    wait::until("a new connection has been made", is_seen).await;
    wait::until("the old one has closed", || async {
        let (attempt, list) = tokio::join!(attempt(&client), is_seen());
        assert!(attempt.is_ok() && list);
        let others = match old.dialect() {
            Dialect::Postgres => "pg_stat_activity WHERE application_name = 'fencepost'",
            Dialect::MySql => {
                "information_schema.processlist WHERE db IS NOT NULL AND id <> CONNECTION_ID()"
            }
        };
        old.number(&format!("SELECT count(*) FROM {others}")).await == 0
    })
    .await;
    assert!(run_once(&client, "after").await.is_replayed());
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn all_connections_follow_one_to_a_new_postgres_primary() {
    let launch = || Postgres::launch(Settings::quick());
    let (old, new) = tokio::join!(launch(), launch());
    a_client_keeps_to_one_server(&old.database(), &new.database()).await;
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn all_connections_follow_one_to_a_new_mysql_primary() {
    let launch = || MySql::launch(Settings::quick());
    let (old, new) = tokio::join!(launch(), launch());
    a_client_keeps_to_one_server(&old.database(), &new.database()).await;
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn a_cluster_of_several_primaries_is_refused() {
    let cluster = MySql::primaries().await;
    let url = cluster[0].url();
    assert_fails(first_write(&url).await, ErrorKind::Refused, "ignore_other_primaries");
    let client = connect(&format!("{url}?ignore_other_primaries=true"), LONG).await;
    attempt(&client).await.unwrap();
    assert!(findings(&client).await.contains(&"several-primaries"));
    assert_unfit(&url, "several-primaries", "the same server").await;
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_logical_subscriber_of_the_tables_grants_nothing() {
    let server = Postgres::launch(Settings::quick().set("wal_level", "logical")).await;
    let (publisher, subscriber) = (server.database(), server.fresh_database().await);
    let _guard = connect(&publisher.url(), LONG).await.mutex("stock").lock().await.unwrap();
    let earlier = connect(&subscriber.url(), LONG).await;
    attempt(&earlier).await.unwrap();
    publisher.execute("CREATE PUBLICATION locks FOR TABLE fencepost_tickets").await;
    // Within one server, a subscription would wait for itself to make its slot.
    publisher.execute("SELECT pg_create_logical_replication_slot('copy', 'pgoutput')").await;
    let source = publisher.url();
    let subscription = "PUBLICATION locks WITH (create_slot = false)";
    subscriber
        .execute(&format!("CREATE SUBSCRIPTION copy CONNECTION '{source}' {subscription}"))
        .await;
    assert_unfit(&subscriber.url(), "replica", "subscription").await;
    until_refused(&earlier, "subscription").await;
    attempt(&connect(&publisher.url(), LONG).await).await.unwrap();
}
