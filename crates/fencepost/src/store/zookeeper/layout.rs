//! Where locks live in the tree, and how their nodes are named.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::ticket::{Kind, Ticket, TicketId};
use crate::base::token::Token;

/// Everything of ours but the locks that are named by a path.
pub(super) const HOME: &str = "/fencepost";
pub(super) const LOCKS: &str = "/fencepost/locks";
/// Trees in which no path can be a lock.
pub(super) const RESERVED: [&str; 2] = [HOME, "/zookeeper"];

/// Our nodes' names start with `fp`, this number and a dash.
const FORMAT: u32 = 1;
/// Curator sorts a directory by what follows these.
const MARKERS: [(&str, Kind); 3] =
    [("lock-", Kind::Mutex), ("__WRIT__", Kind::Write), ("__READ__", Kind::Read)];
/// Those of kazoo's locks and of Curator's latch. Such a node counts even if it is not ephemeral.
const OTHER_MARKERS: [&str; 3] = ["__lock__", "__rlock__", "latch-"];
const NUMBER_DIGITS: usize = 10;
/// The stand-in of another library's node has this, the token and a dash before that node's name.
const REVOKED: &str = "revoked-t";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b':');

/// A name as one segment of a path.
pub(super) fn escape(name: &Name) -> String {
    utf8_percent_encode(name.as_str(), ESCAPED).to_string()
}

pub(super) fn unescape(segment: &str) -> Option<Name> {
    percent_decode_str(segment).decode_utf8().ok().map(|text| Name::stored(&text))
}

/// Whether the name is a path as it stands, which other libraries may share.
pub(super) fn is_path(name: &Name) -> bool {
    name.as_str().starts_with('/')
}

/// The parent of a lock's nodes. The name must have passed [`check`].
pub(super) fn directory(name: &Name) -> String {
    if is_path(name) { name.as_str().to_owned() } else { format!("{LOCKS}/{}", escape(name)) }
}

/// Refuses a path that ZooKeeper cannot take, or that would disturb another lock.
pub(super) fn check(name: &Name) -> Result<()> {
    if !is_path(name) {
        return Ok(());
    }
    let path = name.as_str();
    let within = |tree: &&str| path.split('/').nth(1) == tree.strip_prefix('/');
    let flaw = flaw_in(path)
        .or_else(|| RESERVED.into_iter().find(within).map(|tree| format!("{tree} is reserved")))
        .or_else(|| {
            let segment =
                path.split('/').find(|part| !matches!(Contender::parse(part), Ok(None)))?;
            Some(format!("{segment:?} would be taken for a holder of the path above it"))
        });
    flaw.map_or(Ok(()), |flaw| {
        Err(Error::invalid(format!(
            "lock name {name} starts with '/', so it is a ZooKeeper path, but {flaw}"
        )))
    })
}

/// Why the server would refuse this absolute path.
pub(super) fn flaw_in(path: &str) -> Option<String> {
    // The server reads UTF-16 and bans surrogates, and so all that lies beyond U+FFFF.
    let banned = |c: &char| c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
    if let Some(c) = path.chars().find(banned) {
        return Some(format!("a path cannot contain {c:?}"));
    }
    path.split('/').skip(1).find_map(|segment| match segment {
        "" => Some("a path cannot end with '/' or contain \"//\"".to_owned()),
        "." | ".." => Some(format!("a path cannot have {segment:?} as a segment")),
        _ => None,
    })
}

/// A ticket's node, up to the number that the server appends.
pub(super) fn stem(ticket: &Ticket) -> String {
    let (directory, id) = (directory(&ticket.name), ticket.id);
    match ticket.kind {
        Kind::Permit(limit) => format!("{directory}/fp{FORMAT}-{id}-of{limit}-"),
        kind => format!("{directory}/fp{FORMAT}-{id}-{}", marker(kind)),
    }
}

pub(super) fn node(ticket: &Ticket, number: u32) -> String {
    format!("{}{number:010}", stem(ticket))
}

