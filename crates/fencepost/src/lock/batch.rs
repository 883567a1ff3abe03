//! Many requests under one grant, so that they share a hand-off and a commit.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::acquisition::Acquisition;
use super::guard::{Guard, Held, on_a_thread, until_lost};
use super::mutex::Mutex;
use crate::base::error::{Error, ErrorKind, Result, Source};
use crate::base::lazy::Lazy;
use crate::base::sync::lock;
use crate::base::wait::Wait;

const DEFAULT_SIZE: usize = 256;
const DEFAULT_QUEUE: usize = 10_000;
const STOPPED: &str = "the work panicked, or its runtime shut down";

/// Gathers requests of type `R` while a lock is awaited, and serves them together under one grant.
/// From [`Mutex::batch`]. Clones share the queue and its limits.
pub struct Batch<R, T>(Arc<Shared<R, T>>);

/// Waits for one request's result, from [`Batch::submit`]. Nothing is queued until it is polled.
///
/// # Cancel safety
///
/// If it is dropped before its batch is taken, the request is left out. Afterwards the batch goes
/// on without it, and the request may apply.
#[must_use = "nothing is submitted until this is awaited"]
pub struct Submit<R, T>(Lazy<Submission<R, T>, Result<T>>);

struct Submission<R, T> {
    shared: Arc<Shared<R, T>>,
    request: R,
    timeout: Option<Duration>,
}

/// The outer error is the lock's, and the inner one the work's.
type Served<T> = BoxFuture<'static, Result<Result<Vec<T>, Source>>>;

type Answer<T> = oneshot::Receiver<Result<T>>;

struct Shared<R, T> {
    acquisition: Acquisition,
    serve: Box<dyn Fn(Guard, Vec<R>) -> Served<T> + Send + Sync>,
    queue: std::sync::Mutex<Queue<R, T>>,
    emptied: Notify,
}

struct Queue<R, T> {
    /// By the order of arrival.
    requests: BTreeMap<u64, Waiting<R, T>>,
    arrivals: u64,
    /// Whether a task serves it. One does for as long as it has a request that is still wanted.
    is_served: bool,
    max_size: usize,
    max_queue: usize,
}

struct Waiting<R, T> {
    request: R,
    caller: oneshot::Sender<Result<T>>,
    runtime: Handle,
    deadline: Option<Instant>,
}

impl<R, T> Waiting<R, T> {
    /// One that is overdue stays in the queue, so that its caller can tell that it was left out.
    fn is_wanted(&self) -> bool {
        self.deadline.is_none_or(|deadline| Instant::now() < deadline)
    }
}

impl Mutex {
    /// Serves many requests under one grant. On a hot name that is many times faster than a lock
    /// for each, since they share the hand-off and the commit.
    ///
    /// Requests gather while the lock is awaited, never on a timer, so a lone one is no slower.
    /// `work` gets them in their order of arrival, and must give one result for each, in that
    /// order. Clients take turns by the batch.
    ///
    /// `work` is cloned for each batch, and runs as under [`Acquire::run`](crate::Acquire::run), in
    /// a task on a caller's runtime, which must go on running until it ends. A caller that gives
    /// up does not cancel it, so give it a timeout of its own if it could hang. Callers do not wait
    /// for the release, so [`close`](crate::Client::close) the client before the process exits.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> fencepost::Result<()> {
    /// let client = fencepost::Client::connect("memory:").await?;
    /// let sales = client.mutex("stock/42").batch(async move |held, buyers: Vec<&str>| {
    ///     // Begin one transaction, fence it, sell to each buyer in turn, and commit.
    ///     held.check()?;
    ///     Ok::<_, fencepost::Error>(buyers.iter().map(|buyer| format!("sold to {buyer}")).collect())
    /// });
    /// assert_eq!(sales.submit("ada").await?, "sold to ada");
    /// # Ok(()) }
    /// ```
    pub fn batch<F, Fut, R, T, E>(&self, work: F) -> Batch<R, T>
    where
        F: FnOnce(Held, Vec<R>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Vec<T>, E>> + Send,
        R: Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.batch_by(move |guard, requests| {
            let work = work.clone();
            Box::pin(async move {
                let working = async { work(guard.held(), requests).await.map_err(Into::into) };
                until_lost(|| guard.check(), guard.lost(), working).await
            })
        })
    }

