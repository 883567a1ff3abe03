//! States and set-ups in which a server does not do what it seems to.

use sqlx::{Connection, Executor, PgConnection};
use testkit::deployment::Deployment;
use testkit::sql::{MySql, Server, Settings};

use super::support::*;

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn a_read_only_mysql_grants_nothing_even_to_an_administrator() {
    let server = MySql::launch(Settings::quick()).await;
    let mutex = connect(&server.url(), LONG).await.mutex("stock");
    prepare(&server.url()).await;
    server.database().execute("SET GLOBAL read_only = ON").await;
    assert_fails(mutex.try_lock().await, ErrorKind::Unreachable, "read-only");
    assert_eq!(server.contents().await, [""; 0]);

    server.database().execute("SET GLOBAL read_only = OFF").await;
    wait::within("a grant", mutex.lock()).await.unwrap().release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn a_way_to_log_in_that_is_not_supported_is_a_refusal() {
    let place = Place::new(Kind::MySql).await;
    place
        .execute(if MySql::is_oracle() {
            "INSTALL PLUGIN mysql_no_login SONAME 'mysql_no_login.so';\
             CREATE USER edwards IDENTIFIED WITH mysql_no_login"
        } else {
            "INSTALL SONAME 'auth_ed25519';\
             CREATE USER edwards IDENTIFIED VIA ed25519 USING PASSWORD('secret')"
        })
        .await;
    let outcome = Client::connect(place.database().url_as("edwards", "secret")).await;
    assert_fails(outcome, ErrorKind::Refused, "");
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_read_that_was_given_up_does_not_stay_blocked_in_postgres() {
    let place = Place::new(Kind::Postgres).await;
    let client = place.client().await;
    let mut vacuum = PgConnection::connect(&place.url()).await.unwrap();
    vacuum.execute("BEGIN; LOCK TABLE fencepost_tickets").await.unwrap();
    assert_fails(client.status("stock").await, ErrorKind::Unreachable, "");
    client.close().await.unwrap();
    let blocked = "SELECT count(*) FROM pg_stat_activity \
                   WHERE datname = current_database() AND wait_event_type = 'Lock'";
    wait::until("none waits", || async { place.database().number(blocked).await == 0 }).await;
}

/// MariaDB does not order a later join behind one that inserts its counter.
#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn no_join_on_mysql_makes_its_own_counter() {
    let place = Place::new(Kind::MySql).await;
    place.execute(&fencepost::schema(fencepost::SqlDialect::MySql)).await;
    // A join would insert its token, and the row is made with none.
    place
        .execute(
            "CREATE TRIGGER first AFTER INSERT ON fencepost_counters FOR EACH ROW \
             INSERT INTO fencepost_records VALUES (NEW.stripe, NEW.highest, 0, '')",
        )
        .await;
    prepare(&place.url()).await;
    let made = "SELECT count(*), max(version) FROM fencepost_records";
    assert_eq!(place.database().rows(made).await, ["16 0"]);
}
