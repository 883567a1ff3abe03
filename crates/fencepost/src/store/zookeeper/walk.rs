//! Finding the locks that are named by a path. They have no index, so the tree is walked.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use zookeeper_client::{self as zk, MultiReadResult};

use super::connection::{Connection, now};
use super::dial::Dialer;
use super::failure::Explain;
use super::layout::{self, Contender, RESERVED};
use super::session::Session;
use crate::base::error::Result;
use crate::base::name::Name;

/// Directories that are read at once. Renewals share the connection.
pub(super) const WIDTH: usize = 128;
/// A level with more directories than this is read in bulk, so many in each request.
const BULK: usize = 500;
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// The paths that start with `prefix`, and that may have a node of ours.
pub(super) async fn paths_in_use(session: &Session, prefix: &str) -> Result<Vec<Name>> {
    let top = prefix.rsplit_once('/').map_or("", |(top, _)| top);
    let mut level = Vec::from_iter(layout::flaw_in(top).is_none().then(|| top.to_owned()));
    let (mut found, mut read, mut told) = (Vec::new(), 0_usize, now());
    while !level.is_empty() {
        let bulk = if level.len() > BULK { bulk_reader(session).await } else { None };
        let (size, width) = if bulk.is_some() { (BULK, 4) } else { (1, WIDTH) };
        let chunks = stream::iter(std::mem::take(&mut level)).chunks(size);
        let list = |paths| list_all(session, bulk.as_ref(), paths);
        let mut replies = chunks.map(list).buffer_unordered(width);
        while let Some(listings) = replies.next().await {
            for (path, children) in listings? {
                read += 1;
                // Other applications' trees may be closed to us.
                if let Err(zk::Error::NoAuth) = children {
                    continue;
                }
                let mut in_use = false;
                for child in children.if_there("list", &path)?.unwrap_or_default() {
                    match Contender::parse(&child) {
                        Ok(None) => level.push(format!("{path}/{child}")),
                        Ok(Some(contender)) => in_use |= contender.id.is_some(),
                        Err(_) => in_use = true,
                    }
                }
                if in_use && path.starts_with(prefix) {
                    found.push(Name::stored(&path));
                }
            }
            if now().since(told) > PROGRESS_EVERY {
                told = now();
                tracing::warn!(
                    read,
                    "still searching ZooKeeper's nodes: a name or chroot is faster"
                );
            }
        }
        level.retain(|path| path.starts_with(prefix) && !RESERVED.contains(&path.as_str()));
    }
    found.retain(|name| layout::check(name).is_ok());
    Ok(found)
}

/// A connection of its own, since a server before 3.6 hangs up at a bulk read.
async fn bulk_reader(session: &Session) -> Option<Connection> {
    let dialer = Dialer::new(&session.settings, session.terms.timeout).await.ok()?;
    let connection = dialer.open().await.ok()?;
    connection.close_on_drop();
    drop(connection.zk.sync("/"));
    let takes_it = list_all(session, Some(&connection), vec!["/".to_owned()]).await.is_ok();
    takes_it.then_some(connection)
}

type Children = Result<Vec<String>, zk::Error>;

/// The root's path is empty.
async fn list_all(
    session: &Session,
    bulk: Option<&Connection>,
    paths: Vec<String>,
) -> Result<Vec<(String, Children)>> {
    let mut listings = Vec::new();
    if let Some(connection) = bulk {
        let mut reader = connection.zk.new_multi_reader();
        paths.iter().try_for_each(|path| reader.add_get_children(path)).explain("list", "nodes")?;
        let replies = connection.run(async { reader.commit().await.explain("list", "nodes") });
        listings.extend(replies.await?.into_iter().map(|reply| match reply {
            MultiReadResult::Children { children } => Ok(children),
            MultiReadResult::Error { err } => Err(err),
            _ => Err(zk::Error::MarshallingError),
        }));
    } else {
        for path in &paths {
            listings.push(session.zk.list_children(if path.is_empty() { "/" } else { path }).await);
        }
    }
    Ok(paths.into_iter().zip(listings).collect())
}
