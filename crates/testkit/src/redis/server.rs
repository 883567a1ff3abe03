//! One server process.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

use async_trait::async_trait;
use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, FromRedisValue, InfoDict, RedisResult, Value};
use tempfile::TempDir;

use super::options::{ADMIN, Options};
use crate::deployment::Deployment;
use crate::process::{self, Process};
use crate::wait;

/// The first number of the servers' version. Valkey's go on from Redis 7's.
pub fn major_version() -> u32 {
    static MAJOR: LazyLock<u32> = LazyLock::new(|| {
        // Redis server v=7.0.15 sha=...
        let line = process::run(program().arg("--version"));
        line.split_once(" v=").unwrap().1.split('.').next().unwrap().parse().unwrap()
    });
    *MAJOR
}

fn program() -> Command {
    let program = env::var("FENCEPOST_TEST_REDIS_SERVER").unwrap_or("redis-server".into());
    Command::new(process::program(&program, "redis-server"))
}

/// A Redis server, alone or as a part of a larger deployment.
///
/// Its methods reach it through a Unix socket, whatever TLS and users its port demands.
pub struct Server {
    // Declared first, so that it ends before its directory goes.
    process: Mutex<Option<Process>>,
    directory: TempDir,
    address: SocketAddr,
    options: Options,
    flags: &'static [&'static str],
}

impl Server {
    /// Starts one, and waits until it serves.
    pub async fn launch(options: Options) -> Self {
        let options = options.config(format!("masteruser {ADMIN}"));
        let basics = [
            "save \"\"",
            "appendonly yes",
            "appendfsync always",
            "repl-diskless-sync-delay 0",
            "repl-ping-replica-period 1",
        ];
        Self::launch_as(&[], &basics, options.config(format!("masterauth {ADMIN}"))).await
    }

    pub(super) async fn launch_sentinel(options: Options) -> Self {
        Self::launch_as(&["--sentinel"], &[], options).await
    }

