//! The checker can fail: a sound history passes, and each way of doctoring it is caught.

use std::time::Duration;

use super::{Breach, check, check_mild};
use crate::history::{Answer, Event, Excuse, Fault, Grant, Id, Mode, Peer, Time, Work};

fn ms(milliseconds: u64) -> Time {
    Duration::from_millis(milliseconds)
}

/// Worker `worker`'s only grant. It promises a second.
fn grant(worker: u32, mode: Mode, token: u64, at: u64) -> Grant {
    let (id, name) = (Id(worker, 0), "stock".to_owned());
    Grant {
        id,
        task: 0,
        work: Work::Mutex,
        name,
        mode,
        token: Some(token),
        asked: ms(at),
        at: ms(at),
        until: ms(at + 1000),
    }
}

fn exclusive(worker: u32, token: u64, at: u64) -> Event {
    Event::Granted(grant(worker, Mode::Exclusive, token, at))
}

fn release(worker: u32, at: u64) -> Event {
    Event::Releasing { id: Id(worker, 0), at: ms(at) }
}

const EVERY_EXCUSE: &[Excuse] = &[Excuse::TicketLost, Excuse::RecordLost, Excuse::PeerAdmitted];

/// A fault of the store.
fn fault(excuses: &[Excuse], from: u64, to: u64) -> Event {
    let (what, excuses) = ("restart".into(), excuses.into());
    Event::Fault(Fault { what, from: ms(from), to: ms(to), worker: None, excuses })
}

fn pause(worker: u32, from: u64, to: u64) -> Event {
    let (what, worker) = ("pause".into(), Some(worker));
    Event::Fault(Fault { what, from: ms(from), to: ms(to), worker, excuses: Vec::new() })
}

/// Grants of other names, which show that the worker could reach the store until then.
fn healthy(worker: u32, until: u64) -> impl Iterator<Item = Event> {
    (0..=until).step_by(100).map(move |at| {
        let (id, name) = (Id(worker, 1000 + at), "other".to_owned());
        Event::Granted(Grant { id, name, ..grant(worker, Mode::Shared, 0, at) })
    })
}

fn ran(worker: u32, at: u64, is_retry: bool) -> Event {
    Event::Ran { key: "k".into(), id: Id(worker, 0), at: ms(at), is_retry }
}

fn recorded(worker: u32, at: u64) -> Event {
    Event::Recorded { key: "k".into(), id: Id(worker, 0), at: ms(at) }
}

fn credited(balance: i64, token: i64) -> Event {
    Event::Credited { account: "a".into(), balance, token }
}

#[track_caller]
fn assert_finds(expected: &[Breach], events: impl IntoIterator<Item = Event>) {
    let history: Vec<_> = [Event::Calm { at: ms(0) }].into_iter().chain(events).collect();
    let verdict = check(&history);
    let found: Vec<_> = verdict.violations.iter().map(|violation| violation.breach).collect();
    assert_eq!(found, expected, "{verdict:#?}");
}

#[test]
fn a_guard_ends_by_release_deadline_or_death() {
    assert_finds(&[], [exclusive(1, 1, 0), release(1, 10), exclusive(2, 2, 10)]);
    assert_finds(&[], [exclusive(1, 1, 0), exclusive(2, 2, 1000), release(1, 5000)]);
    let killed = Event::Killed { worker: 1, at: ms(5) };
    assert_finds(&[], [exclusive(1, 1, 0), killed, exclusive(2, 2, 10)]);
}

#[test]
fn a_guard_runs_out_only_if_its_worker_is_in_trouble() {
    let ran_out = || [exclusive(1, 1, 9000), Event::Lost { id: Id(1, 0), at: ms(10_000) }];
    let history = |until| ran_out().into_iter().chain(healthy(1, until));
    assert_finds(&[Breach::NeedlessLoss], history(11_000));
    assert_finds(&[Breach::NeedlessLoss], history(11_000).chain([pause(2, 9000, 9900)]));
    assert_finds(&[], history(11_000).chain([pause(1, 9000, 9900)]));
    assert_finds(&[], history(9000));
}

#[test]
fn no_fault_of_a_mild_round_excuses_a_loss() {
    let kept = vec![Event::Calm { at: ms(0) }, exclusive(1, 1, 0), fault(&[], 0, 2000)];
    assert!(check_mild(&kept).violations.is_empty());
    for at in [ms(500), ms(1000)] {
        let lost = [kept.clone(), vec![Event::Lost { id: Id(1, 0), at }]].concat();
        let found: Vec<_> = check_mild(&lost).violations.iter().map(|it| it.breach).collect();
        assert_eq!(found, [Breach::NeedlessLoss]);
    }
}

