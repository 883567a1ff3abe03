//! What only MariaDB and MySQL, or one of their set-ups, do.

use std::process::Command;
use std::time::Duration;

use fencepost::transaction::{create_tables, lock, once, prune, should_retry, try_lock};
use fencepost::{Client, ErrorKind, Outcome, SqlDialect, schema};
use sqlx::mysql::MySqlPoolOptions;
use sqlx::{AssertSqlSafe, Executor, MySqlPool};
use testkit::sql::{MySql, PASSWORD, Server, Settings, USER};

use super::site::{Kind, Site, documented};

async fn mysql() -> (Site, MySqlPool) {
    let site = Site::new(Kind::MySql).await;
    let pool = MySqlPool::connect(&site.url()).await.unwrap();
    create_tables(&pool).await.unwrap();
    (site, pool)
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_settings_that_end_the_transaction_mean_retry() {
    let settings = Settings::quick().set("innodb-rollback-on-timeout", "on");
    let server = MySql::launch(settings.set("loose-innodb-snapshot-isolation", "on")).await;
    let pool = MySqlPool::connect(&server.database().url()).await.unwrap();
    create_tables(&pool).await.unwrap();
    pool.execute("CREATE TABLE notes (note INT)").await.unwrap();
    let (mut stale, mut holder) = (pool.begin().await.unwrap(), pool.begin().await.unwrap());
    stale.execute("SELECT count(*) FROM notes").await.unwrap();
    lock(&mut holder, "order").await.unwrap();

    let mut tx = pool.begin().await.unwrap();
    assert_eq!(try_lock(&mut tx, "order").await.unwrap_err().kind(), ErrorKind::RetryTransaction);
    assert!(tx.execute("INSERT INTO notes VALUES (1)").await.is_err());

    holder.commit().await.unwrap();
    assert_eq!(lock(&mut stale, "order").await.unwrap_err().kind(), ErrorKind::RetryTransaction);
}

/// Only a debugger can stop MariaDB between freeing a new row and showing it. Reading a table as of
/// an earlier time looks the same to the caller. Oracle's MySQL has neither that nor the gap.
#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn a_first_call_is_not_granted_a_row_that_its_reads_cannot_see() {
    let (_site, pool) = mysql().await;
    let guard = Client::connect("memory:").await.unwrap().mutex("stock").lock().await.unwrap();
    for table in ["fencepost_row_locks", "fencepost_fences"] {
        let call = async |as_of| {
            let mut tx = pool.begin().await.unwrap();
            let setting = format!("DO 0; /*M! SET system_versioning_asof = {as_of} */");
            tx.execute(AssertSqlSafe(setting)).await.unwrap();
            match table {
                "fencepost_fences" => guard.fence(&mut tx).await?,
                _ => lock(&mut tx, "order").await?,
            }
            tx.commit().await.unwrap();
            Ok::<_, fencepost::Error>(())
        };
        let versioning = format!("ALTER TABLE {table} /*M! ADD SYSTEM VERSIONING */");
        pool.execute(AssertSqlSafe(versioning)).await.unwrap();
        call("DEFAULT").await.unwrap();
        let refusal = call("'2001-01-01'").await.err();
        let is_told = refusal.is_some_and(|it| {
            it.kind() == ErrorKind::RetryTransaction && it.to_string().contains("not visible yet")
        });
        assert_eq!(is_told, !MySql::is_oracle(), "{table}");
        call("DEFAULT").await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn a_new_name_at_serializable_makes_no_other_seem_busy() {
    let (_site, pool) = mysql().await;
    let try_new_names = async |task| {
        for serial in 0..60 {
            let begin = "SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE; BEGIN";
            let mut tx = pool.begin_with(begin).await.unwrap();
            assert!(try_lock(&mut tx, format!("{serial}/{task}")).await.unwrap());
            tx.commit().await.unwrap();
        }
    };
    futures_util::future::join_all((0..4).map(try_new_names)).await;
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_never_repeats_work_that_committed_midway() {
    let (_site, pool) = mysql().await;
    let mut errors = Vec::new();
    for _ in 0..2 {
        let mut tx = pool.begin().await.unwrap();
        let migration = once(&mut tx, "migrate", "1").run(async |tx| -> anyhow::Result<()> {
            tx.execute("CREATE TABLE made (id INT)").await?;
            anyhow::bail!("it failed after that")
        });
        errors.push(migration.await.unwrap_err().downcast_ref().map(fencepost::Error::kind));
    }
    assert_eq!(errors, [ErrorKind::RetryTransaction, ErrorKind::OutcomeUnknown].map(Some));
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_is_pruned_also_with_autocommit_off() {
    let site = Site::new(Kind::MySql).await;
    let pool = MySqlPoolOptions::new().max_connections(1).connect(&site.url()).await.unwrap();
    pool.execute("SET autocommit = 0").await.unwrap();
    create_tables(&pool).await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    lock(&mut tx, "order").await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(prune(&pool, Duration::ZERO).await.unwrap(), 1);
    assert_eq!(site.database().number("SELECT count(*) FROM fencepost_row_locks").await, 0);
}

/// Galera and Group Replication find conflicts among the rows that transactions have changed.
#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn a_fence_with_an_equal_token_changes_its_row() {
    let (site, pool) = mysql().await;
    let counting = "CREATE TABLE changes (n INT); \
        CREATE TRIGGER counting AFTER UPDATE ON fencepost_fences FOR EACH ROW \
        INSERT INTO changes SELECT 1 FROM DUAL WHERE OLD.token <> NEW.token";
    pool.execute(counting).await.unwrap();
    let guard = Client::connect("memory:").await.unwrap().mutex("stock").lock().await.unwrap();
    let statement =
        documented("-- MySQL").replace(":name", "'stock'").replace(":issuer", "'memory'");
    let statement = statement.replace(":token", &guard.token().to_string());
    for way in ["first", "library", "documented"] {
        pool.execute("DELETE FROM changes").await.unwrap();
        let mut tx = pool.begin().await.unwrap();
        if way == "documented" {
            tx.execute(AssertSqlSafe(&*statement)).await.unwrap();
        } else {
            guard.fence(&mut tx).await.unwrap();
        }
        tx.commit().await.unwrap();
        let changes = site.database().number("SELECT count(*) FROM changes").await;
        assert!(way == "first" || changes > 0, "{way}");
        let token = site.database().number("SELECT token FROM fencepost_fences").await;
        assert_eq!(token, i64::from(guard.token()));
    }
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn tables_that_are_not_innodb_are_refused_until_they_are_mended() {
    let (_site, pool) = mysql().await;
    let guard = Client::connect("memory:").await.unwrap().mutex("stock").lock().await.unwrap();
    let call = async |table| {
        let mut tx = pool.begin().await?;
        match table {
            "fencepost_row_locks" => lock(&mut tx, "order").await?,
            "fencepost_fences" => guard.fence(&mut tx).await?,
            _ => assert_eq!(
                once(&mut tx, "s", "k").run(async |_| anyhow::Ok(1)).await?,
                Outcome::Ran(1)
            ),
        }
        anyhow::Ok(tx.rollback().await?)
    };
    let engines = if MySql::is_oracle() { &["MyISAM"][..] } else { &["MyISAM", "Aria"] };
    for engine in engines {
        for table in ["fencepost_row_locks", "fencepost_fences", "fencepost_once"] {
            pool.execute(AssertSqlSafe(format!("ALTER TABLE {table} ENGINE = {engine}")))
                .await
                .unwrap();
            let remedy = format!("ALTER TABLE {table} ENGINE = InnoDB");
            for error in [
                call(table).await.unwrap_err().downcast().unwrap(),
                call(table).await.unwrap_err().downcast().unwrap(),
                create_tables(&pool).await.unwrap_err(),
            ] {
                assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
                assert!(error.to_string().contains(&remedy), "{error}");
            }
            pool.execute(AssertSqlSafe(remedy)).await.unwrap();
            call(table).await.unwrap();
        }
    }

    pool.execute("ALTER TABLE fencepost_fences ENGINE = MyISAM").await.unwrap();
    let routine = AssertSqlSafe(format!("CALL fencepost_fence('{}')", guard.stamp().unwrap()));
    let error = pool.begin().await.unwrap().execute(routine).await.unwrap_err();
    assert!(error.to_string().contains("ENGINE = InnoDB"), "{error}");

    // The caller's own tables are its own affair.
    pool.execute("CREATE TABLE log (line INT) ENGINE = MyISAM").await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    tx.execute("INSERT INTO log VALUES (1)").await.unwrap();
    lock(&mut tx, "order").await.unwrap();
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn only_errors_that_a_retry_can_mend_ask_for_one() {
    /// As `#[error(transparent)]` makes it, which leaves the wrapped error out of the sources.
    #[derive(Debug)]
    struct Transparent(Box<dyn std::error::Error>);
    impl std::fmt::Display for Transparent {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            self.0.fmt(f)
        }
    }
    impl std::error::Error for Transparent {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            self.0.source()
        }
    }

    let (_site, pool) = mysql().await;
    for (sql, retries) in [
        ("CALL missing()", false),
        ("RELEASE SAVEPOINT missing", true),
        ("SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213", true),
        ("SIGNAL SQLSTATE '40000' SET MYSQL_ERRNO = 3101", true),
    ] {
        let error = pool.execute(sql).await.unwrap_err();
        assert_eq!(should_retry(&error), retries, "{sql}");
        assert_eq!(should_retry(&Transparent(error.into())), retries, "{sql}");
    }
    let mut ended = pool.begin().await.unwrap();
    ended.execute("ROLLBACK").await.unwrap();
    assert!(should_retry(&Transparent(lock(&mut ended, "order").await.unwrap_err().into())));
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn the_schema_makes_the_routine_through_a_driver_and_through_the_client() {
    let guard = Client::connect("memory:").await.unwrap().mutex("stock").lock().await.unwrap();
    let script = schema(SqlDialect::MySql).repeat(2);
    for way in ["driver", "client"] {
        let site = Site::new(Kind::MySql).await;
        let database = site.database();
        if way == "driver" {
            database.execute(&script).await;
        } else {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &script).unwrap();
            let beside = std::env::var("FENCEPOST_TEST_MYSQLD").unwrap_or_default();
            let beside = std::path::Path::new(&beside).with_file_name("mysql");
            let mut client = Command::new(if beside.exists() { beside } else { "mysql".into() });
            let socket = database.rows("SELECT @@socket").await.concat();
            client.args(["--no-defaults", "--socket", &socket, "--user", USER, database.name()]);
            client.env("MYSQL_PWD", PASSWORD).stdin(file.reopen().unwrap());
            let output = client.output().unwrap();
            assert!(output.status.success(), "{output:?}");
        }
        // A stray quote would spoil a dump.
        let unquoted = "SELECT count(*) FROM information_schema.routines \
            WHERE routine_schema = DATABASE() AND routine_definition NOT LIKE '%`%'";
        assert_eq!(database.number(unquoted).await, 2, "{way}");
        let stamp = guard.stamp().unwrap();
        database.execute(&format!("BEGIN; CALL fencepost_fence('{stamp}'); COMMIT")).await;
        assert_eq!(database.number("SELECT count(*) FROM fencepost_fences").await, 1, "{way}");
    }
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn a_missing_privilege_is_a_refusal_here_as_in_the_store() {
    let (_site, pool) = mysql().await;
    let denial = "CREATE TRIGGER denial BEFORE INSERT ON fencepost_row_locks FOR EACH ROW \
        SIGNAL SQLSTATE '42000' SET MYSQL_ERRNO = 1227";
    pool.execute(denial).await.unwrap();
    let error = lock(&mut pool.begin().await.unwrap(), "order").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
}
