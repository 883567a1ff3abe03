//! `close`, as a service calls it at SIGTERM.

use fencepost::{Error, Outcome};
use tokio::sync::watch;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(close_sends_the_last_releases_and_ends_the_client),
        case!(close_frees_no_lock_under_running_work),
    ]
}

async fn close_sends_the_last_releases_and_ends_the_client(env: Env) {
    let client = env.client().await;
    let _theirs = env.lock(env.observer().await).await.unwrap();
    let waiter = env.enqueue(env.lock(&client)).await;
    for primitive in Primitive::ALL {
        drop(primitive.acquire(&client, &format!("just dropped {primitive:?}")).await.unwrap());
    }
    client.clone().close().await.unwrap();

    let left = env.observer().await.list("").await.unwrap();
    assert!(matches!(&left[..], [theirs] if theirs.waiters.is_empty()), "{left:?}");
    assert_eq!(kind_of(waiter.outcome().await), ErrorKind::Closed);
    assert_eq!(kind_of(env.lock(&client).await), ErrorKind::Closed);
    assert_eq!(kind_of(client.status(NAME).await), ErrorKind::Closed);
    client.close().await.unwrap();
}

async fn close_frees_no_lock_under_running_work(env: Env) {
    let (client, standby) = (env.client().await, env.client().await);
    let guard = client.mutex("guarded").lock().await.unwrap();
    let started = watch::Sender::new(0);
    let (finish, may_finish) = watch::channel(());
    let work = async || {
        started.send_modify(|count| *count += 1);
        may_finish.clone().changed().await.unwrap();
        Ok::<_, Error>(1)
    };
    let locked = env.lock(&client).run(async |_| work().await);
    let mailed = client.once("mail", "k").run(async |_| work().await);
    let shutdown = async {
        started.subscribe().wait_for(|count| *count == 2).await.unwrap();
        let waiter = env.enqueue(env.lock(&client)).await;
        let closing = tokio::spawn({
            let client = client.clone();
            async move { client.close().await }
        });
        assert_eq!(kind_of(waiter.outcome().await), ErrorKind::Closed);
        let new_work = client.once("mail", "new").run(async |_| Ok::<_, Error>(2)).await;
        assert_eq!(kind_of(new_work), ErrorKind::Closed);

        assert_eq!(standby.list("").await.unwrap().len(), 3);
        assert!(guard.check().is_ok() && !closing.is_finished());
        drop(guard);
        finish.send(()).unwrap();
        closing.await.unwrap()
    };
    let (locked, mailed, closed) = tokio::join!(locked, mailed, shutdown);
    assert_eq!((locked.unwrap(), mailed.unwrap(), closed.unwrap()), (1, Outcome::Ran(1), ()));
    assert!(standby.list("").await.unwrap().is_empty());
    let again = standby.once("mail", "k").run(async |_| Ok::<_, Error>(2)).await;
    assert_eq!(again.unwrap(), Outcome::Replayed(1));
}
