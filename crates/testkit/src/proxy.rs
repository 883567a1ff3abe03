//! A TCP proxy on loopback that fails the way networks do.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

use crate::deployment::Deployment;

/// Proxies run here, so that they outlive a test's runtime and ignore its paused clock.
static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

/// Which traffic a fault or a count is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server.
    Requests,
    /// From the server to the client.
    Replies,
    /// Either way.
    Both,
}

impl Direction {
    fn covers(self, way: Self) -> bool {
        self == way || self == Self::Both
    }
}

#[derive(Clone, Copy, Default)]
struct Faults {
    cut: bool,
    held: Option<Direction>,
    swallowed: Option<Direction>,
    delay: Duration,
    refused_from: Option<usize>,
    stalled_from: Option<usize>,
}

/// Connections are numbered from 0, so a fault for those now open is a bound on their numbers.
#[derive(Default)]
struct State {
    faults: Faults,
    upstreams: Vec<SocketAddr>,
    reset_below: usize,
    closed_below: usize,
    /// What arrived before this is no longer held.
    released_at: Option<Instant>,
    stranded_below: usize,
}

#[derive(Default)]
struct Shared {
    state: watch::Sender<State>,
    accepted: AtomicUsize,
    open: AtomicUsize,
    request_bytes: AtomicU64,
    reply_bytes: AtomicU64,
    round_trips: AtomicU64,
}

/// Passes connections on to a server until it is told to fail. Dropping it closes them.
pub struct Proxy {
    addresses: Vec<SocketAddr>,
    shared: Arc<Shared>,
    listeners: Vec<JoinHandle<()>>,
}

impl Proxy {
    /// Starts a healthy proxy in front of `upstream`.
    pub fn start(upstream: SocketAddr) -> Self {
        Self::start_many(&[upstream])
    }

    fn start_many(upstreams: &[SocketAddr]) -> Self {
        let shared = Arc::new(Shared::default());
        shared.state.send_modify(|state| state.upstreams = upstreams.to_vec());
        let listen = |route| {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            listener.set_nonblocking(true).unwrap();
            let address = listener.local_addr().unwrap();
            (address, RUNTIME.spawn(accept(listener, route, shared.clone())))
        };
        let (addresses, listeners) = (0..upstreams.len()).map(listen).unzip();
        Self { addresses, shared, listeners }
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// Resets every connection, and each new one, until [`heal`](Self::heal).
    pub fn cut(&self) {
        self.change(|state| state.faults.cut = true);
        self.reset();
    }

    /// Resets the connections that are open now. New ones work.
    pub fn reset(&self) {
        self.change(|state| state.reset_below = self.accepted());
    }

    /// Closes the connections that are open now in the ordinary way. What was held is lost.
    pub fn close(&self) {
        self.change(|state| state.closed_below = self.accepted());
    }

    /// Goes silent: bytes and closes wait in the proxy until [`heal`](Self::heal).
    pub fn hold(&self, direction: Direction) {
        self.change(|state| state.faults.held = Some(direction));
    }

    /// Delivers what is held now, and goes on holding what comes after.
    pub fn release_held(&self) {
        self.release_held_before(Instant::now());
    }

    /// Delivers what arrived before `time`, and goes on holding the rest.
    pub fn release_held_before(&self, time: Instant) {
        self.change(|state| state.released_at = Some(time + state.faults.delay));
    }

    /// Throws bytes away. A connection that has lost some stays silent that way for good, since
    /// TCP never delivers a stream with a hole in it.
    pub fn swallow(&self, direction: Direction) {
        self.change(|state| state.faults.swallowed = Some(direction));
    }

    /// Silences the connections that are open now for good, as a NAT that forgot them does.
    pub fn strand(&self) {
        self.change(|state| state.stranded_below = self.accepted());
    }

    /// Resets each new connection, as a server that is full does. Those that are open work.
    pub fn refuse_new(&self) {
        self.change(|state| state.faults.refused_from = Some(self.accepted()));
    }

    /// Holds each new connection, as a server that is slow to log in does. Those that are open work.
    pub fn stall_new(&self) {
        self.change(|state| state.faults.stalled_from = Some(self.accepted()));
    }

    /// Adds this much latency each way.
    pub fn delay(&self, delay: Duration) {
        self.change(|state| state.faults.delay = delay);
    }

    /// Ends every fault, and delivers what was held.
    pub fn heal(&self) {
        self.change(|state| state.faults = Faults::default());
    }

    /// Sends new connections to another server.
    pub fn redirect(&self, upstream: SocketAddr) {
        self.change(|state| state.upstreams.fill(upstream));
    }

    /// How many connections clients have made.
    pub fn accepted(&self) -> usize {
        self.shared.accepted.load(SeqCst)
    }

    /// How many of them the client has yet to close.
    pub fn open(&self) -> usize {
        self.shared.open.load(SeqCst)
    }

    /// How many bytes were sent, delivered or not.
    pub fn bytes(&self, direction: Direction) -> u64 {
        let ways = [Direction::Requests, Direction::Replies].into_iter();
        ways.filter(|way| direction.covers(*way)).map(|it| self.shared.bytes(it).load(SeqCst)).sum()
    }

    /// How often a reply has followed a request on a connection.
    pub fn round_trips(&self) -> u64 {
        self.shared.round_trips.load(SeqCst)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        self.shared.state.send_modify(change);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listeners.iter().for_each(JoinHandle::abort);
    }
}

/// One client's way to all the servers of a deployment, with one set of faults and counts.
pub struct Proxies {
    proxy: Proxy,
    url: String,
}

impl Proxies {
    /// Starts a proxy in front of each of the deployment's addresses.
    pub fn before(deployment: &dyn Deployment) -> Self {
        let proxy = Proxy::start_many(&deployment.addresses());
        Self { url: deployment.url_through(&proxy.addresses), proxy }
    }

