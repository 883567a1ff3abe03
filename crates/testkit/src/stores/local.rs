//! `local:`, which is a directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::process::Command;

use crate::deployment::Deployment;
use crate::local::Local;
use crate::process::run;
use async_trait::async_trait;

use super::{Benchmark, Measured, Peer, Recipe, Scene, Setup, Store, StoreFault, Target, boxed};

pub(super) const STORE: Store = Store {
    feature: "local",
    title: "local:",
    has_server: false,
    has_sessions: false,
    recipes: &[Recipe::new("local", boxed!(|| async { Local::empty() })).unproxyable()],
    setups: &[Setup::new("local", boxed!(|_| async { Disk(Local::empty()) }))],
    benchmark: Benchmark {
        start: boxed!(|| async { Local::empty() }),
        held_locks: 10_000,
        waiters: 10_000,
        warms_up_slowly: false,
    },
};

impl Measured for Local {}

/// A small disk that can be filled: a tmpfs in the round's own mount namespace.
struct Disk(Local);

#[async_trait(?Send)]
impl Target for Disk {
    fn url(&self) -> String {
        self.0.url()
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        Vec::new()
    }

    async fn contents(&self) -> Vec<String> {
        self.0.contents().await
    }

    fn peers(&self) -> Vec<Peer> {
        vec![Peer::Released]
    }

    fn prepare_for_faults(&self) {
        let options = ["-t", "tmpfs", "-o", "size=64m,mode=700", "tmpfs"];
        run(Command::new("mount").args(options).arg(self.0.directory()));
    }

    fn faults(&self) -> Vec<StoreFault> {
        vec![StoreFault::FullDisk]
    }

    async fn suffer(&self, _: StoreFault, scene: Scene) {
        let filler = self.0.directory().join("filler");
        let filled = io::copy(&mut io::repeat(0), &mut File::create(&filler).unwrap());
        assert_eq!(filled.unwrap_err().kind(), ErrorKind::StorageFull);
        scene.last().await;
        fs::remove_file(filler).unwrap();
    }
}

/// A directory cannot be removed while a disk is mounted on it.
impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.directory()).output();
    }
}
