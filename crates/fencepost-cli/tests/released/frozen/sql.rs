//! docs/sql.md

use testkit::sql::{PASSWORD, Server, USER};

use crate::released::support::{self, Shell};

/// With the tables of `fencepost schema`, and a user that may only read and write their rows.
fn works_with_the_least_rights(shell: &Shell, url: &str) {
    shell.program("backup.sh");
    let line = format!("fencepost run backup --store {url} -- ./backup.sh");
    shell.run(&line).exits(0).prints("backup.sh\n");
    for printed in ["ran\n", ""] {
        shell.run(&format!("fencepost once k --store {url} -- echo ran")).exits(0).prints(printed);
    }
    shell.run(&line.replace(":secret@", ":wrong@")).exits(77);
    shell.run(&format!("fencepost status --store '{url}?nope=1'")).exits(2).says("nope");
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres() {
    let (sockets, shell) = (tempfile::tempdir().unwrap(), Shell::new());
    let server = support::postgres_with_tls(&sockets).await;
    let (db, port) = (server.database().address(), server.database().address().port());
    server.database().execute("CREATE DATABASE shop").await;
    let admin = format!("export PGUSER={USER} PGPASSWORD={PASSWORD}");

    let line = format!("fencepost schema --store postgres://{db}/shop | psql postgres://{db}/shop");
    let made = shell.run(&format!("{admin}\n{line}")).exits(0);
    assert!(!made.stderr.contains("ERROR"), "{made:?}");
    let rights = "CREATE USER app PASSWORD 'secret';
                  GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app";
    server.database().named("shop").execute(rights).await;
    let url = format!("postgres://app:secret@{db}/shop");
    works_with_the_least_rights(&shell, &url);

    let files = server.certificates();
    let [ca, cert, key] = [&files.ca, &files.client_cert, &files.client_key].map(|it| it.display());
    for options in [
        "sslmode=prefer&application_name=shop&options=-c%20work_mem%3D1MB".to_owned(),
        "sslmode=require&statement-cache-capacity=0&connect_timeout=9&channel_binding=prefer"
            .into(),
        format!("sslmode=verify-ca&sslrootcert={ca}"),
        format!("sslmode=verify-full&sslrootcert={ca}&sslcert={cert}&sslkey={key}"),
    ] {
        shell.locks_on(&format!("{url}?{options}"));
    }
    let unknown = format!("fencepost status --store '{url}?sslmode=verify-full'");
    shell.run(&unknown).exits(77);

    let rest = format!("port={port}&dbname=shop&user=app&password=secret");
    shell.locks_on(&format!("postgresql://?hostaddr=127.0.0.1&{rest}"));
    shell
        .locks_on(&format!("postgres://?host={}&sslmode=disable&{rest}", sockets.path().display()));
    let variables = format!("PGHOST=127.0.0.1 PGPORT={port} PGUSER=app");
    shell.run("echo '*:*:shop:app:secret' > ~/.pgpass && chmod 600 ~/.pgpass").exits(0);
    shell.run(&format!("{variables} fencepost run x --store postgres:///shop -- true")).exits(0);
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql() {
    let (server, shell) = (support::mysql_with_tls().await, Shell::new());
    let (database, db) = (server.database(), server.database().address());
    let rights = "CREATE DATABASE shop; CREATE USER app IDENTIFIED BY 'secret';
                  GRANT SELECT, INSERT, UPDATE, DELETE ON shop.* TO app";
    database.execute(rights).await;
    let socket = database.rows("SELECT @@socket").await.concat();

    let mysql =
        format!("mysql --no-defaults --socket={socket} --user={USER} --password={PASSWORD}");
    shell.run(&format!("fencepost schema --store mysql://{db}/shop | {mysql} shop")).exits(0);
    let url = format!("mysql://app:secret@{db}/shop");
    works_with_the_least_rights(&shell, &url);

    let files = server.certificates();
    let [ca, cert, key] = [&files.ca, &files.client_cert, &files.client_key].map(|it| it.display());
    for options in [
        "ssl-mode=preferred&charset=utf8mb4&collation=utf8mb4_bin&timezone=UTC".to_owned(),
        "ssl-mode=required&statement-cache-capacity=0".into(),
        format!("ssl-mode=verify_ca&ssl-ca={ca}"),
        format!("ssl-mode=verify_identity&ssl-ca={ca}&ssl-cert={cert}&ssl-key={key}"),
        format!("ssl-mode=disabled&socket={socket}"),
    ] {
        shell.locks_on(&format!("{url}?{options}"));
    }
    shell.locks_on(&format!("mariadb://app:secret@{db}/shop"));
}
