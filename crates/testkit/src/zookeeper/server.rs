//! One ZooKeeper process.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use percent_encoding::percent_decode_str;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use zookeeper_client as zk;

use super::{Options, url_of};
use crate::deployment::Deployment;
use crate::process::{self, Process};
use crate::{java, wait};

const DEBIAN_JAR: &str = "/usr/share/java/zookeeper.jar";
const DEBIAN_LOGGER: &str = "/usr/share/java/slf4j-simple.jar";

/// A server that stands alone, or one member of an [`Ensemble`](super::Ensemble).
pub struct Server {
    options: Options,
    address: SocketAddr,
    secure_address: SocketAddr,
    process: Mutex<Option<Arc<Process>>>,
    directory: TempDir,
}

impl Server {
    /// Starts a server that stands alone.
    pub async fn launch(options: Options) -> Self {
        let server = Self::prepare(options, None);
        server.start().await;
        server
    }

    /// Writes the configuration. A member has an id and a line for each member.
    pub(super) fn prepare(options: Options, membership: Option<(usize, Vec<String>)>) -> Self {
        let directory = tempfile::tempdir().expect("a temporary directory");
        let (address, secure_address) = (process::free_address(), process::free_address());
        let mut lines = vec![
            format!("dataDir={}", directory.path().display()),
            format!("clientPortAddress={}\nclientPort={}", address.ip(), address.port()),
        ];
        lines.extend(options.settings(secure_address));
        if let Some((id, members)) = membership {
            fs::write(directory.path().join("myid"), id.to_string()).expect("myid is written");
            lines.extend(members);
        }
        fs::write(directory.path().join("zoo.cfg"), lines.join("\n")).expect("zoo.cfg is written");
        Self { options, address, secure_address, process: Mutex::default(), directory }
    }

    /// Where it listens without TLS.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where it listens with TLS, if [`Options::tls`] was given.
    pub fn secure_address(&self) -> SocketAddr {
        self.secure_address
    }

    /// Its process, to pause or resume. Panics if it has been killed.
    pub fn process(&self) -> Arc<Process> {
        self.running().expect("the server runs")
    }

    /// Kills it, as a crash would.
    pub fn kill(&self) {
        if let Some(process) = self.process.lock().unwrap().take() {
            process.kill();
        }
    }

    /// Adds a line to `zoo.cfg`, which takes effect at the next start.
    pub fn configure(&self, line: &str) {
        let path = self.directory.path().join("zoo.cfg");
        let lines = fs::read_to_string(&path).expect("zoo.cfg is read");
        fs::write(path, format!("{lines}\n{line}")).expect("zoo.cfg is written");
    }

    /// Starts it unless it runs, and does not wait.
    pub fn spawn(&self) {
        let log = self.directory.path().join("log");
        let mut process = self.process.lock().unwrap();
        process.get_or_insert_with(|| Arc::new(Process::spawn(self.command(), &log)));
    }

    /// `standalone`, `leader` or `follower`, or `None` while it does not serve.
    pub async fn mode(&self) -> Option<String> {
        let reply = self.ask("srvr").await?;
        reply.lines().find_map(|line| line.strip_prefix("Mode: ")).map(str::to_owned)
    }

