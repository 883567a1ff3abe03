//! The bookkeeping alone: each test plays the store, one reply at a time.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::*;
use crate::base::error::ErrorKind;
use crate::base::name::Name;
use crate::base::request::LockRequest;
use crate::base::ticket::Kind;
use crate::base::timeout::no_answer;
use crate::base::token::Token;
use crate::driver::Work;
use crate::store::{self, Context, Events, Identity, StoreUrl};

const SECOND: Duration = Duration::from_secs(1);
/// A guard is valid for 9 s of it, and is renewed after 3 s.
const LEASE: Duration = Duration::from_secs(10);
/// Longer than any pause after a failure.
const PAUSE: Duration = Duration::from_millis(200);
const FIRST: TicketId = TicketId { client: 7, serial: 1 };
const JOIN: Op = Op::Join { wait: true };
const TRY: Op = Op::Join { wait: false };
const WAITING: Standing = Standing::Waiting { recheck: LEASE, place: None };

type Answer = oneshot::Receiver<Result<()>>;

fn token() -> Token {
    Token::new(42).unwrap()
}

fn writer() -> LockRequest {
    LockRequest::new(Name::stored("a"), Kind::Write)
}

fn outage() -> Error {
    Error::unreachable("reset")
}

fn refusal() -> Error {
    Error::new(ErrorKind::Refused, "denied")
}

fn failure(mut answer: Answer) -> Option<ErrorKind> {
    answer.try_recv().expect("no answer").err().map(|error| error.kind())
}

struct Rig(TicketTable);

impl Rig {
    async fn new() -> Self {
        let (identity, events) = (Identity::new().unwrap(), Events::channel().0);
        let context = Context { identity, lease: LEASE, events, access: Default::default() };
        let store = store::open(StoreUrl::parse("memory:").unwrap(), context).unwrap();
        let shared = Shared::new(store, Default::default(), String::new(), LEASE);
        Self(TicketTable::new(Arc::new(shared), FIRST.client))
    }

    /// With one ticket, whose join was answered so.
    async fn with(standing: Standing) -> (Self, Arc<TicketWatch>) {
        let mut rig = Self::new().await;
        let watch = rig.join(true);
        rig.answer(JOIN, Ok(standing));
        (rig, watch)
    }

    fn now(&self) -> Moment {
        self.0.shared.clock.now()
    }

    async fn pass(&mut self, time: Duration) {
        tokio::time::advance(time).await;
        self.0.tick(self.now());
    }

    fn join(&mut self, wait: bool) -> Arc<TicketWatch> {
        self.join_for(wait, None)
    }

    fn join_for(&mut self, wait: bool, expire_after: Option<Duration>) -> Arc<TicketWatch> {
        let max_waiters = if wait { usize::MAX } else { 0 };
        self.ask(LockRequest { expire_after, max_waiters, ..writer() })
    }

    fn ask(&mut self, request: LockRequest) -> Arc<TicketWatch> {
        let watch = Arc::new(TicketWatch::new(request, self.0.shared.clone()));
        let work = Work { _receiver: tokio::sync::watch::channel(()).1 };
        self.0.join(Caller::new(watch.clone(), None, work), self.now());
        watch
    }

    fn leave(&mut self, watch: &TicketWatch) -> Answer {
        let (ack, answer) = oneshot::channel();
        self.0.leave(watch, ack, self.now());
        answer
    }

    fn downgrade(&mut self, watch: &TicketWatch) -> Answer {
        let (ack, answer) = oneshot::channel();
        self.0.downgrade(watch, ack, self.now());
        answer
    }

    fn event(&mut self, event: Event) {
        self.0.event(event, self.now());
    }

    #[track_caller]
    fn request(&mut self, op: Op) -> Call<Request> {
        let Some(TicketCall::Apply(call)) = self.0.next_call(self.now()) else {
            panic!("no {op:?}")
        };
        assert_eq!(call.batch[0].op, op);
        call
    }

