//! A PostgreSQL server: the newest installed, or the `postgres` that `FENCEPOST_TEST_POSTGRES` names.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::daemon::Daemon;
use super::database::{Database, Dialect, PASSWORD, USER, single_daemon};
use super::settings::Settings;
use super::template;
use crate::process;
use crate::tls::Certificates;

/// One PostgreSQL server. A role named `scram` logs in by SCRAM. All others send their password
/// as it is, and have it stored as MD5, since SCRAM costs both sides much time for each connection.
pub struct Postgres {
    daemon: Daemon,
    settings: Settings,
}

single_daemon!(Postgres);

impl Postgres {
    /// Starts a server with one empty database.
    pub async fn launch(settings: Settings) -> Self {
        let directory = TempDir::new().unwrap();
        let data = directory.path().join("data");
        let recipe =
            ["--no-sync", "--auth=md5", "--encoding=UTF8", "--locale=C", "--username", USER];
        template::fill(&data, &program("postgres"), &recipe, || {
            let password = directory.path().join("password");
            fs::write(&password, PASSWORD).unwrap();
            let mut initdb = tool("initdb", directory.path());
            process::run(initdb.args(recipe).arg("--pwfile").arg(password).arg(&data));

            let script = directory.path().join("create.sql");
            fs::write(&script, "CREATE DATABASE fencepost\n").unwrap();
            let mut single = tool("postgres", directory.path());
            single.args(["--single", "-F", "-D", "data", "postgres"]);
            let input = fs::File::open(script).unwrap();
            let output = single.stdin(input).output().unwrap();
            assert!(output.status.success(), "{output:?}");
        });
        Self::serve(directory, settings).await
    }

    /// Starts a read-only standby that streams from this server.
    pub async fn standby(&self) -> Self {
        let directory = TempDir::new().unwrap();
        let mut backup = tool("pg_basebackup", directory.path());
        backup.args(["--pgdata=data", "--checkpoint=fast", "--no-sync", "--write-recovery-conf"]);
        process::run(backup.arg("--dbname").arg(self.daemon.database.url()));
        Self::serve(directory, Settings::quick()).await
    }

    /// Makes a standby writable.
    pub async fn promote(&self) {
        assert_eq!(self.daemon.database.rows("SELECT pg_promote()").await, ["t"]);
    }

    /// The certificates of a server with [`Settings::tls`].
    pub fn certificates(&self) -> &Certificates {
        self.settings.certificates.as_ref().expect("this server has no TLS")
    }

    /// What the server has logged.
    pub fn log(&self) -> String {
        self.daemon.process().expect("the server is stopped").log()
    }

    async fn serve(directory: TempDir, settings: Settings) -> Self {
        let address = process::free_address();
        let mut ours = vec![
            format!("listen_addresses={}", address.ip()),
            format!("port={}", address.port()),
            "unix_socket_directories=".into(),
            "max_connections=500".into(),
            // Unlike POSIX shared memory, these files go with the directory after a kill.
            "dynamic_shared_memory_type=mmap".into(),
        ];
        if !settings.durable {
            ours.extend(
                ["fsync=off", "full_page_writes=off", "shared_buffers=32MB"].map(Into::into),
            );
        }
        let mut host = "host";
        if let Some(certificates) = &settings.certificates {
            host = "hostssl";
            template::copy(certificates.dir(), &directory.path().join("tls"));
            let files = ["ssl_cert_file=../tls/server.crt", "ssl_key_file=../tls/server.key"];
            ours.extend(files.into_iter().chain(["ssl=on"]).map(Into::into));
        }
        let rules = format!(
            "{host} all scram all scram-sha-256\n{host} all all all password\n{host} replication all all password\n"
        );
        fs::write(directory.path().join("data/pg_hba.conf"), rules).unwrap();

        let database = Database::new(Dialect::Postgres, address);
        let arguments = [vec!["-Ddata".into()], settings.arguments(ours)].concat();
        let daemon = Daemon::launch(program("postgres"), arguments, database, directory).await;
        Self { daemon, settings }
    }
}

/// Asks for an immediate shutdown first, as a killed server leaves a System V segment behind.
impl Drop for Postgres {
    fn drop(&mut self) {
        let Some(process) = self.daemon.process().filter(|process| process.is_running()) else {
            return;
        };
        let pid = Pid::from_raw(process.id().cast_signed());
        let asked = pid.is_some_and(|pid| kill_process(pid, Signal::QUIT).is_ok());
        let deadline = Instant::now() + Duration::from_secs(2);
        while asked && process.is_running() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn tool(name: &str, directory: &Path) -> Command {
    let mut command = Command::new(program(name));
    process::unprivileged(command.current_dir(directory).env("HOME", directory), &[directory]);
    command
}

/// Debian keeps the server's programs off the PATH, in a folder for each major version.
fn program(name: &str) -> PathBuf {
    if let Some(server) = std::env::var_os("FENCEPOST_TEST_POSTGRES").filter(|it| !it.is_empty()) {
        let beside = Path::new(&server).with_file_name(name);
        return process::program(&beside.to_string_lossy(), "postgresql");
    }
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest = versions.map(|version| version.path().join("bin").join(name)).max();
    process::program(newest.as_deref().and_then(Path::to_str).unwrap_or(name), "postgresql")
}
