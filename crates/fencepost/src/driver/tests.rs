//! Cases that need exact timing, which only paused time and a link of our own making give.

mod load;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use futures_util::poll;
use tokio::time::{Instant, sleep};

use super::WORK_PATIENCE;
use crate::base::clock::Clock;
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::request::LockRequest;
use crate::base::timeout::PATIENCE;
use crate::once::Begun;
use crate::store::{
    self, Capabilities, Extent, Identity, Queue, RecordReply, RecordRequest, Renewal, Request,
    Standing, Store,
};
use crate::{Client, MemoryStore, Owner};

const ROUND_TRIP: Duration = Duration::from_millis(100);
const HOUR: Duration = Duration::from_secs(3600);

/// A store that is slow to answer, and loses the reply to its first eviction.
struct Distant {
    store: Arc<dyn Store>,
    round_trip: Duration,
    renews_slowly: bool,
    has_evicted: AtomicBool,
    refuses_looks: AtomicBool,
    looks: AtomicUsize,
    requests: AtomicUsize,
}

impl Distant {
    fn new(url: store::StoreUrl, context: store::Context, round_trip: Duration) -> Self {
        let (renews_slowly, has_evicted, refuses_looks, looks, requests) = Default::default();
        let store = store::open(url, context).unwrap();
        Self { store, round_trip, renews_slowly, has_evicted, refuses_looks, looks, requests }
    }
}

async fn distant(memory: &MemoryStore, round_trip: Duration) -> Client {
    let open =
        |url, context| Ok(Arc::new(Distant::new(url, context, round_trip)) as Arc<dyn Store>);
    Client::builder(memory.url()).open_with(Identity::new().unwrap(), open).unwrap()
}

#[async_trait]
impl Store for Distant {
    fn kind(&self) -> &'static str {
        self.store.kind()
    }

    fn capabilities(&self) -> Capabilities {
        self.store.capabilities()
    }

    fn clock(&self) -> Clock {
        self.store.clock()
    }

    async fn ping(&self) -> Result<()> {
        self.store.ping().await
    }

    async fn time(&self) -> Result<std::time::SystemTime> {
        self.store.time().await
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        self.requests.fetch_add(batch.len(), SeqCst);
        sleep(self.round_trip).await;
        self.store.apply(batch).await
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        let renewed = self.store.renew(batch).await;
        sleep(self.round_trip * u32::from(self.renews_slowly)).await;
        renewed
    }

    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        self.store.records(batch).await
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        self.looks.fetch_add(1, SeqCst);
        if self.refuses_looks.load(SeqCst) {
            return Err(Error::unreachable("too many connections"));
        }
        sleep(self.round_trip).await;
        self.store.inspect(name, extent).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        self.store.list(prefix).await
    }

    async fn find_records(&self, prefix: &str, marker: &str) -> Result<Vec<(Name, store::Record)>> {
        self.store.find_records(prefix, marker).await
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        self.store.revoke(name, handle).await
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let evicted = self.store.evict(name, handle).await;
        if self.has_evicted.swap(true, SeqCst) { evicted } else { Err(Error::unreachable("reset")) }
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.store.diagnose().await
    }
}

