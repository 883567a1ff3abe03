//! `local:`, PostgreSQL and MySQL as stores.

/// Makes a test of each function for each server, or with `and_local` for `local:` too.
macro_rules! on_each_server {
    (and_local: $($case:ident),* $(,)?) => {
        on_each_server!($($case),*);
        on_each_server!(@on local, Sqlite, [], $($case),*);
    };
    (@on $module:ident, $kind:ident, $needs:tt, $($case:ident),*) => {
        mod $module {
            $(on_each_server!(@one $kind, $needs, $case);)*
        }
    };
    (@one $kind:ident, [$($needs:meta)?], $case:ident) => {
        #[tokio::test]
        $(#[$needs])?
        async fn $case() {
            super::$case(super::Place::new(super::Kind::$kind).await).await;
        }
    };
    ($($case:ident),* $(,)?) => {
        on_each_server!(
            @on postgres, Postgres, [ignore = "needs postgresql: run scripts/test"], $($case),*
        );
        on_each_server!(
            @on mysql, MySql, [ignore = "needs mariadb-server: run scripts/test"], $($case),*
        );
    };
}

mod connections;
mod credentials;
mod doctor;
mod fitness;
mod local;
mod notify;
mod outages;
mod requests;
mod schemas;
mod servers;
mod support;
mod tables;
mod tls;
mod urls;
