//! A store that is slow, and a client that is busy.

use futures_util::FutureExt;

use super::*;

/// It answers renewals as slowly as the rest.
fn slow(memory: &MemoryStore, lease: Duration, round_trip: Duration) -> (Client, Arc<Distant>) {
    let mut made = None;
    let open = |url, context| {
        let store = Distant { renews_slowly: true, ..Distant::new(url, context, round_trip) };
        Ok(made.insert(Arc::new(store)).clone() as Arc<dyn Store>)
    };
    let builder = Client::builder(memory.url()).lease(lease);
    (builder.open_with(Identity::new().unwrap(), open).unwrap(), made.unwrap())
}

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[tokio::test(start_paused = true)]
async fn every_answer_that_comes_while_a_guard_is_valid_counts() {
    for (lease, round_trip) in [(15_000, 3200), (15_000, 6400), (2000, 600), (2000, 850)] {
        let (client, _) = slow(&MemoryStore::new(), ms(lease), ms(round_trip));
        let guard = client.mutex("a").lock().await.unwrap();
        sleep(20 * client.lease()).await;
        guard.check().unwrap_or_else(|error| panic!("{round_trip} ms of {lease}: {error}"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_too_slow_for_its_lease_is_told() {
    let memory = MemoryStore::new();
    let (client, _) = slow(&memory, ms(2000), ms(1200));
    let error = client.mutex("a").lock().timeout(ms(60_000)).await.unwrap_err();
    assert!(error.to_string().contains("too slow for a lease of 2s"), "{error}");
    sleep(ms(4000)).await;
    let other = Client::connect(memory.url()).await.unwrap();
    assert!(other.mutex("a").try_lock().await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_wait_behind_our_own_requests_is_no_outage() {
    let (client, _) = slow(&MemoryStore::new(), ms(60_000), ms(1000));
    let names = || (0..3000).map(|n| n.to_string());
    let started = Instant::now();
    let guards = join_all(names().map(|name| client.mutex(name).try_lock())).await;
    assert!(started.elapsed() > 2 * PATIENCE);
    for status in join_all(names().take(100).map(|name| client.status(name))).await {
        assert_eq!(status.unwrap().holders.len(), 1);
    }
    for released in join_all(guards.into_iter().map(|it| it.unwrap().unwrap().release())).await {
        released.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_that_time_out_together_share_one_look() {
    let (client, store) = slow(&MemoryStore::new(), ms(15_000), ms(10));
    let _guard = client.mutex("a").lock().await.unwrap();
    for outcome in join_all((0..500).map(|_| client.mutex("a").lock().timeout(ms(2000)))).await {
        assert_eq!(outcome.unwrap_err().holders().len(), 1);
    }
    assert!(store.looks.load(SeqCst) <= 8, "{:?}", store.looks);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_busy_when_only_the_look_fails() {
    let (client, store) = slow(&MemoryStore::new(), ms(15_000), ms(10));
    let _guard = client.mutex("a").lock().await.unwrap();
    store.refuses_looks.store(true, SeqCst);
    let error = client.mutex("a").lock().timeout(ms(2000)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn a_look_whose_last_attempt_times_out_names_the_earlier_cause() {
    let (client, store) = slow(&MemoryStore::new(), ms(15_000), HOUR);
    store.refuses_looks.store(true, SeqCst);
    let mut status = pin!(client.status("a"));
    while store.looks.load(SeqCst) == 0 {
        assert!(poll!(&mut status).is_pending());
        tokio::task::yield_now().await;
    }
    store.refuses_looks.store(false, SeqCst);
    let error = status.await.unwrap_err();
    assert!(error.to_string().contains("too many connections"), "{error}");
    assert!(store.looks.load(SeqCst) > 1);
}

#[tokio::test(start_paused = true)]
async fn callers_that_are_turned_away_send_nothing() {
    let (client, store) = slow(&MemoryStore::new(), ms(15_000), ms(10));
    let _guard = client.mutex("a").lock().await.unwrap();
    let lock = || client.mutex("a").lock().max_waiters(1).timeout(ms(2000));
    let _waiter = tokio::spawn(lock());
    sleep(ms(100)).await;
    let (sent, started) = (store.requests.load(SeqCst), Instant::now());
    assert!(join_all((0..10_000).map(|_| lock())).await.iter().all(Result::is_err));
    assert_eq!(started.elapsed(), Duration::ZERO);
    assert_eq!((store.requests.load(SeqCst), store.looks.load(SeqCst)), (sent, 0));
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_commands_does_not_hold_up_a_grant() {
    let memory = MemoryStore::new();
    let [holder, busy] = [(); 2].map(|()| Client::builder(memory.url()).connect_lazy().unwrap());
    let guard = holder.mutex("a").lock().await.unwrap();
    let waiter = tokio::spawn(busy.mutex("a").lock());
    sleep(ms(1)).await;
    let flood = tokio::spawn(async move {
        for turn in 0.. {
            if waiter.is_finished() {
                return turn;
            }
            drop(busy.mutex("b").lock().now_or_never());
            tokio::task::yield_now().await;
        }
        u32::MAX
    });
    drop(guard);
    assert!(flood.await.unwrap() < 10);
}

#[test]
fn nothing_panics_when_it_is_polled_outside_tokio() {
    fn finish<T>(future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        loop {
            match future.as_mut().now_or_never() {
                Some(output) => return output,
                None => std::thread::yield_now(),
            }
        }
    }
    let client = Client::builder("memory:").connect_lazy().unwrap();
    let brief = finish(client.mutex("a").lock().expire_after(ms(20))).unwrap();
    assert_eq!(finish(brief.lost()).kind(), ErrorKind::Lost);
    let all = finish(client.lock_all(["a", "b"]).timeout(ms(60_000))).unwrap();
    assert!(finish(client.mutex("a").lock().timeout(ms(20))).is_err());
    finish(all.release()).and(finish(client.close())).unwrap();
}
