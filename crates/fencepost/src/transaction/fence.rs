//! The check that makes a database refuse a stale holder.

use super::drivers::sqlx_09::SqlTransaction;
use super::schema::FENCES;
use super::session::Session;
use super::upsert::{Purpose, Upsert};
use super::{abandon, lock};
use crate::base::error::{Error, ErrorKind, Result};
use crate::lock::guard::Held;

impl Held {
    /// Makes the database refuse this transaction if a later holder of the lock has been there.
    /// **Call it first in the transaction**, and commit before you release the lock.
    ///
    /// The database keeps the highest token of each name, and its row stays locked until the
    /// transaction ends. Fenced transactions therefore run one at a time and in the order of
    /// their tokens, however long a holder is paused. The lock can be on any store. See
    /// [`transaction`](crate::transaction) for an example.
    ///
    /// # Errors
    ///
    /// - [`Lost`](ErrorKind::Lost) if the guard knows itself lost, or a later holder has fenced,
    ///   which ends the guard.
    /// - [`Invalid`](ErrorKind::Invalid) for a shared guard, whose token orders nothing.
    /// - [`Incompatible`](ErrorKind::Incompatible) if the name was last fenced with a token from
    ///   another kind of store. The message says how to move over.
    /// - [`RetryTransaction`](ErrorKind::RetryTransaction) and [`Busy`](ErrorKind::Busy) as for
    ///   [`transaction::lock`](crate::transaction::lock).
    ///
    /// After any error, roll back. After `Lost`, `Incompatible` and `RetryTransaction` you have no
    /// choice: nothing that the transaction wrote or goes on to write can commit, whatever
    /// savepoints it has. On PostgreSQL and SQLite its commit fails, and on MySQL its writes do.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing is known of the check: fence again or roll back.
    pub async fn fence(&self, tx: &mut impl SqlTransaction) -> Result<()> {
        if !self.is_exclusive() {
            return Err(Error::invalid(format!(
                "lock {} is held together with others, and only an exclusive guard can fence",
                self.full_name()
            )));
        }
        let session = tx.session();
        let Err(error) = self.offer_token(session).await else { return Ok(()) };
        // A view that was lost already may belong to a guard that lives on as a reader.
        let is_news = error.kind() == ErrorKind::Lost && self.check().is_ok();
        // The guard ends last, since `run` then drops this future at its next wait.
        let _ending = is_news.then(|| EndOnDrop(self));
        let may_retry = error.kind() == ErrorKind::RetryTransaction;
        let is_refusal =
            may_retry || matches!(error.kind(), ErrorKind::Lost | ErrorKind::Incompatible);
        if is_refusal && let Err(failure) = abandon::unfenced(session, may_retry).await {
            return Err(error.noting(format_args!("and roll back: {}", failure.message)));
        }
        Err(error)
    }

    async fn offer_token(&self, session: &mut dyn Session) -> Result<()> {
        self.check()?;
        let (name, token, issuer) = (self.full_name(), self.token(), self.issuer());
        let dialect = session.dialect();
        let admitted = format!("{FENCES}.issuer = '{issuer}' AND {FENCES}.token <= {token}");
        // No row lock of the caller's can have this prefix.
        let counter = Box::new(lock::row(dialect, &format!("fencepost:fence:{}", name.as_str())));
        let upsert = Upsert {
            purpose: Purpose::Fence { counter },
            table: FENCES,
            name: dialect.bytes(name.as_str()),
            constant: vec![("issuer", format!("'{issuer}'"))],
            changing: vec![("token", token.to_string())],
            only_if: admitted.clone(),
            proof: admitted,
        };
        let subject = format!("the fence of lock {name}");
        if upsert.apply(session, None).await.map_err(|failure| failure.about(&subject))? {
            return Ok(());
        }
        let row = upsert.obstacle(session, "token, issuer", &subject).await?;
        let (highest, other) = row.split_once(' ').unwrap_or_default();
        if other == issuer {
            let cause = format!("its token is {token}, and the database has seen {highest}");
            return Err(Error::lost(name, cause));
        }
        let other = other.escape_debug();
        let message = format!(
            "{subject} has a token from {other}, which cannot be compared with one from {issuer}. \
             To move the locks to {issuer}, stop their users on {other} and run: \
             UPDATE {FENCES} SET issuer = '{issuer}', token = 0 WHERE issuer = '{other}'"
        );
        Err(Error::new(ErrorKind::Incompatible, message))
    }
}

struct EndOnDrop<'a>(&'a Held);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.fence_refused();
    }
}