    fn reply(&mut self, call: Call<Request>, result: Result<Standing>) {
        let results = vec![result; call.batch.len()];
        self.0.applied(call, results, self.now());
    }

    /// Gives the id that was asked about.
    #[track_caller]
    fn answer(&mut self, op: Op, result: Result<Standing>) -> TicketId {
        let call = self.request(op);
        let id = call.batch[0].ticket.id;
        self.reply(call, result);
        id
    }

    async fn fail(&mut self, op: Op, times: u8) {
        for _ in 0..times {
            self.answer(op, Err(outage()));
            self.pass(PAUSE).await;
        }
    }

    #[track_caller]
    fn renew(&mut self, result: Result<bool>) -> Renewal {
        let Some(TicketCall::Renew(call)) = self.0.next_call(self.now()) else { panic!("not due") };
        let renewal = call.batch[0].clone();
        self.0.renewed(call, vec![result], self.now());
        renewal
    }

    fn is_idle(&mut self) -> bool {
        self.0.next_call(self.now()).is_none()
    }
}

/// The watch's grant or ending, if it has one yet.
fn outcome(watch: &TicketWatch) -> Option<Result<Token, ErrorKind>> {
    let granted = watch.granted().now_or_never()?;
    Some(granted.map_err(|ending| watch.error(ending).kind()))
}

#[tokio::test(start_paused = true)]
async fn an_event_grants_only_this_clients_ticket_and_only_once_it_was_sent() {
    let mut rig = Rig::new().await;
    let watch = rig.join(true);
    rig.event(Event::Granted(FIRST, token()));
    let join = rig.request(JOIN);
    rig.event(Event::Granted(TicketId { client: 8, ..FIRST }, token()));
    assert_eq!(outcome(&watch), None);

    rig.event(Event::Granted(FIRST, token()));
    rig.reply(join, Ok(WAITING));
    assert_eq!(outcome(&watch), Some(Ok(token())));
    assert!(rig.is_idle());
}

