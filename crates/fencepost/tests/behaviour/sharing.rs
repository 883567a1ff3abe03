//! Readers, writers and permits.

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_reader_waits_behind_an_earlier_writer),
        case!(a_cancelled_writer_admits_the_readers_behind_it),
        case!(a_mutex_counts_as_a_writer),
        case!(a_downgrade_keeps_a_queued_writer_out),
        case!(a_downgrade_admits_the_readers_next_in_line),
        case!(only_a_write_guard_downgrades),
        case!(a_detached_reader_still_shares_and_keeps_writers_out).without_sessions(),
        case!(any_permit_that_returns_admits_the_next),
        case!(a_second_limit_is_refused_while_the_first_is_in_use),
        case!(a_semaphore_and_a_mutex_of_one_name_exclude_each_other),
    ]
}

async fn a_reader_waits_behind_an_earlier_writer(env: Env) {
    let (a, b) = (env.client().await.rwlock(NAME), env.client().await.rwlock(NAME));
    let readers = (a.read().await.unwrap(), b.try_read().await.unwrap().unwrap());
    let writer = env.enqueue(b.write()).await;
    assert!(a.try_read().await.unwrap().is_none());
    let late = [env.enqueue(a.read()).await, env.enqueue(b.read()).await];

    readers.1.release().await.unwrap();
    env.until_queue(1, 3).await;
    assert!(writer.is_waiting());
    readers.0.release().await.unwrap();
    let writer = writer.granted().await;
    assert!(late.iter().all(Waiter::is_waiting));

    writer.release().await.unwrap();
    let [first, second] = late;
    let _together = (first.granted().await, second.granted().await);
}

async fn a_cancelled_writer_admits_the_readers_behind_it(env: Env) {
    let (a, b) = (env.client().await.rwlock(NAME), env.client().await.rwlock(NAME));
    let _reader = a.read().await.unwrap();
    let writer = env.enqueue(b.write()).await;
    let late = env.enqueue(a.read()).await;
    drop(writer);
    let _late = late.granted().await;
}

async fn a_mutex_counts_as_a_writer(env: Env) {
    use Primitive::{Mutex, Read, Write};
    let (a, b) = (env.client().await, env.client().await);
    for (first, second) in [(Mutex, Read), (Mutex, Write), (Read, Mutex), (Write, Mutex)] {
        let guard = first.acquire(&a, NAME).await.unwrap();
        assert!(second.try_acquire(&b, NAME).await.unwrap().is_none(), "{first:?}, {second:?}");
        let waiter = env.enqueue(second.acquire(&b, NAME)).await;
        guard.release().await.unwrap();
        waiter.granted().await.release().await.unwrap();
    }
}

async fn a_downgrade_keeps_a_queued_writer_out(env: Env) {
    let (a, b) = (env.client_with(SHORT).await, env.client().await);
    let writer = a.rwlock(NAME).write().await.unwrap();
    let (token, as_writer) = (writer.token(), writer.held());
    let next = env.enqueue(b.rwlock(NAME).write()).await;

    let reader = writer.downgrade().await.unwrap();
    assert_eq!(reader.token(), token);
    assert_eq!(kind_of(as_writer.check()), ErrorKind::Lost);
    sleep(a.lease() + secs(1)).await;
    reader.check().unwrap();
    assert!(next.is_waiting());

    reader.release().await.unwrap();
    assert!(next.granted().await.token() > token);
}

async fn a_downgrade_admits_the_readers_next_in_line(env: Env) {
    let (a, b) = (env.client().await.rwlock(NAME), env.client().await.rwlock(NAME));
    let writer = a.write().await.unwrap();
    let next = env.enqueue(b.read()).await;
    let behind = [env.enqueue(b.write()).await, env.enqueue(b.read()).await];
    let _readers = (writer.downgrade().await.unwrap(), next.granted().await);
    env.until_queue(2, 2).await;
    assert!(behind.iter().all(Waiter::is_waiting));
}

