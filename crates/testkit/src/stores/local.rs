//! `local:` on a small disk that can be filled: a tmpfs in the round's own mount namespace.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::process::Command;

use async_trait::async_trait;
use testkit::deployment::Deployment;
use testkit::local::Local;
use testkit::network::Network;
use testkit::process::run;

use super::{Scene, StoreFault, Target};
use crate::history::Peer;

pub(super) async fn launch(_: &Network) -> impl Target + use<> {
    Disk(Local::empty())
}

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