    /// One figure of `mntr`, such as `zk_packets_received`. Each reading counts as a packet.
    pub async fn counter(&self, name: &str) -> u64 {
        let report = wait::until_some("an answer to mntr", || self.ask("mntr")).await;
        let value = report.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('\t'));
        value.and_then(|value| value.parse().ok()).unwrap_or_else(|| panic!("no {name}: {report}"))
    }

    /// The paths that have data watches, each with its number of watching sessions.
    pub async fn watches(&self) -> Vec<(String, usize)> {
        let mut watches: Vec<(String, usize)> = Vec::new();
        for line in wait::until_some("an answer to wchp", || self.ask("wchp")).await.lines() {
            match watches.last_mut() {
                _ if line.starts_with('/') => watches.push((line.to_owned(), 0)),
                Some((_, sessions)) if line.starts_with('\t') => *sessions += 1,
                _ => {}
            }
        }
        watches.retain(|(_, sessions)| *sessions > 0);
        watches
    }

    /// A plain session on this server alone, to look at nodes or to tamper with them.
    pub async fn session(&self) -> zk::Client {
        let connector = zk::Client::connector().with_session_timeout(wait::PATIENCE);
        connector.connect(&self.address.to_string()).await.expect("a session")
    }

    /// The path of every node that anyone may list, but ZooKeeper's own.
    pub async fn nodes(&self) -> Vec<String> {
        let session = self.session().await;
        session.sync("/").await.expect("a sync");
        let (mut nodes, mut level) = (Vec::new(), vec!["/".to_owned()]);
        while !level.is_empty() {
            let listings: Vec<_> = level.iter().map(|path| session.list_children(path)).collect();
            let mut next = Vec::new();
            for (parent, listing) in level.iter().zip(listings) {
                let children = match listing.await {
                    Err(zk::Error::NoNode | zk::Error::NoAuth) => continue,
                    listing => listing.expect("a listing"),
                };
                let parent = parent.trim_end_matches('/');
                next.extend(children.iter().map(|child| format!("{parent}/{child}")));
            }
            next.retain(|path| path != "/zookeeper");
            nodes.extend(next.iter().cloned());
            level = next;
        }
        nodes
    }

    pub(super) async fn wait_until_serving(&self) {
        wait::until("ZooKeeper to serve", || async {
            let process = self.process();
            assert!(process.is_running(), "ZooKeeper has exited:\n{}", process.log());
            self.mode().await.is_some()
        })
        .await;
    }

    pub(super) async fn watched(&self) -> impl Iterator<Item = String> {
        self.watches().await.into_iter().map(|(path, _)| format!("watch {}", readable(&path)))
    }

    fn running(&self) -> Option<Arc<Process>> {
        self.process.lock().unwrap().clone()
    }

    async fn ask(&self, command: &str) -> Option<String> {
        let exchange = async {
            let mut stream = TcpStream::connect(self.address).await.ok()?;
            stream.write_all(command.as_bytes()).await.ok()?;
            let mut reply = String::new();
            stream.read_to_string(&mut reply).await.ok().map(|_| reply)
        };
        tokio::time::timeout(Duration::from_secs(2), exchange).await.ok()?
    }

    fn command(&self) -> Command {
        let classpath = self.options.variant.as_ref().map_or_else(
            || {
                assert!(Path::new(DEBIAN_JAR).exists(), "install the Debian package zookeeper");
                format!("{DEBIAN_JAR}:{DEBIAN_LOGGER}")
            },
            |variant| java::classpath("curator", variant),
        );
        let mut java = java::jvm();
        if self.options.production {
            java = Command::new(java.get_program());
        } else {
            java.args([
                "-Dznode.container.checkIntervalMs=200",
                "-Dznode.container.maxPerMinute=1000000",
            ]);
        }
        java.args(["-cp", &classpath, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]);
        java.args(["-Dzookeeper.jmx.log4j.disable=true"]);
        if let Some(jaas) = &self.options.jaas {
            let path = self.directory.path().join("jaas.conf");
            fs::write(&path, jaas).expect("jaas.conf is written");
            java.arg(format!("-Djava.security.auth.login.config={}", path.display()));
        }
        // It runs a server that stands alone too, if the configuration lists no members.
        java.arg("org.apache.zookeeper.server.quorum.QuorumPeerMain");
        java.arg(self.directory.path().join("zoo.cfg"));
        java
    }
}

/// A path with the lock's name as it was given.
fn readable(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

#[async_trait]
impl Deployment for Server {
    fn addresses(&self) -> Vec<SocketAddr> {
        vec![self.address]
    }

    fn url_through(&self, addresses: &[SocketAddr]) -> String {
        url_of(addresses)
    }

    async fn stop(&self) {
        self.kill();
    }

    async fn start(&self) {
        self.spawn();
        self.wait_until_serving().await;
    }

    async fn contents(&self) -> Vec<String> {
        let nodes = self.nodes().await;
        let nodes = nodes.iter().map(|path| format!("node {}", readable(path)));
        nodes.chain(self.watched().await).collect()
    }
}
