//! Clients in other processes, which can be killed or given another environment.

use std::process::Command;

use testkit::process::Talker;

use super::super::support::*;

/// Set in a copy of the test program that is to be a client: its lease in seconds, and its URL.
const PEER: &str = "FENCEPOST_TEST_LOCAL_PEER";

/// Set in a peer that is to touch nothing before its first order.
pub(super) const LAZY: &str = "FENCEPOST_TEST_LOCAL_PEER_IS_LAZY";

/// A copy of this program, perhaps started through the program that `wrapper` names.
pub(super) fn command(wrapper: &[&str]) -> Command {
    let program = std::env::current_exe().unwrap();
    let mut words = wrapper.iter().copied().chain(program.to_str());
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// Returns the peer, or the error with which it failed to connect.
pub(super) async fn try_start(
    mut command: Command,
    url: &str,
    lease: Duration,
) -> Result<Talker, String> {
    let test = "sql::local::peer::a_killed_holder_is_passed_without_waiting_for_its_lease";
    command.args([test, "--exact", "--nocapture"]).env(PEER, format!("{} {url}", lease.as_secs()));
    let peer = Talker::spawn(command);
    // The test harness speaks first.
    while !peer.line().await.ends_with("connecting") {}
    let outcome = peer.line().await;
    if outcome == "connected" { Ok(peer) } else { Err(outcome) }
}

pub(super) async fn start(command: Command, url: &str, lease: Duration) -> Talker {
    try_start(command, url, lease).await.unwrap()
}

/// A peer that holds `stock`.
pub(super) async fn holder(command: Command, url: &str, lease: Duration) -> Talker {
    let peer = start(command, url, lease).await;
    assert_eq!(peer.ask("try").await, "held");
    peer
}

/// The released command, holding `stock` until it is sent a line.
pub(super) async fn released_holder(mut command: Command) -> Talker {
    command.args(["run", "stock", "--", "sh", "-c", "echo held; read line"]);
    let holder = Talker::spawn(command);
    holder.expect("held").await;
    holder
}

fn failure(error: Error) -> String {
    format!("{:?}: {error}", error.kind())
}

async fn serve(setting: &str) {
    let (lease, url) = setting.split_once(' ').unwrap();
    println!("connecting");
    let connecting = Client::builder(url).lease(Duration::from_secs(lease.parse().unwrap()));
    let connected = async {
        let client = connecting.connect_lazy()?;
        if std::env::var_os(LAZY).is_none() {
            client.diagnose().await?;
        }
        Ok(client)
    };
    let client = match connected.await {
        Ok(client) => client,
        Err(error) => return println!("{}", failure(error)),
    };
    println!("connected");
    let (mut guard, mut descriptors) = (None, Vec::new());
    while let Some(Ok(order)) =
        tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await.unwrap()
    {
        let answer = match order.split_once(' ').unwrap_or((&order, "")) {
            ("try", _) => match client.mutex("stock").try_lock().await {
                Ok(None) => "busy",
                Ok(held) => {
                    guard = held;
                    "held"
                }
                Err(error) => &failure(error),
            },
            ("detach", _) => &guard.take().unwrap().detach(LONG).await.unwrap().to_string(),
            ("list", _) => &client.list("").await.map_or_else(failure, |all| all.len().to_string()),
            ("fill", _) => {
                let file = format!("{}/filler", url.trim_start_matches("local:"));
                std::fs::write(file, vec![1; 2 << 20]).map_or("full", |()| "not full")
            }
            ("exhaust", _) => {
                descriptors.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
                "exhausted"
            }
            ("lock", _) => {
                guard = Some(client.mutex("stock").lock().await.unwrap());
                "held"
            }
            ("release", _) => guard.take().unwrap().release().await.map_or("lost", |()| "released"),
            ("once", key) if run_once(&client, key).await.is_replayed() => "replayed",
            ("once", _) => "ran",
            _ => panic!("{order}"),
        };
        println!("{answer}");
    }
}

#[tokio::test]
async fn a_killed_holder_is_passed_without_waiting_for_its_lease() {
    if let Ok(setting) = std::env::var(PEER) {
        return serve(&setting).await;
    }
    let place = Place::new(Kind::Sqlite).await;
    let client = place.client().await;

    let process = holder(command(&[]), &place.url(), LONG).await;
    assert!(client.mutex("stock").try_lock().await.unwrap().is_none());
    process.kill();
    assert_eq!(client.list("").await.unwrap().len(), 0);
    client.mutex("stock").try_lock().await.unwrap().unwrap().release().await.unwrap();

    let process = holder(command(&[]), &place.url(), LONG).await;
    let waiter = Waiter::for_mutex(&client, "stock").await;
    process.kill();
    drop(waiter.granted().await);
    client.close().await.unwrap();
    assert!(super::files(place.directory()).iter().all(|name| !name.starts_with("client-")));
}

#[tokio::test]
async fn a_broken_lock_is_kept_while_its_holder_lives_and_no_longer() {
    let place = Place::new(Kind::Sqlite).await;
    let (client, process) = (place.client().await, holder(command(&[]), &place.url(), LONG).await);
    process.pause();
    client.force_break("stock").await.unwrap();
    assert!(client.mutex("stock").try_lock().await.unwrap().is_none());
    let waiter = Waiter::for_mutex(&client, "stock").await;
    process.kill();
    drop(waiter.granted().await);
}
