//! Reaching the store for the first time, and leaving it.

use std::time::Duration;

use fencepost::{Client, ErrorKind};
use tokio::time::{Instant, sleep, timeout};

use crate::exit::{self, Failure};
use crate::options::Wait;
use crate::outage;
use crate::store::Store;

/// However short `-w` is, a sound store must have time to connect.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);
/// A ping that fails sooner was turned away, and not left waiting.
const SLOW: Duration = Duration::from_secs(3);
/// How long we stay to tidy up once the outcome is known. The lease covers whatever is left.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Connects, does the work, and closes whatever the outcome.
pub(crate) async fn with<T>(
    store: &Store,
    work: impl AsyncFnOnce(&Client) -> fencepost::Result<T>,
) -> Result<T, Failure> {
    let client = store.client(None)?;
    connect(store, &client, Wait::No).await?;
    let outcome = work(&client).await;
    disconnect(&client).await;
    Ok(outcome?)
}

/// Waits until the store answers, or has shown that it is only slow.
///
/// Only a timeout outlasts a store that is down or silent. The URL may be wrong, and callers from
/// cron would then pile up for ever with nobody told.
pub(crate) async fn connect(store: &Store, client: &Client, wait: Wait) -> Result<(), Failure> {
    let mut latest = None;
    let attempts = async {
        let mut pause = FIRST_PAUSE;
        loop {
            let sent = Instant::now();
            let Err(error) = client.ping().await else { break };
            let is_silence = error.kind() == ErrorKind::Unreachable && !error.was_answered();
            if is_silence && sent.elapsed() >= SLOW && is_any_server_answering() {
                break;
            }
            let goes_on = matches!((wait, is_silence), (Wait::For(_), _) | (Wait::Forever, false));
            let failure = store.explain(error);
            if !goes_on || !failure.has_code(exit::UNREACHABLE) {
                return Err(failure);
            }
            if latest.is_none() {
                outage::begin(failure.to_string());
            }
            latest = Some(failure);
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        outage::end();
        Ok(())
    };
    let Wait::For(limit) = wait else { return attempts.await };
    let limit = limit.max(SHORTEST_TIMEOUT);
    let outcome = timeout(limit, attempts).await;
    outcome.unwrap_or_else(|_| {
        let message = format!("the store is unreachable: no answer within {limit:?}");
        Err(latest.unwrap_or_else(|| Failure::new(exit::UNREACHABLE, message)))
    })
}

/// Leaves every queue and disconnects, without waiting through an outage.
pub(crate) async fn disconnect(client: &Client) {
    if !matches!(timeout(CLOSE_TIMEOUT, client.close()).await, Ok(Ok(()))) {
        tracing::debug!("the store did not confirm that we left");
    }
}

/// Whether one of our open connections has received anything. That tells a slow login from a dead
/// server, and no driver reports it.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "rustix has no TCP_INFO")]
fn is_any_server_answering() -> bool {
    /// Where `struct tcp_info` has `tcpi_bytes_received`, in units of eight bytes.
    const RECEIVED: usize = 16;
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).any(|descriptor| {
        let mut info = [0_u64; RECEIVED + 1];
        let mut size = size_of_val(&info) as libc::socklen_t;
        // SAFETY: both calls only read about the descriptor, and fail if it is closed. The kernel
        // writes at most `size` bytes to `info`.
        let is_ours = unsafe {
            let (level, info) = (libc::IPPROTO_TCP, info.as_mut_ptr().cast());
            libc::getsockopt(descriptor, level, libc::TCP_INFO, info, &mut size);
            // One that we inherited lacks this flag.
            libc::fcntl(descriptor, libc::F_GETFD) == libc::FD_CLOEXEC
        };
        // A server that only hangs up has sent one byte, by TCP's count.
        is_ours && info[RECEIVED] > 1
    })
}

#[cfg(not(target_os = "linux"))]
fn is_any_server_answering() -> bool {
    false
}
