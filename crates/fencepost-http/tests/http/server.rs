//! A real axum server on loopback, and a client for it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::body::Body;
use axum::http::request::Builder;
use axum::http::{HeaderMap, Request, Response};
use bytes::Bytes;
use fencepost::{Client, MemoryStore};
use fencepost_http::IdempotencyLayer;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use testkit::wait;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// What the handlers of one test share.
#[derive(Clone)]
pub(crate) struct Shop {
    pub store: MemoryStore,
    pub client: Client,
    runs: Arc<AtomicUsize>,
    open: watch::Sender<bool>,
}

#[derive(Clone, Copy)]
pub(crate) struct Server(pub SocketAddr);

#[derive(Debug)]
pub(crate) struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Shop {
    pub(crate) async fn new() -> Self {
        Self::on(MemoryStore::new()).await
    }

    pub(crate) async fn on(store: MemoryStore) -> Self {
        let client = Client::connect(store.url()).await.unwrap();
        Self { store, client, runs: Arc::default(), open: watch::Sender::new(true) }
    }

    pub(crate) fn layer(&self) -> IdempotencyLayer {
        IdempotencyLayer::new(self.client.clone(), |request| request.headers.get("user").cloned())
    }

    /// Counts a run, and returns its number once the gate is open.
    pub(crate) async fn work(&self) -> usize {
        let run = self.runs.fetch_add(1, Ordering::SeqCst) + 1;
        self.open.subscribe().wait_for(|open| *open).await.unwrap();
        run
    }

    pub(crate) fn runs(&self) -> usize {
        self.runs.load(Ordering::SeqCst)
    }

    pub(crate) fn set_gate_open(&self, open: bool) {
        self.open.send_replace(open);
    }

    pub(crate) async fn until_runs(&self, runs: usize) {
        wait::until("the handler has started", || async { self.runs() == runs }).await;
    }

    /// Answers every request with the number of its run and the length of its body.
    pub(crate) fn echo(&self) -> Router {
        let shop = self.clone();
        let handler = move |body: Body| async move {
            let length = body.collect().await.unwrap().to_bytes().len();
            format!("run {} of {length} bytes", shop.work().await)
        };
        Router::new().fallback(handler)
    }

    pub(crate) async fn serve(&self, routes: Router) -> Server {
        Server::start(routes.layer(self.layer())).await
    }
}

impl Server {
    pub(crate) async fn start(app: Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, app).into_future());
        Self(address)
    }

    /// `None` if the connection broke.
    pub(crate) async fn try_send(self, request: Builder, body: impl Into<Body>) -> Option<Reply> {
        let request = request.body(body.into()).unwrap();
        wait::within("the server answers", async {
            let socket = TokioIo::new(TcpStream::connect(self.0).await.unwrap());
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(socket).await.ok()?;
            tokio::spawn(connection);
            Reply::of(sender.send_request(request).await.ok()?).await
        })
        .await
    }

    pub(crate) async fn send(self, request: Builder, body: impl Into<Body>) -> Reply {
        self.try_send(request, body).await.expect("the connection broke")
    }

    /// The usual request, with no body.
    pub(crate) async fn charge(self) -> Reply {
        self.send(keyed("k"), "").await
    }
}

pub(crate) fn unkeyed() -> Builder {
    Request::post("/charges").header("host", "localhost").header("user", "ann")
}

pub(crate) fn keyed(key: impl AsRef<[u8]>) -> Builder {
    unkeyed().header("idempotency-key", key.as_ref())
}

impl Reply {
    /// `None` if the body broke off.
    pub(crate) async fn of(response: Response<impl BodyExt>) -> Option<Self> {
        let (parts, body) = response.into_parts();
        let body = body.collect().await.ok()?;
        let trailers = body.trailers().cloned().unwrap_or_default();
        let status = parts.status.as_u16();
        Some(Self { status, headers: parts.headers, body: body.to_bytes(), trailers })
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub(crate) fn assert_fresh(&self, body: &str) {
        assert_eq!((self.header("idempotent-replayed"), &*self.body), (None, body.as_bytes()));
    }

    #[track_caller]
    pub(crate) fn assert_replayed(&self, body: &str) {
        assert_eq!(self.header("idempotent-replayed"), Some("true"), "{self:?}");
        assert_eq!(self.body, body);
    }

    /// Returns the problem's detail.
    #[track_caller]
    pub(crate) fn assert_problem(&self, status: u16, code: &str) -> String {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/problem+json"));
        assert_eq!(self.header("retry-after"), [409, 503].contains(&status).then_some("1"));
        let problem: serde_json::Value = serde_json::from_slice(&self.body).unwrap();
        assert_eq!((&problem["status"], &problem["code"]), (&status.into(), &code.into()));
        problem["detail"].as_str().unwrap().to_owned()
    }
}