    /// The store's URL by way of the proxies.
    pub fn url(&self) -> String {
        self.url.clone()
    }
}

impl Deref for Proxies {
    type Target = Proxy;

    fn deref(&self) -> &Proxy {
        &self.proxy
    }
}

impl Shared {
    fn bytes(&self, way: Direction) -> &AtomicU64 {
        if way == Direction::Requests { &self.request_bytes } else { &self.reply_bytes }
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(condition).await;
    }
}

async fn accept(listener: std::net::TcpListener, route: usize, shared: Arc<Shared>) {
    let listener = TcpListener::from_std(listener).unwrap();
    let mut connections = JoinSet::new();
    loop {
        let (client, _) = listener.accept().await.expect("the proxy cannot accept");
        let number = shared.accepted.fetch_add(1, SeqCst);
        shared.open.fetch_add(1, SeqCst);
        let (asked, closed) = Default::default();
        let connection = Connection { shared: shared.clone(), number, asked, closed };
        connections.spawn(connection.serve(client, route));
        while connections.try_join_next().is_some() {}
    }
}

struct Connection {
    shared: Arc<Shared>,
    number: usize,
    asked: AtomicBool,
    closed: AtomicBool,
}

/// Bytes and the time they are due. No bytes stands for the end of the stream.
type Parcel = (Instant, Vec<u8>);

impl Connection {
    async fn serve(self, mut client: TcpStream, route: usize) {
        let upstream = self.shared.state.borrow().upstreams[route];
        let relay = async {
            let mut server = TcpStream::connect(upstream).await.ok()?;
            client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
            let ((from_client, to_client), (from_server, to_server)) =
                (client.split(), server.split());
            let (requests, due_requests) = mpsc::unbounded_channel();
            let (replies, due_replies) = mpsc::unbounded_channel();
            tokio::join!(
                self.collect(Direction::Requests, from_client, requests),
                self.collect(Direction::Replies, from_server, replies),
                self.deliver(Direction::Requests, due_requests, to_server),
                self.deliver(Direction::Replies, due_replies, to_client),
            );
            Some(())
        };
        let reset = self.shared.until(|state| {
            state.faults.cut
                || self.number < state.reset_below
                || self.came_since(state.faults.refused_from)
        });
        let ended = tokio::select! {
            biased;
            () = reset => None,
            () = self.shared.until(|state| self.number < state.closed_below) => Some(()),
            ended = relay => ended,
        };
        if ended.is_none() {
            let _ = rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO));
        }
        self.count_closed();
    }

    async fn collect(
        &self,
        way: Direction,
        mut from: ReadHalf<'_>,
        to: mpsc::UnboundedSender<Parcel>,
    ) {
        let mut buffer = vec![0; 16 * 1024];
        let mut broken = false;
        loop {
            let length = from.read(&mut buffer).await.unwrap_or(0);
            let state = self.shared.state.borrow();
            broken |= state.faults.swallowed.is_some_and(|it| it.covers(way));
            if !broken {
                let _ = to.send((Instant::now() + state.faults.delay, buffer[..length].to_vec()));
            }
            if length == 0 {
                break;
            }
            self.shared.bytes(way).fetch_add(length as u64, SeqCst);
            if self.asked.swap(way == Direction::Requests, SeqCst) && way == Direction::Replies {
                self.shared.round_trips.fetch_add(1, SeqCst);
            }
        }
        if way == Direction::Requests {
            self.count_closed();
        }
    }

    async fn deliver(
        &self,
        way: Direction,
        mut parcels: mpsc::UnboundedReceiver<Parcel>,
        mut to: WriteHalf<'_>,
    ) {
        while let Some((due, bytes)) = parcels.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let may_pass = |state: &State| {
                let held = state.faults.held.is_some_and(|it| it.covers(way));
                (!held || Some(due) <= state.released_at)
                    && self.number >= state.stranded_below
                    && !self.came_since(state.faults.stalled_from)
            };
            self.shared.until(may_pass).await;
            if bytes.is_empty() || to.write_all(&bytes).await.is_err() {
                let _ = to.shutdown().await;
                return;
            }
        }
        // The end of the stream was swallowed too, so the other side must not see a close.
        std::future::pending().await
    }

    fn came_since(&self, first: Option<usize>) -> bool {
        first.is_some_and(|first| self.number >= first)
    }

    fn count_closed(&self) {
        if !self.closed.swap(true, SeqCst) {
            self.shared.open.fetch_sub(1, SeqCst);
        }
    }
}
