//! The driver's task: it feeds the tables with commands, events, replies and time, and makes the
//! calls that they ask for. All of the driver's I/O is here.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{AbortHandle, BoxFuture, abortable};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout};

use super::jobs::{Answer, Job, JobRequest, JobTable};
use super::send_queue::Call;
use super::shared::{Ack, Shared};
use super::state::Caller;
use super::table::{TicketCall, TicketTable};
use super::watch::TicketWatch;
use crate::base::clock::{Clock, Moment};
use crate::base::error::{Error, Result};
use crate::base::ticket::Ticket;
use crate::base::timeout::{PATIENCE, no_answer, within};
use crate::store::{Event, Renewal, Request, Standing};

/// The runtime's timers stand still while the machine is suspended, and our clock does not. This
/// bounds how long a loss goes unannounced after a resume.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);
/// A client that nobody uses must not keep its thread, and redial a dead store, for a lease of hours.
const LONGEST_CLOSING: Duration = Duration::from_secs(60);
/// Commands or events taken in one turn, so that a flood of either cannot starve renewals.
const PER_TURN: usize = 1024;
/// The first command cuts the first yield short, and the others leave time for other threads.
const YIELDS: usize = 4;
/// Callers on other threads get an eighth of a round trip to ask again, and no more than this.
const LONGEST_GATHERING: Duration = Duration::from_micros(500);
const NAP: Duration = Duration::from_micros(50);

pub(super) enum Command {
    Join(Caller),
    Poll(Arc<TicketWatch>),
    Leave(Arc<TicketWatch>, Ack),
    Downgrade(Arc<TicketWatch>, Ack),
    Detach(Arc<TicketWatch>, Box<Ticket>, Ack),
    /// The caller has the handle of its detached ticket.
    Forget(Arc<TicketWatch>),
    /// The first of so many detached tickets.
    LeaveDetached(Box<Ticket>, usize, Ack),
    Job(Job),
    /// Ends the waiters, and refuses later joins. Holders go on.
    Drain,
    Close(Ack),
}

type Renewing = BoxFuture<'static, Result<Vec<Result<bool>>>>;

enum Reply {
    Applied(Call<Request>, Vec<Result<Standing>>),
    Renewed(Call<Renewal>, Vec<Result<bool>>),
    /// It counts as failed, so that another is sent, but its answer is still wanted.
    Overdue(Call<Renewal>, Renewing),
    Job(Call<JobRequest>, Vec<Result<Answer>>),
}

enum NextCall {
    Tickets(TicketCall),
    Job(Call<JobRequest>),
}

struct Task {
    tickets: TicketTable,
    jobs: JobTable,
    draining: bool,
    /// Callers of `close`.
    closers: Vec<Ack>,
    /// Every handle is gone.
    orphaned: bool,
}

