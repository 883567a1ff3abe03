//! The keys and channels of a name, and the cluster slot that they share.

use std::sync::LazyLock;

use crate::base::error::{Error, Result};
use crate::base::name::Name;

pub(super) const SLOTS: u16 = 16384;
pub(super) const TICKETS_PATTERN: &str = "fencepost:tickets:{*";
const TICKETS: &str = "fencepost:tickets:";
pub(super) const RECORDS_PATTERN: &str = "fencepost:record:*";
const RECORD: &str = "fencepost:record:";

const REDISSON_PREFIXES: [&str; 4] = [
    "redisson_lock_token:",
    "redisson_lock_queue:",
    "redisson_lock_timeout:",
    "redisson_unlock_latch:",
];

/// For each slot, the least number that hashes to it. It is part of the stored format.
static SLOT_TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let mut tags = vec![u32::MAX; usize::from(SLOTS)];
    let (mut missing, mut number) = (SLOTS, 0_u32);
    while missing > 0 {
        let tag = &mut tags[usize::from(slot(&number.to_string()))];
        if *tag == u32::MAX {
            *tag = number;
            missing -= 1;
        }
        number += 1;
    }
    tags
});

/// Does the search for the tags now, so that the first ticket's lease does not pay for it.
pub(super) fn prepare_slot_tags() {
    LazyLock::force(&SLOT_TAGS);
}

pub(super) fn slot(key: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(hash_tag(key).unwrap_or(key).as_bytes()) % SLOTS
}

fn hash_tag(key: &str) -> Option<&str> {
    let (tag, _) = key.split_once('{')?.1.split_once('}')?;
    Some(tag).filter(|tag| !tag.is_empty())
}

fn slot_tag(slot: u16) -> u32 {
    SLOT_TAGS[usize::from(slot % SLOTS)]
}

/// Where a name's tickets are. It is in the name's slot whatever braces the name has.
pub(super) fn tickets(name: &Name) -> String {
    let name = name.as_str();
    if !name.contains(['{', '}']) {
        return [TICKETS, "{", name, "}"].concat();
    }
    match hash_tag(name) {
        Some(tag) => [TICKETS, "{", tag, "}", name].concat(),
        None => format!("{TICKETS}{{{}}}{name}", slot_tag(slot(name))),
    }
}

/// The inverse of [`tickets`].
pub(super) fn name_of(key: &[u8]) -> Option<Name> {
    let key = str::from_utf8(key).ok()?;
    let (tag, rest) = key.strip_prefix(TICKETS)?.strip_prefix('{')?.split_once('}')?;
    Some(Name::stored(if rest.is_empty() { tag } else { rest })).filter(|name| tickets(name) == key)
}

pub(super) fn record(name: &Name) -> String {
    [RECORD, name.as_str()].concat()
}

/// The inverse of [`record`].
pub(super) fn name_of_record(key: &[u8]) -> Option<Name> {
    str::from_utf8(key).ok()?.strip_prefix(RECORD).map(Name::stored)
}

/// The last token of a database that is not a cluster.
pub(super) const COUNTER: &str = "fencepost:token";

/// The notes of notice.lua.
pub(super) const STARTED: &str = "fencepost:server:started";
pub(super) const EVICTED: &str = "fencepost:server:evicted";
/// The copies of run-once records, and their order of expiry.
pub(super) const COPIES: [&str; 2] = ["fencepost:copies", "fencepost:copies:expiry"];

/// A cluster's form of one of those keys.
pub(super) fn in_slot(key: &str, slot: u16) -> String {
    format!("{key}:{{{}}}", slot_tag(slot))
}

/// A key that is never written. A cluster refuses to start a script that declares it while the
/// slot is being migrated, where it would otherwise stop the script halfway, at its first new key.
pub(super) fn absent(slot: u16) -> String {
    format!("fencepost:absent:{{{}}}", slot_tag(slot))
}

pub(super) fn client_channel(client: u64) -> String {
    format!("fencepost:client:{client:016x}")
}

/// Where Redisson's locks and read-write locks announce a release.
pub(super) fn redisson_channels(name: &Name) -> [String; 2] {
    let braced = redisson_braced(name.as_str());
    [format!("redisson_lock__channel:{braced}"), format!("redisson_rwlock:{braced}")]
}

fn redisson_braced(name: &str) -> String {
    if name.contains('{') { name.to_owned() } else { format!("{{{name}}}") }
}

/// Refuses a name that is one of the keys which Redisson keeps beside another name's lock.
pub(super) fn check_not_redissons(name: &Name) -> Result<()> {
    let text = name.as_str();
    let before_count = text.trim_end_matches(|last: char| last.is_ascii_digit());
    let is_hold_key = before_count.len() < text.len() && before_count.ends_with(":rwlock_timeout:");
    if is_hold_key || REDISSON_PREFIXES.iter().any(|prefix| text.starts_with(prefix)) {
        return Err(Error::invalid(format!(
            "lock name {name} is reserved on Redis: Redisson names its own keys like that"
        )));
    }
    Ok(())
}

/// Refuses a name whose Redisson keys would fall in other slots than its own.
pub(super) fn check_redisson_slot(name: &Name) -> Result<()> {
    if name.as_str().contains(['{', '}']) && hash_tag(name.as_str()).is_none() {
        return Err(Error::invalid(format!(
            "lock name {name} has braces that form no hash tag, so Redisson's layout cannot keep \
             it on a cluster: remove them, or put some text between a '{{' and a '}}'"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn slots_are_those_of_the_cluster_specification() {
        assert_eq!(slot("123456789"), 0x31c3);
        assert_eq!(slot("a{123456789}b{c}"), 0x31c3);
        assert_eq!(slot("foo{{bar}}zap"), slot("{bar"));
        assert_ne!(slot("foo{}{bar}"), slot("bar"));
    }

    #[test]
    fn every_slot_has_a_counter_in_it() {
        assert_eq!(in_slot(COUNTER, 0), "fencepost:token:{3560}");
        for number in 0..SLOTS {
            assert_eq!((slot(&in_slot(COUNTER, number)), slot(&absent(number))), (number, number));
        }
    }

    proptest! {
        #[test]
        fn a_tickets_key_shares_its_names_slot_and_leads_back_to_it(text in "[{}a1:é]{1,8}") {
            let name = Name::stored(&text);
            let key = tickets(&name);
            prop_assert_eq!(slot(&key), slot(&text));
            prop_assert_eq!(name_of(key.as_bytes()), Some(name.clone()));
            if check_redisson_slot(&name).is_ok() {
                prop_assert_eq!(slot(&redisson_channels(&name)[0]), slot(&text));
            }
        }
    }
}
