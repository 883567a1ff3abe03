//! A store that stands between the driver and the real one, and misbehaves as a network may.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep};

use super::arrivals::Arrivals;
use super::{LEASE, STORM};
use crate::Client;
use crate::base::clock::Clock;
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::sync::lock;
use crate::base::ticket::Ticket;
use crate::store::{
    self, Capabilities, Context, Event, Events, Extent, Identity, Op, Queue, RecordReply,
    RecordRequest, Renewal, Request, Standing, Store,
};

/// Well over a lease, so that a message can outlive the ticket that it is about.
pub(super) const LONGEST_DELAY: Duration = Duration::from_secs(5);

/// How bad one schedule's network is.
#[derive(Clone, Copy)]
pub(super) struct Weather {
    /// The chance of each kind of mishap, for each message.
    mishap: f64,
    /// The share of a lease that the store grants, as if its clock ran fast.
    clock_rate: f64,
    limits: Capabilities,
    calm_at: Instant,
}

impl Weather {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        Self {
            mishap: [0.0, 0.02, 0.08, 0.2][rng.usize(..4)],
            clock_rate: 1.0 - 0.08 * rng.f64(),
            limits: Capabilities {
                record_bytes: store::MAX_RECORD_BYTES,
                batch: rng.usize(1..=4),
                renewals: rng.usize(1..=4),
                in_flight: rng.usize(1..=2),
            },
            calm_at: Instant::now() + STORM,
        }
    }
}

/// One client's link. It draws the fate of each message.
struct Link {
    weather: Weather,
    /// The link is silent throughout this.
    outage: Range<Instant>,
    rng: Mutex<Rng>,
}

impl Link {
    fn mishap(&self) -> bool {
        Instant::now() < self.weather.calm_at && lock(&self.rng).f64() < self.weather.mishap
    }

    /// How long a message takes, or `None` if it is lost.
    fn transit(&self) -> Option<Duration> {
        if self.outage.contains(&Instant::now()) || self.mishap() {
            return None;
        }
        let longest = if self.mishap() { LONGEST_DELAY } else { Duration::from_millis(8) };
        Some(longest.mul_f64(lock(&self.rng).f64().powi(2)))
    }

    /// When each copy of a message arrives.
    fn delays(&self, may_repeat: bool) -> Vec<Duration> {
        let repeat = (may_repeat && self.mishap())
            .then(|| LONGEST_DELAY.mul_f64(lock(&self.rng).f64().powi(3)));
        self.transit().into_iter().chain(repeat).collect()
    }

    async fn relay(self: Arc<Self>, mut from: UnboundedReceiver<Event>, to: Events) {
        while let Some(event) = from.recv().await {
            for delay in self.delays(true) {
                let to = to.clone();
                tokio::spawn(async move {
                    sleep(delay).await;
                    to.send(event);
                });
            }
        }
    }
}

pub(super) struct Network {
    store: Arc<dyn Store>,
    link: Arc<Link>,
    arrivals: Arc<Arrivals>,
}

impl Network {
    pub(super) async fn connect(
        url: &str,
        weather: Weather,
        arrivals: &Arc<Arrivals>,
        mut rng: Rng,
    ) -> Client {
        let arrivals = arrivals.clone();
        let mut identity = Identity::new().unwrap();
        identity.client = rng.u64(..);
        let silent_from = Instant::now() + STORM.mul_f64(rng.f64());
        let silent_until = weather.calm_at.min(silent_from + (2 * LEASE).mul_f64(rng.f64()));
        let link = Arc::new(Link { weather, outage: silent_from..silent_until, rng: rng.into() });

        let builder = Client::builder(url).lease(LEASE);
        let connecting = builder.open_with(identity, |url, context| {
            let (events, inbox) = Events::channel();
            tokio::spawn(link.clone().relay(inbox, context.events));
            let store = store::open(url, Context { events, ..context })?;
            Ok(Arc::new(Self { store, link, arrivals }) as Arc<dyn Store>)
        });
        connecting.unwrap()
    }

    /// Each copy of the request travels in a task of its own, so it arrives even if the driver
    /// has given up on it.
    async fn carry<A, T, F>(
        &self,
        argument: A,
        may_repeat: bool,
        call: fn(Arc<dyn Store>, A) -> F,
    ) -> Result<T>
    where
        A: Clone + Send + 'static,
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let copies = self.link.delays(may_repeat).into_iter().map(|delay| {
            let (store, argument) = (self.store.clone(), argument.clone());
            tokio::spawn(async move {
                sleep(delay).await;
                call(store, argument).await
            })
        });
        let copies: Vec<_> = copies.collect();
        if self.link.mishap() {
            return Err(Error::unreachable("the connection was reset"));
        }
        if let Some(first) = copies.into_iter().next()
            && let Ok(reply) = first.await
            && let Some(delay) = self.link.transit()
        {
            sleep(delay).await;
            return reply;
        }
        std::future::pending().await
    }

    fn by_the_stores_clock(&self, lease: Duration) -> Duration {
        lease.mul_f64(self.link.weather.clock_rate)
    }
}

#[async_trait]
impl Store for Network {
    fn kind(&self) -> &'static str {
        self.store.kind()
    }

    fn capabilities(&self) -> Capabilities {
        self.link.weather.limits
    }

    fn clock(&self) -> Clock {
        self.store.clock()
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        let is_join = |request: &Request| matches!(request.op, Op::Join { .. });
        let mut sent = batch.to_vec();
        for request in &mut sent {
            if is_join(request) {
                self.arrivals.join_sent(&request.ticket);
            }
            let lease = self.by_the_stores_clock(request.ticket.lease);
            request.ticket = Arc::new(Ticket { lease, ..Ticket::clone(&request.ticket) });
        }
        let replies =
            self.carry(sent, true, |store, batch| async move { store.apply(&batch).await }).await?;
        for (request, reply) in batch.iter().zip(&replies) {
            if is_join(request) && matches!(reply, Ok(Standing::Waiting { .. } | Standing::Held(_)))
            {
                self.arrivals.join_answered(&request.ticket);
            }
        }
        Ok(replies)
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        let (mut sent, sent_at) = (batch.to_vec(), Instant::now());
        for renewal in &mut sent {
            renewal.lease = self.by_the_stores_clock(renewal.lease);
        }
        let replies =
            self.carry(sent, true, |store, batch| async move { store.renew(&batch).await }).await?;
        for (renewal, _) in
            batch.iter().zip(&replies).filter(|(_, reply)| matches!(reply, Ok(true)))
        {
            self.arrivals.renewed(&renewal.ticket, sent_at);
        }
        Ok(replies)
    }

    /// A store never repeats these by itself. Only the copies of failed calls arrive late.
    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        self.carry(batch.to_vec(), false, |store, batch| async move { store.records(&batch).await })
            .await
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        self.carry((name.clone(), extent), true, |store, (name, extent)| async move {
            store.inspect(&name, extent).await
        })
        .await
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
        self.store.evict(name, handle).await
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.store.diagnose().await
    }
}
