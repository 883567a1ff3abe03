//! Proof of a grant, for a channel on which anybody can write.
//!
//! An exclusive ticket is stored with the hash of a secret, which its client reveals only when the
//! ticket has held and is leaving. Nothing is then ahead of the ticket that was right behind it,
//! since nobody joins in between. So that ticket's client, which has read the hash, needs no query
//! to know that it holds. Whoever can only read the tables cannot find the secret.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use sha2::{Digest, Sha256};

use crate::base::sync::lock;
use crate::base::ticket::Ticket;
use crate::base::token::Token;

/// How a description with a hash starts. No label can stand in that place.
const OPENING: &str = r#"{"handover":""#;

type Hash = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Secret(pub [u8; 16]);

impl Secret {
    /// Each attempt to join has its own, since one that was given up may be stored much later.
    pub(super) fn new() -> Option<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).ok().map(|()| Self(bytes))
    }

    /// Adds the hash to a ticket's description, which is a JSON object.
    pub(super) fn commit_in(self, description: &str) -> String {
        let fields = description.strip_prefix('{').unwrap_or(description);
        format!(r#"{OPENING}{}",{fields}"#, hex::encode(self.hash()))
    }

    fn hash(self) -> Hash {
        Sha256::digest(self.0).into()
    }
}

fn hash_in(description: &[u8]) -> Option<Hash> {
    let (digits, mut hash) = (description.strip_prefix(OPENING.as_bytes())?, Hash::default());
    hex::decode_to_slice(digits.get(..2 * hash.len())?, &mut hash).ok().map(|()| hash)
}

/// What this client knows of its tickets, by serial.
#[derive(Default)]
pub(super) struct Handovers(Mutex<HashMap<u64, Entry>>);

struct Entry {
    /// Weak, since the driver forgets a ticket that it could not remove during an outage.
    ticket: Weak<Ticket>,
    secret: Option<Secret>,
    has_held: bool,
    /// The hash in the ticket right ahead, and our own ticket's token.
    awaited: Option<(Hash, Token)>,
}

impl Handovers {
    /// Starts afresh for a ticket whose join was answered.
    pub(super) fn joined(&self, ticket: &Arc<Ticket>, secret: Secret) {
        lock(&self.0)
            .insert(ticket.id.serial, Entry { secret: Some(secret), ..Entry::new(ticket) });
    }

    /// Notes the description of the ticket right ahead.
    pub(super) fn follows(&self, ticket: &Arc<Ticket>, token: Token, description: &[u8]) {
        let mut entries = lock(&self.0);
        let entry = entries.entry(ticket.id.serial).or_insert_with(|| Entry::new(ticket));
        entry.awaited = hash_in(description).map(|hash| (hash, token));
    }

    pub(super) fn holds(&self, serial: u64) {
        if let Some(entry) = lock(&self.0).get_mut(&serial) {
            entry.has_held = true;
        }
    }

    /// `None` for a ticket of which nothing is known.
    pub(super) fn has_held(&self, serial: u64) -> Option<bool> {
        lock(&self.0).get(&serial).map(|entry| entry.has_held)
    }

    /// The secret whose hash is in the ticket's description.
    pub(super) fn secret(&self, serial: u64) -> Option<Secret> {
        lock(&self.0).get(&serial)?.secret
    }

    /// The ticket's token, if `secret` proves that it holds.
    pub(super) fn proven(&self, serial: u64, secret: Secret) -> Option<Token> {
        let (hash, token) = lock(&self.0).get(&serial)?.awaited?;
        (hash == secret.hash()).then_some(token)
    }

    /// Forgets a ticket, and returns its secret if it has held.
    pub(super) fn remove(&self, serial: u64) -> Option<Secret> {
        lock(&self.0).remove(&serial).filter(|entry| entry.has_held)?.secret
    }

    /// Drops the tickets that the driver has forgotten.
    pub(super) fn prune(&self) {
        lock(&self.0).retain(|_, entry| entry.ticket.strong_count() > 0);
    }
}

impl Entry {
    fn new(ticket: &Arc<Ticket>) -> Self {
        Self { ticket: Arc::downgrade(ticket), secret: None, has_held: false, awaited: None }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::base::name::Name;
    use crate::base::ticket::{Kind, TicketId};

    fn ticket() -> Arc<Ticket> {
        let (id, name) = (TicketId { client: 1, serial: 7 }, Name::stored("stock"));
        Arc::new(Ticket {
            id,
            name,
            kind: Kind::Mutex,
            lease: Duration::MAX,
            label: None,
            other_limits: false,
        })
    }

    #[test]
    fn a_secret_is_revealed_only_by_a_ticket_that_has_held() {
        let (handovers, ticket, secret) = (Handovers::default(), ticket(), Secret::new().unwrap());
        handovers.joined(&ticket, secret);
        assert_eq!(handovers.remove(7), None);
        handovers.joined(&ticket, secret);
        handovers.holds(7);
        assert_eq!(handovers.remove(7), Some(secret));
    }

    proptest::proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn only_the_secret_of_the_ticket_ahead_is_proof(secret: [u8; 16], label: String, cut in 0..77_usize) {
            let (handovers, ticket, token) = (Handovers::default(), ticket(), Token::new(5).unwrap());
            let description = Secret(secret).commit_in(&serde_json::json!({ "label": label }).to_string());
            let fields: serde_json::Value = serde_json::from_str(&description).unwrap();
            assert_eq!(fields["label"], label);

            handovers.follows(&ticket, token, description.as_bytes());
            assert_eq!(handovers.proven(7, Secret(secret)), Some(token));
            assert_eq!(handovers.proven(7, Secret(secret.map(|byte| !byte))), None);
            handovers.follows(&ticket, token, &description.as_bytes()[..cut]);
            assert_eq!(handovers.proven(7, Secret(secret)), None);
        }
    }
}
