//! A MariaDB server, or Oracle's MySQL if `FENCEPOST_TEST_MYSQLD` names its `mysqld`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::daemon::Daemon;
use super::database::{Database, Dialect, PASSWORD, USER, single_daemon};
use super::settings::Settings;
use super::template;
use crate::process;
use crate::tls::Certificates;

/// One MariaDB or MySQL server.
pub struct MySql {
    daemon: Daemon,
    settings: Settings,
}

single_daemon!(MySql);

impl MySql {
    /// Starts a server with one empty database.
    pub async fn launch(settings: Settings) -> Self {
        Self::launch_as(oracle(), settings).await
    }

    async fn launch_as(oracle: Option<PathBuf>, settings: Settings) -> Self {
        let is_oracle = oracle.is_some();
        let server = oracle.unwrap_or_else(|| process::program("mariadbd", "mariadb-server"));
        let directory = TempDir::new().unwrap();
        let path = |name| directory.path().join(name).display().to_string();
        // A small redo log is quicker to copy. A durable server resizes it as it starts.
        let (installer, recipe) = if is_oracle {
            (server.clone(), ["--initialize-insecure", "--innodb-redo-log-capacity=8M"])
        } else {
            let installer = process::program("mariadb-install-db", "mariadb-server");
            (installer, ["--skip-test-db", "--innodb-log-file-size=8M"])
        };
        // Servers that share a temporary directory delete each other's files.
        let places = [format!("--datadir={}", path("data")), format!("--tmpdir={}", path(""))];
        template::fill(&directory.path().join("data"), &server, &recipe, || {
            let mut install = Command::new(installer);
            install.arg("--no-defaults").args(recipe).args(&places).current_dir(directory.path());
            process::unprivileged(&mut install, &[directory.path()]);
            process::run(&mut install);
        });
        if is_oracle {
            // It has the server's id, and servers with the same one cannot replicate.
            fs::remove_file(path("data/auto.cnf")).unwrap();
        }
        let accounts = format!(
            "CREATE DATABASE IF NOT EXISTS fencepost;\n\
             CREATE USER IF NOT EXISTS {USER} IDENTIFIED BY '{PASSWORD}';\n\
             GRANT ALL ON *.* TO {USER} WITH GRANT OPTION;\n"
        );
        fs::write(path("accounts.sql"), accounts).unwrap();

        let address = process::free_address();
        let mut ours = vec![
            format!("init-file={}", path("accounts.sql")),
            format!("socket={}", path("socket")),
            format!("bind-address={}", address.ip()),
            format!("port={}", address.port()),
            "skip-name-resolve".into(),
            "max-connections=500".into(),
            // Tests cut connections on purpose, which would get the host blocked.
            "max-connect-errors=1000000".into(),
            "character-set-server=utf8mb4".into(),
            "loose-mysqlx=off".into(),
        ];
        if !settings.durable {
            let quick = ["innodb-flush-log-at-trx-commit=2", "skip-log-bin", &recipe[1][2..]];
            ours.extend(quick.into_iter().chain(["performance-schema=off"]).map(Into::into));
        }
        if let Some(certificates) = &settings.certificates {
            template::copy(certificates.dir(), &directory.path().join("tls"));
            ours.push(format!("ssl-cert={}", path("tls/server.crt")));
            ours.push(format!("ssl-key={}", path("tls/server.key")));
            ours.push("require-secure-transport=on".into());
        }
        let mut arguments = vec!["--no-defaults".to_owned()];
        arguments.extend(places.into_iter().chain(settings.arguments(ours)));
        let database = Database::new(Dialect::MySql, address);
        Self { daemon: Daemon::launch(server, arguments, database, directory).await, settings }
    }

    /// Makes this a replica of `primary`, which needs a binary log and another `server-id`.
    pub async fn replicate_from(&self, primary: &Self) {
        let (address, database) = (primary.daemon.database.address(), &self.daemon.database);
        let (host, port) = (address.ip(), address.port());
        let mut change = format!(
            "CHANGE MASTER TO MASTER_HOST = '{host}', MASTER_PORT = {port}, \
             MASTER_USER = '{USER}', MASTER_PASSWORD = '{PASSWORD}'"
        );
        if Self::is_oracle() {
            change =
                change.replace("MASTER TO", "REPLICATION SOURCE TO").replace("MASTER", "SOURCE");
            change += ", GET_SOURCE_PUBLIC_KEY = 1";
        }
        database.execute(&format!("{change}; START REPLICA")).await;
    }

    /// Starts two members of a Galera cluster, which are MariaDB's in any case. Only the first
    /// serves, since the second is spared the copy of the data.
    pub async fn primaries() -> [Self; 2] {
        let group = process::free_address();
        let node = |peers: &str, own| {
            let transfers = process::free_address();
            let provider =
                format!("gmcast.listen_addr=tcp://{own};ist.recv_addr={transfers};gcache.size=4M");
            let settings = Settings::quick()
                .set("wsrep-on", "on")
                .set("wsrep-provider", "/usr/lib/galera/libgalera_smm.so")
                .set("wsrep-provider-options", &provider)
                .set("wsrep-cluster-address", &format!("gcomm://{peers}"))
                .set("wsrep-node-address", &format!("{own}"))
                .set("wsrep-sst-method", "skip")
                .set("binlog-format", "row");
            Self::launch_as(None, settings)
        };
        [node("", group).await, node(&group.to_string(), process::free_address()).await]
    }

    /// Whether servers are Oracle's MySQL rather than MariaDB.
    pub fn is_oracle() -> bool {
        oracle().is_some()
    }

    /// The certificates of a server with [`Settings::tls`].
    pub fn certificates(&self) -> &Certificates {
        self.settings.certificates.as_ref().expect("this server has no TLS")
    }
}

pub(super) fn oracle() -> Option<PathBuf> {
    let path = std::env::var("FENCEPOST_TEST_MYSQLD").ok().filter(|path| !path.is_empty())?;
    Some(process::program(&path, "mysql-server"))
}