    /// Like [`batch`](Self::batch), for work that blocks. It runs as under
    /// [`Acquire::run_blocking`](crate::Acquire::run_blocking).
    pub fn batch_blocking<F, R, T, E>(&self, work: F) -> Batch<R, T>
    where
        F: Fn(Held, Vec<R>) -> Result<Vec<T>, E> + Send + Sync + 'static,
        R: Send + 'static,
        T: Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let work = Arc::new(work);
        self.batch_by(move |guard, requests| {
            let work = work.clone();
            let working =
                move || guard.check().map(|()| work(guard.held(), requests).map_err(Into::into));
            Box::pin(async move { on_a_thread(working).await? })
        })
    }

    fn batch_by<R, T>(
        &self,
        serve: impl Fn(Guard, Vec<R>) -> Served<T> + Send + Sync + 'static,
    ) -> Batch<R, T> {
        let queue = Queue {
            requests: BTreeMap::new(),
            arrivals: 0,
            is_served: false,
            max_size: DEFAULT_SIZE,
            max_queue: DEFAULT_QUEUE,
        };
        let (acquisition, serve) = (self.0.clone(), Box::new(serve));
        Batch(Arc::new(Shared { acquisition, serve, queue: queue.into(), emptied: Notify::new() }))
    }
}

impl<R, T> Batch<R, T> {
    /// The most requests in one batch: 256 by default, and at least one.
    #[must_use]
    pub fn max_size(self, most: usize) -> Self {
        lock(&self.0.queue).max_size = most.max(1);
        self
    }

    /// The most requests that wait for a batch: 10,000 by default, and at least one. Further ones
    /// fail at once with [`Busy`](ErrorKind::Busy).
    #[must_use]
    pub fn max_queue(self, most: usize) -> Self {
        lock(&self.0.queue).max_queue = most.max(1);
        self
    }

    /// Queues a request, and gives its own result. Nothing is ever retried.
    ///
    /// # Errors
    ///
    /// After these, the request may have applied. Every caller in the batch gets the same one.
    ///
    /// - [`BatchFailed`](ErrorKind::BatchFailed): the work failed, and its error is the source.
    /// - [`Lost`](ErrorKind::Lost): the lock was lost during the work.
    /// - [`OutcomeUnknown`](ErrorKind::OutcomeUnknown): the work panicked or gave a wrong count of
    ///   results, or the [`timeout`](Submit::timeout) came after the batch was taken.
    ///
    /// After any other, such as [`Busy`](ErrorKind::Busy), the work never saw it.
    pub fn submit(&self, request: R) -> Submit<R, T> {
        Submit(Lazy::new(Submission { shared: self.0.clone(), request, timeout: None }))
    }
}

impl<R, T> Submit<R, T> {
    /// Gives up after this long, as [`Acquire::timeout`](crate::Acquire::timeout) does. The time
    /// includes the work, and no batch takes the request once it has passed. So zero always fails.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.set(|submission| submission.timeout = Some(timeout));
        self
    }
}

// The request is only ever moved, never pinned.
impl<R, T> Unpin for Submit<R, T> {}

impl<R: Send + 'static, T: Send + 'static> Future for Submit<R, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.poll(context, |Submission { shared, request, timeout }| async move {
            let Acquisition { client, request: lock_request, .. } = &shared.acquisition;
            let name = &lock_request.as_ref().map_err(Error::clone)?.name;
            let about = |error: Error| error.about(client.namespace().strip(name));
            let deadline = match Wait::of(timeout) {
                Wait::Forever => None,
                Wait::Until(deadline) => Some(deadline),
                Wait::Never { .. } => Some(Instant::now()),
            };
            let (place, mut answer) = shared.enqueue(request, deadline).map_err(about)?;
            let giving_up = async {
                let Some(deadline) = deadline else { return std::future::pending().await };
                Box::pin(client.give_up_at(deadline, name, None)).await
            };
            let outcome = tokio::select! {
                biased;
                answer = &mut answer => answer.unwrap_or_else(|_| Err(unknown(STOPPED))),
                error = giving_up => match place.withdraw() {
                    true => Err(error),
                    false => answer.try_recv().unwrap_or_else(|_| Err(unknown("the timeout came first"))),
                },
            };
            outcome.map_err(about)
        })
    }
}

fn unknown(why: impl fmt::Display) -> Error {
    let message = format!("the request was in a batch, and may or may not have applied: {why}");
    Error::new(ErrorKind::OutcomeUnknown, message)
}

/// A request's place in the queue, which it leaves when this is dropped.
struct Place<'a, R, T>(&'a Shared<R, T>, u64);

impl<R, T> Place<'_, R, T> {
    /// Answers whether it was still there.
    fn withdraw(&self) -> bool {
        let mut queue = lock(&self.0.queue);
        let (withdrawn, is_empty) = (queue.requests.remove(&self.1), queue.requests.is_empty());
        drop(queue);
        if withdrawn.is_some() && is_empty {
            self.0.emptied.notify_waiters();
        }
        withdrawn.is_some()
    }
}

impl<R, T> Drop for Place<'_, R, T> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// The task that serves a queue. If its runtime stops it, nobody is left waiting.
struct Server<R, T>(Option<Arc<Shared<R, T>>>);

impl<R, T> Drop for Server<R, T> {
    fn drop(&mut self) {
        if let Some(shared) = &self.0 {
            let mut queue = lock(&shared.queue);
            queue.is_served = false;
            let requests = std::mem::take(&mut queue.requests);
            drop(queue);
            fail(requests.into_values().map(|waiting| waiting.caller), &Error::closed());
        }
    }
}

