//! What a cluster node says in `CLUSTER NODES`.

/// One line: `ID ADDRESS FLAGS PRIMARY PING PONG EPOCH LINK SLOTS...`
struct Member<'a> {
    address: &'a str,
    flags: Vec<&'a str>,
    /// When it last answered, in epoch milliseconds.
    heard_at: u64,
    slots: Vec<&'a str>,
}

fn members(table: &str) -> impl Iterator<Item = Member<'_>> {
    table.lines().filter_map(|line| {
        let mut words = line.split(' ');
        let (address, flags) = (words.nth(1)?, words.next()?.split(',').collect());
        let heard_at = words.nth(2)?.parse().ok()?;
        Some(Member { address, flags, heard_at, slots: words.skip(2).collect() })
    })
}

pub(super) const IMPORTING: &str = "-<-";
pub(super) const MIGRATING: &str = "->-";

/// The slots that the node has marked so, as in `[93-<-ID]`.
pub(super) fn marked(table: &str, mark: &str) -> Vec<u16> {
    let slots = members(table).flat_map(|member| member.slots);
    slots.filter_map(|slot| slot.strip_prefix('[')?.split_once(mark)?.0.parse().ok()).collect()
}

/// The host and port of each other primary that is up and serves no slot.
pub(super) fn primaries_without_slots(table: &str) -> Vec<(&str, u16)> {
    let idle = members(table).filter(|it| it.flags == ["master"] && it.slots.is_empty());
    let addresses = idle.filter_map(|it| it.address.split('@').next()?.rsplit_once(':'));
    addresses.filter_map(|(host, port)| Some((host, port.parse().ok()?))).collect()
}

/// How many milliseconds before `now` the node had last heard from a majority of the primaries.
pub(super) fn majority_heard(table: &str, now: u64) -> Option<u64> {
    let voters = members(table).filter(|it| it.slots.iter().any(|slot| !slot.starts_with('[')));
    let age =
        |it: Member| if it.flags.contains(&"myself") { 0 } else { now.saturating_sub(it.heard_at) };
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

    const TABLE: &str = "a :1@2 myself,master - 0 0 1 connected 0-5 [3->-b] [7-<-c]\n\
                         b :3@4 master - 0 700 2 connected 6\n\
                         c :5@6 master,fail? - 900 100 3 disconnected 7-16383\n\
                         d :7@8 slave a 0 990 1 connected\n\
                         e ::1:9@10 master - 0 990 0 connected\n";

    #[test]
    fn marks_and_the_majority_are_read() {
        assert_eq!((marked(TABLE, MIGRATING), marked(TABLE, IMPORTING)), (vec![3], vec![7]));
        assert_eq!(majority_heard(TABLE, 1000), Some(300));
        assert_eq!(primaries_without_slots(TABLE), [("::1", 9)]);
        assert_eq!(oldest_of_majority(vec![0, 9, 9, 1]), Some(9));
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_damaged_table_causes_no_panic(at in 0..TABLE.len(), junk in "\\PC{0,4}", now: u64) {
            let table = [&TABLE[..at], &junk, &TABLE[at + 1..]].concat();
            prop_assert!(marked(&table, IMPORTING).len() <= 2);
            prop_assert!(majority_heard(&table, now).is_none_or(|age| age <= now));
        }
    }
}
