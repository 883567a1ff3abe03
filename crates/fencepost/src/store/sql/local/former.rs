//! Makes one directory of the default and the one that `XDG_STATE_HOME` or `HOME` point to.
//!
//! Version 0.1 used the latter. One of the two becomes a link to the other, so that its records
//! are kept, and whoever still goes there meets everyone else.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use super::clients::Clients;
use super::database::{DURABLY, Database};
use super::files::DATABASE;
use super::filesystem::Filesystem;
use super::sqlite::{BUSY_PAUSE, Sqlite};
use super::{clock, directory, host};
use crate::base::error::{Error, Result};
use crate::sql::fault::Fault;
use crate::store::sql::connection::Connection;
use crate::store::sql::connector::check_format;
use crate::store::sql::failure::to_error;

/// The directory that the environment points to.
pub(super) fn directory() -> Option<PathBuf> {
    let state = dirs::state_dir().or_else(dirs::data_local_dir);
    state.filter(|state| state.is_absolute()).map(|state| state.join("fencepost"))
}

pub(super) async fn unite(default: &Path, client: u64) -> Result<()> {
    let Some(former) = directory().filter(|former| former != default && is_ours(former)) else {
        return Ok(());
    };
    // A volume, say, was chosen because it outlasts the home, or other containers have it too.
    let filesystem = |path| Filesystem::of(directory::nearest(path));
    let device = |path| directory::nearest(path).metadata().ok().map(|it| it.dev());
    let home_is_temporary = matches!(filesystem(default), Filesystem::Memory | Filesystem::Overlay);
    let is_temporary = filesystem(&former) == Filesystem::Memory || former.starts_with("/tmp");
    let is_volume = device(&former) != device(default) && (home_is_temporary || !is_temporary);
    let outlasts_home = is_volume && home_is_temporary && !default.is_symlink();
    // Where these fail, version 0.1 could not have made a directory either.
    if !former.exists() && (outlasts_home || is_volume && !default.exists()) {
        let _ = directory::create(&former);
    } else if !former.exists() {
        directory::create(default).map_err(|error| directory::unusable(default, &error))?;
        let _ = link(&former, default);
    }
    let Some(former) = former.canonicalize().ok().filter(|real| is_apart(real, default)) else {
        return Ok(());
    };
    if is_volume && link(default, &former).is_ok() {
        return Ok(());
    }
    let (from, to) = if outlasts_home { (default, &*former) } else { (&*former, default) };
    carry_over(from, to, client).await.map_err(|error| {
        error.noting(format!(
            "the locks and records in {from:?} are to move to {to:?}; to use either as it is, \
             write local:/DIRECTORY"
        ))
    })
}

/// Under sudo, the environment may point to another user's directory. A new volume is root's.
fn is_ours(former: &Path) -> bool {
    let owner = directory::nearest(former).metadata().ok().map(|it| it.uid());
    owner == Some(rustix::process::geteuid().as_raw()) || (owner == Some(0) && !former.exists())
}

async fn carry_over(from: &Path, to: &Path, client: u64) -> Result<()> {
    let unusable = |error| directory::unusable(from, &error);
    let turn = File::open(from).map_err(unusable)?;
    while matches!(turn.try_lock(), Err(TryLockError::WouldBlock)) {
        tokio::time::sleep(BUSY_PAUSE).await;
    }
    if !is_apart(from, to) {
        return Ok(());
    }
    host::claim(from, client)?;
    let mut source = Sqlite::open(from).await.map_err(to_error)?;
    // Nobody can join there from now on, and whoever waits to will find the files replaced.
    source.run("BEGIN IMMEDIATE").await.map_err(to_error)?;
    let format = numbers(&mut source, "SELECT MAX(version) FROM fencepost_format").await?.pop();
    check_format(format)?;
    let query =
        format!("SELECT DISTINCT client FROM fencepost_tickets WHERE expires > {}", clock::wall());
    let (owners, clients) = (numbers(&mut source, &query).await?, Clients::new(from));
    if owners.iter().any(|owner| !clients.is_dead(owner.cast_unsigned())) {
        source.close().await;
        return link(to, from).map_err(|_| {
            Error::unreachable("locks are still held in the former default directory")
        });
    }
    directory::create(to).map_err(|error| directory::unusable(to, &error))?;
    if format.is_some() {
        host::claim(to, client)?;
        copy(from, to, client).await.map_err(to_error)?;
    }
    let aside = from.with_extension(format!("moved-{client:016x}"));
    let replaced = fs::rename(from, aside).and_then(|()| symlink(to, from));
    source.close().await;
    replaced.map_err(unusable)
}

/// Where both have a live record of one name, that in `to` stays.
async fn copy(from: &Path, to: &Path, client: u64) -> sqlx::Result<()> {
    let mut target = Box::new(Database::open(to.to_owned(), client).await?);
    let (file, now) = (hex::encode(from.join(DATABASE).as_os_str().as_bytes()), clock::now());
    for script in [
        format!("ATTACH CAST(x'{file}' AS TEXT) AS former"),
        "INSERT INTO main.fencepost_counters SELECT * FROM former.fencepost_counters WHERE true \
         ON CONFLICT DO UPDATE SET highest = MAX(highest, excluded.highest)"
            .to_owned(),
        format!(
            "{DURABLY}INSERT INTO main.fencepost_records SELECT * FROM former.fencepost_records \
             WHERE expires > {now} ON CONFLICT DO UPDATE SET version = excluded.version, \
             expires = excluded.expires, body = excluded.body WHERE expires <= {now}"
        ),
        "DETACH former".to_owned(),
    ] {
        target.run(script).await?;
    }
    target.end().await;
    Ok(())
}

async fn numbers(source: &mut Sqlite, query: &str) -> Result<Vec<i64>> {
    match source.numbers(query).await {
        Err(error) if Fault::of(&error) == Fault::MissingTable => Ok(Vec::new()),
        outcome => outcome.map_err(to_error),
    }
}

/// Fails if there is more at `path` than an empty directory.
fn link(path: &Path, target: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), directory::create)?;
    let _ = fs::remove_dir(path);
    symlink(target, path)
}

fn is_apart(former: &Path, default: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    former.is_dir() && identity(former) != identity(default)
}
