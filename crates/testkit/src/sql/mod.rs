//! PostgreSQL, PgBouncer, MariaDB and MySQL servers.

mod daemon;
mod database;
mod mysql;
mod pgbouncer;
mod postgres;
mod settings;
mod template;

pub use database::{Database, Dialect, PASSWORD, Server, USER};
pub use mysql::MySql;
pub use pgbouncer::PgBouncer;
pub use postgres::Postgres;
pub use settings::Settings;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::deployment::Deployment;

    async fn keeps_its_rows_through_a_crash(server: impl Server, binary: &str) {
        let database = server.fresh_database().await;
        database.execute(&format!("CREATE TABLE fencepost_t (name {binary}, n int, m int)")).await;
        database.execute("INSERT INTO fencepost_t VALUES ('stock', 7, NULL)").await;
        server.stop().await;
        assert!(database.try_rows("SELECT 1").await.is_err());
        server.start().await;
        assert_eq!(database.contents().await, ["fencepost_t: stock 7 NULL"]);
        assert_eq!(server.contents().await, [""; 0]);
    }

    #[tokio::test]
    #[ignore = "needs postgresql and pgbouncer: run scripts/test"]
    async fn pgbouncer_restarts() {
        keeps_its_rows_through_a_crash(PgBouncer::launch(Settings::quick()).await, "bytea").await;
    }

    #[tokio::test]
    #[ignore = "needs mariadb-server: run scripts/test"]
    async fn mysql_restarts_with_tls() {
        let server = MySql::launch(Settings::durable().tls()).await;
        keeps_its_rows_through_a_crash(server, "blob").await;
    }

    #[tokio::test]
    #[ignore = "needs postgresql: run scripts/test"]
    async fn a_standby_is_read_only_until_promoted() {
        let primary = Postgres::launch(Settings::durable().tls()).await;
        let standby = primary.standby().await;
        assert!(standby.database().try_rows("CREATE TABLE t ()").await.is_err());
        primary.stop().await;
        standby.promote().await;
        standby.database().execute("CREATE TABLE t ()").await;
    }
}
