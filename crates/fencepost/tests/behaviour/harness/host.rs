//! A client on a runtime of its own, which can be frozen or crashed like a process.

use std::sync::{Mutex, mpsc};
use std::thread::{self, JoinHandle};

use fencepost::{Client, ClientBuilder};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::patience::patiently;

pub(crate) struct Host {
    pub client: Client,
    runtime: Handle,
    frozen: Mutex<Option<mpsc::Sender<()>>>,
    alive: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl Host {
    pub(super) async fn start(builder: impl Fn() -> ClientBuilder) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let handle = runtime.handle().clone();
        let (life, death) = oneshot::channel::<()>();
        let thread = thread::spawn(move || drop(runtime.block_on(death)));
        let connect = || handle.spawn(builder().without_renewal_thread().connect());
        let client = patiently(|| async { connect().await.unwrap() }).await;
        Self { client, runtime: handle, frozen: None.into(), alive: Some((life, thread)).into() }
    }

    /// Blocks the client's runtime. Its connections stay open.
    pub(crate) fn freeze(&self) {
        let (frost, thawed) = mpsc::channel();
        let (began, has_begun) = mpsc::channel();
        self.runtime.spawn(async move {
            began.send(()).unwrap();
            let _ = thawed.recv();
        });
        has_begun.recv().unwrap();
        *self.frozen.lock().unwrap() = Some(frost);
    }

    pub(crate) fn thaw(&self) {
        self.frozen.lock().unwrap().take();
    }

    /// Shuts the client's runtime down, so that it releases nothing.
    pub(crate) fn crash(&self) {
        if let Some((life, thread)) = self.alive.lock().unwrap().take() {
            drop(life);
            self.thaw();
            thread.join().unwrap();
        }
    }
}
