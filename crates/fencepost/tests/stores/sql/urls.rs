//! URLs that are wrong, and URLs as people paste them.

use testkit::deployment::Deployment;
use testkit::process::free_address;
use testkit::proxy::Proxy;
use testkit::sql::{MySql, PASSWORD, Postgres, Server, Settings, USER};

use super::support::*;

on_each_server!(
    a_wrong_password_or_database_is_named,
    a_pasted_url_works,
    urls_as_consoles_print_them_reach_one_lock,
    a_demand_for_tls_is_not_dropped
);

#[tokio::test]
async fn a_url_that_cannot_work_is_refused_before_anything_is_sent() {
    for (url, words) in [
        ("postgres://u:secret@127.0.0.1:1/db?sslmod=require", "sslmod"),
        ("postgres://u:secret@127.0.0.1:1/db?sslmode=sure", "sure"),
        ("postgres://u:secret@127.0.0.1:1/db?sslrootcert=/no/such/file", "/no/such/file"),
        ("mysql://u:secret@127.0.0.1:1,127.0.0.1:2/db", "one host"),
        ("postgres://u:secret@127.0.0.1:1/db?target_session_attrs=standby", "use primary"),
        ("postgres://u:secret@/db?host=127.0.0.1&port=1,2,3&hostaddr=x", "IP address"),
        ("postgres://127.0.0.1:1/db?password=a&secret", "%26"),
        ("postgres://u:secret#1@127.0.0.1:1/db", "%23"),
        ("mysql://u:secret@127.0.0.1:1/db?enable-cleartext-plugin=true", "ssl-mode"),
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
    let wrong = Client::connect(database.url_as(USER, "secret")).await;
    assert_fails(wrong, ErrorKind::Refused, USER);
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

/// Each URL must find a lock held that was taken through the first.
async fn assert_one_store(urls: &[String]) {
    let _guard = crate::steps::lock(&connect(&urls[0], LONG).await, "stock").await;
    for url in urls {
        let client = Client::connect(url).await.expect(url);
        assert!(client.mutex("stock").try_lock().await.unwrap().is_none(), "{url}");
    }
}

async fn urls_as_consoles_print_them_reach_one_lock(place: Place) {
    let forms: &[_] = match place.kind {
        Kind::Postgres => &[
            "postgres://LOGIN@SERVER",
            "jdbc:postgresql://SERVER?OPTIONS&ApplicationName=shop&prepareThreshold=0",
            "postgresql+psycopg://LOGIN@SERVER?target_session_attrs=read-write&keepalives=1",
            "postgresql://LOGIN@SERVER?pgbouncer=true&connection_limit=1&ssl-mode=prefer",
        ],
        _ => &[
            "mysql://LOGIN@SERVER?ssl-mode=PREFERRED",
            "jdbc:mysql://SERVER?OPTIONS&useSSL=false&serverTimezone=UTC",
            "mysql+pymysql://LOGIN@SERVER?charset=utf8mb4",
            "mysql2://LOGIN@SERVER?reconnect=true",
        ],
    };
    let server = format!("{}/{}", place.database().address(), place.database().name());
    let urls = forms.iter().map(|form| {
        form.replace("LOGIN", &format!("{USER}:{PASSWORD}"))
            .replace("OPTIONS", &format!("user={USER}&password={PASSWORD}"))
            .replace("SERVER", &server)
    });
    assert_one_store(&urls.collect::<Vec<_>>()).await;
}

async fn a_demand_for_tls_is_not_dropped(place: Place) {
    if place.kind == Kind::MySql && MySql::is_oracle() {
        // It always offers TLS, with a certificate of its own making.
        let checked = Client::connect(place.url() + "?sslmode=verify-full").await;
        return assert_fails(checked, ErrorKind::Refused, "certificate");
    }
    for demand in ["?sslmode=require", "?sslmode=verify-full", "?ssl=true"] {
        let refusal = Client::connect(place.url() + demand).await;
        assert_fails(refusal, ErrorKind::Refused, "the server offers none");
    }
}

/// Before the login, a server whose locale is not UTF-8 writes errors that are not. So does one
/// that cuts a long name in the middle of a character, which needs no locale.
#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_is_understood_when_its_error_is_not_utf_8() {
    let (place, name) = (Place::new(Kind::Postgres).await, "a".repeat(62));
    let url = place.database().url_as(&format!("{name}é"), "secret");
    assert_fails(Client::connect(url).await, ErrorKind::Refused, "password authentication failed");
    let url = place.database().named(&format!("{name}é")).url();
    assert_fails(Client::connect(url).await, ErrorKind::Invalid, "does not exist");
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_is_reached_over_ipv6_and_a_socket() {
    let settings = Settings::quick().set("listen_addresses", "127.0.0.1,::1");
    let directory = tempfile::tempdir().unwrap();
    testkit::process::unprivileged(&mut std::process::Command::new("true"), &[directory.path()]);
    let path = directory.path().to_str().unwrap();
    let server = Postgres::launch(settings.set("unix_socket_directories", path)).await;
    let (database, port) = (server.database(), server.database().address().port());
    let rules = "local all all password\nhost all all all password\n";
    std::fs::write(&database.rows("SHOW hba_file").await[0], rules).unwrap();
    database.execute("SELECT pg_reload_conf()").await;
    let start = format!("postgres://{USER}:{PASSWORD}@");
    let socket = format!("{start}/fencepost?host={path}&port={port}&sslmode=verify-full");
    wait::until("it gets in", || async { Client::connect(&socket).await.is_ok() }).await;
    let escaped = format!("{start}{}:{port}/fencepost", path.replace('/', "%2F"));
    assert_one_store(&[server.url(), socket, escaped, format!("{start}[::1]:{port}")]).await;
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_is_reached_over_ipv6_and_a_socket() {
    let settings = Settings::quick().tls().set("ssl-ca", "../tls/ca.crt");
    let server = MySql::launch(settings.set("bind-address", "127.0.0.1,::1")).await;
    let (database, start) = (server.database(), format!("mysql://{USER}:{PASSWORD}@"));
    let (socket, port) = (&database.rows("SELECT @@socket").await[0], database.address().port());
    let files = server.certificates();
    let (ca, both) = (files.ca.display(), files.dir().join("client.pem"));
    let identity = format!("ssl-cert={0}&ssl-key={0}", both.display());
    assert_one_store(&[
        server.url(),
        format!("{start}[::1]:{port}/fencepost"),
        format!("{start}[::1]:{port}/fencepost?ssl-ca={ca}"),
        format!("{start}/fencepost?socket={socket}&ssl-mode=disabled"),
        format!("{start}{}/fencepost?ssl-ca={ca}&{identity}", socket.replace('/', "%2F")),
    ])
    .await;
}

/// As with the tokens of Amazon's IAM, which no server here can check.
#[tokio::test]
async fn mysql_sends_the_password_as_it_is_only_if_allowed() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let listener = tokio::net::UnixListener::bind(&path).unwrap();
    let serve = async || {
        let greeting =
            b"\x0a8.0.0\0\x01\0\0\0scramble\0\x08\x82\x2d\x02\0\x08\0\x15\0\0\0\0\0\0\0\0\0\0\
                         twelve bytes\0mysql_native_password\0";
        let (mut client, mut answer) = (listener.accept().await.unwrap().0, Vec::new());
        let denial = b"\xff\x15\x04#28000Access denied";
        for (number, packet) in
            [(0, &greeting[..]), (2, b"\xfemysql_clear_password\0"), (4, denial)]
        {
            let header = [packet.len() as u8, 0, 0, number];
            client.write_all(&[&header, packet].concat()).await.unwrap();
            let Ok(header) = client.read_u32_le().await else { break };
            answer = vec![0; header as usize & 0xff_ffff];
            client.read_exact(&mut answer).await.unwrap();
        }
        answer == b"secret\0"
    };
    for (is_allowed, words) in [(false, "enable-cleartext-plugin=true"), (true, "Access denied")] {
        let options = format!("socket={}&enable-cleartext-plugin={is_allowed}", path.display());
        let url = format!("mysql://app:secret@/shop?{options}");
        let (outcome, was_sent) =
            tokio::join!(Client::connect(url), wait::within("it is served", serve()));
        assert_fails(outcome, ErrorKind::Refused, words);
        assert_eq!(was_sent, is_allowed);
    }
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_finds_the_one_primary_among_several_hosts() {
    let primary = Postgres::launch(Settings::quick()).await;
    let standby = primary.standby().await;
    let [first, second] = [&primary, &standby].map(|server| server.database().address());
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (silent, pooler) = (silent.local_addr().unwrap(), Proxy::start(first));
    let url = |hosts: &[_]| {
        let hosts: Vec<_> = hosts.iter().map(std::net::SocketAddr::to_string).collect();
        format!("postgres://{USER}:{PASSWORD}@{}/fencepost", hosts.join(","))
    };
    let client = connect(&url(&[silent, free_address(), second, first]), LONG).await;
    let guard = crate::steps::lock(&client, "job").await;
    assert_one_store(&[primary.url(), url(&[second, first]), url(&[first, pooler.address()])])
        .await;
    let none = Client::connect(url(&[second, free_address()])).await;
    assert_fails(none, ErrorKind::Unreachable, "read-only");
    let wrong = Client::connect(url(&[second, first]).replace(PASSWORD, "secret")).await;
    assert_fails(wrong, ErrorKind::Refused, "password");

    let replica = standby.database();
    let copied = "SELECT 1 FROM fencepost_tickets WHERE name = 'job'";
    wait::until("the standby has it", || async {
        replica.try_rows(copied).await.is_ok_and(|rows| !rows.is_empty())
    })
    .await;
    standby.promote().await;
    // A client waits only a second for the slower of the two.
    let refusal = || async { Client::connect(url(&[first, second])).await.err() };
    let both = wait::until_some("both answer in time", refusal).await;
    crate::steps::assert_error(&both, ErrorKind::Unreachable, "both take writes");
    primary.stop().await;
    guard.release().await.unwrap();
    assert!(replica.rows(copied).await.is_empty());
}
