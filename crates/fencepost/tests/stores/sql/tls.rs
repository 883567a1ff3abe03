//! Servers that take only TLS.

use std::fs;
use std::path::Path;

use sqlx::{Connection, MySqlConnection, PgConnection};
use testkit::deployment::Deployment;
use testkit::sql::{Database, Dialect, MySql, Postgres, Server, Settings};
use testkit::tls::{Certificates, Oddity};

use super::support::*;

/// `modes` are the spellings of: off, unchecked, checked in full.
async fn checks_the_certificate(url: &str, ours: &Certificates, ca: &str, modes: [&str; 3]) {
    let [off, unchecked, full] = modes.map(|mode| format!("sslmode={mode}"));
    let strangers = Certificates::generate();
    let [ours, theirs] = [ours, &strangers].map(|it| format!("{ca}={}", it.ca.display()));
    for options in ["", &unchecked, &ours, &format!("{full}&{ours}")] {
        let client = connect(&format!("{url}?{options}"), LONG).await;
        client.mutex("stock").lock().await.unwrap().release().await.unwrap();
    }
    // An authority that is named is checked, whatever the mode.
    for options in [&full, &format!("{full}&{theirs}"), &format!("{unchecked}&{theirs}"), &theirs] {
        let refusal = Client::connect(format!("{url}?{options}")).await;
        assert_fails(refusal, ErrorKind::Refused, "certificate");
    }
    assert_fails(Client::connect(format!("{url}?{off}")).await, ErrorKind::Refused, "refused");
}

/// The URL's user needs a client certificate.
async fn takes_certificates_from_memory(url: &str, ours: &Certificates) {
    let ([ca, cert, key], [other, ..]) = (ours.in_memory(), Certificates::generate().in_memory());
    let builder = || Client::builder(url).tls_identity(&cert, &key);
    let client = builder().tls_roots(&ca).connect().await.unwrap();
    client.mutex("stock").lock().await.unwrap().release().await.unwrap();
    assert_fails(builder().tls_roots(other).connect().await, ErrorKind::Refused, "certificate");
    let anonymous = Client::builder(url).tls_roots(&ca).connect().await;
    assert_fails(anonymous, ErrorKind::Refused, "access refused");
}

const CHILDS_URL: &str = "FENCEPOST_TEST_CHILDS_URL";

/// How connecting ends with these variables. They belong to a whole process, so `test` is run
/// again in one of its own, where [`serves_as_child`] takes over.
fn outcome_with(test: &str, variables: &[(&str, &Path)], url: &str) -> String {
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "--nocapture", "--exact", &format!("sql::tls::{test}")]);
    let output = testkit::process::run(child.envs(variables.iter().copied()).env(CHILDS_URL, url));
    output.split(['<', '>']).nth(1).expect(&output).to_owned()
}