pub(super) async fn run(
    shared: Arc<Shared>,
    client: u64,
    mut commands: UnboundedReceiver<Command>,
    mut events: UnboundedReceiver<Event>,
) {
    let (shared, clock) = (&shared, &shared.clock);
    let (tickets, jobs) =
        (TicketTable::new(shared.clone(), client), JobTable::new(shared.clone(), client));
    let mut task = Task { tickets, jobs, draining: false, closers: Vec::new(), orphaned: false };
    let (mut calls, mut overdue) = (FuturesUnordered::new(), FuturesUnordered::new());
    // One for each shard at most, which is given up once a later renewal has got through.
    let mut overdue_shards = HashMap::<u32, AbortHandle>::new();
    let (mut new_commands, mut new_events) = (Vec::new(), Vec::new());
    let (mut timer, mut timer_at) = (pin!(sleep(Duration::ZERO)), Moment::ZERO);
    let mut give_up_at = None;

    while !(task.is_closing() && task.tickets.is_empty()) {
        tokio::select! {
            biased;
            () = &mut timer, if timer_at != Moment::NEVER => timer_at = Moment::NEVER,
            Some(Ok((call, reply))) = overdue.next() => {
                let call: Call<Renewal> = call;
                overdue_shards.remove(&call.queue.shard);
                let results = one_each(shared, reply, &call);
                task.tickets.renewed_late(call, results, clock.now());
            }
            Some(reply) = calls.next() => match reply {
                Reply::Applied(call, results) => {
                    let waits = |it: &&Result<_>| matches!(it, Ok(Standing::Waiting { .. }));
                    let answered = results.len() - results.iter().filter(waits).count();
                    task.tickets.applied(call, results, clock.now());
                    gather(shared, (&commands, &events), answered).await;
                }
                Reply::Renewed(call, results) => {
                    if results.iter().any(Result::is_ok) {
                        overdue_shards.remove(&call.queue.shard).inspect(AbortHandle::abort);
                    }
                    task.tickets.renewed(call, results, clock.now());
                }
                Reply::Overdue(call, renewing) => {
                    let results = one_each(shared, Err(no_answer(call.timeout)), &call);
                    task.tickets.renewed(call.clone(), results, clock.now());
                    overdue_shards.entry(call.queue.shard).or_insert_with(|| {
                        let left = shared.lease_in_force().saturating_sub(call.timeout);
                        let (late, abort) = abortable(within(left, renewing).map(|it| (call, it)));
                        overdue.push(late);
                        abort
                    });
                }
                Reply::Job(call, results) => {
                    let answered = call.batch.len();
                    task.jobs.answered(call, results, clock.now());
                    gather(shared, (&commands, &events), answered).await;
                }
            },
            1.. = events.recv_many(&mut new_events, PER_TURN) => {}
            count = commands.recv_many(&mut new_commands, PER_TURN), if !task.orphaned => {
                task.orphaned = count == 0;
            }
        }
        // Whatever woke the task, no grant waits for a quieter turn, and commands share a batch.
        new_events.extend(std::iter::from_fn(|| events.try_recv().ok()).take(PER_TURN));
        new_commands.extend(std::iter::from_fn(|| commands.try_recv().ok()).take(PER_TURN));
        let now = clock.now();
        new_events.drain(..).for_each(|event| task.tickets.event(event, now));
        new_commands.drain(..).for_each(|command| task.obey(command, now));
        task.tickets.tick(now);
        // After a lease, the store frees whatever is left by itself.
        let last_attempt = || now + shared.lease_in_force().min(LONGEST_CLOSING);
        if task.is_closing() && now >= *give_up_at.get_or_insert_with(last_attempt) {
            break;
        }
        while let Some(call) = task.next_call(now) {
            calls.push(make(shared, call));
        }
        // A timer that is set too early only costs a look, which is cheaper than moving it.
        let mut wake_at = task.tickets.wake_at().min(task.jobs.wake_at());
        if matches!(clock, Clock::System) && !task.tickets.is_empty() {
            wake_at = wake_at.min(now + LONGEST_SLEEP);
        }
        if wake_at < timer_at {
            timer_at = wake_at;
            timer.as_mut().reset(Instant::now() + wake_at.since(now));
        }
    }

    let outcome = if task.tickets.is_empty() { Ok(()) } else { Err(no_answer(shared.lease)) };
    drop((calls, overdue));
    // Whatever it cannot close in time is closed when the store is dropped.
    let _ = timeout(PATIENCE, shared.store.close()).await;
    commands.close();
    while let Ok(command) = commands.try_recv() {
        task.obey(command, clock.now());
    }
    for ack in task.closers {
        let _ = ack.send(outcome.clone());
    }
}

impl Task {
    fn is_closing(&self) -> bool {
        self.orphaned || !self.closers.is_empty()
    }

    fn obey(&mut self, command: Command, now: Moment) {
        match command {
            // Dropping these tells their callers that the client is closed.
            Command::Join(..) if self.draining => {}
            Command::Job(_) | Command::LeaveDetached(..) if !self.closers.is_empty() => {}
            Command::Join(caller) => self.tickets.join(caller, now),
            Command::Poll(watch) => self.tickets.poll(&watch, now),
            Command::Leave(watch, ack) => self.tickets.leave(&watch, ack, now),
            Command::Downgrade(watch, ack) => self.tickets.downgrade(&watch, ack, now),
            Command::Detach(watch, to, ack) => self.tickets.detach(&watch, to, ack, now),
            Command::Forget(watch) => self.tickets.forget(&watch, now),
            Command::LeaveDetached(first, count, ack) => {
                self.tickets.remove(*first, count, Some(ack), now);
            }
            Command::Job(job) => self.jobs.add(job, now),
            Command::Drain => {
                self.draining = true;
                self.tickets.end_waiters(now);
            }
            Command::Close(ack) => self.closers.push(ack),
        }
    }