fn fail<T>(callers: impl IntoIterator<Item = oneshot::Sender<Result<T>>>, error: &Error) {
    callers.into_iter().for_each(|caller| drop(caller.send(Err(error.clone()))));
}

impl<R: Send + 'static, T: Send + 'static> Shared<R, T> {
    fn enqueue(
        self: &Arc<Self>,
        request: R,
        deadline: Option<Instant>,
    ) -> Result<(Place<'_, R, T>, Answer<T>)> {
        let runtime = Handle::try_current().map_err(|_| {
            Error::invalid("a batch needs a Tokio runtime; see fencepost::blocking")
        })?;
        let (caller, answer) = oneshot::channel();
        let mut queue = lock(&self.queue);
        if queue.requests.len() >= queue.max_queue {
            let message = format!("{} requests wait for a batch already", queue.max_queue);
            return Err(Error::new(ErrorKind::Busy, message));
        }
        queue.arrivals += 1;
        let (arrival, was_served) = (queue.arrivals, std::mem::replace(&mut queue.is_served, true));
        queue.requests.insert(arrival, Waiting { request, caller, runtime, deadline });
        drop(queue);
        if !was_served {
            let mut server = Server(Some(self.clone()));
            // A caller's runtime may stop or lie idle once that caller has gone, while others wait.
            self.acquisition.client.driver().spawn(async move {
                while let Some(shared) = &server.0 {
                    if !shared.take_a_turn().await {
                        server.0 = None;
                    }
                }
            });
        }
        Ok((Place(self, arrival), answer))
    }

    /// Serves one batch, and answers whether the task is to go on.
    async fn take_a_turn(self: &Arc<Self>) -> bool {
        let emptied = pin!(self.emptied.notified());
        {
            let mut queue = lock(&self.queue);
            if !queue.requests.values().any(Waiting::is_wanted) {
                queue.is_served = false;
                return false;
            }
        }
        let granted = tokio::select! {
            biased;
            granted = self.acquisition.clone().acquire(Wait::Forever) => granted,
            // Nobody is left to wait for, so the ticket leaves too.
            () = emptied => return true,
        };
        let taken: Vec<_> = {
            let mut queue = lock(&self.queue);
            let most = queue.max_size;
            let wanted = queue.requests.extract_if(.., |_, waiting| waiting.is_wanted());
            wanted.take(most).map(|(_, waiting)| waiting).collect()
        };
        // A runtime of one thread runs nothing once its caller has stopped waiting.
        let runtimes = taken.iter().map(|waiting| &waiting.runtime);
        let runtime = runtimes.min_by_key(|it| it.runtime_flavor() == RuntimeFlavor::CurrentThread);
        let Some(runtime) = runtime.cloned() else { return true };
        let (requests, callers): (Vec<_>, Vec<_>) =
            taken.into_iter().map(|waiting| (waiting.request, waiting.caller)).unzip();
        let shared = self.clone();
        let answering = async move {
            match shared.serve(granted, requests).await {
                Ok(results) => {
                    callers.into_iter().zip(results).for_each(|(to, it)| drop(to.send(Ok(it))))
                }
                Err(error) => fail(callers, &error),
            }
        };
        // If it panics or is stopped, its callers learn that from their channels.
        let _ = runtime.spawn(answering).await;
        true
    }

    /// The guard is dropped by the end, so the release is on its way before any caller hears.
    async fn serve(&self, granted: Result<Guard>, requests: Vec<R>) -> Result<Vec<T>> {
        let guard = granted?;
        let (count, held) = (requests.len(), guard.held());
        match (self.serve)(guard, requests).await? {
            Ok(results) if results.len() == count => Ok(results),
            Ok(results) => Err(unknown(format_args!(
                "the work gave {} results for {count} requests",
                results.len()
            ))),
            Err(cause) => Err(held
                .loss()
                .unwrap_or_else(|| {
                    Error::new(ErrorKind::BatchFailed, format!("the batch's work failed: {cause}"))
                })
                .caused_by(cause)),
        }
    }
}

impl<R, T> Clone for Batch<R, T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R, T> fmt::Debug for Batch<R, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batch").field(&self.0.acquisition).finish()
    }
}

impl<R, T> fmt::Debug for Submit<R, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submit").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Client;

    #[tokio::test(start_paused = true)]
    async fn a_timeout_during_the_work_leaves_the_outcome_unknown_and_stops_nothing() {
        let client = Client::connect("memory:").await.unwrap();
        let batch = client.mutex("stock").batch(async |held, requests: Vec<u32>| {
            tokio::time::sleep(Duration::from_secs(2)).await;
            held.check().map(|()| requests)
        });
        let (timed, kept) =
            tokio::join!(batch.submit(1).timeout(Duration::from_secs(1)), batch.submit(2));
        assert_eq!((timed.unwrap_err().kind(), kept.unwrap()), (ErrorKind::OutcomeUnknown, 2));
    }
}