#[test]
fn two_exclusive_guards_overlap() {
    assert_finds(&[Breach::Overlap], [exclusive(1, 1, 0), release(1, 11), exclusive(2, 2, 10)]);
    let renewed = Event::Extended { id: Id(1, 0), at: ms(600), until: ms(1600) };
    assert_finds(&[Breach::Overlap], [exclusive(1, 1, 0), renewed, exclusive(2, 2, 1500)]);
}

#[test]
fn readers_share_only_with_readers() {
    let reader = |worker, at| Event::Granted(grant(worker, Mode::Shared, 0, at));
    assert_finds(&[], [reader(1, 0), reader(2, 1)]);
    assert_finds(&[Breach::Overlap], [reader(1, 0), exclusive(2, 2, 1)]);
    assert_finds(&[Breach::Overlap], [exclusive(1, 1, 0), reader(2, 1)]);
}

#[test]
fn a_permit_too_many() {
    let permit = |worker| Event::Granted(grant(worker, Mode::Permit(2), 0, worker.into()));
    assert_finds(&[], [1, 2].map(permit));
    assert_finds(&[Breach::Overlap], [1, 2, 3].map(permit));
}

#[test]
fn only_an_overlap_with_a_peer_is_excused_and_only_by_a_nearby_fault() {
    let restart = || fault(EVERY_EXCUSE, 5100, 5200);
    assert_finds(&[Breach::Overlap], [exclusive(1, 1, 5000), exclusive(2, 2, 5500), restart()]);

    let work = Work::Peer(Peer::RedisPy);
    let peer = Event::Granted(Grant { work, token: None, ..grant(2, Mode::Exclusive, 0, 5500) });
    let overlap = |fault| [exclusive(1, 1, 5000), peer.clone(), fault];
    assert_finds(&[], overlap(restart()));
    assert_eq!(check(&overlap(restart())).excused, [Breach::Overlap]);
    let far = [fault(EVERY_EXCUSE, 0, 3000), fault(EVERY_EXCUSE, 5600, 5700)];
    for other in far.into_iter().chain([fault(&[Excuse::TicketLost], 5100, 5200)]) {
        assert_finds(&[Breach::Overlap], overlap(other));
    }
}

#[test]
fn a_break_excuses_an_overlap_only_if_it_is_at_once_and_of_that_holder() {
    let breaking = |token, now| Event::Breaking { name: "stock".into(), token, at: ms(10), now };
    let told = || Event::Lost { id: Id(1, 0), at: ms(20) };
    let history = |breaking, released| {
        [exclusive(1, 1, 0), breaking, told(), release(1, released), exclusive(2, 2, 30)]
    };
    assert_finds(&[], history(breaking(1, false), 30));
    assert_finds(&[Breach::Overlap], history(breaking(1, false), 31));
    assert_finds(&[], history(breaking(1, true), 31));
    assert_finds(&[Breach::TicketVanished, Breach::Overlap], history(breaking(7, true), 31));
    let third = history(breaking(1, true), 31).into_iter().chain([exclusive(3, 3, 40)]);
    assert_finds(&[Breach::Overlap], third);
}

/// Worker 1 asks at 0, is seen in the queue at 10, and is granted at 500.
fn waiter(mode: Mode, joined_by: Option<u64>) -> [Event; 2] {
    let granted = Event::Granted(Grant { asked: ms(0), ..grant(1, mode, 9, 500) });
    [granted, Event::Queued { id: Id(1, 0), seen: ms(10), joined_by: joined_by.map(ms) }]
}

fn passes(worker: u32, mode: Mode, asked: u64) -> Grant {
    Grant { asked: ms(asked), until: ms(400), ..grant(worker, mode, 1, 300) }
}

