//! A mutex that is held for long, and the operator who breaks it.

use std::time::Duration;

use anyhow::Result;
use fencepost::Token;
use tokio::time::{sleep, timeout};

use super::witness::report;
use super::work::Hand;
use crate::history::{Event, Mode, Time, Work, now};

const NAME: &str = "broken";
/// How long a holder takes to stop once it is told.
const WIND_DOWN: Duration = Duration::from_millis(50);

impl Hand<'_> {
    /// Often holds on until its next renewal, which tells it of a break.
    pub(super) async fn hold_until_broken(&mut self, asked: Time) -> Result<()> {
        let guard = self.client.mutex(NAME).lock().await?;
        let Some(watch) = self.watch((Work::Broken, NAME, Mode::Exclusive), asked, &guard) else {
            return Ok(());
        };
        let told = async {
            guard.lost().await;
            sleep(WIND_DOWN).await;
        };
        tokio::select! {
            _ = timeout(self.up_to_millis(800), told) => {}
            () = watch.follow() => unreachable!(),
        }
        Ok(watch.end_with(guard.release()).await?)
    }

    pub(super) async fn keep_breaking(mut self) {
        loop {
            sleep(self.up_to_millis(4000)).await;
            let at_once = self.rng.u8(..4) == 0;
            self.judge(self.break_holder(at_once).await);
        }
    }

    async fn break_holder(&self, at_once: bool) -> Result<()> {
        match self.client.status(NAME).await?.holders.first().and_then(|holder| holder.token) {
            Some(token) => self.break_lock(NAME, token, at_once).await,
            None => Ok(()),
        }
    }

    pub(super) async fn break_lock(&self, name: &str, token: Token, at_once: bool) -> Result<()> {
        report(&Event::Breaking {
            name: name.into(),
            token: token.into(),
            at: now(),
            now: at_once,
        });
        let request = self.client.break_lock(name, token);
        if at_once { request.now().await } else { request.await }?;
        Ok(())
    }
}
