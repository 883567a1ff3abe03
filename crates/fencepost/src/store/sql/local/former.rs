//! Makes one directory of the default and the one that `XDG_STATE_HOME` or `HOME` point to.
//!
//! Version 0.1 used the latter. One of the two becomes a link to the other, so that its records
//! are kept, and whoever still goes there meets everyone else.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use super::clients::Clients;
use super::connection::{BUSY_PAUSE, Connection};
use super::database::{DURABLY, Database};
use super::files::DATABASE;
use super::filesystem::Filesystem;
use super::{clock, directory, host};
use crate::error::{Error, Result};
use crate::store::sql::failure::{Fault, to_error};
use crate::store::sql::link::Link;
use crate::store::sql::tables::FORMAT;

pub(super) async fn unite(default: &Path, client: u64) -> Result<()> {
    let Some(state) = dirs::state_dir().or_else(dirs::data_local_dir) else { return Ok(()) };
    let former = state.join("fencepost");
    // Under sudo, the environment may point to another user's directory.
    let is_ours =
        nearest(&former).is_some_and(|it| it.uid() == rustix::process::geteuid().as_raw());
    if former == default || !former.is_absolute() || !is_ours {
        return Ok(());
    }
    if !former.exists() {
        directory::create(default).map_err(|error| directory::unusable(default, &error))?;
        // Where no link can be made, no directory can be either.
        let _ = link(&former, default);
    }
    let Some(former) = former.canonicalize().ok().filter(|real| is_apart(real, default)) else {
        return Ok(());
    };
    carry_over(&former, default, client).await.map_err(|error| {
        error.noting(format!(
            "the locks and records in {former:?} are to move to {default:?}; to use either as it \
             is, write local:/DIRECTORY"
        ))
    })
}

async fn carry_over(former: &Path, default: &Path, client: u64) -> Result<()> {
    let unusable = |error| directory::unusable(former, &error);
    let turn = File::open(former).map_err(unusable)?;
    while matches!(turn.try_lock(), Err(TryLockError::WouldBlock)) {
        tokio::time::sleep(BUSY_PAUSE).await;
    }
    // A volume, say, was chosen because it outlasts the home or is faster.
    let is_on_other_disk = Filesystem::of(former) != Filesystem::Memory
        && nearest(former).map(|it| it.dev()) != nearest(default).map(|it| it.dev());
    if !is_apart(former, default) || (is_on_other_disk && link(default, former).is_ok()) {
        return Ok(());
    }
    host::claim(former, client)?;
    let mut source = Connection::open(former).await.map_err(|error| to_error(&error))?;
    // Nobody can join there from now on, and whoever waits to will find the files replaced.
    source.run("BEGIN IMMEDIATE").await.map_err(|error| to_error(&error))?;
    let format = numbers(&mut source, "SELECT MAX(version) FROM fencepost_format").await?.pop();
    if let Some(found) = format.filter(|found| *found > FORMAT.into()) {
        let found = found.try_into().unwrap_or(u32::MAX);
        return Err(Error::newer_format("the database's fencepost schema", found, FORMAT));
    }
    let query =
        format!("SELECT DISTINCT client FROM fencepost_tickets WHERE expires > {}", clock::wall());
    let (owners, clients) = (numbers(&mut source, &query).await?, Clients::new(former));
    if owners.iter().any(|owner| !clients.is_dead(owner.cast_unsigned())) {
        source.close().await;
        return link(default, former).map_err(|_| {
            Error::unreachable("locks are still held in the former default directory")
        });
    }
    directory::create(default).map_err(|error| directory::unusable(default, &error))?;
    if format.is_some() {
        host::claim(default, client)?;
        copy(former, default, client).await.map_err(|error| to_error(&error))?;
    }
    let aside = former.with_extension(format!("moved-{client:016x}"));
    let replaced = fs::rename(former, aside).and_then(|()| symlink(default, former));
    source.close().await;
    replaced.map_err(unusable)
}

/// Where both have a live record of one name, the default directory's stays.
async fn copy(former: &Path, default: &Path, client: u64) -> sqlx::Result<()> {
    let mut target = Box::new(Database::open(default.to_owned(), client).await?);
    let (file, now) = (hex::encode(former.join(DATABASE).as_os_str().as_bytes()), clock::now());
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

async fn numbers(source: &mut Connection, query: &str) -> Result<Vec<i64>> {
    match source.numbers(query).await {
        Err(error) if Fault::of(&error) == Fault::MissingTable => Ok(Vec::new()),
        outcome => outcome.map_err(|error| to_error(&error)),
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

/// Of the path, or else of the closest directory above it that exists.
fn nearest(path: &Path) -> Option<fs::Metadata> {
    path.ancestors().find_map(|path| path.metadata().ok())
}