#[test]
fn a_waiter_that_is_overtaken() {
    let history = |own, later: &[Grant]| {
        waiter(own, Some(5))
            .into_iter()
            .chain(later.iter().cloned().map(Event::Granted))
            .collect::<Vec<_>>()
    };
    let (writer, reader, permit) = (Mode::Exclusive, Mode::Shared, Mode::Permit(2));
    assert_finds(&[], history(writer, &[passes(2, writer, 10)]));
    assert_finds(&[], history(reader, &[passes(2, reader, 11)]));
    assert_finds(&[], history(permit, &[passes(2, permit, 11)]));
    for (own, other) in [(writer, writer), (writer, reader), (reader, writer)] {
        assert_finds(&[Breach::Overtaken], history(own, &[passes(2, other, 11)]));
    }
    assert_finds(&[Breach::Overtaken], history(permit, &[2, 3].map(|it| passes(it, permit, 11))));

    let peer = |peer| [Grant { work: Work::Peer(peer), ..passes(2, writer, 11) }];
    assert_finds(&[], history(writer, &peer(Peer::Redisson)));
    assert_finds(&[Breach::Overtaken], history(writer, &peer(Peer::Released)));
}

#[test]
fn a_waiter_loses_its_place_only_if_it_may_have_lapsed() {
    let history = |joined_by, fault| {
        let later = Event::Granted(passes(2, Mode::Exclusive, 100));
        waiter(Mode::Exclusive, joined_by).into_iter().chain([later, fault]).chain(healthy(1, 600))
    };
    for trouble in [pause(1, 20, 90), fault(&[], 20, 90)] {
        assert_finds(&[], history(Some(200), trouble.clone()));
        assert_finds(&[], history(None, trouble.clone()));
        assert_finds(&[Breach::Overtaken], history(Some(99), trouble));
    }
    assert_finds(&[Breach::Overtaken], history(Some(200), pause(3, 20, 90)));
}

fn call(worker: u32, at: u64, retries: bool, answer: Answer) -> [Event; 2] {
    let id = Id(worker, 0);
    let called = Event::Called { id, key: "k".into(), at: ms(at), retries };
    [called, Event::Answered { id, at: ms(at + 10), answer }]
}

#[test]
fn an_interruption_with_no_work_before_it() {
    let found = &[Breach::FalselyInterrupted];
    let history = |first, (at, retries, second), more: &[Event]| {
        let calls = [call(1, 100, retries, first), call(2, at, retries, second)];
        [&calls.concat(), more].concat().into_iter().chain(healthy(1, 9000))
    };
    let [ran, retried] = [false, true].map(|it| Answer::Claimed { after_interruption: it });
    let refused = |at| (at, false, Answer::Refused);
    assert_finds(found, call(1, 0, false, Answer::Refused));
    assert_finds(&[], history(ran, refused(200), &[]));
    let failed = [Event::Withdrawn { id: Id(1, 0), at: ms(150) }];
    assert_finds(&[], history(ran, refused(140), &failed));
    assert_finds(found, history(ran, refused(200), &failed));
    assert_finds(found, history(Answer::None, refused(200), &[]));
    assert_finds(found, history(Answer::None, (200, true, retried), &[]));
    assert_finds(found, history(Answer::None, refused(200), &[pause(3, 105, 1000)]));

    // A caller that is in trouble cannot take its mark back, until it has recovered.
    let paused = [pause(1, 105, 1000)];
    assert_finds(&[], history(Answer::None, refused(6999), &paused));
    assert_finds(found, history(Answer::None, refused(7000), &paused));
    assert_finds(&[], history(Answer::None, (7000, true, retried), &paused));
    let [killed, _] = call(1, 100, false, Answer::None);
    assert_finds(&[], healthy(1, 100).chain([killed]).chain(call(2, 9000, false, Answer::Refused)));
}

#[test]
fn a_token_that_falls_or_repeats_even_after_a_loss_of_data() {
    for token in [6, 7] {
        let history =
            [exclusive(1, 7, 0), fault(EVERY_EXCUSE, 1000, 1500), exclusive(2, token, 2000)];
        assert_finds(&[Breach::TokenFell], history);
    }
    let waited = Grant { asked: ms(0), ..grant(2, Mode::Exclusive, 6, 2000) };
    assert_finds(&[Breach::TokenFell], [exclusive(1, 7, 10), Event::Granted(waited)]);
}

#[test]
fn a_guard_that_promises_its_whole_lease() {
    let greedy = Grant { until: ms(1990), ..grant(1, Mode::Exclusive, 1, 0) };
    assert_finds(&[Breach::NoMargin], [Event::Granted(greedy)]);
}

#[test]
fn a_guard_that_is_lost_before_its_deadline() {
    let lost = |at| Event::Lost { id: Id(1, 0), at: ms(at) };
    assert_finds(&[], [exclusive(1, 1, 0), lost(1000)]);
    assert_finds(&[Breach::TicketVanished], [exclusive(1, 1, 0), lost(999)]);
    assert_finds(&[], [exclusive(1, 1, 0), fault(&[Excuse::TicketLost], 5, 9), lost(999)]);
    assert_finds(&[Breach::TicketVanished], [exclusive(1, 1, 0), fault(&[], 5, 9), lost(999)]);
}

