//! A store that stands between the driver and the real one, and misbehaves as a network may.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep};

use super::LEASE;
use super::arrivals::{Arrivals, trust};
use super::link::{Link, POLL};
use crate::Client;
use crate::base::clock::Clock;
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::ticket::Ticket;
use crate::store::{
    self, Capabilities, Context, Event, Events, Extent, Identity, Op, Queue, RecordReply,
    RecordRequest, Renewal, Request, Standing, Store,
};

pub(super) struct Network {
    store: Arc<dyn Store>,
    link: Arc<Link>,
    arrivals: Arc<Arrivals>,
}

impl Network {
    /// Sends nothing, as `connect_lazy` does, so the store may be down.
    pub(super) fn open(url: &str, id: u64, link: Arc<Link>, arrivals: Arc<Arrivals>) -> Client {
        let mut identity = Identity::new().unwrap();
        identity.client = id;
        let open = |url, context: Context| {
            let ((events, inbox), to) = (Events::channel(), context.events);
            let store = store::open(url, Context { events, ..context })?;
            let network = Self { store, link, arrivals };
            tokio::spawn(Self::relay(network.link.clone(), network.arrivals.clone(), inbox, to));
            Ok(Arc::new(network) as Arc<dyn Store>)
        };
        Client::builder(url).lease(LEASE).open_with(identity, open).unwrap()
    }

    async fn relay(
        link: Arc<Link>,
        arrivals: Arc<Arrivals>,
        mut from: UnboundedReceiver<Event>,
        to: Events,
    ) {
        while let Some(event) = from.recv().await {
            if let Event::Granted(ticket, _) = event {
                arrivals.granted(ticket);
                if link.conditions.tokens_at_join {
                    link.granted_silently(ticket);
                    continue;
                }
            }
            for delay in link.delays(true) {
                let to = to.clone();
                tokio::spawn(async move {
                    sleep(delay).await;
                    to.send(event);
                });
            }
        }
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
        if Instant::now() < self.link.up_at {
            return Err(Error::unreachable("connection refused"));
        }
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
        lease.mul_f64(self.link.conditions.clock_rate)
    }
}

#[async_trait]
impl Store for Network {
    fn kind(&self) -> &'static str {
        self.store.kind()
    }

    fn capabilities(&self) -> Capabilities {
        self.link.conditions.capabilities
    }

    fn clock(&self) -> Clock {
        self.store.clock()
    }

    async fn ping(&self) -> Result<()> {
        self.carry((), true, |store, ()| async move { store.ping().await }).await
    }

    async fn time(&self) -> Result<SystemTime> {
        self.carry((), true, |store, ()| async move { store.time().await }).await
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        let is_join = |request: &Request| matches!(request.op, Op::Join { .. });
        // The permits of one call share its label.
        let together = |a: &Request, b: &Request| {
            a.op == b.op && a.ticket.label == b.ticket.label && a.ticket.name == b.ticket.name
        };
        for call in batch.chunk_by(together).filter(|call| is_join(&call[0])) {
            self.arrivals.join_sent(&call[0].ticket, call.len());
        }
        let mut sent = batch.to_vec();
        for request in &mut sent {
            let lease = self.by_the_stores_clock(request.ticket.lease);
            request.ticket = Arc::new(Ticket { lease, ..Ticket::clone(&request.ticket) });
        }
        let mut replies =
            self.carry(sent, true, |store, batch| async move { store.apply(&batch).await }).await?;

        let mut answers = replies.iter_mut();
        for call in batch.chunk_by(together) {
            let mut is_queued = is_join(&call[0]);
            for (request, reply) in call.iter().zip(&mut answers) {
                is_queued &= matches!(reply, Ok(Standing::Waiting { .. } | Standing::Held(_)));
                match reply {
                    Ok(Standing::Waiting { recheck, place: Some(_) })
                        if request.first_for.is_some() =>
                    {
                        *recheck = POLL.min(*recheck);
                    }
                    Ok(Standing::Waiting { .. }) => {}
                    _ => self.link.asked_about(request.ticket.id),
                }
            }
            if is_queued {
                self.arrivals.join_answered(&call[0].ticket);
            }
        }
        Ok(replies)
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        let (mut sent, sent_at) = (batch.to_vec(), Instant::now());
        for renewal in &mut sent {
            renewal.lease = self.by_the_stores_clock(renewal.lease);
        }
        let call = (sent, self.link.clone(), sent_at + trust(LEASE));
        let replies = self.carry(call, true, |store, (batch, link, until)| async move {
            let replies = store.renew(&batch).await?;
            let holders = renewed(&batch, &replies).filter_map(|renewal| renewal.token);
            holders.for_each(|token| link.renewed(token, until));
            Ok(replies)
        });
        let replies = replies.await?;
        renewed(batch, &replies).for_each(|it| self.arrivals.renewed(&it.ticket, sent_at));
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

fn renewed<'a>(
    batch: &'a [Renewal],
    replies: &[Result<bool>],
) -> impl Iterator<Item = &'a Renewal> {
    batch.iter().zip(replies).filter(|(_, reply)| matches!(reply, Ok(true))).map(|it| it.0)
}