async fn serves_as_child() -> bool {
    let Ok(url) = std::env::var(CHILDS_URL) else { return false };
    println!("<{:?}>", Client::connect(url).await.map(drop).map_err(|error| error.kind()));
    true
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_trusts_only_the_authority_that_is_named() {
    if serves_as_child().await {
        return;
    }
    let server = Postgres::launch(Settings::quick().tls()).await;
    let (ours, other) = (server.certificates().ca.as_path(), Certificates::generate());
    let outcome = |variables: &[_], options: &str| {
        let test = "postgres_trusts_only_the_authority_that_is_named";
        outcome_with(test, variables, &format!("{}?{options}", server.url()))
    };
    let system = ("SSL_CERT_FILE", ours);
    for mode in ["allow", "prefer", "require", "verify-ca", "verify-full"] {
        let mode = format!("sslmode={mode}");
        let named = format!("{mode}&sslrootcert={}", other.ca.display());
        assert_eq!(outcome(&[system], &named), "Err(Refused)", "{mode}");
        assert_eq!(outcome(&[system, ("PGSSLROOTCERT", &other.ca)], &mode), "Err(Refused)");
        assert_eq!(outcome(&[("PGSSLROOTCERT", ours)], &mode), "Ok(())", "{mode}");
    }
    assert_eq!(outcome(&[system], "sslmode=verify-full"), "Ok(())");
    assert_eq!(outcome(&[system], "sslrootcert=system"), "Ok(())");
    assert_eq!(outcome(&[], "sslrootcert=system"), "Err(Refused)");
    assert_eq!(outcome(&[("PGSSLMODE", Path::new("prefer"))], "ssl=true"), "Err(Refused)");
    for demand in ["PGREQUIRESSL", "PGSSLCRLDIR"] {
        assert_eq!(outcome(&[(demand, Path::new("1"))], "sslmode=prefer"), "Err(Invalid)");
    }
    // Anybody can have a certificate from the system's authorities, for a name of their own.
    let misnamed = "sslmode=verify-ca&host=db.invalid&hostaddr=127.0.0.1";
    assert_eq!(outcome(&[system], misnamed), "Err(Refused)");
    assert_eq!(outcome(&[("PGSSLROOTCERT", ours)], misnamed), "Ok(())");
    let misnamed = misnamed.replace("verify-ca", "verify-full");
    assert_eq!(outcome(&[("PGSSLROOTCERT", ours)], &misnamed), "Err(Refused)");
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_trusts_only_the_authority_that_is_named() {
    if serves_as_child().await {
        return;
    }
    let server = MySql::launch(Settings::quick().tls().set("ssl-ca", "../tls/ca.crt")).await;
    let (ours, other) = (server.certificates(), Certificates::generate());
    let outcome = |options: &str| {
        let (test, url) = ("mysql_trusts_only_the_authority_that_is_named", server.url());
        outcome_with(test, &[("SSL_CERT_FILE", &ours.ca)], &format!("{url}?{options}"))
    };
    for mode in ["preferred", "required", "verify_ca", "verify_identity"] {
        let named = format!("ssl-mode={mode}&ssl-ca={}", other.ca.display());
        assert_eq!(outcome(&named), "Err(Refused)", "{mode}");
    }
    assert_eq!(outcome("ssl-mode=verify_identity"), "Ok(())");

    let database = server.database();
    let account = "CREATE USER app IDENTIFIED BY 'secret' REQUIRE X509; GRANT ALL ON *.* TO app";
    database.execute(account).await;
    let url =
        |password| format!("{}?ssl-ca={}", database.url_as("app", password), ours.ca.display());
    let identity =
        format!("&ssl-cert={}&ssl-key={}", ours.client_cert.display(), ours.client_key.display());
    assert_fails(Client::connect(url("secret")).await, ErrorKind::Refused, "denied");
    assert_fails(Client::connect(url("guess") + &identity).await, ErrorKind::Refused, "denied");
    crate::steps::use_everything(&(url("secret") + &identity)).await;
    takes_certificates_from_memory(&database.url_as("app", "secret"), ours).await;
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_checks_the_certificate() {
    let server = Postgres::launch(Settings::quick().tls()).await;
    let modes = ["disable", "require", "verify-full"];
    checks_the_certificate(&server.url(), server.certificates(), "sslrootcert", modes).await;
    let checked = format!("?sslrootcert={}", server.certificates().ca.display());
    for options in ["", &checked] {
        let client = connect(&(server.url() + options), LONG).await;
        assert!(!findings(&client).await.contains(&"wake-ups"));
    }
    let wrong = Client::connect(server.database().url_as("nobody", "secret") + &checked).await;
    assert_fails(wrong, ErrorKind::Refused, "nobody");
    server.database().execute("SET password_encryption = 'scram-sha-256'; CREATE USER scram SUPERUSER PASSWORD 'secret'").await;
    connect(&(server.database().url_as("scram", "secret") + &checked), LONG).await;
    takes_odd_certificates(server.database(), "sslmode=verify-full&sslrootcert").await;
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_checks_the_certificate() {
    let server = MySql::launch(Settings::quick().tls().set("ssl-ca", "../tls/ca.crt")).await;
    let modes = ["disabled", "required", "verify_identity"];
    checks_the_certificate(&server.url(), server.certificates(), "ssl-ca", modes).await;
    for strict in ["sslaccept=strict", "tls=true", r#"ssl={"rejectUnauthorized":true}"#] {
        let refusal = Client::connect(format!("{}?{strict}", server.url())).await;
        assert_fails(refusal, ErrorKind::Refused, "certificate");
    }
    takes_odd_certificates(server.database(), "ssl-mode=verify_identity&ssl-ca").await;
}

/// Has the server show each valid oddity in turn. `checked` is completed by the authority's file.
async fn takes_odd_certificates(database: Database, checked: &str) {
    let (directory, reload) = match database.dialect() {
        Dialect::Postgres => ("SHOW data_directory", "SELECT pg_reload_conf()"),
        Dialect::MySql if MySql::is_oracle() => ("SELECT @@datadir", "ALTER INSTANCE RELOAD TLS"),
        Dialect::MySql => ("SELECT @@datadir", "FLUSH SSL"),
    };
    let tls = Path::new(&database.rows(directory).await[0]).join("../tls");
    let (url, authority) = (database.url(), Certificates::generate());
    let named = url.replace("127.0.0.1", "localhost");
    // Each new connection of the test kit would fail on version 1, as sqlx's own do.
    let mut admin = Admin::connect(&database).await;
    for oddity in Oddity::VALID {
        let issued = authority.issue_odd(oddity);
        fs::write(tls.join("server.crt"), fs::read(&issued.cert).unwrap()).unwrap();
        fs::write(tls.join("server.key"), fs::read(&issued.key).unwrap()).unwrap();
        // MySQL checks its own certificate against these.
        let authorities = [&issued.root, &issued.cert].map(|file| fs::read(file).unwrap());
        fs::write(tls.join("ca.crt"), authorities.concat()).unwrap();
        admin.execute(reload).await;
        let checked = format!("?{checked}={}", issued.root.display());
        let in_full = format!("{named}{checked}");
        wait::until("it is taken", || async { Client::connect(&in_full).await.is_ok() }).await;
        connect(&url, LONG).await.mutex("stock").lock().await.unwrap().release().await.unwrap();
        let misnamed = Client::connect(format!("{url}{checked}")).await;
        assert_fails(misnamed, ErrorKind::Refused, "is for \"localhost\", not for \"127.0.0.1\"");
    }
}

enum Admin {
    Postgres(PgConnection),
    MySql(MySqlConnection),
}

impl Admin {
    async fn connect(database: &Database) -> Self {
        let url = database.url();
        match database.dialect() {
            Dialect::Postgres => Self::Postgres(PgConnection::connect(&url).await.unwrap()),
            Dialect::MySql => Self::MySql(MySqlConnection::connect(&url).await.unwrap()),
        }
    }

    async fn execute(&mut self, sql: &'static str) {
        match self {
            Self::Postgres(it) => drop(sqlx::raw_sql(sql).execute(it).await.unwrap()),
            Self::MySql(it) => drop(sqlx::raw_sql(sql).execute(it).await.unwrap()),
        }
    }
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_follows_the_rules_for_tls_that_psql_does() {
    if serves_as_child().await {
        return;
    }
    let server =
        Postgres::launch(Settings::quick().tls().set("ssl_ca_file", "../tls/ca.crt")).await;
    let (database, ours) = (server.database(), server.certificates());
    let rules = "hostnossl all plain all password\nhostssl all client all cert\n\
                 hostssl all fencepost all password\n";
    fs::write(&database.rows("SHOW hba_file").await[0], rules).unwrap();
    database.execute("CREATE USER plain SUPERUSER PASSWORD 'secret'").await;
    database.execute("CREATE USER client SUPERUSER; SELECT pg_reload_conf()").await;

    // Where one of TLS and plain text is turned away, the other is tried.
    let plain = database.url_as("plain", "secret");
    wait::until("it gets in", || async { Client::connect(&plain).await.is_ok() }).await;
    assert_fails(Client::connect(plain + "?sslmode=require").await, ErrorKind::Refused, "pg_hba");
    connect(&format!("{}?sslmode=allow", server.url()), LONG).await;

    takes_certificates_from_memory(&database.url_as("client", ""), ours).await;

    let home = tempfile::tempdir().unwrap();
    let defaults = home.path().join(".postgresql");
    fs::create_dir(&defaults).unwrap();
    let outcome = || {
        let url = database.url_as("client", "") + "?sslmode=require";
        let test = "postgres_follows_the_rules_for_tls_that_psql_does";
        outcome_with(test, &[("HOME", home.path())], &url)
    };
    assert_eq!(outcome(), "Err(Refused)");
    fs::copy(&ours.client_cert, defaults.join("postgresql.crt")).unwrap();
    fs::copy(&ours.client_key, defaults.join("postgresql.key")).unwrap();
    assert_eq!(outcome(), "Ok(())");
    fs::copy(&Certificates::generate().ca, defaults.join("root.crt")).unwrap();
    assert_eq!(outcome(), "Err(Refused)");
}
