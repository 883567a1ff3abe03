//! A `SqlDriver` that does no I/O: it stops at each statement, and Python runs it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;

use fencepost::transaction::{self, DriverTransaction, SqlDriver, SqlError};
use fencepost::{Error, SqlDialect, Stamp};
use futures_util::future::BoxFuture;
use pyo3::prelude::*;

use crate::convert::{self, Json};
use crate::guard::View;
use crate::once::Once;

/// What Python wants done in the transaction.
#[derive(Clone)]
pub(crate) enum Operation {
    Fence(View, Option<Duration>),
    FenceStamp(Stamp, Option<Duration>),
    Lock(String, Option<Duration>),
    Run(Once),
    Record(Once),
    Forget(Once),
    CreateTables,
}

#[derive(IntoPyObject)]
pub(crate) enum Value {
    /// `None` if the work failed.
    Outcome(Option<(Option<String>, bool)>),
    Record(Option<(&'static str, Option<String>)>),
    Flag(bool),
}

/// Where the library has stopped.
pub(crate) enum Step {
    Statement(String),
    /// Python is to run the work of a `once`, which may start operations of its own.
    Work,
    Done {
        outcome: fencepost::Result<Value>,
        must_roll_back: bool,
    },
}

/// What lets it go on.
pub(crate) enum Reply {
    Rows(Result<Vec<String>, SqlError>),
    Nested(Operation),
    /// `None` if the work failed.
    Worked(Option<Json>),
}

/// The library's side and Python's take turns at it.
#[derive(Clone, Default)]
pub(crate) struct Link(Arc<Mutex<Turn>>);

#[derive(Default)]
pub(crate) struct Turn {
    pub step: Option<Step>,
    pub reply: Option<Reply>,
}

impl Link {
    pub(crate) fn turn(&self) -> MutexGuard<'_, Turn> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It needs no waker, since whoever replies also polls.
    async fn ask(&self, step: Step) -> Reply {
        self.turn().step = Some(step);
        std::future::poll_fn(|_| self.turn().reply.take().map_or(Poll::Pending, Poll::Ready)).await
    }
}

const DIALECTS: [SqlDialect; 3] = [SqlDialect::Postgres, SqlDialect::MySql, SqlDialect::Sqlite];

struct Relay<const INDEX: usize>;

impl<const INDEX: usize> SqlDriver for Relay<INDEX> {
    type Transaction<'c> = Link;
    const DIALECT: SqlDialect = DIALECTS[INDEX];

    async fn run(link: &mut Self::Transaction<'_>, sql: &str) -> Result<Vec<String>, SqlError> {
        match link.ask(Step::Statement(sql.to_owned())).await {
            Reply::Rows(rows) => rows,
            _ => Err(SqlError::connection("another call is using this connection")),
        }
    }
}

/// Does one operation, and ends with its [`Step::Done`].
pub(crate) fn start(dialect: SqlDialect, link: Link, first: Operation) -> BoxFuture<'static, Step> {
    async fn on<const INDEX: usize>(link: Link, first: Operation) -> Step {
        match DriverTransaction::<Relay<INDEX>>::new(link).await {
            Ok(mut tx) => serve(&mut tx, first).await,
            Err(error) => Step::Done { outcome: Err(error), must_roll_back: false },
        }
    }
    match dialect {
        SqlDialect::Postgres => Box::pin(on::<0>(link, first)),
        SqlDialect::MySql => Box::pin(on::<1>(link, first)),
        _ => Box::pin(on::<2>(link, first)),
    }
}

fn serve<'t, const INDEX: usize>(
    tx: &'t mut DriverTransaction<'_, Relay<INDEX>>,
    operation: Operation,
) -> BoxFuture<'t, Step> {
    Box::pin(async move {
        let outcome = perform(tx, operation).await;
        Step::Done { outcome, must_roll_back: tx.must_roll_back() }
    })
}

async fn perform<const INDEX: usize>(
    tx: &mut DriverTransaction<'_, Relay<INDEX>>,
    operation: Operation,
) -> fencepost::Result<Value> {
    let done = |()| Value::Flag(true);
    let limited = |fence, idle| match idle {
        Some(idle) => transaction::Fence::idle_timeout(fence, idle),
        None => fence,
    };
    match operation {
        Operation::Fence(View::One(held), idle) => limited(held.fence(tx), idle).await.map(done),
        Operation::Fence(View::Many(all), idle) => limited(all.fence(tx), idle).await.map(done),
        Operation::FenceStamp(stamp, idle) => limited(stamp.fence(tx), idle).await.map(done),
        Operation::Lock(name, None) => transaction::lock(tx, name).await.map(done),
        Operation::Lock(name, Some(wait)) => {
            transaction::lock(tx, name).timeout(wait).await.map(done)
        }
        Operation::Run(once) => match keyed(tx, &once).run(async |tx| work(tx).await).await {
            Ok(outcome) => {
                let is_replayed = outcome.is_replayed();
                Ok(Value::Outcome(Some((outcome.into_inner().into_text(), is_replayed))))
            }
            Err(Stopped::ByWork) => Ok(Value::Outcome(None)),
            Err(Stopped::ByLibrary(error)) => Err(error),
        },
        Operation::Record(once) => {
            keyed(tx, &once).record().await?.map(convert::record).transpose().map(Value::Record)
        }
        Operation::Forget(once) => keyed(tx, &once).forget().await.map(Value::Flag),
        Operation::CreateTables => tx.create_tables().await.map(done),
    }
}

fn keyed<'t, 'c, const INDEX: usize>(
    tx: &'t mut DriverTransaction<'c, Relay<INDEX>>,
    settings: &Once,
) -> transaction::Once<'t, 'c, Relay<INDEX>> {
    let mut once = transaction::once(tx, &settings.scope, &settings.key);
    if let Some(request) = &settings.fingerprint {
        once = once.fingerprint(request);
    }
    if let Some(keep) = settings.keep {
        once = once.keep(keep.0);
    }
    if let Some(timeout) = settings.timeout {
        once = once.timeout(timeout.0);
    }
    once
}

enum Stopped {
    ByWork,
    ByLibrary(Error),
}

impl From<Error> for Stopped {
    fn from(error: Error) -> Self {
        Self::ByLibrary(error)
    }
}

/// Serves the work's own operations on the same `tx`, which knows what savepoints are open.
async fn work<const INDEX: usize>(
    tx: &mut DriverTransaction<'_, Relay<INDEX>>,
) -> Result<Json, Stopped> {
    let mut step = Step::Work;
    loop {
        match tx.ask(step).await {
            Reply::Nested(operation) => step = serve(tx, operation).await,
            Reply::Worked(Some(result)) => return Ok(result),
            Reply::Worked(None) | Reply::Rows(_) => return Err(Stopped::ByWork),
        }
    }
}
