//! Making the containers that our nodes live in. The server removes those that become empty.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use zookeeper_client::{self as zk, CreateMode};

use super::connection::{Connection, now};
use super::failure::Explain;
use super::layout::LOCKS;
use crate::base::clock::Moment;
use crate::base::error::Result;
use crate::base::sync::lock;

/// How often a write is sent because its directory, or its record, changed under it.
pub(super) const ATTEMPTS: usize = 8;
const REMEMBERED: usize = 2048;
const SERVERS_SWEEP: Duration = Duration::from_secs(60);
/// A directory that was used this lately is very likely still there. Those above it last a sweep
/// longer, since the server removes one level at a time.
const LATELY: Duration = Duration::from_secs(2);

/// The directories that a connection has used. Knowing them only saves requests.
#[derive(Default)]
pub(super) struct Directories(Mutex<Recent>);

#[derive(Default)]
struct Recent {
    last_used: HashMap<Arc<str>, Moment>,
    oldest_first: VecDeque<Arc<str>>,
}

/// Directories that have been sent ahead of a write. An empty one may be swept at any moment,
/// so the write follows in the same pipeline, and is repeated if it finds none.
#[derive(Default)]
pub(super) struct Parents<'a>(Vec<(String, BoxFuture<'a, Result<(), zk::Error>>)>);

impl Directories {
    /// Sends the directory and those above it: for a write's first attempt, only those that may
    /// well be missing.
    pub(super) fn prepare<'a>(
        &self,
        connection: &'a Connection,
        directory: &str,
        attempt: usize,
    ) -> Parents<'a> {
        if attempt > 0 {
            return Parents::all(connection, directory);
        }
        let above = ancestors(directory).map(|path| (path, SERVERS_SWEEP));
        for (path, lately) in above.chain([(directory, LATELY)]) {
            if !note_use(&mut lock(&self.0), connection, path, lately) {
                drop(make(connection, path.to_owned()));
            }
        }
        Parents::default()
    }
}

impl<'a> Parents<'a> {
    /// The directory and all above it.
    pub(super) fn all(connection: &'a Connection, directory: &str) -> Self {
        let paths = ancestors(directory).chain([directory]).map(str::to_owned);
        Self(paths.map(|path| (path.clone(), make(connection, path).boxed())).collect())
    }

    /// Fails if the directory is missing for a reason that will last.
    pub(super) async fn check(self) -> Result<()> {
        // Rights are checked first, so a refusal matters only if nothing below it exists.
        for (path, outcome) in self.0.into_iter().rev() {
            match outcome.await {
                Ok(()) | Err(zk::Error::NodeExists) => break,
                Err(zk::Error::NoNode) => {}
                outcome => return outcome.explain("create", &path),
            }
        }
        Ok(())
    }
}

/// From the top down, without the root.
fn ancestors(directory: &str) -> impl Iterator<Item = &str> {
    directory.match_indices('/').skip(1).filter_map(|(end, _)| directory.get(..end))
}

/// Answers whether the directory has been used within `lately`.
fn note_use(
    recent: &mut Recent,
    connection: &Connection,
    directory: &str,
    lately: Duration,
) -> bool {
    let now = now();
    if let Some(used) = recent.last_used.get_mut(directory) {
        return now.since(std::mem::replace(used, now)) < lately;
    }
    let directory: Arc<str> = directory.into();
    recent.last_used.insert(directory.clone(), now);
    recent.oldest_first.push_back(directory);
    if recent.oldest_first.len() > REMEMBERED
        && let Some(oldest) = recent.oldest_first.pop_front()
        && let Some(used) = recent.last_used.remove(&oldest)
    {
        // The server sweeps 10,000 containers a minute at most, which one-off names can outrun.
        // A path is left to it, as its node may be the application's.
        let ours = oldest.strip_prefix(LOCKS).is_some_and(|rest| rest.starts_with('/'));
        if ours && now.since(used) < SERVERS_SWEEP {
            drop(connection.zk.delete(&oldest, None));
        }
    }
    false
}

/// The server never sweeps a container that has had no child, so this one is born having had one.
fn make(connection: &Connection, path: String) -> impl Future<Output = Result<(), zk::Error>> {
    let (mut writer, child) = (connection.zk.new_multi_writer(), format!("{path}/new"));
    let reply = writer
        .add_create(&path, &[], &connection.mode(CreateMode::Container))
        .and_then(|()| writer.add_create(&child, &[], &connection.mode(CreateMode::Persistent)))
        .and_then(|()| writer.add_delete(&child, None))
        .map(|()| writer.commit());
    async move { Ok(reply?.await.map(drop)?) }
}
