//! Who a ticket belongs to, and how stores write that down for onlookers.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::status::Participant;
use crate::base::ticket::Ticket;

/// One client.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    /// The `client` of each of its ticket ids.
    pub client: u64,
    host: String,
    pid: u32,
}

/// It decides nothing, so later versions may add fields, and readers ignore those they do not know.
#[derive(Serialize, Deserialize)]
struct Description<'a> {
    host: Cow<'a, str>,
    pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<Cow<'a, str>>,
}

impl Identity {
    pub(crate) fn new() -> Result<Self> {
        let client = getrandom::u64().map_err(|error| {
            Error::new(ErrorKind::Store, format!("the system gives no random numbers: {error}"))
        })?;
        let host = gethostname::gethostname().to_string_lossy().into_owned();
        Ok(Self { client, host, pid: std::process::id() })
    }

    /// A JSON object with the host, process id and label, to keep with the ticket.
    pub(crate) fn describe(&self, ticket: &Ticket) -> String {
        self.describe_after(ticket, Duration::ZERO)
    }

    /// The same, for a holder that was granted this long after it joined.
    pub(crate) fn describe_after(&self, ticket: &Ticket, _waited: Duration) -> String {
        let description = Description {
            host: Cow::Borrowed(&self.host),
            pid: self.pid,
            label: ticket.label.as_deref().map(Cow::Borrowed),
        };
        serde_json::to_string(&description).unwrap_or_default()
    }
}

impl Participant {
    /// Fills in what [`Identity::describe`] wrote. Anything else leaves the fields unknown.
    pub(crate) fn described_by(mut self, json: &[u8]) -> Self {
        if let Ok(description) = serde_json::from_slice::<Description<'_>>(json) {
            self.host = Some(description.host.into_owned());
            self.pid = Some(description.pid);
            self.label = description.label.map(Cow::into_owned);
        }
        self
    }
}
