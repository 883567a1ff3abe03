//! The leader's clock, which shows only in the times that it stamps on nodes.

use std::sync::Mutex;
use std::time::Duration;

use zookeeper_client::{self as zk, CreateMode, MultiWriteResult};

use super::connection::{Connection, now};
use super::failure::Explain;
use super::layout::HOME;
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;

/// Short enough that drift stays within milliseconds.
const TRUSTED_FOR: Duration = Duration::from_secs(60);

/// The latest stamp, in milliseconds since 1970, and when it arrived.
#[derive(Default)]
pub(super) struct ServerClock(Mutex<Option<(i64, Moment)>>);

impl ServerClock {
    /// Takes the stamp of a write that has just been acknowledged.
    pub(super) fn saw(&self, stamp: i64) {
        *lock(&self.0) = Some((stamp, now()));
    }

    /// The time, a little late at most. It costs a write only if there has been none for a while.
    pub(super) async fn roughly(&self, connection: &Connection) -> Result<i64> {
        let latest = *lock(&self.0);
        match latest.map(|(stamp, seen)| (stamp, now().since(seen))) {
            Some((stamp, age)) if age < TRUSTED_FOR => Ok(stamp.saturating_add(millis(age))),
            _ => self.exactly(connection).await,
        }
    }

    /// The time at which a write, sent when this is first polled, was taken. It leaves nothing.
    pub(super) async fn exactly(&self, connection: &Connection) -> Result<i64> {
        let clock = format!("{HOME}/clock");
        let mut outcome = stamp(connection, &clock).await;
        // A home that stayed would have this client's ACL, though it may only be looking.
        if let Err(zk::Error::NoNode) = outcome {
            outcome = stamp(connection, HOME).await;
        }
        if let Err(zk::Error::NodeExists) = outcome {
            outcome = stamp(connection, &clock).await;
        }
        let time = outcome.if_there("write under", HOME)?.flatten();
        let time =
            time.ok_or_else(|| Error::unreachable("the server's clock could not be read"))?;
        self.saw(time);
        Ok(time)
    }
}

pub(super) fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

/// Of a transaction's steps, only `setData` gives a stat on every version of the server.
async fn stamp(connection: &Connection, node: &str) -> Result<Option<i64>, zk::Error> {
    let mut writer = connection.zk.new_multi_writer();
    writer.add_create(node, &[], &connection.mode(CreateMode::Persistent))?;
    writer.add_set_data(node, &[], None)?;
    writer.add_delete(node, None)?;
    Ok(writer.commit().await?.into_iter().find_map(|result| match result {
        MultiWriteResult::SetData { stat } => Some(stat.mtime),
        _ => None,
    }))
}
