//! URLs that are wrong, and URLs as people paste them.

use super::support::*;

on_each_server!(a_wrong_password_or_database_is_named, a_pasted_url_works);

#[tokio::test]
async fn a_url_that_cannot_work_is_refused_before_anything_is_sent() {
    for (url, words) in [
        ("postgres://u:secret@127.0.0.1:1/db?sslmod=require", "sslmod"),
        ("postgres://u:secret@127.0.0.1:1/db?sslmode=sure", "sure"),
        ("postgres://u:secret@127.0.0.1:1/db?sslrootcert=/no/such/file", "/no/such/file"),
        ("postgres://u:secret@127.0.0.1:1,127.0.0.1:2/db", "one host"),
        ("postgres://u:secret@127.0.0.1:1/db?channel_binding=require", "verify-full"),
        ("postgres://u:secret@127.0.0.1:1/db%00x", "NUL"),
        ("postgres://u:secret@127.0.0.1:1/db?schema=", "empty"),
        ("postgres://u:secret@127.0.0.1:1/db?sslrootcert=Cargo.toml", "none in PEM form"),
        ("mysql://u:secret@127.0.0.1:1/db%00x", "NUL"),
        ("mysql://u:secret@127.0.0.1:1/db?ignore_other_primaries=yes", "true or false"),
        ("mysql://u:secret@127.0.0.1:1", "no database"),
        ("mysql://u:secret@127.0.0.1:1/db?ssl-mode=sure", "verify_identity"),
        ("mysql://u:secret@127.0.0.1:1/db?ssl-mode=required&sslmode=disabled", "twice"),
        ("local://host/locks", "no host"),
        ("local:?mode=rwc", "mode"),
    ] {
        assert_fails(Client::connect(url).await, ErrorKind::Invalid, words);
    }
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_logs_in_by_scram() {
    let place = Place::new(Kind::Postgres).await;
    let account = "CREATE USER scram SUPERUSER PASSWORD 'secret'";
    place.execute(&format!("SET password_encryption = 'scram-sha-256'; {account}")).await;
    let url = place.database().url_as("scram", "secret");
    connect(&url, LONG).await.mutex("stock").lock().await.unwrap().release().await.unwrap();
    let wrong = Client::connect(place.database().url_as("scram", "guess")).await;
    assert_fails(wrong, ErrorKind::Refused, "scram");
}

async fn a_wrong_password_or_database_is_named(place: Place) {
    let database = place.database();
    let wrong = Client::connect(database.url_as(testkit::sql::USER, "secret")).await;
    assert_fails(wrong, ErrorKind::Refused, testkit::sql::USER);
    let absent = Client::connect(database.named("absent").url()).await;
    assert_fails(absent, ErrorKind::Invalid, "absent");
}

async fn a_pasted_url_works(place: Place) {
    place.client().await;
    let (_, user) = place.user("SELECT, INSERT, UPDATE, DELETE").await;
    let (scheme, change, options) = match place.kind {
        Kind::Postgres => ("PostgreSQL", "PASSWORD", "connect_timeout=10&channel_binding=prefer"),
        _ => ("MariaDB", "IDENTIFIED BY", "statement-cache-capacity=0"),
    };
    place.execute(&format!("ALTER USER {user} {change} 'p@ss/w+rd &%'")).await;
    let (address, name) = (place.database().address(), place.database().name());
    let url = format!(" {scheme}://{user}:p%40ss%2Fw+rd%20%26%25@{address}/{name}?{options}\n");
    connect(&url, LONG).await.mutex("stock").lock().await.unwrap().release().await.unwrap();
}