    async fn launch_as(flags: &'static [&'static str], basics: &[&str], options: Options) -> Self {
        // In memory where possible, so that syncing costs nothing.
        let directory = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let address = process::free_address();
        let this = Self { process: Mutex::new(None), directory, address, options, flags };
        fs::create_dir(this.file("data")).unwrap();
        let mut lines = vec![
            "bind 127.0.0.1".to_owned(),
            format!("dir {:?}", this.file("data")),
            format!("unixsocket {:?}", this.socket()),
        ];
        lines.extend(basics.iter().map(|line| (*line).to_owned()));
        lines.extend(this.options.lines(address.port()));
        // Written once, since Sentinel keeps each server's role in it.
        fs::write(this.file("redis.conf"), lines.join("\n") + "\n").unwrap();
        this.start().await;
        this
    }

    /// Where clients reach it.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Runs a command with every right, and panics if it fails.
    pub async fn call<T: FromRedisValue>(&self, command: &[&str]) -> T {
        self.try_call(command).await.unwrap_or_else(|error| panic!("{command:?}: {error}"))
    }

    /// Like [`call`](Self::call), for a command whose reply does not matter.
    pub async fn run(&self, command: &[&str]) {
        self.call::<Value>(command).await;
    }

    /// Runs a command with every right.
    pub async fn try_call<T: FromRedisValue>(&self, command: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(command).query_async(&mut self.connection().await?).await
    }

    /// A new connection with every right, which lasts as long as the caller's runtime.
    pub async fn connection(&self) -> RedisResult<MultiplexedConnection> {
        let url = format!("unix://{}?user={ADMIN}&pass={ADMIN}", self.socket().display());
        let patient = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(wait::PATIENCE))
            .set_response_timeout(Some(wait::PATIENCE));
        redis::Client::open(url)?.get_multiplexed_async_connection_with_config(&patient).await
    }

    /// One field of `INFO`, or `None` if the server lacks it or is down.
    pub async fn info(&self, field: &str) -> Option<String> {
        self.try_call::<InfoDict>(&["INFO", "all"]).await.ok()?.get(field)
    }

    /// Whether it is up, and takes itself for a primary.
    pub async fn is_primary(&self) -> bool {
        self.info("role").await.is_some_and(|role| role == "master")
    }

    /// Whether its process is there.
    pub fn is_running(&self) -> bool {
        self.with_process(Process::is_running).unwrap_or(false)
    }

    /// Freezes it with its connections open. Do not ask it anything until it is resumed.
    pub fn pause(&self) {
        self.with_process(Process::pause);
    }

    /// Ends a [`pause`](Self::pause).
    pub fn resume(&self) {
        self.with_process(Process::resume);
    }

    /// Adds a line to its `redis.conf`, which counts from its next start.
    pub fn add_config(&self, line: &str) {
        let file = self.file("redis.conf");
        fs::write(&file, fs::read_to_string(&file).unwrap() + line + "\n").unwrap();
    }

    /// Kills it and starts it again with whatever it persisted.
    pub async fn restart(&self) {
        self.stop().await;
        self.start().await;
    }

    /// Kills it and starts it again with no data.
    pub async fn restart_empty(&self) {
        self.stop().await;
        fs::remove_dir_all(self.file("data")).unwrap();
        fs::create_dir(self.file("data")).unwrap();
        self.start().await;
    }

    /// Waits until it counts this many replicas as up to date, so that `WAIT` can count on them.
    pub async fn wait_for_replicas(&self, count: usize) {
        wait::until("the replicas catch up", || self.has_replicas(count)).await;
    }

    /// False too if it is demoted meanwhile, which closes the connection.
    pub(super) async fn has_replicas(&self, count: usize) -> bool {
        // WAIT looks at this connection's last write. A message is one that leaves no key.
        let mut probe = redis::pipe();
        probe.publish("testkit", "").ignore().cmd("WAIT").arg(count).arg(100);
        let Ok(mut connection) = self.connection().await else { return false };
        probe.query_async(&mut connection).await.is_ok_and(|(acks,): (usize,)| acks == count)
    }

    pub(super) fn options(&self) -> &Options {
        &self.options
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.file("socket")
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn with_process<T>(&self, act: impl FnOnce(&Process) -> T) -> Option<T> {
        self.process.lock().unwrap().as_ref().map(act)
    }

    async fn names(&self, kind: &str, command: &[&str]) -> Vec<String> {
        let names: Vec<Vec<u8>> = self.call(command).await;
        names.iter().map(|name| format!("{kind} {}", String::from_utf8_lossy(name))).collect()
    }
}

#[async_trait]
impl Deployment for Server {
    fn addresses(&self) -> Vec<SocketAddr> {
        vec![self.address]
    }

    fn url_through(&self, addresses: &[SocketAddr]) -> String {
        self.options.url("", addresses, "")
    }

    async fn stop(&self) {
        self.process.lock().unwrap().take();
    }

    async fn start(&self) {
        if self.is_running() {
            return;
        }
        let mut command = program();
        command.arg(self.file("redis.conf")).args(self.flags);
        let process = Process::spawn(command, &self.file("log"));
        wait::until("Redis answers", || async {
            assert!(process.is_running(), "Redis has exited:\n{}", process.log());
            self.try_call::<String>(&["PING"]).await.is_ok()
        })
        .await;
        *self.process.lock().unwrap() = Some(process);
    }

    async fn contents(&self) -> Vec<String> {
        let mut contents = self.names("key", &["KEYS", "*"]).await;
        contents.extend(self.names("channel", &["PUBSUB", "CHANNELS"]).await);
        if major_version() >= 7 {
            contents.extend(self.names("channel", &["PUBSUB", "SHARDCHANNELS"]).await);
        }
        let fixed = ["channel __sentinel__:hello", "key fencepost:token", "key fencepost:server"];
        contents.retain(|line| !fixed.iter().any(|start| line.starts_with(start)));
        contents
    }
}

pub(super) async fn stop_all(servers: &[Server]) {
    join_all(servers.iter().map(Server::stop)).await;
}

/// Starts those that are not running.
pub(super) async fn start_all(servers: &[Server]) {
    join_all(servers.iter().map(Server::start)).await;
}