#[test]
fn a_lost_update_and_a_doubled_effect_are_never_excused() {
    assert_finds(&[], [credited(1, 1), credited(2, 2)]);
    assert_finds(
        &[Breach::UpdateLost],
        [credited(1, 1), fault(EVERY_EXCUSE, 0, 9), credited(1, 2)],
    );
    let effect = |key: &str| Event::Effect { key: key.into() };
    assert_finds(&[], [effect("a"), effect("b")]);
    assert_finds(&[Breach::EffectTwice], [effect("a"), fault(EVERY_EXCUSE, 0, 9), effect("a")]);
}

#[test]
fn a_request_applies_once_and_as_its_caller_was_told() {
    let id = Id(1, 0);
    let (applied, served) = (|token| Event::Applied { id, token }, Event::Served { id, token: 7 });
    for sound in [vec![served.clone(), applied(7)], vec![applied(7)], vec![Event::LeftOut { id }]] {
        assert_finds(&[], sound);
    }
    assert_finds(&[Breach::AppliedTwice], [applied(7), fault(EVERY_EXCUSE, 0, 9), applied(8)]);
    assert_finds(&[Breach::FalseAnswer], [served.clone(), fault(EVERY_EXCUSE, 0, 9)]);
    assert_finds(&[Breach::FalseAnswer], [served, applied(8)]);
    assert_finds(&[Breach::FalseAnswer], [Event::LeftOut { id }, applied(7)]);
}

#[test]
fn work_that_runs_again() {
    assert_finds(&[], [ran(1, 0, true), ran(2, 10, true), recorded(2, 20), recorded(2, 30)]);
    assert_finds(&[Breach::RanTwice], [ran(1, 0, false), ran(2, 10, false)]);
    assert_finds(&[Breach::RanTwice], [ran(1, 0, true), recorded(1, 5), ran(2, 10, true)]);
    let two_results = [ran(1, 0, true), ran(2, 10, true), recorded(2, 20), recorded(1, 30)];
    assert_finds(&[Breach::RanTwice], two_results);
}

#[test]
fn only_a_fault_that_loses_records_excuses_a_rerun() {
    let history = |fault| [ran(1, 3000, false), recorded(1, 3005), fault, ran(2, 3010, false)];
    assert_finds(&[], history(fault(&[Excuse::RecordLost], 3006, 3009)));
    assert_finds(&[Breach::RanTwice], history(fault(&[Excuse::RecordLost], 0, 9)));
    assert_finds(&[Breach::RanTwice], history(fault(&[Excuse::TicketLost], 3006, 3009)));
}

#[test]
fn a_task_that_is_not_served_in_time() {
    let history = |tasks: [Work; 2], times: &[u64]| {
        let grants = times.iter().zip(0..).map(|(&at, task)| {
            let (id, work) = (Id(1, task as u64), tasks[task]);
            Event::Granted(Grant { id, task, work, ..grant(1, Mode::Shared, 0, at) })
        });
        let started = Event::Started { worker: 1, tasks: tasks.into() };
        [started].into_iter().chain(grants).collect::<Vec<_>>()
    };
    let (alike, unlike) = ([Work::Mutex; 2], [Work::Mutex, Work::RunOnce]);
    assert_finds(&[], history(unlike, &[0, 40_000]));
    assert_finds(&[Breach::Stalled], history(unlike, &[0, 40_001]));
    assert_finds(&[Breach::Stalled], history(unlike, &[0]));
    assert_finds(&[Breach::Starved], history(alike, &[0]));
    assert_finds(&[Breach::Starved], history([Work::Batch; 2], &[0]));
    assert_eq!(check(&[]).violations[0].breach, Breach::Stalled);
}

#[test]
fn a_ticket_that_is_left_and_an_error_that_no_fault_explains() {
    assert_finds(&[], [Event::Left { worker: 1, names: vec![] }]);
    assert_finds(&[Breach::TicketLeft], [Event::Left { worker: 1, names: vec!["stock".into()] }]);
    let failed = Event::Failed { worker: 1, at: ms(0), error: "syntax".into() };
    assert_finds(&[Breach::UnexpectedError], [failed]);
}
