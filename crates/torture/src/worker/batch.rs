//! Requests that share a grant, and what their callers are told.

use std::error::Error as _;

use anyhow::{Result, ensure};
use fencepost::{Batch, Client, ErrorKind, Submit};
use futures_util::future::join_all;

use super::witness::{Witness, report};
use super::work::Hand;
use crate::history::{Event, Id, Mode, Time, Work};
use crate::ledger::Ledger;

const ACCOUNT: &str = "account/batch";
const MAX_SIZE: usize = 3;
/// This failure would tempt a library to retry.
const SABOTAGE: &str = "the batch failed after its commit, on purpose";

/// A request's result is its id again, and the token that it was committed under.
pub(super) type Credits = Batch<Request, (Id, u64)>;

pub(super) struct Request {
    id: Id,
    sabotages: bool,
}

/// The batch of a worker, whose grants count as `task`'s.
pub(super) fn open(
    client: &Client,
    (ledger, fence): (Ledger, bool),
    (witness, task): (Witness, usize),
) -> Credits {
    let credits = client.mutex(ACCOUNT).batch(async move |held, requests: Vec<Request>| {
        // The ticket may be older than any of its requests.
        let _watch =
            witness.watch(task, (Work::Batch, ACCOUNT, Mode::Exclusive), Time::ZERO, &held);
        let ids: Vec<_> = requests.iter().map(|request| request.id).collect();
        ledger.credit(ACCOUNT, &ids, &held, fence, Default::default()).await?;
        ensure!(!requests.iter().any(|request| request.sabotages), SABOTAGE);
        Ok(ids.into_iter().map(|id| (id, held.token().into())).collect())
    });
    credits.max_size(MAX_SIZE)
}

impl Hand<'_> {
    pub(super) async fn submit_some(&mut self) -> Result<()> {
        let submissions = (0..self.rng.usize(1..=MAX_SIZE + 2)).map(|_| {
            let (id, sabotages) = (self.witness.next_id(), self.rng.u8(..32) == 0);
            let submit = self.credits.submit(Request { id, sabotages });
            match self.rng.u8(..5) {
                0 => hear(id, submit.timeout(self.up_to_millis(30))),
                _ => hear(id, submit),
            }
        });
        join_all(submissions).await.into_iter().for_each(|outcome| self.judge(outcome));
        Ok(())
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