async fn only_a_write_guard_downgrades(env: Env) {
    let client = env.client().await;
    for primitive in [Primitive::Mutex, Primitive::Read, Primitive::Permit] {
        let name = format!("{primitive:?}");
        let guard = primitive.acquire(&client, &name).await.unwrap();
        assert_eq!(kind_of(guard.downgrade().await), ErrorKind::Invalid);
        env.until_queue_of(&name, 0, 0).await;
    }
}

async fn a_detached_reader_still_shares_and_keeps_writers_out(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let reader = a.rwlock(NAME).read().await.unwrap();
    let (token, detached) = (reader.token(), reader.detach(secs(3600)).await);
    if env.recipe.refuses_detached_readers {
        assert_eq!(kind_of(detached), ErrorKind::Invalid);
        return env.until_queue(0, 0).await;
    }
    a.close().await.unwrap();
    let other = b.rwlock(NAME).try_read().await.unwrap().expect("readers share");
    let writer = env.enqueue(b.rwlock(NAME).write()).await;
    other.release().await.unwrap();

    let reader = b.resume(&detached.unwrap()).await.unwrap();
    assert_eq!(reader.token(), token);
    env.until_queue(1, 1).await;
    assert_eq!(env.status().await.holders[0].mode, fencepost::Mode::Shared);
    assert!(writer.is_waiting());
    reader.release().await.unwrap();
    let _writer = writer.granted().await;
}

async fn any_permit_that_returns_admits_the_next(env: Env) {
    let (a, b) = (env.client().await.semaphore(NAME, 3), env.client().await.semaphore(NAME, 3));
    let mut permits = Vec::new();
    for semaphore in [&a, &b, &a] {
        permits.push(semaphore.try_acquire().await.unwrap().expect("there are three permits"));
    }
    assert!(b.try_acquire().await.unwrap().is_none());
    let mut waiters = Vec::new();
    for semaphore in [&b, &a, &b, &a] {
        waiters.push(env.enqueue(semaphore.acquire()).await);
    }
    for returned in [1, 2, 0, 2] {
        assert!(waiters.iter().all(Waiter::is_waiting));
        permits.remove(returned).release().await.unwrap();
        permits.push(waiters.remove(0).granted().await);
        env.until_queue(3, waiters.len()).await;
    }
}

async fn a_second_limit_is_refused_while_the_first_is_in_use(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let permit = a.semaphore(NAME, 17).acquire().await.unwrap();
    let error = b.semaphore(NAME, 23).acquire().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(["17", "23"].iter().all(|limit| error.to_string().contains(limit)), "{error}");
    assert_eq!(kind_of(b.semaphore(NAME, 1).try_acquire().await), ErrorKind::Invalid);
    env.until_queue(1, 0).await;

    permit.release().await.unwrap();
    b.semaphore(NAME, u32::MAX).acquire().await.unwrap().release().await.unwrap();

    // These two share a batch.
    let (two, three) = tokio::join!(a.semaphore(NAME, 2).acquire(), a.semaphore(NAME, 3).acquire());
    assert!(two.is_ok() != three.is_ok(), "{two:?} beside {three:?}");
}

async fn a_semaphore_and_a_mutex_of_one_name_exclude_each_other(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    for mutex_first in [true, false] {
        let (mut locks, mut permits) = (Vec::new(), Vec::new());
        for (turn, client) in [&a, &a, &b, &b, &a, &a, &b, &b].into_iter().enumerate() {
            if (turn % 2 == 0) == mutex_first {
                locks.extend(client.mutex(NAME).try_lock().await.unwrap());
            } else {
                permits.extend(client.semaphore(NAME, 2).try_acquire().await.unwrap());
            }
        }
        assert_eq!((locks.len(), permits.len()), if mutex_first { (1, 0) } else { (0, 2) });
        for guard in locks.into_iter().chain(permits) {
            guard.release().await.unwrap();
        }
    }
}
