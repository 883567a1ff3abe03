//! PostgreSQL can have a set of the tables in each schema. A client must use the right one.

use fencepost::{SqlDialect, schema};
use testkit::deployment::Deployment;
use testkit::sql::{PgBouncer, Server, Settings};

use super::support::*;

const SETS: &str = "SELECT schemaname FROM pg_tables WHERE tablename = 'fencepost_tickets' \
                    ORDER BY schemaname";

/// The URL and name of a new role with every right, and a schema of the same name.
async fn role_with_a_schema(place: &Place) -> (String, String) {
    let (url, role) = place.user("SELECT").await;
    place.execute(&format!("ALTER ROLE {role} SUPERUSER; CREATE SCHEMA {role}")).await;
    (url, role)
}

async fn is_busy(url: &str) -> bool {
    crate::steps::is_busy(&connect(url, LONG).await, "stock").await
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_role_that_would_not_find_the_tables_is_told_their_schema() {
    let place = Place::new(Kind::Postgres).await;
    let ((first, name), (second, _)) =
        (role_with_a_schema(&place).await, role_with_a_schema(&place).await);
    let _guard = connect(&first, LONG).await.mutex("stock").lock().await.unwrap();
    assert_fails(Client::connect(&second).await, ErrorKind::Refused, &format!("schema={name}"));
    assert!(is_busy(&format!("{second}?schema={name}")).await);
    assert_eq!(place.database().rows(SETS).await, [name]);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn roles_that_start_together_make_one_set() {
    let place = Place::new(Kind::Postgres).await;
    let mut urls = Vec::new();
    for _ in 0..6 {
        urls.push(role_with_a_schema(&place).await.0);
    }
    let outcomes = futures_util::future::join_all(urls.iter().map(first_write)).await;
    assert_eq!(place.database().rows(SETS).await.len(), 1);
    let refusals = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    assert_eq!(refusals.map(Error::kind).collect::<Vec<_>>(), [ErrorKind::Refused; 5]);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn of_several_sets_the_url_must_name_one() {
    let place = Place::new(Kind::Postgres).await;
    let (url, tables) = (place.url(), schema(SqlDialect::Postgres));
    place.execute(&format!("{tables} CREATE SCHEMA shop; SET search_path = shop; {tables}")).await;
    assert_fails(Client::connect(&url).await, ErrorKind::Refused, r#""public", "shop""#);

    let client = connect(&format!("{url}?schema=shop"), LONG).await;
    let _guard = client.mutex("stock").lock().await.unwrap();
    assert!(is_busy(&format!("{url}?options=-c%20search_path%3Dshop")).await);
    assert!(!is_busy(&format!("{url}?schema=public")).await);
    assert_fails(Client::connect(format!("{url}?schema=shpo")).await, ErrorKind::Refused, "shpo");
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_set_that_a_url_asks_for_does_not_disturb_the_first() {
    let place = Place::new(Kind::Postgres).await;
    let _guard = place.client().await.mutex("stock").lock().await.unwrap();
    place.execute(r#"CREATE SCHEMA "Süd $$ ""'\""#).await;
    assert!(!is_busy(&format!("{}?schema=S%C3%BCd%20$$%20%22'%5C", place.url())).await);
    assert!(is_busy(&place.url()).await);
    let fences = "SELECT schemaname FROM pg_tables WHERE tablename = 'fencepost_fences'";
    assert_eq!(place.database().rows(fences).await, ["public"]);

    // Its search path leads to one set, and the same URL takes other roles to another.
    let (url, role) = role_with_a_schema(&place).await;
    prepare(&format!("{url}?schema={role}")).await;
    assert_fails(Client::connect(url).await, ErrorKind::Refused, &role);
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer: run scripts/test"]
async fn a_search_path_that_leaks_through_a_pooler_moves_no_client() {
    let pooler = PgBouncer::launch(Settings::quick()).await;
    let (url, database) = (pooler.url(), pooler.database());
    // The pooler has one session so far, which it gives to each client in turn.
    database.execute("CREATE SCHEMA tenant; SET search_path = tenant").await;
    assert_eq!(database.rows("SHOW search_path").await, ["tenant"]);
    let client = connect(&url, LONG).await;
    let _guard = client.mutex("stock").lock().await.unwrap();
    assert!(is_busy(&pooler.postgres().url()).await);
    assert!(is_busy(&url).await);
    assert_eq!(database.rows(SETS).await, ["public"]);

    database.execute(&schema(SqlDialect::Postgres)).await;
    assert_eq!(database.rows(SETS).await, ["public", "tenant"]);
    assert!(client.mutex("stock").try_lock().await.unwrap().is_none());
}
