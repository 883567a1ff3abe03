//! Directories for `local:`: a deployment, and a home for the default one.

use std::ffi::{CStr, CString};
use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::ptr::null;

use async_trait::async_trait;
use rustix::fs::{Mode, OFlags};
use rustix::process::{getegid, geteuid};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqliteConnection};
use tempfile::TempDir;
use tokio::sync::Mutex;

use crate::deployment::Deployment;
use crate::wait::PATIENCE;

/// Makes `home` the user's home for `command` and its children, in `HOME` and in the user
/// database. A plain `local:` is then `home/.local/state/fencepost`, and not the real user's.
/// Call it after any `env_clear`.
pub fn at_home(command: &mut Command, home: &Path) {
    let entry = format!(
        "tester:x:{}:{}::{}:/bin/sh\n",
        geteuid().as_raw(),
        getegid().as_raw(),
        home.display()
    );
    with_users(command, home, &entry);
}

/// Like [`at_home`], for a user who is not in the user database, as in some containers.
pub fn as_unlisted_user(command: &mut Command, home: &Path) {
    with_users(command, home, "");
}

/// Replaces the user database, in a mount namespace that ends with the command.
#[allow(unsafe_code, reason = "the namespace has to be made between fork and exec")]
fn with_users(command: &mut Command, home: &Path, entries: &str) {
    command.env("HOME", home).env_remove("XDG_STATE_HOME");
    let files =
        [(".passwd", entries), (".nsswitch", "passwd: files\ngroup: files\nhosts: files\n")];
    let [passwd, nsswitch] = files.map(|(name, text)| {
        let path = home.join(name);
        // Other commands may be reading it.
        if fs::read_to_string(&path).ok().as_deref() != Some(text) {
            fs::write(&path, text).unwrap();
        }
        CString::new(path.as_os_str().as_bytes()).unwrap()
    });
    let [users, groups] = [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1"));
    let has_cache = Path::new("/var/run/nscd").exists();
    let enter = move || {
        let check = |status| if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
        // SAFETY: it takes no pointer.
        let unshare = |flags| check(unsafe { libc::unshare(flags) });
        let mount = |source: &CStr, target: &CStr, flags| {
            // SAFETY: the strings end in NUL, and the options may be null.
            check(unsafe {
                libc::mount(source.as_ptr(), target.as_ptr(), c"tmpfs".as_ptr(), flags, null())
            })
        };
        let write = |path: &CStr, text: &str| {
            rustix::io::write(
                rustix::fs::open(path, OFlags::WRONLY, Mode::empty())?,
                text.as_bytes(),
            )
        };
        if unshare(libc::CLONE_NEWNS).is_err() {
            unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS)?;
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", &users)?;
            write(c"/proc/self/gid_map", &groups)?;
        }
        mount(c"none", c"/", libc::MS_REC | libc::MS_PRIVATE)?;
        if has_cache {
            mount(c"none", c"/var/run/nscd", 0)?;
        }
        mount(&nsswitch, c"/etc/nsswitch.conf", libc::MS_BIND)?;
        mount(&passwd, c"/etc/passwd", libc::MS_BIND)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(enter) };
}

/// A directory, which is removed when this is dropped. It has no server, so "stopping" it takes the
/// database's write lock.
pub struct Local {
    directory: TempDir,
    blocker: Mutex<Option<SqliteConnection>>,
}

impl Local {
    /// Makes one that only its owner can enter.
    pub fn empty() -> Self {
        let directory = TempDir::new().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o700)).unwrap();
        Self { directory, blocker: Mutex::default() }
    }

    /// Where it is.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    async fn open(&self) -> SqliteConnection {
        let file = self.directory().join("fencepost.db");
        SqliteConnectOptions::new()
            .filename(file)
            .create_if_missing(true)
            .busy_timeout(PATIENCE)
            .connect()
            .await
            .unwrap()
    }
}

#[async_trait]
impl Deployment for Local {
    fn addresses(&self) -> Vec<SocketAddr> {
        Vec::new()
    }

    fn url_through(&self, _: &[SocketAddr]) -> String {
        format!("local:{}", self.directory.path().display())
    }

    async fn stop(&self) {
        let mut blocker = self.open().await;
        sqlx::raw_sql("BEGIN IMMEDIATE").execute(&mut blocker).await.unwrap();
        *self.blocker.lock().await = Some(blocker);
    }

    async fn start(&self) {
        if let Some(blocker) = self.blocker.lock().await.take() {
            blocker.close().await.unwrap();
        }
    }

    async fn contents(&self) -> Vec<String> {
        let mut database = self.open().await;
        let with_names = "SELECT t.name FROM sqlite_schema t, pragma_table_info(t.name) c \
                          WHERE t.type = 'table' AND c.name = 'name'";
        let tables: Vec<String> =
            sqlx::query_scalar(with_names).fetch_all(&mut database).await.unwrap();
        let mut lines = Vec::new();
        for table in tables {
            let query = AssertSqlSafe(format!("SELECT CAST(name AS BLOB) FROM {table}"));
            let names: Vec<Vec<u8>> =
                sqlx::query_scalar(query).fetch_all(&mut database).await.unwrap();
            lines.extend(names.iter().map(|it| format!("{table} {}", String::from_utf8_lossy(it))));
        }
        lines
    }
}