    fn next_call(&mut self, now: Moment) -> Option<NextCall> {
        let tickets = self.tickets.next_call(now).map(NextCall::Tickets);
        tickets.or_else(|| self.jobs.next_call(now).map(NextCall::Job))
    }
}

/// Callers that have just been answered often ask again at once. This lets them run first, so
/// that they share one batch. Otherwise the first of them wakes the driver and goes alone.
async fn gather(
    shared: &Shared,
    (commands, events): (&UnboundedReceiver<Command>, &UnboundedReceiver<Event>),
    answered: usize,
) {
    let is_over = || answered <= 1 || commands.len() >= answered || !events.is_empty();
    for _ in 0..YIELDS {
        if is_over() {
            return;
        }
        tokio::task::yield_now().await;
    }
    // Where several calls may be in flight, a straggler loses nothing. A paused clock never moves.
    if shared.store.capabilities().in_flight > 1 || !matches!(shared.clock, Clock::System) {
        return;
    }
    // Tokio's timers are too coarse for this.
    let end = shared.clock.now() + (shared.round_trip() / 8).min(LONGEST_GATHERING);
    while !is_over() && shared.clock.now() + NAP < end {
        std::thread::sleep(NAP);
        tokio::task::yield_now().await;
    }
}

async fn make(shared: &Shared, call: NextCall) -> Reply {
    match call {
        NextCall::Tickets(TicketCall::Apply(call)) => {
            let reply = within(call.timeout, shared.store.apply(&call.batch)).await;
            let results = one_each(shared, reply, &call);
            Reply::Applied(call, results)
        }
        NextCall::Tickets(TicketCall::Renew(call)) => {
            let (store, batch) = (shared.store.clone(), call.batch.clone());
            let mut renewing = async move { store.renew(&batch).await }.boxed();
            let Ok(reply) = timeout(call.timeout, &mut renewing).await else {
                return Reply::Overdue(call, renewing);
            };
            let results = one_each(shared, reply, &call);
            Reply::Renewed(call, results)
        }
        NextCall::Job(call) => {
            let reply = within(call.timeout, do_jobs(shared, &call.batch)).await;
            let results = one_each(shared, reply, &call);
            Reply::Job(call, results)
        }
    }
}

/// A batch is either records or one job of another kind.
async fn do_jobs(shared: &Shared, batch: &[JobRequest]) -> Result<Vec<Result<Answer>>> {
    let mut records = Vec::new();
    for request in batch {
        let answer = match request {
            JobRequest::Record(request) => {
                records.push(request.clone());
                continue;
            }
            JobRequest::Inspect(name, extent) => {
                Arc::new(shared.store.inspect(name, *extent).await?)
            }
            JobRequest::Other(query) => query(shared.store.clone()).await?,
        };
        return Ok(vec![Ok(answer)]);
    }
    let replies = shared.store.records(&records).await?.into_iter();
    Ok(replies.map(|reply| reply.map(|it| Arc::new(it) as Answer)).collect())
}

/// One result for each request of the call, whatever the store returned.
fn one_each<R, T>(
    shared: &Shared,
    reply: Result<Vec<Result<T>>>,
    call: &Call<R>,
) -> Vec<Result<T>> {
    let count = call.batch.len();
    let error = match reply {
        Ok(results) if results.len() == count => return results,
        Ok(results) => {
            Error::unreachable(format_args!("{} answers to {count} requests", results.len()))
        }
        // The address may be what is wrong.
        Err(error) if error.is_outage() && !shared.has_answered() => error.noting(&shared.address),
        Err(error) => error,
    };
    (0..count).map(|_| Err(error.clone())).collect()
}
