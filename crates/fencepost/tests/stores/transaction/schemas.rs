//! PostgreSQL can have the tables in several schemas, whose users would not exclude each other.

use fencepost::transaction::{create_tables, lock, once, try_lock};
use fencepost::{Client, Error, ErrorKind, SqlDialect, schema};
use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, Executor, PgPool};

use super::site::{Kind, Site};

const SETS: &str = "SELECT schemaname FROM pg_tables WHERE tablename = 'fencepost_fences' \
                    ORDER BY schemaname";

/// A role's name, which is also that of its schema, and its pool.
async fn role_with_a_schema(site: &Site, number: u8) -> (String, PgPool) {
    let database = site.database();
    let role = format!("{}_role_{number}", database.name());
    let making = format!("CREATE USER {role} PASSWORD 'x'; CREATE SCHEMA AUTHORIZATION {role}");
    database.execute(&making).await;
    let pool = PgPool::connect(&database.url_as(&role, "x")).await.unwrap();
    (role, pool)
}

/// What each of the three calls gives after `setting`.
async fn calls(pool: &PgPool, setting: &str) -> [Result<(), Error>; 3] {
    let guard = Client::connect("memory:").await.unwrap().mutex("stock").lock().await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    tx.execute(AssertSqlSafe(setting)).await.unwrap();
    let outcomes = [
        lock(&mut tx, "order").await,
        once(&mut tx, "recharge", "payment").run(async |_| Ok(())).await.map(drop),
        guard.fence(&mut tx).await,
    ];
    tx.commit().await.unwrap();
    outcomes
}

#[track_caller]
fn assert_pass(outcomes: [Result<(), Error>; 3]) {
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
}

#[track_caller]
fn assert_refused(outcomes: impl IntoIterator<Item = Result<(), Error>>, schema: &str) {
    for error in outcomes.into_iter().map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
        assert!(error.to_string().contains(schema), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_role_that_would_make_its_own_tables_is_told_where_they_are() {
    let site = Site::new(Kind::Postgres).await;
    let (name, first) = role_with_a_schema(&site, 1).await;
    let (other, second) = role_with_a_schema(&site, 2).await;
    create_tables(&first).await.unwrap();
    assert_refused(calls(&second, "").await, &name);
    assert_refused([create_tables(&second).await], &name);
    assert_eq!(site.database().rows(SETS).await, [&*name]);

    let sharing = format!(
        "GRANT USAGE ON SCHEMA {name} TO {other}; GRANT ALL ON ALL TABLES IN SCHEMA {name} TO {other}"
    );
    first.execute(AssertSqlSafe(sharing)).await.unwrap();
    let (mut holder, mut tx) = (first.begin().await.unwrap(), second.begin().await.unwrap());
    lock(&mut holder, "order").await.unwrap();
    tx.execute(AssertSqlSafe(format!("SET LOCAL search_path = {other}, {name}"))).await.unwrap();
    assert!(!try_lock(&mut tx, "order").await.unwrap());
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn roles_that_start_together_make_one_set() {
    let site = Site::new(Kind::Postgres).await;
    let roles = join_all((0..6).map(|number| role_with_a_schema(&site, number))).await;
    let mut blind = roles[0].1.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    let error = lock(&mut blind, "order").await.unwrap_err();
    assert!(error.to_string().contains("create_tables"), "{error}");
    blind.rollback().await.unwrap();

    let outcomes = join_all(roles.iter().map(async |(_, pool)| {
        let mut tx = pool.begin().await?;
        lock(&mut tx, "order").await?;
        anyhow::Ok(tx.commit().await?)
    }))
    .await;
    assert_eq!(outcomes.iter().flatten().count(), 1, "{outcomes:?}");
    assert_eq!(site.database().rows(SETS).await.len(), 1);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn another_set_is_used_only_by_those_who_name_it() {
    let site = Site::new(Kind::Postgres).await;
    let pool = PgPool::connect(&site.url()).await.unwrap();
    create_tables(&pool).await.unwrap();
    pool.execute("CREATE SCHEMA shop; CREATE SCHEMA old").await.unwrap();
    let leak = "SET LOCAL search_path = shop";
    assert_refused(calls(&pool, leak).await, "public");

    let named = format!("{}?options=-c%20search_path%3Dshop", site.url());
    let named = PgPool::connect(&named).await.unwrap();
    assert_pass(calls(&named, "").await);
    assert_eq!(site.database().rows(SETS).await, ["public", "shop"]);
    assert_pass(calls(&pool, "").await);
    assert_refused(calls(&pool, leak).await, "public");
    assert_pass(calls(&pool, &format!("{leak}; SET LOCAL fencepost.schema = shop")).await);
    assert_refused(calls(&named, "SET LOCAL search_path = public").await, "shop");

    // Nothing says that this one is there on purpose.
    let tables = schema(SqlDialect::Postgres);
    site.database().execute(&format!("SET search_path = old; {tables}")).await;
    assert_refused(calls(&pool, "").await, "old");
}
