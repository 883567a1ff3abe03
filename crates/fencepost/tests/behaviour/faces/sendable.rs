//! The public API works in `tokio::spawn`, in `select!` and in an axum handler. Most of this is
//! checked by the compiler.

use std::fmt::Debug;

use axum::extract::{Path, State};
use axum::routing::post;
use fencepost::{blocking, once};

use crate::harness::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    vec![case!(every_call_works_in_spawn_and_select)]
}

const _: () = {
    const fn shareable<T: Send + Sync + Debug + 'static>() {}
    const fn spawnable<T: Future<Output: Send> + Send + Unpin + 'static>() {}
    macro_rules! each {
        ($check:ident: $($type:ty),*) => { $($check::<$type>();)* };
    }
    use fencepost as f;
    each!(shareable: f::Client, f::ClientBuilder, f::Error, f::ErrorKind, f::Mutex, f::RwLock);
    each!(shareable: f::Semaphore, f::Guard, f::Held, f::MultiGuard, f::MultiHeld, f::Owner);
    each!(shareable: f::Token, f::Status, f::Participant, f::Mode, f::MemoryStore, f::Diagnosis);
    each!(shareable: f::Finding, f::Severity, f::Election, f::Leadership, f::Leader);
    each!(shareable: f::Outcome<u8>, once::Once, once::Attempt, once::Begun<u8>, once::Claim<u8>);
    each!(shareable: once::Record, once::State, once::IfInterrupted, once::Interrupted);
    each!(shareable: blocking::Client, blocking::ClientBuilder, blocking::Mutex, blocking::RwLock);
    each!(shareable: blocking::Semaphore, blocking::Guard, blocking::MultiGuard, blocking::Once);
    each!(spawnable: f::Acquire, f::TryAcquire, f::LockAll, f::Campaign, f::Break<()>);

    const fn movable<T: Send + 'static>() {}
    each!(movable: blocking::Acquire, blocking::TryAcquire, blocking::LockAll);
};

/// Each statement lets its lock go at once. Linting fails unless each is warned of.
#[expect(dead_code, reason = "it is only linted")]
async fn discarded_guards(client: &Client, blocking: &blocking::Client) -> fencepost::Result<()> {
    #[expect(unused_must_use)]
    client.mutex(NAME).lock().await?;
    #[expect(clippy::let_underscore_lock)]
    let _ = client.mutex(NAME).lock().await?;
    #[expect(clippy::let_underscore_lock)]
    let _ = client.mutex(NAME).try_lock().await?;
    #[expect(clippy::let_underscore_lock)]
    let _ = client.lock_all([NAME]).await?;
    #[expect(clippy::let_underscore_lock)]
    let _ = client.election(NAME).campaign("a").await?;
    #[expect(clippy::let_underscore_lock)]
    let _ = blocking.mutex(NAME).lock().wait()?;
    #[expect(clippy::let_underscore_lock)]
    let _ = blocking.lock_all([NAME]).wait()?;
    Ok(())
}

/// Uses borrowed arguments and async closures, where "not general enough" errors would come from.
async fn locks(client: &Client, name: &str) -> fencepost::Result<()> {
    let mutex = client.mutex(name);
    mutex.lock().run(async |held| client.status(name).await.and(held.check())).await?;
    mutex.try_lock().run(async |held| held.check()).await?;
    mutex.try_lock().run_blocking(|held| held.check()).await?.unwrap();
    client.lock_all([name]).run_blocking(|all| all.check()).await?;
    client.election(name).campaign(name).run_blocking(|held| held.check()).await?;
    assert!(client.interrupted_runs().await?.is_empty());
    client.rwlock("config").write().await?.downgrade().await?.release().await?;
    client.semaphore("exports", 2).acquire().await?.release().await?;

    let names = [format!("{name}/1"), format!("{name}/2")];
    client.lock_all(names.iter().map(|name| name.as_str())).run(async |all| all.check()).await?;
    let all = client.lock_all(&names).await?;
    client.break_lock(&names[0], "0".parse()?).await?;
    client.force_break(name).await?;
    client.list(name).await?;

    let election = client.election(name);
    election.campaign(name).run(async |_| election.leader().await).await?;
    let lead = election.campaign(name).await?;
    tokio::select! {
        error = all.lost() => return Err(error),
        error = lead.lost() => return Err(error),
        guard = mutex.lock() => panic!("{guard:?}"),
        leader = election.changed(None) => assert_eq!(leader?.unwrap().value, name),
    }
    lead.resign().await?;
    all.release().await
}

async fn run_once(client: &Client, key: &str) -> anyhow::Result<String> {
    let job = client.once("job", key).fingerprint(key);
    if let once::Begun::Claimed(claim) = job.clone().begin::<String>().await? {
        claim.fail().await?;
    }
    if let once::Begun::Claimed(claim) = job.clone().begin().await? {
        claim.finish(&key.to_owned()).await?;
    }
    job.clone().try_run(async |_| anyhow::Ok(String::new())).await?;
    assert!(job.record().await?.is_some() && job.forget().await?);
    let work = job.run(async |attempt| {
        client.status(attempt.lock_name()).await?;
        anyhow::Ok(key.to_uppercase())
    });
    Ok(work.await?.into_inner())
}

async fn handler(State(url): State<(String, String)>, Path(name): Path<String>) -> String {
    let (url, namespace) = url;
    let client = Client::builder(&url).namespace(namespace).lease(LONG).connect().await.unwrap();
    locks(&client, &name).await.unwrap();
    let result = run_once(&client, &name).await.unwrap();
    client.diagnose().await.unwrap();
    client.close().await.unwrap();
    Client::connect(url.as_str()).await.unwrap();
    result
}

async fn every_call_works_in_spawn_and_select(env: Env) {
    let _: axum::routing::MethodRouter<(String, String)> = post(handler);
    let state = State((env.url(), env.namespace().to_owned()));
    assert_eq!(tokio::spawn(handler(state, Path("k".to_owned()))).await.unwrap(), "K");
}
