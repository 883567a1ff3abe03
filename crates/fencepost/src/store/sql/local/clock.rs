//! The store's time, which is the host's uptime plus the time of boot in `fencepost_clock`.
//!
//! So `expires` is wall time, as format 1 has it, and yet a step of the wall clock moves nothing
//! by itself. The first client to see one moves the time of boot and the tickets in one commit.
//! Records stay where they are: a step may be real time that a paused machine has missed.

use std::time::{Duration, Instant, SystemTime};

use super::clients::{Clients, Liveness};
use super::files::digest;
use super::sqlite::Sqlite;
use crate::base::ticket::TicketId;
use crate::store::sql::dialect::{joined, micros};

/// `boot_id` is a digest of [`boot_id`], or null where there is none.
pub(super) const TABLE: &str = "CREATE TABLE IF NOT EXISTS fencepost_clock \
    (id INTEGER PRIMARY KEY, boot INTEGER NOT NULL, boot_id INTEGER);";
const BOOT: &str = "SELECT boot FROM fencepost_clock";

/// In microseconds, and well within the margin of the shortest lease.
const SMALLEST_STEP: u64 = 10_000;
/// Two readings that are further apart were interrupted, and would look like a step.
const LONGEST_READING: i64 = 1000;
/// How long the stored time of boot is trusted. Others may see steps that we miss.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// An expression for the store's time.
pub(super) fn now() -> String {
    format!("({}+({BOOT}))", uptime())
}

pub(super) fn wall() -> i64 {
    micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// When the host booted, by the wall clock as it is set now.
pub(super) fn boot() -> i64 {
    loop {
        let (before, wall, after) = (uptime(), wall(), uptime());
        if after - before <= LONGEST_READING {
            return wall - after;
        }
    }
}

/// New at each boot, and the same in most containers of one kernel.
pub(super) fn boot_id() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}

fn stored_boot_id() -> String {
    boot_id().map_or("NULL".to_owned(), |id| digest(id.as_bytes()).to_string())
}

/// Keeps the store's time at the wall clock's.
#[derive(Default)]
pub(super) struct Follower {
    /// The stored time of boot, and when it was read.
    seen: Option<(i64, Instant)>,
}

impl Follower {
    pub(super) fn sees_step(&self) -> bool {
        self.seen.is_none_or(|(stored, _)| is_step(stored, boot()))
    }

    pub(super) async fn follow(
        &mut self,
        connection: &mut Sqlite,
        clients: &Clients,
    ) -> sqlx::Result<()> {
        if !self.sees_step() && self.seen.is_some_and(|(_, at)| at.elapsed() < TRUSTED_FOR) {
            return Ok(());
        }
        let (stored, mut boot) = (connection.numbers(BOOT).await?.pop(), boot());
        match stored {
            Some(stored) if is_step(stored, boot) => {
                let owners = connection.numbers("SELECT DISTINCT client FROM fencepost_tickets");
                let script = step(stored, boot, &owners.await?, clients);
                connection.run(&script).await?;
            }
            Some(stored) => boot = stored,
            None => {
                let insert = format!(
                    "INSERT OR IGNORE INTO fencepost_clock VALUES (0, {boot}, {})",
                    stored_boot_id()
                );
                connection.run(&insert).await?;
            }
        }
        self.seen = Some((boot, Instant::now()));
        Ok(())
    }
}

fn is_step(stored: i64, boot: i64) -> bool {
    stored.abs_diff(boot) >= SMALLEST_STEP
}

/// Does nothing if another client has been quicker.
fn step(stored: i64, boot: i64, owners: &[i64], clients: &Clients) -> String {
    let those = |liveness| {
        let has = |owner: &&i64| clients.liveness(owner.cast_unsigned()) == liveness;
        joined(owners.iter().filter(has), ",")
    };
    let (step, on_wall_clock) = (boot.saturating_sub(stored), those(Liveness::AliveOnWallClock));
    let (boot_id, detached) = (stored_boot_id(), TicketId::detached(0).serial);
    // A reboot looks like a step forward, and must not prolong what was left before it. A detached
    // ticket has no client to show that there was none, so the boot's id does. A client on the
    // wall clock may have written since the step, in the new time.
    let moved = if step > 0 {
        format!(
            "(client NOT IN ({}) AND (client NOT IN ({on_wall_clock}) OR joined <= {}) \
             OR serial & {detached} <> 0 AND (SELECT boot_id FROM fencepost_clock) = {boot_id})",
            those(Liveness::Absent),
            now()
        )
    } else {
        format!("client NOT IN ({on_wall_clock})")
    };
    format!(
        "BEGIN IMMEDIATE;\
         UPDATE fencepost_tickets SET joined = joined + {step}, expires = expires + {step} \
         WHERE {moved} AND ({BOOT}) = {stored};\
         UPDATE fencepost_clock SET boot = {boot}, boot_id = {boot_id} WHERE boot = {stored};COMMIT;"
    )
}

/// The same in every process of the host.
#[cfg(unix)]
fn uptime() -> i64 {
    use crate::base::clock::{Clock, Moment};
    static OFFSET: std::sync::LazyLock<i64> =
        std::sync::LazyLock::new(|| namespace_offset().unwrap_or(0));
    micros(Clock::System.now().since(Moment::ZERO)) - *OFFSET
}

/// What a Linux time namespace adds to the uptime.
#[cfg(unix)]
fn namespace_offset() -> Option<i64> {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let line = offsets.lines().find_map(|line| line.strip_prefix("boottime"))?;
    let mut numbers = line.split_whitespace().map(str::parse::<i64>);
    let (seconds, nanos) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
    seconds.checked_mul(1_000_000)?.checked_add(nanos / 1000)
}

/// The standard library has no other clock here that processes share.
#[cfg(not(unix))]
fn uptime() -> i64 {
    wall()
}
