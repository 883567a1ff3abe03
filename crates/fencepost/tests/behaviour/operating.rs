//! What an operator does: `status`, `list`, breaking a lock, and `diagnose`.

use fencepost::Severity;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(status_shows_the_holder_and_the_waiters_in_order).on_each_primitive(),
        case!(list_has_the_names_in_use_under_a_prefix),
        case!(a_prefix_is_not_a_pattern),
        case!(breaking_now_grants_the_next_and_tells_the_holder).on_each_primitive(),
        case!(a_release_reports_a_break_it_had_not_heard_of).on_each_primitive(),
        case!(a_broken_holder_keeps_its_place_until_it_has_stopped).on_each_primitive(),
        case!(a_broken_holder_that_had_not_heard_frees_its_place_by_releasing),
        case!(a_broken_holder_that_never_stops_keeps_its_place_for_a_lease),
        case!(a_stale_token_breaks_nothing),
        case!(force_removes_every_holder_and_no_waiter),
        case!(diagnose_passes_a_working_store),
    ]
}

async fn status_shows_the_holder_and_the_waiters_in_order(env: Env) {
    let free = env.status().await;
    assert_eq!((free.name.as_str(), free.holders.len(), free.waiters.len()), (NAME, 0, 0));

    let client = env.client().await;
    let odd = "\"a\\b\" 'c' \0\n\t\u{1b}[0m %s ${x} |,: 锁🔒";
    let longest = "é".repeat(512);
    let guard = env.lock(&client).label(odd).await.unwrap();
    let _first = env.enqueue(env.rival(&client).label(&longest)).await;
    let _second = env.enqueue(env.lock(&client)).await;
    sleep(ms(300)).await;

    let status = env.status().await;
    let seen = status.holders.iter().chain(&status.waiters);
    let (mode, rival_mode) = (env.primitive.mode(), env.primitive.rival().mode());
    assert_eq!(
        seen.clone().map(|it| (it.mode, it.token, it.label.as_deref())).collect::<Vec<_>>(),
        [
            (mode, Some(guard.token()), Some(odd)),
            (rival_mode, None, Some(&longest)),
            (mode, None, None)
        ]
    );
    for participant in seen {
        assert_eq!(participant.pid, Some(std::process::id()));
        assert!(participant.host.is_some() && !participant.foreign, "{participant:?}");
        assert!((ms(200)..secs(120)).contains(&participant.age.unwrap()), "{participant:?}");
        assert!(!participant.to_string().contains(char::is_control));
    }
}

async fn listed(client: &Client, prefix: &str) -> Vec<String> {
    client.list(prefix).await.unwrap().into_iter().map(|status| status.name).collect()
}

async fn list_has_the_names_in_use_under_a_prefix(env: Env) {
    let client = env.client().await;
    let names = ["/locks/a", "job", "job/1", "jobs"];
    let mut guards = Vec::new();
    for (name, primitive) in names.into_iter().zip(Primitive::ALL) {
        guards.push(primitive.acquire(&client, name).await.unwrap());
    }
    client.mutex("job/done").lock().await.unwrap().release().await.unwrap();
    let _waiter = Waiter::start(client.rwlock("job").read());
    env.until_queue_of("job", 1, 1).await;

    let onlooker = env.observer().await;
    assert_eq!(listed(onlooker, "").await, names);
    assert_eq!(listed(onlooker, "job").await, names[1..]);
    assert_eq!(listed(onlooker, "job/").await, ["job/1"]);
    assert_eq!(listed(onlooker, "/lo").await, ["/locks/a"]);
    assert_eq!(listed(onlooker, "JOB").await, [""; 0]);
    let job = &onlooker.list("job").await.unwrap()[0];
    assert_eq!((job.holders[0].token, job.waiters.len()), (Some(guards[1].token()), 1));
}

async fn a_prefix_is_not_a_pattern(env: Env) {
    let client = env.client().await;
    let names = ["a%", "a*", "a?", "a[b]", "a\\", "a_", "ab", "aé"];
    let mut guards = Vec::new();
    for name in names {
        guards.push(client.mutex(name).lock().await.unwrap());
    }
    for name in names {
        assert_eq!(listed(&client, name).await, [name]);
    }
}

