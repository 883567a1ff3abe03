//! A lock that is held by no process, between `detach` and `resume`.

use fencepost::{Error, Handle, Owner};
use tokio::time::Instant;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    let detaching = [
        case!(a_detached_lock_outlives_its_client_and_is_resumed_once),
        case!(each_kind_of_lock_is_detached_whole),
        case!(a_detached_lock_ends_when_its_time_is_up_unless_extended),
        case!(a_broken_detached_lock_is_lost_and_its_release_frees_the_place),
        case!(a_bad_handle_or_call_changes_nothing),
        case!(a_cancelled_detach_leaves_nothing_held),
    ];
    let mut cases = detaching.map(Case::without_sessions).to_vec();
    cases.push(case!(a_move_whose_reply_is_lost_happens_once).needs(Need::Link).without_sessions());
    cases.push(case!(a_store_says_beforehand_whether_it_can_detach));
    cases
}

const HOUR: Duration = secs(3600);

async fn detached(client: &Client, duration: Duration) -> Handle {
    client.mutex(NAME).lock().await.unwrap().detach(duration).await.unwrap()
}

async fn a_store_says_beforehand_whether_it_can_detach(env: Env) {
    let client = env.client().await;
    let refusal = client.check_detachable().err().map(|error| error.to_string());
    assert_eq!(
        refusal.as_ref().map(|why| why.contains("session")),
        env.has_sessions().then_some(true)
    );
    match client.mutex(NAME).lock().await.unwrap().detach(HOUR).await {
        Ok(handle) => assert!(refusal.is_none() && client.release(&handle).await.is_ok()),
        Err(error) => assert_eq!(Some(error.to_string()), refusal),
    }
    env.until_queue(0, 0).await;
}

async fn a_detached_lock_outlives_its_client_and_is_resumed_once(env: Env) {
    let first = env.client_with(SHORT).await;
    let guard = first.mutex(NAME).lock().label("deploy").await.unwrap();
    let (token, view) = (guard.token(), guard.held());
    let waiter = env.enqueue(env.lock(&env.client().await)).await;
    let stored = serde_json::to_string(&guard.detach(HOUR).await.unwrap()).unwrap();
    assert_eq!(kind_of(view.check()), ErrorKind::Lost);
    first.close().await.unwrap();
    drop(first);
    sleep(SHORT + secs(1)).await;
    assert!(env.is_taken().await && waiter.is_waiting());

    let handle: Handle = serde_json::from_str(&stored).unwrap();
    let (a, b) = (env.client_with(SHORT).await, env.client_with(SHORT).await);
    let guard = match tokio::join!(a.resume(&handle), b.resume(&handle)) {
        (Ok(guard), Err(error)) | (Err(error), Ok(guard)) if error.kind() == ErrorKind::Lost => {
            guard
        }
        both => panic!("not one winner: {both:?}"),
    };
    assert_eq!((guard.token(), handle.token()), (token, token));
    assert_eq!(kind_of(a.extend(&handle, HOUR).await), ErrorKind::Lost);
    assert_eq!(kind_of(a.release(&handle).await), ErrorKind::Lost);
    sleep(SHORT + secs(1)).await;
    assert_eq!(env.fresh_status().await.holders[0].label.as_deref(), Some("deploy"));
    assert!(waiter.is_waiting());
    guard.release().await.unwrap();
    assert!(waiter.granted().await.token() > token);
}

async fn each_kind_of_lock_is_detached_whole(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    for (acquire, tickets) in
        [(a.rwlock(NAME).write(), 1), (a.semaphore(NAME, 4).acquire_many(3), 3)]
    {
        let handle = acquire.await.unwrap().detach(HOUR).await.unwrap();
        b.extend(&handle, 2 * HOUR).await.unwrap();
        let again = b.resume(&handle).await.unwrap().detach(HOUR).await.unwrap();
        assert_eq!(again.token(), handle.token());
        assert_eq!(env.fresh_status().await.holders.len(), tickets);
        a.release(&again).await.unwrap();
        assert!(env.fresh_status().await.holders.is_empty());
    }
    let handle = a.rwlock(NAME).write().await.unwrap().detach(HOUR).await.unwrap();
    let _reader = b.resume(&handle).await.unwrap().downgrade().await.unwrap();
    assert!(a.rwlock(NAME).try_read().await.unwrap().is_some());
}

