//! Listening on the same channels as a server's clients.

use futures_util::future::select_all;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

use super::options::ADMIN;
use super::server::{Server, major_version};
use crate::wait;

/// It hears a message only if some client of the servers does.
pub struct Subscriber(Vec<Lines<BufReader<UnixStream>>>);

impl Subscriber {
    /// Subscribes on each server to those of its channels that match `pattern`.
    pub async fn beside_clients(servers: &[Server], pattern: &str) -> Self {
        let mut connections = Vec::new();
        for server in servers {
            let mut requests = format!("AUTH {ADMIN} {ADMIN}\r\n");
            let sharded = (major_version() >= 7).then_some(("SHARDCHANNELS", "SSUBSCRIBE"));
            for (list, subscribe) in sharded.into_iter().chain([("CHANNELS", "SUBSCRIBE")]) {
                for channel in server.call::<Vec<String>>(&["PUBSUB", list, pattern]).await {
                    requests += &format!("{subscribe} {channel}\r\n");
                }
            }
            let mut socket = UnixStream::connect(server.socket()).await.unwrap();
            socket.write_all(format!("{requests}PING ready\r\n").as_bytes()).await.unwrap();
            let mut lines = BufReader::new(socket).lines();
            read_up_to(&mut lines, "ready").await;
            connections.push(lines);
        }
        Self(connections)
    }

    /// Waits for a message on any of them.
    pub async fn message(&mut self) {
        select_all(self.0.iter_mut().map(|lines| Box::pin(read_up_to(lines, "message")))).await;
    }
}

async fn read_up_to(lines: &mut Lines<BufReader<UnixStream>>, end: &str) {
    let reading = async { while !lines.next_line().await.unwrap().unwrap().ends_with(end) {} };
    wait::within(&format!("a subscriber reads {end:?}"), reading).await;
}
