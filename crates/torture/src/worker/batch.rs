//! Requests that share a grant, and what their callers are told.

use std::error::Error as _;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use fencepost::{Batch, Client, ErrorKind, Submit};
use futures_util::future::join_all;

use super::witness::{Witness, report};
use crate::history::{Event, Id, Mode, Work};
use crate::ledger::Ledger;

const ACCOUNT: &str = "account/batch";
const MAX_SIZE: usize = 3;
/// This failure would tempt a library to retry.
const SABOTAGE: &str = "the batch failed after its commit, on purpose";

/// A worker's batch. A request's result is its id again, and the token that it was committed under.
pub(super) struct Credits(Batch<Request, (Id, u64)>);

struct Request {
    id: Id,
    sabotages: bool,
}

impl Credits {
    /// Its grants count as `task`'s.
    pub(super) fn open(
        client: &Client,
        (ledger, fence): (Ledger, bool),
        (witness, task): (Witness, usize),
    ) -> Self {
        let credits = client.mutex(ACCOUNT).batch(async move |held, requests: Vec<Request>| {
            // The ticket may be older than any of its requests.
            let (lock, asked) = ((Work::Batch, ACCOUNT, Mode::Exclusive), Duration::ZERO);
            let _watch = witness.watch(task, lock, asked, &held);
            let ids: Vec<_> = requests.iter().map(|request| request.id).collect();
            ledger.credit(ACCOUNT, &ids, &held, fence, Duration::ZERO).await?;
            ensure!(!requests.iter().any(|request| request.sabotages), SABOTAGE);
            Ok(ids.into_iter().map(|id| (id, held.token().into())).collect())
        });
        Self(credits.max_size(MAX_SIZE))
    }

    pub(super) async fn submit_some(&self, witness: &Witness, rng: &mut Rng) -> Vec<Result<()>> {
        let submissions = (0..rng.usize(1..=MAX_SIZE + 2)).map(|_| {
            let (id, sabotages) = (witness.next_id(), rng.u8(..32) == 0);
            let submit = self.0.submit(Request { id, sabotages });
            match rng.u8(..5) {
                0 => hear(id, submit.timeout(Duration::from_millis(rng.u64(..30)))),
                _ => hear(id, submit),
            }
        });
        join_all(submissions).await
    }
}

async fn hear(id: Id, submit: Submit<Request, (Id, u64)>) -> Result<()> {
    match submit.await {
        Ok((answered, token)) => {
            ensure!(answered == id, "{id} got the result of {answered}");
            report(&Event::Served { id, token });
        }
        Err(error) if error.is_transient() || error.is_fenced() => report(&Event::LeftOut { id }),
        Err(error) => {
            let is_sabotage = error.source().is_some_and(|cause| cause.to_string() == SABOTAGE);
            ensure!(error.kind() == ErrorKind::BatchFailed && is_sabotage, error);
        }
    }
    Ok(())
}
