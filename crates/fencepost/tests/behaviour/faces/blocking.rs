//! The API for threads with no runtime.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;

use fencepost::blocking::{Begun, Client};
use fencepost::once::State;
use fencepost::{Error, Outcome, Owner};

use crate::harness::prelude::{Case, Duration, Env, ErrorKind, LONG, NAME, SHORT};
use crate::harness::prelude::{case, kind_of, mostly_waits, ms, secs, wait};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_sleeping_threads_lock_is_renewed),
        case!(threads_take_turns_and_run_work_once),
        case!(each_kind_of_lock_works),
        case!(work_that_outlives_its_lock_has_its_result),
        case!(run_once_forgets_errors_and_remembers_panics),
        case!(a_claim_can_be_watched_and_settled),
        case!(leaders_and_holders_of_many_can_be_seen_and_broken),
        case!(it_can_be_used_and_dropped_inside_a_runtime),
    ]
}

fn connect(env: &Env, lease: Duration) -> impl FnOnce() -> Client + Send + use<> {
    let builder = Client::builder(env.url()).namespace(env.namespace()).lease(lease);
    move || builder.connect().unwrap()
}

/// Gives `body` a client on a plain thread.
async fn off_runtime(env: &Env, lease: Duration, body: impl FnOnce(Client) + Send + 'static) {
    let connect = connect(env, lease);
    if lease < LONG {
        mostly_waits();
    }
    let thread = thread::spawn(move || body(connect()));
    wait::until("the thread ends", || async { thread.is_finished() }).await;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

async fn a_sleeping_threads_lock_is_renewed(env: Env) {
    off_runtime(&env, SHORT, |client| {
        let (guard, lease) = (client.mutex(NAME).lock().wait().unwrap(), client.lease());
        drop(client);
        thread::sleep(2 * lease);
        guard.release().unwrap();
    })
    .await;
}

async fn threads_take_turns_and_run_work_once(env: Env) {
    off_runtime(&env, LONG, |client| {
        let (count, runs) = (AtomicU32::new(0), AtomicU32::new(0));
        let worker = || {
            let job = client.once("job", "k").run(|_| Ok::<_, Error>(runs.fetch_add(1, SeqCst)));
            assert_eq!(job.unwrap().into_inner(), 0);
            for _ in 0..5 {
                let add = client.mutex(NAME).lock().run(|held| {
                    let seen = count.load(SeqCst);
                    thread::sleep(ms(2));
                    count.store(seen + 1, SeqCst);
                    held.check()
                });
                add.unwrap();
            }
        };
        thread::scope(|scope| drop([worker; 4].map(|worker| scope.spawn(worker))));
        assert_eq!((count.into_inner(), runs.into_inner()), (20, 1));
    })
    .await;
}

async fn each_kind_of_lock_works(env: Env) {
    off_runtime(&env, LONG, |client| {
        let (mutex, owner) = (client.mutex("a"), Owner::new());
        let all = client.lock_all(["b", "a"]).label("both").owner(&owner).wait().unwrap();
        let busy = mutex.lock().timeout(Duration::ZERO).wait().unwrap_err();
        assert_eq!(busy.holders()[0].label.as_deref(), Some("both"));
        assert_eq!(mutex.try_lock().run(|held| held.check()).unwrap(), None);
        let nested = mutex.try_lock().owner(&owner).run(|held| Ok::<_, Error>(held.token()));
        assert_eq!(nested.unwrap(), all.token("a"));
        all.release().unwrap();
        client.lock_all(["a", "b"]).timeout(Duration::ZERO).run(|all| all.check()).unwrap();

        let config = client.rwlock("config");
        let writer = config.write().wait().unwrap();
        assert!(config.try_read().wait().unwrap().is_none());
        let readers = (writer.downgrade().unwrap(), config.read().wait().unwrap());
        assert!(config.try_write().wait().unwrap().is_none());

        let exports = client.semaphore("exports", 2);
        let permits = [exports.acquire().wait().unwrap(), exports.acquire().wait().unwrap()];
        assert!(exports.try_acquire().wait().unwrap().is_none());
        assert_eq!(client.status("exports").unwrap().holders.len(), 2);

        drop((readers, permits));
        client.close().unwrap();
        assert_eq!(kind_of(mutex.lock().wait()), ErrorKind::Closed);
    })
    .await;
    env.until_clean().await;
}

async fn work_that_outlives_its_lock_has_its_result(env: Env) {
    off_runtime(&env, SHORT, |client| {
        let outcome = client.mutex(NAME).lock().expire_after(secs(1)).run(|held| {
            thread::sleep(ms(1100));
            Ok::<_, Error>(kind_of(held.check()))
        });
        assert_eq!(outcome.unwrap(), ErrorKind::Lost);
    })
    .await;
}

async fn run_once_forgets_errors_and_remembers_panics(env: Env) {
    off_runtime(&env, LONG, |client| {
        let job = || client.once("job", "k");
        let offer = |value| job().fingerprint(&1).keep(secs(600)).run(|_| Ok::<u32, Error>(value));
        assert!(job().run::<u32, _>(|_| Err(anyhow::anyhow!("declined"))).is_err());
        assert!(job().record().unwrap().is_none());

        let dying = job();
        let crash = move || dying.run::<u32, Error>(|_| std::panic::resume_unwind(Box::new(())));
        assert!(thread::spawn(crash).join().is_err());
        assert_eq!(kind_of(offer(1)), ErrorKind::OutcomeUnknown);
        assert_eq!(job().record().unwrap().unwrap().state(), State::Interrupted);

        let [run] = &client.interrupted_runs().unwrap()[..] else { panic!("not one run") };
        assert!(run.key() == Some("k") && run.finish(&7).unwrap());
        assert_eq!(offer(1).unwrap(), Outcome::Replayed(7));

        assert!(job().forget().unwrap());
        let nested = job().run(|_| job().try_run(|_| Ok::<_, Error>(0)).map(|it| it.is_none()));
        assert_eq!(nested.unwrap(), Outcome::Ran(true));
        assert_eq!(kind_of(offer(2)), ErrorKind::Incompatible);
    })
    .await;
}

async fn a_claim_can_be_watched_and_settled(env: Env) {
    off_runtime(&env, LONG, |client| {
        let job = || client.once("job", "k").with_history();
        let Begun::Claimed(claim) = job().label("first").begin::<u32>().unwrap() else { panic!() };
        claim.check().unwrap();
        let status = client.status(job().lock_name().unwrap()).unwrap();
        assert_eq!(status.holders[0].label.as_deref(), Some("first"));
        assert_eq!(kind_of(job().timeout(Duration::ZERO).begin::<u32>()), ErrorKind::Busy);

        drop(claim);
        assert_eq!(kind_of(job().begin::<u32>()), ErrorKind::OutcomeUnknown);
        assert!(client.interrupted_runs().unwrap()[0].forget().unwrap());
        assert_eq!(job().run(|_| Ok::<_, Error>(1)).unwrap(), Outcome::Ran(1));
        assert!(job().history().unwrap().last_success.is_some());
    })
    .await;
}

async fn leaders_and_holders_of_many_can_be_seen_and_broken(env: Env) {
    off_runtime(&env, SHORT, |client| {
        assert!(!client.diagnose().unwrap().server.is_empty());
        let election = client.election("leader");
        let leader = election.campaign("host-a").run(|_| election.leader()).unwrap();
        assert_eq!(leader.unwrap().value, "host-a");
        let leadership = election.campaign("host-b").wait().unwrap();
        assert_eq!(leadership.held().token(), leadership.token());

        let gpus = client.semaphore("gpus", 3);
        let two = gpus.try_acquire_many(2).wait().unwrap();
        assert!(two.is_some() && gpus.try_acquire_many(2).wait().unwrap().is_none());

        let all = client.lock_all(["a", "b"]).wait().unwrap();
        assert_eq!(kind_of(client.lock_all(["a"]).max_waiters(0).wait()), ErrorKind::Busy);
        assert_eq!(client.force_break("b").now().wait().unwrap().len(), 1);
        assert_eq!(all.wait_lost(LONG).unwrap().kind(), ErrorKind::Lost);

        if client.check_detachable().is_ok() {
            let handle = client.mutex(NAME).lock().wait().unwrap().detach(LONG).unwrap();
            client.release(&handle).unwrap();
            assert!(client.status(NAME).unwrap().holders.is_empty());
        }
    })
    .await;
}

async fn it_can_be_used_and_dropped_inside_a_runtime(env: Env) {
    assert_eq!(kind_of(Client::connect("nonsense:")), ErrorKind::Invalid);
    let connect = connect(&env, LONG);
    let task = tokio::spawn(async move {
        let client = connect();
        assert!(!client.once("job", "k").run(|attempt| attempt.check()).unwrap().is_replayed());
        client.mutex(NAME).lock().wait().unwrap()
    });
    let guard = task.await.unwrap();
    env.until_queue(1, 0).await;
    // The last thing that keeps the client's thread alive. Its release must still be sent.
    drop(guard);
    env.until_queue(0, 0).await;
}