async fn a_detached_lock_ends_when_its_time_is_up_unless_extended(env: Env) {
    // The client's own lease is far longer, so the time is set and not merely raised.
    let client = env.client().await;
    let kept = client.mutex("kept").lock().await.unwrap().detach(SHORT).await.unwrap();
    client.extend(&kept, HOUR).await.unwrap();
    client.extend(&kept, secs(1)).await.unwrap();
    let started = Instant::now();
    let handle = detached(&client, SHORT).await;

    mostly_waits();
    let successor = promptly("its end", env.lock(&client)).await.unwrap();
    assert!(started.elapsed() >= SHORT - ms(10), "{:?}", started.elapsed());
    assert_eq!(kind_of(client.extend(&handle, HOUR).await), ErrorKind::Lost);
    let lost = client.resume(&handle).await.unwrap_err();
    assert_eq!((lost.kind(), lost.name()), (ErrorKind::Lost, Some(NAME)));
    successor.release().await.unwrap();
    client.release(&kept).await.unwrap();
}

async fn a_broken_detached_lock_is_lost_and_its_release_frees_the_place(env: Env) {
    let client = env.client().await;
    let handle = detached(&client, HOUR).await;
    let waiter = env.enqueue(env.lock(&client)).await;
    assert_eq!(client.force_break(NAME).await.unwrap().len(), 1);
    assert_eq!(kind_of(client.extend(&handle, HOUR).await), ErrorKind::Lost);
    assert_eq!(kind_of(client.resume(&handle).await), ErrorKind::Lost);
    assert!(waiter.is_waiting());
    assert_eq!(kind_of(client.release(&handle).await), ErrorKind::Lost);
    let _successor = waiter.granted().await;
}

async fn a_bad_handle_or_call_changes_nothing(env: Env) {
    let (client, owner) = (env.client().await, Owner::new());
    let outer = client.mutex(NAME).lock().owner(&owner).await.unwrap();
    let inner = client.mutex(NAME).lock().owner(&owner).await.unwrap();
    assert_eq!(kind_of(inner.detach(HOUR).await), ErrorKind::Invalid);
    let handle = outer.detach(HOUR).await.unwrap();

    let text = handle.to_string();
    let parse = |text: &str| text.parse::<Handle>().map_err(|error: Error| error.kind());
    assert_eq!(parse(&format!("\u{feff} \"{text}\"\r\n")), Ok(handle.clone()));
    for at in 0..text.len() {
        assert_eq!(parse(&text[..at]), Err(ErrorKind::Invalid));
        assert_eq!(parse(&format!("{}~{}", &text[..at], &text[at + 1..])), Err(ErrorKind::Invalid));
    }
    assert_eq!(parse(&text.replacen('1', "2", 1)), Err(ErrorKind::Incompatible));
    assert_eq!(kind_of(handle.expect_name("another")), ErrorKind::Invalid);
    let stranger = env.builder().namespace("another").connect_lazy().unwrap();
    assert_eq!(kind_of(stranger.release(&handle).await), ErrorKind::Invalid);
    assert_eq!(kind_of(client.extend(&handle, 25 * HOUR).await), ErrorKind::Invalid);
    client.release(handle.expect_name(NAME).unwrap()).await.unwrap();
}

async fn a_cancelled_detach_leaves_nothing_held(env: Env) {
    let client = env.client().await;
    for has_moved in [false, true] {
        let guard = env.lock(&client).await.unwrap();
        let mut detaching = Box::pin(guard.detach(HOUR));
        if let std::task::Poll::Ready(handle) = futures_util::poll!(&mut detaching) {
            client.release(&handle.unwrap()).await.unwrap();
        } else if has_moved {
            // A client's requests about one name are answered in order.
            assert!(env.try_lock(&client).await.unwrap().is_none());
        }
        drop(detaching);
        env.until_queue(0, 0).await;
    }
}

async fn a_move_whose_reply_is_lost_happens_once(env: Env) {
    let (client, link) = env.linked(LONG).await;
    let warm = detached(&client, HOUR).await;
    let guard = client.resume(&warm).await.unwrap();
    let lose_a_reply = || {
        link.swallow(Direction::Replies);
        let (link, before) = (&link, link.bytes(Direction::Requests));
        async move {
            wait::until("the request", || async { link.bytes(Direction::Requests) > before }).await;
            link.reset();
            link.heal();
        }
    };
    let ((), handle) = tokio::join!(lose_a_reply(), guard.detach(HOUR));
    let handle = handle.unwrap();
    let ((), guard) = tokio::join!(lose_a_reply(), client.resume(&handle));
    assert_eq!(env.fresh_status().await.holders.len(), 1);
    guard.unwrap().release().await.unwrap();
    env.until_queue(0, 0).await;
}
