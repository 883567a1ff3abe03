//! What an operator does: look at locks, and check the store.

use std::time::Duration;

use tokio::time::Instant;

use crate::base::diagnosis::{Diagnosis, Finding, Severity};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::status::Status;
use crate::client::Client;
use crate::store::{Extent, Queue};

impl Client {
    /// Who holds a name and who waits for it, other libraries' clients included.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, so it can be dropped at any point.
    pub async fn status(&self, name: impl AsRef<str>) -> Result<Status> {
        let name = self.namespace().listed_name(name.as_ref())?;
        let queue = self.driver().inspect(&name, Extent::Everyone).await;
        Ok(self
            .status_of(&name, queue.map_err(|error| error.about(self.namespace().strip(&name)))?))
    }

    /// The status of every name that starts with `prefix` and that a fencepost client holds or
    /// waits for, sorted by name. It is not a snapshot: locks come and go while it is read.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, so it can be dropped at any point.
    pub async fn list(&self, prefix: impl AsRef<str>) -> Result<Vec<Status>> {
        let mut statuses = Vec::new();
        for prefix in self.namespace().prefixes(prefix.as_ref()) {
            let queues = self.driver().list(prefix).await?;
            statuses.extend(queues.into_iter().map(|(name, queue)| self.status_of(&name, queue)));
        }
        statuses.sort_by(|a, b| a.name.cmp(&b.name));
        statuses.dedup_by(|a, b| a.name == b.name);
        Ok(statuses)
    }

    /// Takes and releases a real lock, and checks the store's settings against the promises.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing held.
    pub async fn diagnose(&self) -> Result<Diagnosis> {
        let (server, mut findings) = self.driver().diagnose().await?;
        let round_trip = match self.time_a_lock().await {
            Ok(time) => Some(time),
            Err(error) => {
                findings.push(cannot_lock(&error));
                None
            }
        };
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        Ok(Diagnosis { server, round_trip, findings })
    }

    /// The best of three, as the first may pay for loading scripts or opening a connection.
    async fn time_a_lock(&self) -> Result<Duration> {
        // One fixed name, since some layouts keep a counter for each. Other checks may share it.
        let probe = self.rwlock("fencepost-doctor");
        let mut best = Duration::MAX;
        for _ in 0..3 {
            let started = Instant::now();
            let guard = probe.read().timeout(Duration::ZERO).await?;
            best = best.min(started.elapsed());
            guard.release().await?;
        }
        Ok(best)
    }

    fn status_of(&self, name: &Name, Queue { holders, mut waiters }: Queue) -> Status {
        waiters.iter_mut().for_each(|waiter| waiter.held_for = None);
        Status { name: self.namespace().strip(name).to_owned(), holders, waiters }
    }
}

fn cannot_lock(error: &Error) -> Finding {
    let (code, remedy) = match error.kind() {
        ErrorKind::Refused => ("rights", "grant this user the right that the message names"),
        _ => ("lock", "mend the other findings, or see the server's log"),
    };
    Finding::new(code, Severity::Error, format!("a test lock failed: {error}"), remedy)
}