#[tokio::test(start_paused = true)]
async fn events_poll_waiters_and_only_some_renew_holders() {
    let cases = [(Event::Check(FIRST), true), (Event::Reconnected, true), (Event::Missed, false)];
    for (event, renews) in cases {
        let mut rig = Rig::new().await;
        let _slot = rig.join(true);
        let join = rig.request(JOIN);
        rig.event(event);
        rig.reply(join, Ok(WAITING));
        rig.answer(Op::Poll, Ok(WAITING));
        assert!(rig.is_idle());

        rig.event(event);
        rig.answer(Op::Poll, Ok(Standing::Held(token())));
        rig.event(event);
        assert_eq!(rig.is_idle(), !renews, "{event:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_polls_when_the_store_said_to_and_again_after_a_failure() {
    for (recheck, early) in [(SECOND, SECOND / 25), (SECOND / 100, SECOND / 199)] {
        let (mut rig, _slot) = Rig::with(Standing::Waiting { recheck, place: None }).await;
        let due = rig.0.wake_at().since(rig.now());
        assert!(recheck - early < due && due <= recheck, "{due:?}");
        assert!(rig.is_idle());
        rig.pass(due).await;
        rig.fail(Op::Poll, ATTEMPTS + 1).await;
        rig.answer(Op::Poll, Ok(WAITING));
    }
}

#[tokio::test(start_paused = true)]
async fn a_grant_with_little_time_left_is_renewed_before_the_caller_hears() {
    let (mut rig, watch) = Rig::with(WAITING).await;
    rig.pass(5 * SECOND).await;
    rig.event(Event::Granted(FIRST, token()));
    assert_eq!(outcome(&watch), None);
    assert_eq!(rig.renew(Ok(true)).token, Some(token()));
    assert_eq!(watch.remaining(true).unwrap(), 9 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_holder_is_renewed_by_its_token_and_no_further_than_its_cap() {
    let mut rig = Rig::new().await;
    let watch = rig.join_for(true, Some(11 * SECOND));
    rig.answer(JOIN, Ok(Standing::Held(token())));
    rig.pass(2 * SECOND).await;
    assert!(rig.is_idle());
    rig.pass(SECOND).await;
    rig.renew(Err(outage()));
    assert!(rig.is_idle());
    rig.pass(SECOND).await;
    let renewal = rig.renew(Ok(true));
    assert_eq!((renewal.token, renewal.lease), (Some(token()), 8 * SECOND));
    assert!(rig.is_idle());

    rig.pass(7 * SECOND).await;
    assert!(matches!(watch.remaining(true), Err(Ending::Expired)));
    rig.answer(Op::Leave, Ok(Standing::Left));
}

#[tokio::test(start_paused = true)]
async fn a_cap_below_the_shortest_lease_frees_the_lock_on_time() {
    let mut rig = Rig::new().await;
    let _slot = rig.join_for(true, Some(SECOND / 10));
    rig.answer(JOIN, Ok(Standing::Held(token())));
    rig.pass(SECOND / 10).await;
    rig.answer(Op::Leave, Ok(Standing::Left));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_told_whether_the_store_has_taken_its_ticket() {
    let mut rig = Rig::new().await;
    let watch = rig.join(true);
    let is_queued = || watch.contact().now_or_never().map(|queued| queued.is_ok());
    assert_eq!(is_queued(), None);
    rig.fail(JOIN, 1).await;
    assert_eq!(is_queued(), Some(false));
    rig.answer(JOIN, Ok(WAITING));
    assert_eq!(is_queued(), Some(true));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_has_lapsed_or_is_gone_queues_afresh_under_a_new_id() {
    for has_lapsed in [true, false] {
        let (mut rig, watch) = Rig::with(WAITING).await;
        if has_lapsed {
            rig.pass(9 * SECOND).await
        } else {
            rig.event(Event::Gone(FIRST))
        }
        let sent = rig.request(Op::Leave).batch;
        let sent: Vec<_> = sent.iter().map(|it| (it.op, it.ticket.id.serial)).collect();
        assert_eq!(sent, [(Op::Leave, 1), (JOIN, 2)]);
        rig.event(Event::Granted(FIRST, token()));
        assert_eq!(outcome(&watch), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_join_that_was_never_stored_needs_no_leave() {
    let mut rig = Rig::new().await;
    let unsent = rig.join(true);
    assert_eq!(failure(rig.leave(&unsent)), None);
    let _busy = rig.join(false);
    rig.answer(TRY, Ok(Standing::Busy));
    assert!(rig.is_idle() && rig.0.is_empty());

    // The first attempt may yet store it.
    let _resent = rig.join(false);
    rig.fail(TRY, 1).await;
    rig.answer(TRY, Ok(Standing::Busy));
    rig.answer(Op::Leave, Ok(Standing::Gone));
    assert!(rig.0.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_attempt_ends_at_a_refusal_or_after_a_few_failures() {
    let mut rig = Rig::new().await;
    let refused = rig.join(true);
    rig.answer(JOIN, Err(refusal()));
    assert_eq!(outcome(&refused), Some(Err(ErrorKind::Refused)));
    rig.fail(Op::Leave, 1).await;
    rig.answer(Op::Leave, Err(refusal()));
    assert!(rig.0.is_empty());

    let mut rig = Rig::new().await;
    let attempt = rig.join(false);
    rig.fail(TRY, ATTEMPTS - 1).await;
    assert_eq!(outcome(&attempt), None);
    rig.fail(TRY, 1).await;
    assert_eq!(outcome(&attempt), Some(Err(ErrorKind::Unreachable)));
}

#[tokio::test(start_paused = true)]
async fn a_last_attempt_that_times_out_does_not_hide_the_cause() {
    let (mut rig, watch) = Rig::with(Standing::Held(token())).await;
    let mut answer = rig.leave(&watch);
    rig.fail(Op::Leave, ATTEMPTS - 1).await;
    rig.answer(Op::Leave, Err(no_answer(SECOND)));
    assert_eq!(answer.try_recv().unwrap().unwrap_err().to_string(), outage().to_string());
}

#[tokio::test(start_paused = true)]
async fn a_release_that_fails_is_reported_and_goes_on_for_a_lease() {
    for (error, attempts) in [(outage(), ATTEMPTS), (refusal(), 1)] {
        let (mut rig, watch) = Rig::with(Standing::Held(token())).await;
        let (mut answer, released) = (rig.leave(&watch), rig.now());
        rig.fail(Op::Leave, attempts - 1).await;
        assert!(answer.try_recv().is_err());
        rig.answer(Op::Leave, Err(error.clone()));
        assert_eq!(failure(answer), Some(error.kind()));

        rig.pass((released + LEASE).since(rig.now()) - SECOND).await;
        assert!(!rig.0.is_empty());
        rig.pass(SECOND).await;
        assert!(rig.0.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_of_the_request_before_a_leave_is_not_the_leaves() {
    let mut rig = Rig::new().await;
    let watch = rig.join(true);
    let join = rig.request(JOIN);
    let answer = rig.leave(&watch);
    rig.reply(join, Err(refusal()));
    rig.answer(Op::Leave, Ok(Standing::Left));
    assert_eq!(failure(answer), None);
}

#[tokio::test(start_paused = true)]
async fn a_downgrade_is_sent_until_the_store_has_it() {
    let (mut rig, watch) = Rig::with(Standing::Held(token())).await;
    let answer = rig.downgrade(&watch);
    rig.fail(Op::Downgrade, ATTEMPTS).await;
    assert_eq!(failure(answer), Some(ErrorKind::Unreachable));

    let answer = rig.downgrade(&watch);
    rig.fail(Op::Downgrade, 1).await;
    rig.answer(Op::Downgrade, Ok(Standing::Held(token())));
    assert_eq!(failure(answer), None);
    assert!(rig.is_idle());
}

#[tokio::test(start_paused = true)]
async fn the_place_of_a_revoked_holder_is_left_only_once_it_has_let_go() {
    let (mut rig, told) = Rig::with(Standing::Held(token())).await;
    rig.pass(3 * SECOND).await;
    rig.renew(Ok(false));
    assert_eq!(rig.answer(Op::Leave, Ok(Standing::Gone)), FIRST);
    assert!(rig.is_idle());
    assert_eq!(failure(rig.leave(&told)), Some(ErrorKind::Lost));
    assert_eq!(rig.answer(Op::Leave, Ok(Standing::Left)), FIRST.revoked());

    // After a lost reply, its own first attempt may be what removed the ticket.
    for (lost_replies, reported) in [(0, Some(ErrorKind::Lost)), (1, None)] {
        let (mut rig, untold) = Rig::with(Standing::Held(token())).await;
        let answer = rig.leave(&untold);
        rig.fail(Op::Leave, lost_replies).await;
        rig.answer(Op::Leave, Ok(Standing::Gone));
        assert_eq!(failure(answer), reported);
        assert_eq!(rig.answer(Op::Leave, Ok(Standing::Gone)), FIRST.revoked());
        assert!(rig.0.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn closing_ends_the_waiters_and_spares_the_holders() {
    let (mut rig, holder) = Rig::with(Standing::Held(token())).await;
    let waiter = rig.join(true);
    rig.0.end_waiters(rig.now());
    assert_eq!(outcome(&holder), Some(Ok(token())));
    assert_eq!(outcome(&waiter), Some(Err(ErrorKind::Closed)));
}

#[tokio::test(start_paused = true)]
async fn batches_are_capped_and_renewals_do_not_wait_behind_them() {
    let (mut rig, _holder) = Rig::with(Standing::Held(token())).await;
    rig.0.capabilities.batch = 2;
    let _waiters = [(); 3].map(|()| rig.join(true));
    let first = rig.request(JOIN);
    assert!(first.batch.len() == 2 && rig.is_idle());
    rig.pass(3 * SECOND).await;
    rig.renew(Ok(true));
    rig.reply(first, Err(refusal()));
    assert_eq!(rig.request(JOIN).batch[0].ticket.id.serial, 4);
}

#[tokio::test(start_paused = true)]
async fn only_a_call_that_failed_whole_is_followed_by_a_pause() {
    for (second, pauses) in [(Err(outage()), true), (Ok(WAITING), false)] {
        let mut rig = Rig::new().await;
        let _waiters = [(); 2].map(|()| rig.join(true));
        let call = rig.request(JOIN);
        rig.0.applied(call, vec![Err(outage()), second], rig.now());
        assert_eq!(rig.is_idle(), pauses);
    }
    let (mut rig, watch) = Rig::with(Standing::Held(token())).await;
    let _answer = rig.leave(&watch);
    rig.answer(Op::Leave, Err(refusal()));
    assert!(rig.is_idle());
}

#[tokio::test(start_paused = true)]
async fn a_store_that_takes_several_calls_at_once_gets_one_renewal_at_a_time() {
    let mut rig = Rig::new().await;
    rig.0.queues.in_flight = 2;
    rig.0.capabilities = Capabilities {
        batch: 1,
        renewals: 1,
        in_flight: 2,
        record_bytes: crate::store::MAX_RECORD_BYTES,
    };
    let _holders = [(); 2].map(|()| rig.join(true));
    for call in [rig.request(JOIN), rig.request(JOIN)] {
        rig.reply(call, Ok(Standing::Held(token())));
    }
    rig.pass(3 * SECOND).await;
    assert_eq!([rig.is_idle(), rig.is_idle()], [false, true]);
}

#[tokio::test(start_paused = true)]
async fn only_a_names_first_waiter_is_polled_for_being_first() {
    let placed = |place| Ok(Standing::Waiting { recheck: LEASE, place: Token::new(place) });
    let firsts = |call: &Call<Request>| -> Vec<_> {
        call.batch.iter().map(|it| (it.ticket.id.serial, it.first_for.is_some())).collect()
    };
    let mut rig = Rig::new().await;
    let _waiters = [(); 3].map(|()| rig.join(true));
    let joins = rig.request(JOIN);
    assert_eq!(firsts(&joins), [(1, true), (2, false), (3, false)]);
    rig.0.applied(joins, vec![placed(10), placed(30), placed(20)], rig.now());
    assert!(rig.is_idle());

    rig.event(Event::Granted(FIRST, token()));
    let poll = rig.request(Op::Poll);
    assert_eq!(firsts(&poll), [(3, true)]);
    rig.reply(poll, placed(20));
    assert!(rig.is_idle());
}

#[tokio::test(start_paused = true)]
async fn permits_share_a_batch_and_hold_only_when_all_are_granted() {
    let mut rig = Rig::new().await;
    rig.0.capabilities.batch = 2;
    let kind = Kind::Permit(5.try_into().unwrap());
    let watch = rig.ask(LockRequest { kind, permits: 3, ..writer() });
    let join = rig.request(JOIN);
    assert!(join.batch.len() == 3 && join.batch.iter().all(|request| request.group == 3));
    rig.0.applied(join, vec![Ok(Standing::Held(Token::ZERO)), Ok(WAITING), Ok(WAITING)], rig.now());
    rig.event(Event::Granted(FIRST.plus(2), token()));
    assert_eq!(outcome(&watch), None);
    rig.event(Event::Granted(FIRST.plus(1), Token::ZERO));
    assert_eq!(outcome(&watch), Some(Ok(token())));

    rig.event(Event::Gone(FIRST.plus(1)));
    assert_eq!(outcome(&watch), Some(Err(ErrorKind::Lost)));
    assert!(rig.is_idle());
    rig.pass(9 * SECOND).await;
    assert_eq!(rig.request(Op::Leave).batch.len(), 3);
}
