//! What the frozen programs run on. It follows the test kit, so that they need not.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::Arc;

use serde_json::Value;
use testkit::sql::{MySql, Postgres, Server, Settings};
use testkit::tls::Certificates;
use testkit::{redis, zookeeper};

use crate::host::Host;
pub(super) use crate::host::{Finished, Running, until};

/// A user's bash in a scratch directory, with `fencepost` on its path.
///
/// With `FENCEPOST_TEST_RELEASED` set, that is the released command, which shows what a line did.
pub(super) struct Shell {
    host: Host,
    prelude: String,
}

impl Shell {
    /// With a `local:` directory of its own in `FENCEPOST_STORE`.
    pub(super) fn new() -> Self {
        Self::around(Host::new())
    }

    pub(super) fn on(url: &str) -> Self {
        Self::around(Host::on(url))
    }

    fn around(host: Host) -> Self {
        let program = match std::env::var_os("FENCEPOST_TEST_RELEASED") {
            Some(_) => testkit::released::program(),
            None => env!("CARGO_BIN_EXE_fencepost").into(),
        };
        fs::create_dir(host.path("bin")).unwrap();
        symlink(program, host.path("bin/fencepost")).unwrap();
        let prelude = "set -o pipefail; export PATH=$PWD/bin:$PATH USER=ana".to_owned();
        Self { host, prelude }
    }

    pub(super) fn path(&self, file: &str) -> String {
        self.host.path(file).display().to_string()
    }

    pub(super) fn has(&self, file: &str) -> bool {
        self.host.has(file)
    }

    pub(super) fn write(&self, file: &str, text: &str) {
        self.host.write(file, text);
    }

    /// Makes a program that prints its own file's name.
    pub(super) fn program(&self, file: &str) {
        self.write(file, &format!("#!/bin/sh\necho {file}\n"));
        fs::set_permissions(self.path(file), Permissions::from_mode(0o755)).unwrap();
    }

    /// Stdin stays open until [`Running::finish`].
    pub(super) fn start(&self, lines: &str) -> Running {
        let script = format!("{}\n{lines}\nexit $?", self.prelude).replace('\'', r"'\''");
        self.host.shell(&format!("exec bash -c '{script}'"))
    }

    /// Its status is the shell's `$?`.
    pub(super) fn run(&self, lines: &str) -> Finished {
        self.start(lines).finish()
    }

    /// With no `FENCEPOST_STORE`, as a user whose home is the scratch directory.
    pub(super) fn run_with_no_store(&self, lines: &str) -> Finished {
        let mut bash = self.host.command("bash");
        testkit::local::at_home(&mut bash, &self.host.path(""));
        bash.env_remove("FENCEPOST_STORE").args(["-c", &format!("{}\n{lines}", self.prelude)]);
        let output = bash.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Finished { code: output.status.code(), stdout, stderr }
    }

    /// Gives `line` a command that runs until it is finished, and waits until that has started.
    pub(super) fn hold(&self, line: &str) -> Running {
        let running = self.start(&format!("exec {line} -- sh -c \"touch holds.$$; exec cat\""));
        self.host.wait_for(&format!("holds.{}", running.id()));
        running
    }

    /// The first entry of `fencepost status ARGUMENTS --json`.
    pub(super) fn status(&self, arguments: &str) -> Value {
        self.run(&format!("fencepost status {arguments} --json")).exits(0).json()[0].take()
    }

    /// Asserts that a lock can be taken on the store at `url`.
    #[track_caller]
    pub(super) fn locks_on(&self, url: &str) {
        self.run(&format!("fencepost run url -w 30s --store '{url}' -- echo ran"))
            .exits(0)
            .prints("ran\n");
    }
}

/// As the manual advises: it syncs every write.
pub(super) fn redis_options() -> redis::Options {
    redis::Options::new()
}

pub(super) async fn redis() -> redis::Server {
    redis::Server::launch(redis_options()).await
}

/// Debian's server cannot serve TLS.
pub(super) async fn zookeeper(certificates: &Certificates) -> zookeeper::Server {
    zookeeper::Server::launch(zookeeper::Options::new().variant("newest").tls(certificates)).await
}

pub(super) async fn postgres() -> Postgres {
    Postgres::launch(Settings::quick()).await
}

/// It demands TLS, except on its Unix socket in `sockets`.
pub(super) async fn postgres_with_tls(sockets: &tempfile::TempDir) -> Postgres {
    fs::set_permissions(sockets, Permissions::from_mode(0o777)).unwrap();
    let sockets = sockets.path().to_str().unwrap();
    let settings = Settings::quick().tls().set("unix_socket_directories", sockets);
    let server = Postgres::launch(settings).await;
    let rules = server.database().rows("SHOW hba_file").await.concat();
    fs::write(&rules, format!("local all all md5\n{}", fs::read_to_string(&rules).unwrap()))
        .unwrap();
    server.database().execute("SELECT pg_reload_conf()").await;
    until("the rules are read again", || server.log().contains("reloading configuration"));
    server
}

pub(super) async fn mysql() -> MySql {
    MySql::launch(Settings::quick()).await
}

pub(super) async fn mysql_with_tls() -> MySql {
    MySql::launch(Settings::quick().tls().set("ssl-ca", "../tls/ca.crt")).await
}

pub(super) fn certificates() -> Arc<Certificates> {
    Arc::new(Certificates::generate())
}
