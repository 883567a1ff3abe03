//! What a server says of itself in `INFO`. A hosted one may leave out any field.

use std::time::Duration;

use super::replication::{FAILOVER_TIME, Replica};

/// A replica reports every second, and the server counts in whole seconds.
const USUAL_LAG: u64 = 2;

#[derive(Clone, Debug, Default)]
pub(super) struct Info {
    pub is_standalone: bool,
    pub run_id: String,
    /// It has been up for at least this long.
    pub age: Option<Duration>,
    pub has_aof: bool,
    pub policy: String,
    pub max_memory: u64,
    /// As much as counts towards `max_memory`.
    pub used_memory: u64,
    pub evicted: u64,
    /// It changes with each promotion.
    pub history: String,
    pub was_promoted: bool,
    /// No replica has followed it since it started, a short while ago. One may have taken over.
    pub is_back_alone: bool,
    /// The one that is furthest along.
    pub replica: Option<Replica>,
    /// How many of them are current.
    pub current_replicas: Option<u16>,
}

pub(super) fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

pub(super) fn number(text: &str, name: &str) -> Option<u64> {
    field(text, name)?.parse().ok()
}

impl Info {
    pub(super) fn parse(text: &str) -> Self {
        let word = |name| field(text, name).unwrap_or_default();
        let count = |name| number(text, name).unwrap_or(0);
        // The uptime is the difference of two times that were each rounded down to a second.
        let fraction = Duration::from_micros(count("server_time_usec") % 1_000_000);
        let age = number(text, "uptime_in_seconds").map(|seconds| match seconds.checked_sub(1) {
            Some(whole) => Duration::from_secs(whole) + fraction,
            None => Duration::ZERO,
        });
        let has_written = count("master_repl_offset") > 0;
        let replicas = text.lines().filter_map(|line| replica(line, has_written));
        let current = replicas.clone().filter(|replica| *replica == Replica::Current).count();
        let replica = match (replicas.max(), number(text, "connected_slaves")) {
            (None, Some(0)) => Some(Replica::Absent),
            (best, _) => best,
        };
        // Since Redis 7, loading a snapshot makes a backlog too.
        let is_unfollowed = word("repl_backlog_active") == "0"
            || ["total_net_repl_input_bytes", "total_net_repl_output_bytes"].map(word) == ["0"; 2];
        Self {
            is_standalone: [word("redis_mode"), word("server_mode")].contains(&"standalone"),
            run_id: word("run_id").to_owned(),
            age,
            has_aof: count("aof_enabled") == 1,
            policy: word("maxmemory_policy").to_owned(),
            max_memory: count("maxmemory"),
            used_memory: count("used_memory").saturating_sub(count("mem_not_counted_for_evict")),
            evicted: count("evicted_keys"),
            history: word("master_replid").to_owned(),
            was_promoted: word("master_replid2").contains(|digit| digit != '0'),
            is_back_alone: age.is_some_and(|age| age < FAILOVER_TIME)
                && word("connected_slaves") == "0"
                && is_unfollowed,
            replica,
            current_replicas: replica.and(current.try_into().ok()),
        }
    }

    /// Whether it evicts keys when memory is short. A hosted server may hide its limit.
    pub(super) fn may_evict(&self) -> bool {
        !matches!(&*self.policy, "" | "noeviction") && (self.max_memory > 0 || self.evicted > 0)
    }

    /// The percentage of its memory in use, if that is at least `least` and it may evict.
    pub(super) fn fullness(&self, least: u64) -> Option<u64> {
        let percent = self.used_memory.saturating_mul(100).checked_div(self.max_memory)?;
        (self.may_evict() && percent >= least).then_some(percent)
    }
}

/// From `slave0:ip=10.0.0.2,port=6379,state=online,offset=14,lag=0`.
fn replica(line: &str, has_written: bool) -> Option<Replica> {
    let (index, parts) = line.strip_prefix("slave")?.split_once(':')?;
    index.parse::<u32>().ok()?;
    let part = |name| parts.split(',').find_map(|part| part.strip_prefix(name)?.strip_prefix('='));
    let lag = part("lag").and_then(|lag| lag.parse::<u64>().ok()).unwrap_or(0);
    let has_nothing = has_written && part("offset") == Some("0");
    Some(if part("state")? != "online" {
        Replica::Absent
    } else if lag > USUAL_LAG || (has_nothing && lag == USUAL_LAG) {
        Replica::Silent(Duration::from_secs(lag - USUAL_LAG))
    } else if has_nothing {
        Replica::Loading
    } else {
        Replica::Current
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_age_is_never_more_than_the_real_one() {
        let age = |text| Info::parse(text).age.map(|age| age.as_millis());
        assert_eq!(age("uptime_in_seconds:3\r\nserver_time_usec:7250000\r\n"), Some(2250));
        assert_eq!(age("uptime_in_seconds:0\r\nserver_time_usec:7250000\r\n"), Some(0));
        assert_eq!(age("uptime_in_days:3\r\n"), None);
    }

    #[test]
    fn the_replica_that_is_furthest_along_counts() {
        let best = |lines: &str| Info::parse(&format!("master_repl_offset:9\n{lines}")).replica;
        let waiting = "slave0:state=wait_bgsave,offset=0,lag=0\n";
        assert_eq!(best("slave_priority:1"), None);
        assert_eq!(best("connected_slaves:0"), Some(Replica::Absent));
        assert_eq!(best(waiting), Some(Replica::Absent));
        for (second, expected) in [
            ("offset=0,lag=0", Replica::Loading),
            ("offset=5,lag=7", Replica::Silent(Duration::from_secs(5))),
            ("offset=0,lag=2", Replica::Silent(Duration::ZERO)),
            ("offset=5,lag=1", Replica::Current),
        ] {
            assert_eq!(best(&format!("{waiting}slave1:state=online,{second}")), Some(expected));
        }
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn no_reply_causes_a_panic(
            text in "((uptime_in_seconds|server_time_usec|used_memory|maxmemory|evicted_keys):\
                     (18446744073709551615|[0-9]{0,20})\n|maxmemory_policy:x\n|\
                     slave0:state=online,lag=[0-9]{0,20}\n|\\PC{0,9}\n){0,9}",
        ) {
            let info = Info::parse(&text);
            prop_assert!(info.fullness(0).is_none() || info.may_evict());
        }
    }
}
