//! Taking a lock away from its holder.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::base::error::Result;
use crate::base::lazy::Lazy;
use crate::base::name::Name;
use crate::base::status::Participant;
use crate::base::token::Token;
use crate::client::Client;
use crate::store::Extent;

/// Breaks a lock when it is awaited, from [`Client::break_lock`] or [`Client::force_break`].
///
/// The holder is told by its next renewal. The next in line is granted, with a greater token, only
/// when the holder has dropped its guard or its lease has run out. The call does not wait for that.
///
/// # Cancel safety
///
/// If it is dropped, the lock may or may not have been broken.
#[derive(Debug)]
#[must_use = "nothing is broken until this is awaited"]
pub struct Break<T>(Lazy<Settings<T>, Result<T>>);

#[derive(Debug)]
struct Settings<T> {
    client: Client,
    name: Result<Name>,
    /// `None` stands for every holder.
    token: Option<Token>,
    now: bool,
    report: fn(Vec<Participant>) -> T,
}

impl Client {
    /// Takes a lock away from the holder that has this token, and gives that holder. If it no
    /// longer holds, nothing changes and the result is `None`.
    pub fn break_lock(&self, name: impl AsRef<str>, token: Token) -> Break<Option<Participant>> {
        Break::new(self, name.as_ref(), Some(token), |mut broken| broken.pop())
    }

    /// Takes a lock away from whoever holds it, other libraries' clients included, and gives them.
    pub fn force_break(&self, name: impl AsRef<str>) -> Break<Vec<Participant>> {
        Break::new(self, name.as_ref(), None, |broken| broken)
    }
}

impl<T> Break<T> {
    fn new(
        client: &Client,
        name: &str,
        token: Option<Token>,
        report: fn(Vec<Participant>) -> T,
    ) -> Self {
        let name = client.namespace().listed_name(name);
        Self(Lazy::new(Settings { client: client.clone(), name, token, now: false, report }))
    }

    /// Grants the next in line at once. **Until the old holder is told, both may act**, and only
    /// fencing keeps its writes out.
    pub fn now(mut self) -> Self {
        self.0.set(|settings| settings.now = true);
        self
    }
}

impl<T: 'static> Future for Break<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(context, |Settings { client, name, token, now, report }| async move {
            let (name, driver, mut broken) = (name?, client.driver(), Vec::new());
            // Each is named by its own handle, so a resent request cannot hit its successor.
            for holder in driver.inspect(&name, Extent::Holders).await?.holders {
                if (token.is_none() || token == holder.token)
                    && driver.break_holder(&name, &holder.handle, now).await?
                {
                    tracing::warn!(%name, %holder, now, "lock broken");
                    broken.push(holder);
                }
            }
            Ok(report(broken))
        })
    }
}
