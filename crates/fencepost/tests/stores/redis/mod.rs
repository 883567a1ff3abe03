//! Redis: its deployments, its restrictions, and the other clients that lock on it.

/// Makes two tests of each `async fn(Layout)`.
macro_rules! in_both_layouts {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use testkit::redis::Layout;

            #[tokio::test]
            #[ignore = "needs redis-server: run scripts/test"]
            async fn plain() {
                super::$case(Layout::Plain).await;
            }

            #[tokio::test]
            #[ignore = "needs redis-server: run scripts/test"]
            async fn redisson() {
                super::$case(Layout::Redisson).await;
            }
        }
    )*};
}

mod breaking;
mod cluster;
mod connections;
mod detached;
mod diagnose;
mod eviction;
mod foreign;
mod formats;
mod hot;
mod listing;
mod redisson;
mod replicas;
mod requests;
mod restarts;
mod restricted;
mod sentinel;
mod support;
mod tls;
mod urls;