/// A writer's node once it has become a reader's. It keeps the number, and so the place. Its own
/// `czxid` is younger than those of the waiters, so the name carries the token.
pub(super) fn downgraded_node(ticket: &Ticket, number: u32, token: Token) -> String {
    let (directory, id) = (directory(&ticket.name), ticket.id);
    format!("{directory}/fp{FORMAT}-{id}-t{token}-{}{number:010}", marker(Kind::Read))
}

/// The most that a ticket's node adds to a list of paths, each of which has a 4-byte length.
pub(super) fn listed_size(ticket: &Ticket) -> usize {
    let token = if ticket.kind == Kind::Write { "t9223372036854775807-".len() } else { 0 };
    4 + stem(ticket).len() + token + NUMBER_DIGITS
}

/// The node whose creation says that an exclusive holder has released. See `waiting.rs`.
pub(super) fn release_marker(directory: &str, holder: TicketId) -> String {
    format!("{directory}/fp{FORMAT}-{holder}-done")
}

pub(super) fn belongs_to(node: &str, ticket: TicketId) -> bool {
    signature(node).is_some_and(|(_, id, _)| id == ticket)
}

pub(super) fn has_number(node: &str, number: u32) -> bool {
    node.ends_with(&format!("{number:010}"))
}

/// Adds the holder's lease to the JSON that describes a ticket, for whoever revokes it.
pub(super) fn with_lease(description: &str, lease: Duration) -> String {
    let fields = description.strip_suffix('}').unwrap_or(description);
    format!("{fields},\"lease_ms\":{}}}", lease.as_millis())
}

pub(super) fn lease_in(data: &[u8]) -> Option<Duration> {
    let description: serde_json::Value = serde_json::from_slice(data).ok()?;
    let millis = i32::try_from(description.get("lease_ms")?.as_u64()?).ok()?;
    (millis > 0).then(|| Duration::from_millis(millis.unsigned_abs().into()))
}

fn marker(kind: Kind) -> &'static str {
    MARKERS.iter().find(|(_, marked)| *marked == kind).map_or("", |(marker, _)| marker)
}

/// A child of a lock's directory that holds or waits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Contender {
    pub node: String,
    pub number: u32,
    pub kind: Kind,
    /// `None` for another library's.
    pub id: Option<TicketId>,
    /// The token of a downgraded writer or of a stand-in.
    pub inherited: Option<Token>,
    /// Whether it is the stand-in of a revoked holder. See `breaking.rs`.
    pub revoked: bool,
}

impl Contender {
    /// `None` for a child whose name has no marker, such as the directory of a nested lock.
    pub(super) fn parse(node: &str) -> Result<Option<Self>> {
        let ours = signature(node);
        if let Some((format, ..)) = ours.filter(|(format, ..)| *format > FORMAT) {
            return Err(Error::newer_format(format_args!("lock node {node:?}"), format, FORMAT));
        }
        Ok(Self::numbered(node, ours.map(|(_, id, rest)| (id, rest)), None))
    }

    /// A child that has a number but no marker, as a writer. It is one only if it is ephemeral.
    pub(super) fn unmarked(node: &str) -> Option<Self> {
        Self::numbered(node, None, Some(Kind::Mutex))
    }

    fn numbered(node: &str, ours: Option<(TicketId, &str)>, guess: Option<Kind>) -> Option<Self> {
        let text = ours.map_or(node, |(_, rest)| rest);
        let (stem, digits) = text.split_at_checked(text.len().checked_sub(NUMBER_DIGITS)?)?;
        let number = digits.parse().ok().filter(|_| !digits.starts_with('+'))?;
        let field = |prefix| ours.and(stem.split('-').find_map(|it| it.strip_prefix(prefix)));
        let kind = match MARKERS.iter().find(|(marker, _)| stem.ends_with(marker)) {
            Some((_, kind)) => *kind,
            None if ours.is_some() => Kind::Permit(field("of")?.parse().ok()?),
            None if OTHER_MARKERS.iter().any(|marker| stem.ends_with(marker)) => Kind::Mutex,
            None => guess?,
        };
        let (id, replaced) = (ours.map(|(id, _)| id), replaced(node));
        let token = field("t").or(replaced.map(|(token, _)| token));
        let inherited = token.and_then(|token| token.parse().ok());
        let revoked = replaced.is_some() || id.is_some_and(TicketId::is_revoked);
        Some(Self { node: node.to_owned(), number, kind, id, inherited, revoked })
    }

