//! `lock_all` and elections.

mod blocking;
mod sendable;
mod tour;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use fencepost::{Error, Owner};
use futures_util::future::join_all;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    let own = vec![
        case!(names_in_different_slots_are_all_held),
        case!(opposite_transfers_never_deadlock),
        case!(lock_all_takes_none_if_one_is_busy),
        case!(lock_all_starts_over_if_it_loses_one_while_it_waits),
        case!(the_loss_of_one_lock_stops_the_work_and_frees_the_rest),
        case!(lock_all_takes_any_list_of_good_names),
        case!(candidates_lead_in_turn),
        case!(a_dead_leader_is_succeeded),
        case!(a_deposed_leader_is_told),
    ];
    [own, blocking::cases(), sendable::cases(), tour::cases()].concat()
}

async fn is_free(client: &Client, name: &str) -> bool {
    client.status(name).await.unwrap().holders.is_empty()
}

async fn names_in_different_slots_are_all_held(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let names: Vec<_> = (0..12).map(|n| format!("account/{n}")).collect();
    let all = a.lock_all(&names).label("audit").await.unwrap();
    assert!(all.iter().map(|(name, _)| name).is_sorted());
    assert!(all.token("account/12").is_none() && all.remaining() > Duration::ZERO);
    for name in &names {
        let holder = &b.status(name).await.unwrap().holders[0];
        assert_eq!((holder.token, holder.label.as_deref()), (all.token(name), Some("audit")));
        assert!(b.mutex(name).try_lock().await.unwrap().is_none());
    }
    let view = all.held();
    all.release().await.unwrap();
    assert_eq!(kind_of(view.check()), ErrorKind::Lost);
    b.lock_all(&names).timeout(Duration::ZERO).await.unwrap().release().await.unwrap();
}

async fn opposite_transfers_never_deadlock(env: Env) {
    let inside = AtomicBool::new(false);
    let transfers = async |names: [&str; 2]| {
        let client = env.client().await;
        for _ in 0..10 {
            let transfer = client.lock_all(names).run(async |_| {
                assert!(!inside.swap(true, SeqCst));
                sleep(ms(2)).await;
                Ok::<_, Error>(inside.swap(false, SeqCst))
            });
            assert!(promptly("a transfer", transfer).await.unwrap());
        }
    };
    join_all([["a", "b"], ["b", "a"], ["b", "a"]].map(transfers)).await;
}

async fn lock_all_takes_none_if_one_is_busy(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let _obstacle = b.mutex("b").lock().label("obstacle").await.unwrap();
    mostly_waits();
    for timeout in [SHORT, Duration::ZERO] {
        // A call that is out of time waits only a moment to learn who holds.
        let busy = wait::until_some("an error that names a holder", || async {
            let busy = a.lock_all(["c", "b", "a"]).timeout(timeout).await.unwrap_err();
            assert_eq!(busy.kind(), ErrorKind::Busy, "{busy}");
            (!busy.holders().is_empty()).then_some(busy)
        })
        .await;
        assert_eq!(busy.holders()[0].label.as_deref(), Some("obstacle"), "{busy}");
        env.until_queue_of("a", 0, 0).await;
    }
    let waiting = tokio::spawn(a.lock_all(["c", "b", "a"]));
    env.until_queue_of("b", 1, 1).await;
    assert!(!is_free(&b, "a").await && is_free(&b, "c").await);
    waiting.abort();
    env.until_queue_of("a", 0, 0).await;
    env.until_queue_of("b", 1, 0).await;
}

async fn lock_all_starts_over_if_it_loses_one_while_it_waits(env: Env) {
    let (a, b) = (env.client_with(SHORT).await, env.client().await);
    let (obstacle, owner) = (b.mutex("b").lock().await.unwrap(), Owner::new());
    let waiting = tokio::spawn(a.lock_all(["a", "b"]).owner(&owner));
    env.until_queue_of("b", 1, 1).await;
    // Shares the ticket, which shows when its client has heard of the loss.
    let first = a.mutex("a").lock().owner(&owner).await.unwrap();
    b.force_break("a").await.unwrap();
    promptly("the loss", first.lost()).await;
    let lost = first.token();
    drop((first, obstacle));

    let all = promptly("both are held", waiting).await.unwrap().unwrap();
    assert!(all.token("a") > Some(lost));
    all.release().await.unwrap();
}

