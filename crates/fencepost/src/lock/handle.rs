//! A lock that outlives the process that took it: detaching, resuming, and the handle between.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};

use super::guard::Guard;
use super::held_ticket::TicketRef;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::lease;
use crate::base::request::LockRequest;
use crate::base::ticket::{Detached, Kind, TicketId};
use crate::base::token::Token;
use crate::client::Client;

const PREFIX: &str = "fph";
const FORMAT: u32 = 1;

/// A lock that is held for a fixed time by no process, from [`Guard::detach`].
///
/// It is one word of ASCII, by `Display`, `FromStr` and serde. Whoever has it, and can reach the
/// store, can resume, extend or release the lock. Dropping it changes nothing.
///
/// ```
/// use std::time::Duration;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fencepost::Result<()> {
/// let client = fencepost::Client::connect("memory:").await?;
/// let guard = client.mutex("deploy").lock().await?;
/// let text = guard.detach(Duration::from_secs(1800)).await?.to_string();
///
/// // Later, in any process:
/// let handle: fencepost::Handle = text.parse()?;
/// let guard = client.resume(handle.expect_name("deploy")?).await?;
/// assert_eq!(guard.token(), handle.token());
/// # Ok(()) }
/// ```
#[derive(Clone, PartialEq, Eq)]
#[must_use = "without its handle, the lock stays held until its time is up"]
pub struct Handle(Body);

/// As `docs/formats/handles.md` describes it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Body {
    store: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
    name: String,
    #[serde(with = "KindName")]
    kind: Kind,
    id: u64,
    tokens: Vec<Token>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    label: Option<Box<str>>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Kind", rename_all = "lowercase")]
enum KindName {
    Mutex,
    Write,
    Read,
    Permit(NonZeroU32),
}

impl Guard {
    /// Keeps the lock for `duration` from now, with no renewal and whatever becomes of this
    /// process. That is from 500 ms to 24 hours, and replaces any `expire_after`.
    ///
    /// The guard's views count as lost from here on, so finish the work under them first.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) where [`Client::check_detachable`] says so, or if an
    /// [`Owner`](crate::Owner) has other guards of the lock. Otherwise as
    /// [`release`](Self::release). After any error this guard is released. If the store cannot be
    /// told of that before the client ends, the lock may stay for `duration`.
    ///
    /// # Cancel safety
    ///
    /// Dropping this future releases the lock.
    pub async fn detach(mut self, duration: Duration) -> Result<Handle> {
        self.check()?;
        let (client, watch) = (self.ticket.client().clone(), self.ticket.watch().clone());
        let about = |error: Error| error.about(self.held.name());
        client.check_detachable().and(lease::check(duration)).map_err(about)?;
        let kind = self.ticket.make_sole().ok_or_else(|| {
            about(Error::invalid("its owner has other guards of this lock: release those first"))
        })?;
        let id = getrandom::u64().map_err(|error| {
            about(Error::new(ErrorKind::Store, format!("cannot draw an id: {error}")))
        })?;
        let request = LockRequest { kind, ..watch.request.clone() };
        let to = request.ticket(TicketId::detached(id), duration);
        let Detached { tokens, .. } = client.driver().detach(&watch, to).await.map_err(about)?;
        self.ticket.forget();
        Ok(Handle(Body {
            store: self.issuer().to_owned(),
            namespace: client.namespace().as_str().map(Into::into),
            name: self.held.name().to_owned(),
            kind,
            id,
            tokens: tokens.into(),
            label: request.label,
        }))
    }
}

impl Client {
    /// Fails if this store's locks cannot be [detached](Guard::detach). ZooKeeper's cannot, since
    /// they end with their client's session. It sends nothing.
    pub fn check_detachable(&self) -> Result<()> {
        self.driver().check_detachable()
    }

    /// Takes a detached lock over, with the same token, and renews it again. That uses the handle
    /// up: of two callers, one wins.
    ///
    /// # Errors
    ///
    /// [`Lost`](ErrorKind::Lost) if its time was up, or it was resumed, released or broken.
    /// [`Invalid`](ErrorKind::Invalid) if it is from another kind of store or another namespace.
    /// After any other error, the lock is still detached or is released.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves the lock detached, or releases it.
    pub async fn resume(&self, handle: &Handle) -> Result<Guard> {
        let (request, detached) = handle.open(self)?;
        let ticket = TicketRef::join(self, request, Some(detached));
        let watch = ticket.watch();
        let granted = watch.granted().await;
        let token = granted.map_err(|ending| watch.error(ending).about(handle.name()))?;
        Ok(Guard::new(ticket, token, None))
    }