    /// The name of the node that keeps its place once it is revoked. It ends as this one does, so
    /// other libraries sort it alike.
    pub(super) fn stand_in(&self, token: Token) -> String {
        let Self { node, number, .. } = self;
        match (self.id.map(TicketId::revoked), self.kind) {
            (None, _) => format!("{REVOKED}{token}-{node}"),
            (Some(id), Kind::Permit(limit)) => {
                format!("fp{FORMAT}-{id}-of{limit}-t{token}-{number:010}")
            }
            (Some(id), kind) => format!("fp{FORMAT}-{id}-t{token}-{}{number:010}", marker(kind)),
        }
    }

    /// Whether it is that node, or what a downgrade or a revocation has made of it.
    pub(super) fn continues(&self, node: &str) -> bool {
        match (self.id, signature(node)) {
            (Some(own), Some((_, id, rest))) => {
                own.revoked() == id.revoked() && has_number(rest, self.number)
            }
            _ => self.node == node || replaced(&self.node).is_some_and(|(_, name)| name == node),
        }
    }
}

/// The token and name of the other library's node that this one stands in for.
fn replaced(node: &str) -> Option<(&str, &str)> {
    node.strip_prefix(REVOKED)?.split_once('-')
}

/// The format, the ticket and the rest, if the node is one of ours.
fn signature(node: &str) -> Option<(u32, TicketId, &str)> {
    let (format, rest) = node.strip_prefix("fp")?.split_once('-')?;
    let (id, rest) = rest.split_once('-')?;
    Some((format.parse().ok()?, TicketId::parse(id)?, rest))
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;
    use crate::ErrorKind;

    fn parse(path: &str) -> Option<Contender> {
        Contender::parse(path.rsplit('/').next().unwrap()).unwrap()
    }

    #[test]
    fn our_nodes_are_read_back() {
        let id = TicketId { client: 7, serial: 9 };
        let permit = Kind::Permit(NonZeroU32::MAX);
        for kind in [Kind::Mutex, Kind::Write, Kind::Read, permit] {
            let name = Name::stored("/a");
            let ticket =
                Ticket { id, name, kind, lease: Duration::ZERO, label: None, other_limits: false };
            let seen = parse(&node(&ticket, 42)).unwrap();
            assert_eq!((seen.id, seen.kind, seen.number), (Some(id), kind, 42));
            assert_eq!(seen.inherited, None);

            let token = Token::new(5).unwrap();
            let seen = parse(&downgraded_node(&ticket, 42, token)).unwrap();
            assert_eq!((seen.kind, seen.number, seen.inherited), (Kind::Read, 42, Some(token)));
        }
        assert_eq!(parse(&release_marker("/a", id)), None);
    }

    #[test]
    fn only_a_marker_and_ten_digits_make_a_foreign_contender() {
        let seen = parse("_c_0f8fad5b-d9cb-469f-a165-70867728950e-__WRIT__0000000003").unwrap();
        assert_eq!((seen.id, seen.kind, seen.number), (None, Kind::Write, 3));
        for other in ["sub", "0000000003", "lock-3", "of2-0000000003", "lock-+000000003", "éééééé"]
        {
            assert_eq!(parse(other), None, "{other}");
        }
    }

    #[test]
    fn any_name_but_a_path_is_one_segment() {
        for text in [".", "..", "a/b", "%41", "\0 🔒"] {
            let name = Name::stored(text);
            check(&name).unwrap();
            assert_eq!(flaw_in(&directory(&name)), None);
            assert_eq!(directory(&name).matches('/').count(), 3);
            assert_eq!(unescape(&escape(&name)), Some(name));
        }
    }

    #[test]
    fn reserved_trees_end_at_a_slash() {
        check(&Name::stored("/fenceposts/zookeeper")).unwrap();
        assert_eq!(check(&Name::stored("/fencepost/x")).unwrap_err().kind(), ErrorKind::Invalid);
    }
}