#[tokio::test(start_paused = true)]
async fn the_timeout_of_lock_all_is_for_all_the_names_together() {
    let client = distant(&MemoryStore::new(), ROUND_TRIP).await;
    let (names, started) = ((0..50).map(|n| n.to_string()), Instant::now());
    let error = client.lock_all(names).timeout(3 * ROUND_TRIP).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(started.elapsed() <= 3 * ROUND_TRIP + Duration::from_millis(255));
    sleep(3 * ROUND_TRIP).await;
    assert!(client.list("").await.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_downgrade_that_is_cut_short_says_why() {
    let memory = MemoryStore::new();
    let (lock, owner) = (distant(&memory, ROUND_TRIP).await.rwlock("a"), Owner::new());
    for is_revoked in [false, true] {
        let writer = lock.write().owner(&owner).await.unwrap();
        let mut reader = Some(lock.read().owner(&owner).await.unwrap());
        let mut release = pin!(writer.release());
        assert!(poll!(&mut release).is_pending());
        if is_revoked {
            memory.revoke("a");
        } else {
            reader.take();
        }
        let failure = release.await.err().map(|error| error.kind());
        assert_eq!(failure, is_revoked.then_some(ErrorKind::Lost));
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_reenters_past_its_own_acquire_that_nobody_polls() {
    let (mutex, owner) = (distant(&MemoryStore::new(), ROUND_TRIP).await.mutex("a"), Owner::new());
    let (mut first, mut idle) = (mutex.lock().owner(&owner), mutex.lock().owner(&owner));
    assert!(poll!(&mut first).is_pending() && poll!(&mut idle).is_pending());
    let guard = first.await.unwrap();
    let nested = mutex.try_lock().owner(&owner).await.unwrap();
    assert_eq!(nested.map(|nested| nested.token()), Some(guard.token()));
}

#[tokio::test(start_paused = true)]
async fn refused_joins_do_not_delay_other_names() {
    let client = Client::connect("memory:").await.unwrap();
    let (_permit, started) = (client.semaphore("a", 2).acquire().await.unwrap(), Instant::now());
    for _ in 0..10 {
        let error = client.semaphore("a", 3).acquire().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        drop(client.mutex("b").lock().await.unwrap());
    }
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_break_whose_reply_is_lost_is_still_reported() {
    let client = distant(&MemoryStore::new(), ROUND_TRIP).await;
    let guard = client.mutex("a").lock().await.unwrap();
    let broken = client.break_lock("a", guard.token()).now().await.unwrap();
    assert_eq!(broken.and_then(|holder| holder.token), Some(guard.token()));
}

#[tokio::test(start_paused = true)]
async fn onlookers_of_a_silent_store_do_not_time_out_one_after_another() {
    let (client, started) = (distant(&MemoryStore::new(), 100 * PATIENCE).await, Instant::now());
    for outcome in join_all((0..100).map(|_| client.status("a"))).await {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Unreachable);
    }
    assert!(started.elapsed() < 3 * PATIENCE, "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn close_reports_a_result_that_it_could_not_write() {
    let memory = MemoryStore::new();
    let client = Client::connect(memory.url()).await.unwrap();
    let Ok(Begun::Claimed(claim)) = client.once("job", "k").begin().await else { panic!() };
    memory.set_reachable(false);
    drop(claim.finish(&1));
    let (closed, ()) = tokio::join!(client.close(), async {
        sleep(WORK_PATIENCE + Duration::from_millis(1)).await;
        memory.set_reachable(true);
    });
    assert!(closed.unwrap_err().to_string().contains("run-once record"));
}

#[tokio::test(start_paused = true)]
async fn close_gives_up_on_work_that_goes_on_but_leaves_it_its_lock() {
    let memory = MemoryStore::new();
    let (client, rival) = (distant(&memory, ROUND_TRIP).await, distant(&memory, ROUND_TRIP).await);
    let (guard, started) = (client.mutex("a").lock().await.unwrap(), Instant::now());
    assert_eq!(client.close().await.unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(started.elapsed(), WORK_PATIENCE);

    sleep(10 * client.lease()).await;
    assert!(guard.check().is_ok() && rival.mutex("a").try_lock().await.unwrap().is_none());
    drop(guard);
    client.close().await.unwrap();
    assert!(rival.mutex("a").try_lock().await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn close_waits_for_the_result_of_work_that_has_lost_its_lock() {
    let memory = MemoryStore::new();
    let (client, other) = (distant(&memory, ROUND_TRIP).await, distant(&memory, ROUND_TRIP).await);
    let Ok(Begun::Claimed(claim)) = client.once("job", "k").begin().await else { panic!() };
    memory.revoke(claim.lock_name());
    claim.lost().await;
    let (closed, finished) = tokio::join!(client.close(), async {
        sleep(WORK_PATIENCE / 2).await;
        claim.finish(&1).await
    });
    closed.and(finished).unwrap();
    assert!(matches!(other.once("job", "k").begin().await, Ok(Begun::Replayed(1))));
}

/// On another thread, the driver can hear of the loss between a guard's last check and its leave.
#[tokio::test(start_paused = true)]
async fn a_release_reports_a_loss_that_the_driver_has_already_tidied_up() {
    let memory = MemoryStore::new();
    let client = Client::connect(memory.url()).await.unwrap();
    let (name, kind) = (Name::stored("a"), crate::base::ticket::Kind::Mutex);
    let watch = client.driver().join(LockRequest::new(name, kind), None);
    watch.granted().await.unwrap();
    watch.end(super::Ending::Released);
    memory.revoke("a");
    sleep(ROUND_TRIP).await;
    assert_eq!(client.driver().leave(&watch).wait().await.unwrap_err().kind(), ErrorKind::Lost);
}

#[tokio::test(start_paused = true)]
async fn a_broken_holder_keeps_all_its_permits_until_it_has_stopped() {
    let client = Client::connect("memory:").await.unwrap();
    let permits = client.semaphore("a", 3);
    let guard = permits.acquire_many(3).await.unwrap();
    client.break_lock("a", guard.token()).await.unwrap().unwrap();
    guard.lost().await;
    sleep(ROUND_TRIP).await;
    assert!(permits.try_acquire().await.unwrap().is_none());
    drop(guard);
    sleep(ROUND_TRIP).await;
    assert!(permits.try_acquire_many(3).await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_resume_that_outlasts_its_lease_does_not_call_the_lock_lost() {
    let memory = MemoryStore::new();
    let client = Client::connect(memory.url()).await.unwrap();
    let handle = client.mutex("a").lock().await.unwrap().detach(HOUR).await.unwrap();
    let open = |url, context| Ok(Arc::new(Distant::new(url, context, HOUR)) as Arc<dyn Store>);
    let builder = Client::builder(memory.url()).lease(Duration::from_secs(1));
    let cut_off = builder.open_with(Identity::new().unwrap(), open).unwrap();
    assert_eq!(cut_off.resume(&handle).await.unwrap_err().kind(), ErrorKind::Unreachable);
    client.release(&handle).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_detach_that_was_given_up_is_taken_back_after_a_long_outage() {
    let memory = MemoryStore::new();
    let client = Client::connect(memory.url()).await.unwrap();
    let mut detaching = Box::pin(client.mutex("a").lock().await.unwrap().detach(HOUR));
    assert!(poll!(&mut detaching).is_pending());
    sleep(ROUND_TRIP).await;
    memory.set_reachable(false);
    drop(detaching);
    sleep(2 * client.lease()).await;
    memory.set_reachable(true);
    sleep(PATIENCE).await;
    assert!(client.mutex("a").try_lock().await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_reader_is_detached_as_one_when_its_downgrade_has_not_been_sent() {
    let (lock, owner) = (Client::connect("memory:").await.unwrap().rwlock("a"), Owner::new());
    let writer = lock.write().owner(&owner).await.unwrap();
    let reader = lock.read().owner(&owner).await.unwrap();
    let mut release = pin!(writer.release());
    assert!(poll!(&mut release).is_pending());
    let _handle = reader.detach(HOUR).await.unwrap();
    release.await.unwrap();
    assert!(lock.try_read().await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_dropped_client_gives_up_on_a_dead_store_long_before_a_long_lease_ends() {
    let memory = MemoryStore::new();
    let client = Client::builder(memory.url()).lease(HOUR).connect().await.unwrap();
    let guard = client.mutex("a").lock().await.unwrap();
    let driver = Arc::downgrade(&client.driver().shared);
    memory.set_reachable(false);
    drop((guard, client));
    sleep(HOUR / 120).await;
    assert!(driver.upgrade().is_some());
    sleep(HOUR / 60).await;
    assert!(driver.upgrade().is_none());
}
