//! Servers that take only TLS.

use std::path::Path;

use testkit::deployment::Deployment;
use testkit::sql::{MySql, Postgres, Server, Settings};
use testkit::tls::Certificates;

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
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_checks_the_certificate() {
    let server = MySql::launch(Settings::quick().tls()).await;
    let modes = ["disabled", "required", "verify_identity"];
    checks_the_certificate(&server.url(), server.certificates(), "ssl-ca", modes).await;
}
