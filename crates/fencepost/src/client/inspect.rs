//! Looks at locks.

use crate::base::error::Result;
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

    fn status_of(&self, name: &Name, Queue { holders, mut waiters }: Queue) -> Status {
        waiters.iter_mut().for_each(|waiter| waiter.held_for = None);
        Status { name: self.namespace().strip(name).to_owned(), holders, waiters }
    }
}
