//! What parses URLs and stored bytes never panics, and reads back what we write.

use std::num::NonZeroU32;
use std::time::Duration;

use futures_util::FutureExt;
use proptest::prelude::*;

use super::layout::{self, Contender};
use super::records::{self, Stored};
use super::settings::{Logins, Settings};
use crate::base::name::Name;
use crate::base::ticket::{Kind, Ticket, TicketId};
use crate::base::token::Token;
use crate::store::{Record, StoreUrl};

/// Pieces of real node names, in any order.
const NODE: &str = "(fp[0-2]-|[0-9a-f]{32}-|revoked-t|t[0-9]{1,20}-|of[0-9]{1,11}-|lock-|__READ__|\
                    __rlock__|[0-9]{10}|[-+é0]){0,6}";

fn settings(url: &str) -> crate::Result<Settings> {
    Settings::new(StoreUrl::parse(url)?, &Default::default())
}

fn kinds() -> impl Strategy<Value = Kind> {
    let permit = (1..=u32::MAX).prop_map(|limit| Kind::Permit(NonZeroU32::new(limit).unwrap()));
    prop_oneof![Just(Kind::Mutex), Just(Kind::Write), Just(Kind::Read), permit]
}

fn contender(node: &str) -> Option<Contender> {
    Contender::parse(node).ok()?.or_else(|| Contender::unmarked(node))
}

proptest! {
    #![proptest_config(testkit::seeded())]

    #[test]
    fn a_url_that_is_accepted_has_servers_and_a_valid_chroot(
        rest in r"([a1:@,/?&=%. é\[\]]|::1|%2F|%00|acl=|open|tls=false){0,12}",
    ) {
        if let Ok(settings) = settings(&format!("zk://{rest}")) {
            prop_assert!(!settings.servers.is_empty());
            prop_assert!(settings.chroot == "/" || layout::flaw_in(&settings.chroot).is_none());
        }
    }

    #[test]
    fn a_url_is_read_back(
        password in ".{1,12}",
        servers in prop::collection::vec(("[a-z]{1,8}", 1..=u16::MAX), 1..4),
        chroot in "(/[a-z]{1,4}){1,3}",
    ) {
        let hosts: Vec<_> = servers.iter().map(|(host, port)| format!("{host}:{port}")).collect();
        let escaped: String = password.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let settings = settings(&format!("zk://app:{escaped}@{}{chroot}", hosts.join(",")))?;
        prop_assert_eq!(settings.hosts(), hosts.join(","));
        let (logins, digest) = (settings.logins().now_or_never(), format!("app:{password}"));
        prop_assert!(matches!(logins, Some(Ok(Logins::Digest(it))) if it == [digest]));
        prop_assert_eq!(settings.chroot, chroot);
    }

    #[test]
    fn our_node_and_its_stand_in_are_read_back(
        client: u64,
        serial in 0..1_u64 << 63,
        kind in kinds(),
        number: u32,
        token in (1..=i64::MAX).prop_map(|token| Token::new(token).unwrap()),
    ) {
        let (id, name) = (TicketId { client, serial }, Name::stored("/a"));
        let ticket = Ticket { id, name, kind, lease: Duration::ZERO, label: None, other_limits: false };
        let holder = contender(&layout::node(&ticket, number)["/a/".len()..]).unwrap();
        prop_assert_eq!((holder.id, holder.kind, holder.number), (Some(id), kind, number));
        prop_assert_eq!((holder.inherited, holder.revoked), (None, false));

        let stand_in = contender(&holder.stand_in(token)).unwrap();
        prop_assert_eq!((stand_in.kind, stand_in.number), (kind, number));
        prop_assert_eq!((stand_in.id, stand_in.inherited), (Some(id.revoked()), Some(token)));
        prop_assert!(stand_in.revoked && stand_in.continues(&holder.node));
    }

    #[test]
    fn any_contender_has_a_stand_in_in_its_place(node in NODE, end in "([0-9]{10})?") {
        if let Some(holder) = contender(&format!("{node}{end}")).filter(|it| !it.revoked) {
            let token = Token::new(7).unwrap();
            let stand_in = contender(&holder.stand_in(token)).unwrap();
            prop_assert_eq!((stand_in.kind, stand_in.number), (holder.kind, holder.number));
            prop_assert!(stand_in.revoked && stand_in.continues(&holder.node));
            prop_assert_eq!(stand_in.inherited, Some(token));
        }
    }

    #[test]
    fn any_name_is_one_valid_segment(text in "(?s).{1,40}") {
        let segment = layout::escape(&Name::stored(&text));
        prop_assert!(!segment.contains('/'));
        prop_assert_eq!(layout::flaw_in(&format!("/{segment}")), None);
        prop_assert_eq!(layout::unescape(&segment), Some(Name::stored(&text)));
    }

    #[test]
    fn a_lease_is_read_back(millis in 1..=i32::MAX.unsigned_abs()) {
        let lease = Duration::from_millis(millis.into());
        let data = layout::with_lease(r#"{"host":"}","pid":1}"#, lease);
        prop_assert_eq!(layout::lease_in(data.as_bytes()), Some(lease));
    }

    #[test]
    fn a_record_is_read_back(version: i64, expires: i64, body: Vec<u8>) {
        let stored = Stored { record: Record { version, body: body.into() }, expires };
        let read = Stored::decode(&stored.encode(), "/a")?;
        prop_assert_eq!((read.record, read.expires), (stored.record, expires));
    }

    #[test]
    fn any_data_is_a_record_or_incompatible(
        head in "([0-2] |-?[0-9]{1,20} ?|\n|%|é){0,5}",
        tail: Vec<u8>,
    ) {
        records::indexed_by(&head);
        let data = [head.as_bytes(), &tail].concat();
        layout::lease_in(&data);
        match Stored::decode(&data, "/a") {
            Ok(stored) => prop_assert!(data.ends_with(&stored.record.body)),
            Err(error) => prop_assert_eq!(error.kind(), crate::ErrorKind::Incompatible),
        }
    }
}
