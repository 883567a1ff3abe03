//! Callers of `batch`, and the fenced database that its work writes to.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::referee::Referee;
use super::{CLIENTS, LEASE};
use crate::base::sync::lock;
use crate::{Batch, Client, ErrorKind, Held, Result, Token};

const MAX_SIZE: usize = 2;
/// More than a batch takes, so that a client can keep its queue from ever emptying.
const CALLERS: usize = MAX_SIZE + 1;

/// A request is its index in the [`Books`]. Its result is that again, and the token of its commit.
type Sales = Batch<usize, (usize, Token)>;

#[derive(Default)]
struct Books {
    requests: Vec<Request>,
    /// For each client, the last request that its work was given.
    last_given: BTreeMap<usize, usize>,
    last_holder: Option<Held>,
    fence: Option<Token>,
    fault: Option<String>,
}

#[derive(Debug)]
struct Request {
    /// What the work does if this is the first of its batch.
    plan: Plan,
    /// When it times out, or was given up.
    wanted_until: Option<Instant>,
    is_given: bool,
    is_shared: bool,
    committed: Option<Token>,
}

#[derive(Clone, Copy, Debug)]
struct Plan {
    takes: Duration,
    fails_after_commit: bool,
}

/// Submits until the faults end, and then until every caller has had a result.
pub(super) async fn tasks(clients: &[Client], referee: &Referee, mut rng: Rng) {
    let (books, served) = (Arc::<Mutex<Books>>::default(), Cell::new(0));
    let open = |(index, client): (usize, &Client)| {
        let books = books.clone();
        client.mutex("batch").batch(move |held, ids| work(books, index, held, ids))
    };
    let sales: Vec<_> =
        clients.iter().enumerate().map(open).map(|it| it.max_size(MAX_SIZE)).collect();
    let callers = sales.iter().cycle().take(CLIENTS * CALLERS);
    let caller = |sales| Caller { sales, books: &books, referee, rng: rng.fork() }.run(&served);
    join_all(callers.map(caller)).await;
}

async fn work(
    books: Arc<Mutex<Books>>,
    client: usize,
    held: Held,
    ids: Vec<usize>,
) -> Result<Vec<(usize, Token)>, &'static str> {
    let plan = lock(&books).begin(client, &held, &ids);
    sleep(plan.takes).await;
    lock(&books).commit(held.token(), &ids)?;
    match plan.fails_after_commit {
        true => Err("the answer to the commit was lost"),
        false => Ok(ids.into_iter().map(|id| (id, held.token())).collect()),
    }
}

impl Books {
    fn begin(&mut self, client: usize, held: &Held, ids: &[usize]) -> Plan {
        let mut require = |kept: bool, fault: &str| {
            self.fault = self.fault.take().or((!kept).then(|| format!("batch {ids:?} {fault}")));
        };
        let earlier = self.last_holder.replace(held.clone());
        let is_alone = held.check().is_ok() && earlier.is_none_or(|it| it.check().is_err());
        require(is_alone, "has no grant of its own");
        require(ids.len() <= MAX_SIZE, "is too large");
        for &id in ids {
            let request = &mut self.requests[id];
            require(!request.is_given, "has a request for the second time");
            require(self.last_given.insert(client, id) < Some(id), "is out of order");
            let is_wanted = request.wanted_until.is_none_or(|until| Instant::now() <= until);
            require(is_wanted, "has a request that was given up");
            (request.is_given, request.is_shared) = (true, ids.len() > 1);
        }
        self.requests[ids[0]].plan
    }

    fn commit(&mut self, token: Token, ids: &[usize]) -> Result<(), &'static str> {
        if self.fence > Some(token) {
            return Err("the token is stale");
        }
        self.fence = Some(token);
        ids.iter().for_each(|&id| self.requests[id].committed = Some(token));
        Ok(())
    }
}

struct Caller<'a> {
    sales: &'a Sales,
    books: &'a Mutex<Books>,
    referee: &'a Referee,
    rng: Rng,
}

impl Caller<'_> {
    async fn run(mut self, served: &Cell<usize>) {
        while self.referee.is_stormy() {
            sleep(LEASE.mul_f64(self.rng.f64())).await;
            let takes = LEASE.mul_f64(self.rng.f64().powi(4));
            let plan = Plan { takes, fails_after_commit: self.rng.u8(..8) == 0 };
            let [limit, patience] =
                [(); 2].map(|()| (self.rng.u8(..4) == 0).then(|| LEASE.mul_f64(self.rng.f64())));
            self.submit(plan, limit, patience).await;
        }
        let plan = Plan { takes: LEASE / 4, fails_after_commit: false };
        while !self.submit(plan, None, None).await {}
        served.update(|served| served + 1);
        // This would starve the other clients if one kept the lock while it had requests.
        while served.get() < CLIENTS * CALLERS {
            self.submit(plan, None, None).await;
        }
    }

    /// It times out after `limit`, and is dropped after `patience`. Answers whether it has a result.
    async fn submit(
        &self,
        plan: Plan,
        limit: Option<Duration>,
        patience: Option<Duration>,
    ) -> bool {
        let wanted_until = limit.into_iter().chain(patience).min().map(|it| Instant::now() + it);
        let request =
            Request { plan, wanted_until, is_given: false, is_shared: false, committed: None };
        let id = lock(self.books).requests.len();
        lock(self.books).requests.push(request);
        let submit = self.sales.submit(id).timeout(limit.unwrap_or(Duration::MAX));
        let outcome = timeout(patience.unwrap_or(Duration::MAX), submit).await;

        let (Books { requests, fault, .. }, referee) = (&mut *lock(self.books), self.referee);
        referee.require(fault.is_none(), fault.as_deref().unwrap_or_default());
        let request = &mut requests[id];
        request.wanted_until = Some(Instant::now());
        referee.count_if(!request.is_given, "requests left out");
        let Ok(outcome) = outcome else { return false };
        referee.count_if(outcome.is_ok() && request.is_shared, "results of a shared batch");
        referee.count_if(outcome.is_err() && request.is_given, "requests in doubt");
        let is_true = match outcome.as_ref().map_err(|error| error.kind()) {
            Ok(&result) => request.committed.map(|token| (id, token)) == Some(result),
            Err(ErrorKind::BatchFailed) => request.is_given,
            Err(ErrorKind::OutcomeUnknown) => limit.is_some(),
            Err(ErrorKind::Lost) => true,
            Err(_) => !request.is_given,
        };
        referee.require(is_true, format_args!("{id} was told {outcome:?}, but is {request:?}"));
        outcome.is_ok()
    }
}
