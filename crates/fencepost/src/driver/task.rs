//! The driver's task: it feeds the book with commands, events, replies and time, and makes the
//! calls that the book asks for.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout};

use super::table::{Book, Call, NextCall};
use super::{Ack, Command, PATIENCE, Shared, one_each, within};
use crate::base::clock::{Clock, Moment};
use crate::base::error::Result;
use crate::store::{Event, Renewal, Request, Standing};

/// The runtime's timers stand still while the machine is suspended, and our clock does not. This
/// bounds how long a loss goes unannounced after a resume.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);
/// Commands or events taken in one go, so that a flood of either cannot starve renewals.
const GULP: usize = 1024;
/// The first command cuts the first yield short, and the others leave time for other threads.
const YIELDS: usize = 4;

enum Reply {
    Applied(Call<Request>, Vec<Result<Standing>>),
    Renewed(Call<Renewal>, Vec<Result<bool>>),
}

pub(super) async fn run(
    shared: Arc<Shared>,
    client: u64,
    mut commands: UnboundedReceiver<Command>,
    mut events: UnboundedReceiver<Event>,
) {
    let clock = &shared.clock;
    let mut book = Book::new(shared.clone(), client);
    let mut calls = FuturesUnordered::new();
    let (mut new_commands, mut new_events) = (Vec::new(), Vec::new());
    let mut timer = pin!(sleep(Duration::ZERO));
    let mut timer_at = Moment::ZERO;
    let mut closing = Closing::default();

    while !(closing.has_begun() && book.is_empty()) {
        tokio::select! {
            biased;
            () = &mut timer, if timer_at != Moment::NEVER => timer_at = Moment::NEVER,
            Some(reply) = calls.next() => match reply {
                Reply::Applied(call, results) => {
                    let answered = call.batch.len();
                    book.applied(call, results, clock.now());
                    gather(&commands, answered).await;
                }
                Reply::Renewed(call, results) => book.renewed(call, results, clock.now()),
            },
            1.. = events.recv_many(&mut new_events, GULP) => {}
            count = commands.recv_many(&mut new_commands, GULP), if !closing.orphaned => {
                closing.orphaned = count == 0;
            }
        }
        let now = clock.now();
        // What has arrived meanwhile shares the next batch.
        new_commands.extend(std::iter::from_fn(|| commands.try_recv().ok()).take(GULP));
        new_events.drain(..).for_each(|event| book.event(event, now));
        for command in new_commands.drain(..) {
            obey(command, &mut book, &mut closing, now);
        }
        book.tick(now);
        if closing.has_begun() && closing.is_overdue(now, &shared) {
            break;
        }
        while let Some(call) = book.next_call(now) {
            calls.push(make(&shared, call));
        }
        // A timer that is set too early only costs a look, which is cheaper than moving it.
        let wake_at = match clock {
            Clock::System => book.wake_at().min(now + LONGEST_SLEEP),
            Clock::Runtime { .. } => book.wake_at(),
        };
        if !book.is_empty() && wake_at < timer_at {
            timer_at = wake_at;
            timer.as_mut().reset(Instant::now() + wake_at.since(now));
        }
    }

    let outcome = if book.is_empty() { Ok(()) } else { Err(super::no_answer(shared.lease)) };
    drop(calls);
    // Whatever it cannot close in time is closed when the store is dropped.
    let _ = timeout(PATIENCE, shared.store.close()).await;
    commands.close();
    while let Ok(command) = commands.try_recv() {
        obey(command, &mut book, &mut closing, clock.now());
    }
    for ack in closing.acks {
        let _ = ack.send(outcome.clone());
    }
}

/// Callers that have just been answered often ask again at once. This lets them run first, so
/// that they share one batch. Otherwise the first of them wakes the driver and goes alone.
async fn gather(commands: &UnboundedReceiver<Command>, answered: usize) {
    for _ in 0..YIELDS {
        if answered == 1 || commands.len() >= answered {
            return;
        }
        tokio::task::yield_now().await;
    }
}

#[derive(Default)]
struct Closing {
    draining: bool,
    /// Callers of `close`.
    acks: Vec<Ack>,
    /// Every handle is gone.
    orphaned: bool,
    give_up_at: Option<Moment>,
}

impl Closing {
    fn has_begun(&self) -> bool {
        self.orphaned || !self.acks.is_empty()
    }

    /// After a lease, the store frees whatever is left by itself.
    fn is_overdue(&mut self, now: Moment, shared: &Shared) -> bool {
        now >= *self.give_up_at.get_or_insert_with(|| now + shared.terms(shared.lease).length())
    }
}

fn obey(command: Command, book: &mut Book, closing: &mut Closing, now: Moment) {
    match command {
        // Dropping the link tells the caller that the client is closed.
        Command::Join(..) if closing.draining => {}
        Command::Join(order, link) => book.join(order, link, now),
        Command::Leave(slot, ack) => book.leave(&slot, ack, now),
        Command::Downgrade(slot, ack) => book.downgrade(&slot, ack, now),
        Command::Drain => {
            closing.draining = true;
            book.end_waiters(now);
        }
        Command::Close(ack) => closing.acks.push(ack),
    }
}

async fn make(shared: &Shared, call: NextCall) -> Reply {
    match call {
        NextCall::Apply(call) => {
            let results = results_of(shared, &call, shared.store.apply(&call.batch)).await;
            Reply::Applied(call, results)
        }
        NextCall::Renew(call) => {
            let results = results_of(shared, &call, shared.store.renew(&call.batch)).await;
            Reply::Renewed(call, results)
        }
    }
}

async fn results_of<R, T>(
    shared: &Shared,
    call: &Call<R>,
    reply: impl Future<Output = Result<Vec<Result<T>>>>,
) -> Vec<Result<T>> {
    let results = one_each(within(call.timeout, reply).await, call.batch.len());
    if results.iter().any(Result::is_ok) {
        shared.answers.fetch_add(1, Ordering::Relaxed);
    }
    results
}
