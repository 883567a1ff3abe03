//! Removes expired records, a few at a time, as a side effect of writing others.

use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use zookeeper_client::{self as zk, MultiWriteError};

use super::connection::now;
use super::failure::Explain;
use super::records::{self, INDEX};
use super::session::Session;
use crate::base::clock::Moment;
use crate::base::error::Result;
use crate::base::sync::lock;

/// More records than a batch can write, so that removal outpaces writing.
const RECORDS_PER_STEP: usize = 128;
/// Directories of the index that one step looks into, at each level.
const DIRECTORIES_PER_STEP: usize = 16;
const REST: Duration = Duration::from_secs(1);

/// When the next step is due, if one has been taken.
#[derive(Default)]
pub(super) struct Sweeper(Mutex<Option<Moment>>);

impl Sweeper {
    pub(super) async fn step(&self, session: &Session) {
        {
            let mut due = lock(&self.0);
            if due.is_some_and(|due| now() < due) {
                return;
            }
            *due = Some(now() + REST);
        }
        match session.run(sweep(session)).await {
            Ok(true) => *lock(&self.0) = None,
            Ok(false) => {}
            Err(error) => tracing::debug!(%error, "expired records were not removed"),
        }
    }
}

/// Answers whether more may be waiting.
async fn sweep(session: &Session) -> Result<bool> {
    let second = session.clock.roughly(session).await? / 1000;
    let hours = due(session, &[INDEX.to_owned()], second / 3600).await?;
    let seconds = due(session, &hours, second).await?;
    let listings = children(session, &seconds).await?;
    let entries = seconds.iter().zip(&listings).flat_map(|(directory, entries)| {
        entries.iter().map(move |entry| remove(session, directory, entry))
    });
    let outcomes = join_all(entries.take(RECORDS_PER_STEP)).await;
    // These fail for directories that are not empty yet. The server would sweep the others, but
    // until then they would hide those behind them.
    let past_hour = |hour: &&String| number_of(hour) < Some(second / 3600);
    let emptied = seconds.iter().chain(hours.iter().filter(past_hour));
    join_all(emptied.map(|directory| session.zk.delete(directory, None))).await;

    let more = outcomes.len() == RECORDS_PER_STEP || seconds.len() == DIRECTORIES_PER_STEP;
    outcomes.into_iter().collect::<Result<(), _>>().explain("delete in", INDEX)?;
    Ok(more)
}

/// The earliest directories under `parents` whose number is `limit` or less.
async fn due(session: &Session, parents: &[String], limit: i64) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for (parent, children) in parents.iter().zip(children(session, parents).await?) {
        let numbers = children.iter().filter_map(|child| number_of(child));
        found.extend(numbers.filter(|number| *number <= limit).map(|number| (number, parent)));
    }
    found.sort_unstable();
    found.truncate(DIRECTORIES_PER_STEP);
    Ok(found.into_iter().map(|(number, parent)| format!("{parent}/{number}")).collect())
}

fn number_of(path: &str) -> Option<i64> {
    path.rsplit('/').next()?.parse().ok()
}

async fn children(session: &Session, directories: &[String]) -> Result<Vec<Vec<String>>> {
    let replies = join_all(directories.iter().map(|path| session.zk.list_children(path))).await;
    replies
        .into_iter()
        .map(|reply| Ok(reply.if_there("list", INDEX)?.unwrap_or_default()))
        .collect()
}

/// The entry is there only while its record is unchanged, so a newer record is safe.
async fn remove(session: &Session, directory: &str, entry: &str) -> Result<(), zk::Error> {
    let (mut writer, path) = (session.zk.new_multi_writer(), format!("{directory}/{entry}"));
    writer.add_delete(&path, None)?;
    if let Some(record) = records::indexed_by(entry) {
        writer.add_delete(&record, None)?;
    }
    match writer.commit().await {
        Ok(_) | Err(MultiWriteError::OperationFailed { index: 0, source: zk::Error::NoNode }) => {
            Ok(())
        }
        // Someone has deleted the record by hand.
        Err(MultiWriteError::OperationFailed { source: zk::Error::NoNode, .. }) => {
            session.zk.delete(&path, None).await
        }
        Err(error) => Err(error.into()),
    }
}
