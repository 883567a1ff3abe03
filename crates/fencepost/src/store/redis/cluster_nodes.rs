//! What a cluster node says in `CLUSTER NODES`.

use super::connection::Connection;
use crate::base::error::Result;

/// A node with one of these flags serves nobody.
const ABSENT: [&str; 3] = ["fail", "noaddr", "handshake"];

/// One line: `ID IP:PORT@BUS,HOSTNAME FLAGS PRIMARY PING PONG EPOCH LINK SLOTS...`
struct Member<'a> {
    id: &'a str,
    address: &'a str,
    flags: Vec<&'a str>,
    /// When it last answered, in epoch milliseconds.
    heard_at: u64,
    slots: Vec<&'a str>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Primary<'a> {
    pub id: &'a str,
    pub host: &'a str,
    pub port: u16,
    pub first_slot: Option<u16>,
}

impl<'a> Member<'a> {
    fn is(&self, flag: &str) -> bool {
        self.flags.contains(&flag)
    }

    fn hostname(&self) -> Option<&'a str> {
        self.address.split(',').nth(1).filter(|name| !name.is_empty())
    }
}

/// The table. `None` if the server will not say.
pub(super) async fn ask(connection: &Connection) -> Result<Option<String>> {
    connection.query_if_allowed(&["CLUSTER", "NODES"]).await
}

fn members(table: &str) -> impl Iterator<Item = Member<'_>> {
    table.lines().filter_map(|line| {
        let mut words = line.split(' ');
        let (id, address, flags) =
            (words.next()?, words.next()?, words.next()?.split(',').collect());
        let heard_at = words.nth(2)?.parse().ok()?;
        Some(Member { id, address, flags, heard_at, slots: words.skip(2).collect() })
    })
}

pub(super) fn own_id(table: &str) -> Option<&str> {
    members(table).find(|it| it.is("myself")).map(|it| it.id)
}

pub(super) const IMPORTING: &str = "-<-";
pub(super) const MIGRATING: &str = "->-";

/// The slots that the node has marked so, as in `[93-<-ID]`.
pub(super) fn marked(table: &str, mark: &str) -> Vec<u16> {
    let slots = members(table).flat_map(|member| member.slots);
    slots.filter_map(|slot| slot.strip_prefix('[')?.split_once(mark)?.0.parse().ok()).collect()
}

/// The other primaries that may be serving. They go by their hostnames if `own_host` is the node's.
pub(super) fn other_primaries<'a>(table: &'a str, own_host: &str) -> Vec<Primary<'a>> {
    let by_name = members(table).any(|it| it.is("myself") && it.hostname() == Some(own_host));
    let others = members(table).filter(|it| it.is("master") && !it.is("myself"));
    let primary = |it: Member<'a>| {
        let (ip, port) = it.address.split('@').next()?.rsplit_once(':')?;
        let host = it.hostname().filter(|_| by_name).unwrap_or(ip);
        let first_slot = it.slots.first().and_then(|range| range.split('-').next()?.parse().ok());
        Some(Primary { id: it.id, host, port: port.parse().ok()?, first_slot })
    };
    others.filter(|it| !ABSENT.iter().any(|flag| it.is(flag))).filter_map(primary).collect()
}

/// How many milliseconds before `now` the node had last heard from a majority of the primaries.
pub(super) fn majority_heard(table: &str, now: u64) -> Option<u64> {
    let voters = members(table).filter(|it| it.slots.iter().any(|slot| !slot.starts_with('[')));
    let age = |it: Member| if it.is("myself") { 0 } else { now.saturating_sub(it.heard_at) };
    oldest_of_majority(voters.map(age).collect())
}

/// The least age that more than half of these do not exceed.
pub(super) fn oldest_of_majority(mut ages: Vec<u64>) -> Option<u64> {
    ages.sort_unstable();
    ages.get(ages.len() / 2).copied()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TABLE: &str = "a :1@2,one myself,master - 0 0 1 connected 0-5 [3->-b] [7-<-c]\n\
                         b :3@4 master - 0 700 2 connected 6\n\
                         c :5@6 master,fail? - 900 100 3 disconnected 7-16383\n\
                         d :7@8 slave a 0 990 1 connected\n\
                         e ::1:9@10,five master,nofailover - 0 990 0 connected\n\
                         f :11@12 master,fail - 900 100 0 disconnected\n\
                         g :0@0 master,noaddr - 900 100 0 disconnected\n";

    #[test]
    fn marks_and_the_majority_are_read() {
        assert_eq!((marked(TABLE, MIGRATING), marked(TABLE, IMPORTING)), (vec![3], vec![7]));
        assert_eq!(majority_heard(TABLE, 1000), Some(300));
        assert_eq!(oldest_of_majority(vec![0, 9, 9, 1]), Some(9));
    }

    #[test]
    fn a_primary_counts_until_the_majority_has_marked_it_as_failed() {
        let primary = |id, host, port, first_slot| Primary { id, host, port, first_slot };
        let (b, c) = (primary("b", "", 3, Some(6)), primary("c", "", 5, Some(7)));
        assert_eq!(other_primaries(TABLE, "::1"), [b, c, primary("e", "::1", 9, None)]);
        assert_eq!(other_primaries(TABLE, "one")[2].host, "five");
        assert_eq!(own_id(TABLE), Some("a"));
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_damaged_table_causes_no_panic(at in 0..TABLE.len(), junk in "\\PC{0,4}", now: u64) {
            let table = [&TABLE[..at], &junk, &TABLE[at + 1..]].concat();
            prop_assert!(marked(&table, IMPORTING).len() <= 2);
            prop_assert!(other_primaries(&table, "one").len() <= 6);
            prop_assert!(majority_heard(&table, now).is_none_or(|age| age <= now));
        }
    }
}
