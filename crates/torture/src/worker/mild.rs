//! The work of a mild round: a lock to keep throughout, and one that all workers take in turn.

use std::time::Duration;

use fencepost::{Client, ErrorKind};
use tokio::time::timeout;

use super::witness::{Witness, report};
use crate::history::{Event, Mode, Work, now};

/// Those that must be granted something again after the faults.
pub(crate) const TASKS: [Work; 1] = [Work::Mutex];
const TURN: Duration = Duration::from_millis(300);

pub(super) async fn keep_working(client: &Client, witness: &Witness) {
    let keep_taking = async |task, work, name: &str, time| loop {
        let asked = now();
        let guard = client.mutex(name).lock().await?;
        if let Some(watch) = witness.watch(task, (work, name, Mode::Exclusive), asked, &guard) {
            let _ = timeout(time, watch.follow()).await;
            match watch.end_with(guard.release()).await {
                // The watch has reported a loss, and a release is sent until it arrives.
                Err(error) if !matches!(error.kind(), ErrorKind::Lost | ErrorKind::Unreachable) => {
                    return fencepost::Result::<()>::Err(error);
                }
                _ => {}
            }
        }
    };
    let own = format!("kept/{}", witness.worker);
    let outcome = tokio::try_join!(
        keep_taking(0, Work::Mutex, "shared", TURN),
        keep_taking(TASKS.len(), Work::Keep, &own, Duration::MAX),
    );
    report(&Event::Failed { worker: witness.worker, at: now(), error: format!("{outcome:?}") });
    std::future::pending().await
}