    /// Keeps a detached lock for at least `duration` from now, under the same handle. It never
    /// shortens the time that is left.
    ///
    /// # Errors
    ///
    /// As [`resume`](Self::resume), but the lock is never released.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped, the lock may or may not have been extended.
    pub async fn extend(&self, handle: &Handle, duration: Duration) -> Result<()> {
        let (request, detached) = handle.open(self)?;
        lease::check(duration)?;
        let extended = self.driver().extend(&request, &detached, duration).await;
        extended.map_err(|error| error.about(handle.name()))
    }

    /// Releases a detached lock. If it was broken, this frees the place that was kept for it.
    ///
    /// # Errors
    ///
    /// As [`Guard::release`], and [`Invalid`](ErrorKind::Invalid) as for [`resume`](Self::resume).
    ///
    /// # Cancel safety
    ///
    /// Once polled, the release carries on in the background.
    pub async fn release(&self, handle: &Handle) -> Result<()> {
        let (request, detached) = handle.open(self)?;
        let released = self.driver().release_detached(&request, &detached).wait().await;
        released.map_err(|error| error.about(handle.name()))
    }
}

impl Handle {
    /// The lock's name, without its namespace.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The namespace that the lock was taken in, which a client must have to use the handle.
    pub fn namespace(&self) -> Option<&str> {
        self.0.namespace.as_deref()
    }

    /// The fencing token of the grant.
    pub fn token(&self) -> Token {
        self.0.tokens.last().copied().unwrap_or(Token::ZERO)
    }

    /// This handle, or an [`Invalid`](ErrorKind::Invalid) error if it is another lock's.
    pub fn expect_name(&self, name: &str) -> Result<&Self> {
        let other = || format!("the handle is for lock {:?}, not {name:?}", self.name());
        (self.name() == name).then_some(self).ok_or_else(|| Error::invalid(other()).about(name))
    }

    fn open(&self, client: &Client) -> Result<(LockRequest, Detached)> {
        let Body { store, name, kind, id, tokens, label, .. } = &self.0;
        let (ours, namespace) = (client.driver().store_kind(), client.namespace());
        let refuse = |why: String| Err(Error::invalid(format!("the handle is {why}")).about(name));
        if store != ours {
            return refuse(format!("from a {store:?} store, and this client's is {ours:?}"));
        }
        if self.namespace() != namespace.as_str() {
            let [theirs, ours] =
                [self.namespace(), namespace.as_str()].map(Option::unwrap_or_default);
            return refuse(format!("from namespace {theirs:?}, and this client's is {ours:?}"));
        }
        let request = LockRequest {
            permits: tokens.len().try_into().unwrap_or(u32::MAX),
            label: label.clone(),
            max_waiters: 0,
            ..LockRequest::new(namespace.name(name)?, *kind)
        };
        client.check_detachable().and(request.check())?;
        Ok((request, Detached { id: TicketId::detached(*id), tokens: tokens.as_slice().into() }))
    }
}

fn checksum(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..4])
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let body = serde_json::to_vec(&self.0).map_err(|_| fmt::Error)?;
        let text = format!("{PREFIX}{FORMAT}.{}", BASE64.encode(body));
        write!(f, "{text}.{}", checksum(&text))
    }
}

/// It leaves out the id, which is what gives power over the lock.
impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Handle");
        fields.field("name", &self.name()).field("token", &self.token()).finish_non_exhaustive()
    }
}

/// Ignores the white space, quotes and byte order mark that files and shells put around it.
impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || "\"'\u{feff}".contains(c));
        let format =
            text.strip_prefix(PREFIX).and_then(|rest| rest.split('.').next()?.parse().ok());
        match format {
            Some(FORMAT) => {}
            Some(newer @ FORMAT..) => return Err(Error::newer_format("the handle", newer, FORMAT)),
            _ if text.is_empty() => return Err(Error::invalid("the handle is empty")),
            _ => return Err(Error::invalid(format!("not a handle: one starts with {PREFIX}1."))),
        }
        let read = || {
            let (signed, _) = text.rsplit_once('.').filter(|(it, sum)| checksum(it) == *sum)?;
            serde_json::from_slice(&BASE64.decode(signed.split_once('.')?.1).ok()?).ok()
        };
        read().map(Self).ok_or_else(|| Error::invalid("the handle was cut short or edited"))
    }
}

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