async fn breaking_now_grants_the_next_and_tells_the_holder(env: Env) {
    let (a, b) = (env.client_with(SHORT).await, env.client().await);
    let guard = env.lock(&a).label("stuck").await.unwrap();
    let next = env.enqueue(env.rival(&b)).await;
    let broken = b.break_lock(NAME, guard.token()).now().await.unwrap().expect("it was the holder");
    assert_eq!(broken.label.as_deref(), Some("stuck"));

    let next = next.granted().await;
    if env.primitive.mode() == fencepost::Mode::Exclusive {
        assert!(next.token() > guard.token());
    }
    assert_eq!(promptly("it is told", guard.lost()).await.kind(), ErrorKind::Lost);
    assert_eq!(kind_of(guard.release().await), ErrorKind::Lost);
    assert!(env.is_taken().await);
    next.release().await.unwrap();
}

async fn a_release_reports_a_break_it_had_not_heard_of(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let guard = env.lock(&a).await.unwrap();
    assert_eq!(b.force_break(NAME).now().await.unwrap().len(), 1);
    let successor = env.rival(&b).await.unwrap();
    assert_eq!(kind_of(guard.release().await), ErrorKind::Lost);
    assert!(env.is_taken().await);
    successor.release().await.unwrap();
}

async fn a_broken_holder_keeps_its_place_until_it_has_stopped(env: Env) {
    // It hears within a third of this, which leaves the rest for it to stop in.
    let (a, b) = (env.client_with(secs(12)).await, env.client().await);
    let guard = env.lock(&a).label("stuck").await.unwrap();
    let (token, next) = (guard.token(), env.enqueue(env.rival(&b)).await);
    for _ in 0..2 {
        let broken = b.break_lock(NAME, token).await.unwrap().expect("it is the holder");
        assert_eq!(broken.label.as_deref(), Some("stuck"));
    }
    promptly("it is told", guard.lost()).await;

    let status = env.status().await;
    let holders: Vec<_> = status.holders.iter().map(|it| (it.token, it.broken)).collect();
    assert_eq!(holders, [(Some(token), true)]);
    assert!(next.is_waiting());
    drop(guard);
    let _next = next.granted().await;
}

async fn a_broken_holder_that_had_not_heard_frees_its_place_by_releasing(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let guard = env.lock(&a).await.unwrap();
    let (token, next) = (guard.token(), env.enqueue(env.lock(&b)).await);
    assert_eq!(b.force_break(NAME).await.unwrap().len(), 1);
    assert!(env.is_taken().await && next.is_waiting());
    assert_eq!(kind_of(guard.release().await), ErrorKind::Lost);

    // An operator who will not wait can still remove a place that is being kept.
    let next = next.granted().await;
    assert!(next.token() > token);
    b.force_break(NAME).await.unwrap();
    assert!(b.force_break(NAME).now().await.unwrap()[0].broken);
    assert!(!env.is_taken().await);
}

async fn a_broken_holder_that_never_stops_keeps_its_place_for_a_lease(env: Env) {
    let (a, b) = (env.host(SHORT).await, env.client().await);
    let guard = env.lock(&a.client).await.unwrap();
    let next = env.enqueue(env.lock(&b)).await;
    a.freeze();
    b.force_break(NAME).await.unwrap();
    let _next = next.granted().await;
    assert_eq!(kind_of(guard.check()), ErrorKind::Lost);
}

async fn a_stale_token_breaks_nothing(env: Env) {
    let client = env.client().await;
    let stale = env.lock(&client).await.unwrap().token();
    let guard = env.lock(&client).await.unwrap();
    assert!(client.break_lock(NAME, stale).await.unwrap().is_none());
    assert!(client.break_lock("free", guard.token()).await.unwrap().is_none());
    assert!(client.force_break("free").await.unwrap().is_empty());
    guard.release().await.unwrap();
}

async fn force_removes_every_holder_and_no_waiter(env: Env) {
    let lock = env.client().await.rwlock(NAME);
    let _readers = (lock.read().await.unwrap(), lock.read().await.unwrap());
    let writer = env.enqueue(lock.write()).await;
    let behind = env.enqueue(lock.read()).await;
    assert_eq!(env.observer().await.force_break(NAME).now().await.unwrap().len(), 2);
    let writer = writer.granted().await;
    assert!(behind.is_waiting());
    writer.release().await.unwrap();
    let _behind = behind.granted().await;
}

async fn diagnose_passes_a_working_store(env: Env) {
    let client = env.client().await;
    let diagnosis = client.diagnose().await.unwrap();
    assert!(!diagnosis.server.is_empty() && diagnosis.round_trip.is_some(), "{diagnosis:?}");
    for finding in &diagnosis.findings {
        assert!(finding.severity < Severity::Error && !finding.remedy.is_empty(), "{finding:?}");
    }
    assert_eq!(listed(&client, "").await, [""; 0]);
}