async fn the_loss_of_one_lock_stops_the_work_and_frees_the_rest(env: Env) {
    let (a, b) = (env.client_with(SHORT).await, env.client().await);
    let outcome = a.lock_all(["a", "b", "c"]).run(async |_| {
        b.force_break("b").await?;
        std::future::pending::<fencepost::Result<()>>().await
    });
    assert_eq!(kind_of(promptly("the work is stopped", outcome).await), ErrorKind::Lost);

    let all = promptly("the rest are free", a.lock_all(["a", "b", "c"])).await.unwrap();
    b.force_break("a").await.unwrap();
    promptly("the loss", all.lost()).await;
    assert_eq!(kind_of(all.release().await), ErrorKind::Lost);
    env.until_queue_of("c", 0, 0).await;
}

async fn lock_all_takes_any_list_of_good_names(env: Env) {
    let a = env.client().await;
    assert_eq!(kind_of(a.lock_all(["a", ""]).await), ErrorKind::Invalid);
    assert!(is_free(&a, "a").await);
    for (names, count) in [(&[][..], 0), (&["a", "a"], 1), (&["/a", "a"], 2)] {
        let all = promptly("the locks", a.lock_all(names)).await.unwrap();
        assert_eq!(all.iter().count(), count);
        assert!(names.iter().all(|name| all.get(name).is_some()));
        all.release().await.unwrap();
    }
}

async fn candidates_lead_in_turn(env: Env) {
    let (a, b) = (env.client().await.election(NAME), env.client().await.election(NAME));
    let onlooker = env.observer().await.election(NAME);
    assert_eq!(onlooker.leader().await.unwrap(), None);
    let (first, lead) = tokio::join!(onlooker.changed(None), a.campaign("höst \"a\"\n"));
    let (first, lead) = (first.unwrap().unwrap(), lead.unwrap());
    assert_eq!((first.value.as_str(), first.token), ("höst \"a\"\n", Some(lead.token())));

    assert_eq!(kind_of(b.campaign("b").timeout(Duration::ZERO).await), ErrorKind::Busy);
    assert_eq!(kind_of(b.campaign("b".repeat(1025)).await), ErrorKind::Invalid);
    let runner_up = tokio::spawn(b.campaign("b"));
    env.until_queue(1, 1).await;
    assert!(tokio::time::timeout(secs(1), onlooker.changed(Some(&first))).await.is_err());

    lead.resign().await.unwrap();
    let lead = promptly("the next leads", runner_up).await.unwrap().unwrap();
    let second = promptly("the change", onlooker.changed(Some(&first))).await.unwrap().unwrap();
    assert!(second.value == "b" && second.token > first.token);
    drop(lead);
    assert_eq!(promptly("nobody leads", onlooker.changed(Some(&second))).await.unwrap(), None);
}

async fn a_dead_leader_is_succeeded(env: Env) {
    let (a, b) = (env.host(SHORT).await, env.client().await.election(NAME));
    let old = a.client.election(NAME).campaign("same").await.unwrap();
    let known = b.leader().await.unwrap();
    a.crash();
    let new = promptly("a successor", b.campaign("same")).await.unwrap();
    assert!(old.check().is_err() && new.token() > old.token());
    let seen = promptly("the change", b.changed(known.as_ref())).await.unwrap();
    assert_eq!(seen.unwrap().token, Some(new.token()));
}

async fn a_deposed_leader_is_told(env: Env) {
    let (a, operator) = (env.client_with(SHORT).await, env.client().await);
    let term = a.election(NAME).campaign("a").run(async |held| {
        operator.break_lock(NAME, held.token()).await?.unwrap();
        std::future::pending::<fencepost::Result<()>>().await
    });
    assert_eq!(kind_of(promptly("the term ends", term).await), ErrorKind::Lost);
}
