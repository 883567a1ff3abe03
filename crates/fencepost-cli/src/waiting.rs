//! The wait for a lock: connecting, what ends it early, and what the user is told meanwhile.

use std::time::Duration;

use fencepost::{Client, ErrorKind, Status};
use rustix::process::Signal;
use tokio::time::sleep;

use crate::connect::{connect, disconnect};
use crate::escape::quoted;
use crate::exit::{self, Exit, Failure};
use crate::nesting::{self, Demand, is_us};
use crate::options::{Wait, WaitArgs};
use crate::signals::Signals;
use crate::stderr::say;
use crate::store::Store;
use crate::supervise::{interrupted_by, shows_progress};
use crate::{outage, shortage};

/// A wait that is over by then is not worth a look at the queue.
const FIRST_LOOK: Duration = Duration::from_millis(300);
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// A wait that is over by then has no need to explain an outage.
const OUTAGE_DELAY: Duration = Duration::from_secs(1);
/// A store that comes and goes within this time has one outage.
const BETWEEN_OUTAGES: Duration = Duration::from_secs(300);

/// One call of a subcommand that takes a lock.
pub(crate) struct Caller<'a> {
    pub client: Client,
    pub signals: Signals,
    pub ignores_hangup: bool,
    store: &'a Store,
    args: &'a WaitArgs,
    /// What the user calls the lock.
    title: &'a str,
}

impl<'a> Caller<'a> {
    /// Does the work, and closes the client whatever the outcome. `status` shows `command`.
    pub(crate) async fn with(
        store: &'a Store,
        args: &'a WaitArgs,
        title: &'a str,
        command: Option<String>,
        work: impl AsyncFnOnce(&mut Self) -> Result<Exit, Failure>,
    ) -> Result<Exit, Failure> {
        store.warn_unless_shared(title)?;
        let signals = Signals::ending().map_err(Failure::system("catch signals"))?;
        let client = store.client(command)?;
        let mut caller = Self { client, signals, ignores_hangup: false, store, args, title };
        let outcome = work(&mut caller).await;
        disconnect(&caller.client).await;
        outcome
    }

    /// Connects, and awaits the `turn` at the lock `name`, which is given the time that is left.
    pub(crate) async fn wait<T>(
        &mut self,
        name: &str,
        demand: Demand,
        turn: impl AsyncFnOnce(Option<Duration>) -> fencepost::Result<T>,
    ) -> Result<T, Failure> {
        let Self { client, signals, ignores_hangup, store, args, title } = self;
        let queue = Queue { client, name, title, demand, args };
        let attempt = async {
            connect(store, client, args.wait()).await?;
            let error = tokio::select! {
                biased;
                outcome = turn(args.time_left()) => match outcome {
                    Ok(granted) => return Ok(granted),
                    Err(error) => error,
                },
                failure = queue.watch() => return Err(failure),
            };
            if error.kind() == ErrorKind::Busy
                && nesting::is_nested()
                && let Ok(status) = client.status(name).await
            {
                queue.check_nesting(&status)?;
            }
            Err(args.give_up(error))
        };
        let interruption = async {
            loop {
                match signals.next().await {
                    Signal::HUP if *ignores_hangup => {}
                    signal => return Failure::silent(interrupted_by(signal)),
                }
            }
        };
        tokio::select! {
            biased;
            failure = interruption => Err(failure),
            failure = report_outages(title), if args.wait() != Wait::No => Err(failure),
            outcome = attempt => outcome,
        }
    }
}

struct Queue<'a> {
    client: &'a Client,
    name: &'a str,
    title: &'a str,
    demand: Demand,
    args: &'a WaitArgs,
}

impl Queue<'_> {
    /// Shows a person at a terminal the holder and our place. Returns if the wait can never end.
    async fn watch(&self) -> Failure {
        let (mut told, mut may_be_stuck) = (None, nesting::is_nested());
        sleep(FIRST_LOOK).await;
        loop {
            if (may_be_stuck || shows_progress())
                && let Ok(status) = self.client.status(self.name).await
            {
                // Once we are in line, nobody else can get ahead of us.
                if status.waiters.iter().any(is_us)
                    && std::mem::take(&mut may_be_stuck)
                    && let Err(failure) = self.check_nesting(&status)
                {
                    return failure;
                }
                let news = describe(&status).filter(|_| shows_progress());
                if let Some(line) = news.as_ref().filter(|_| news != told) {
                    say!("waiting for {:?}: {line}", self.title);
                    told = news;
                }
            }
            sleep(BETWEEN_LOOKS).await;
        }
    }

    fn check_nesting(&self, status: &Status) -> Result<(), Failure> {
        let Some(outer) = nesting::obstacle(status, self.demand) else { return Ok(()) };
        let message = format!(
            "{} is held by the fencepost that this one runs under, {outer}. Locks do not nest, so \
             the wait would never end",
            quoted(self.title)
        );
        Err(self.args.busy(message))
    }
}

/// Returns if the cause lies in this process, where no wait would mend it.
async fn report_outages(title: &str) -> Failure {
    loop {
        outage::changed().await;
        let Some(cause) = outage::within(Duration::MAX) else { continue };
        if let Some(shortage) = shortage::find() {
            return Failure::new(exit::OTHER, format!("{shortage}; {cause}"));
        }
        sleep(OUTAGE_DELAY).await;
        if let Some(cause) = outage::within(Duration::MAX) {
            say!("waiting for {} through an outage: {cause}", quoted(title));
            sleep(BETWEEN_OUTAGES).await;
        }
    }
}

fn describe(Status { holders, waiters, .. }: &Status) -> Option<String> {
    let held_by = match holders.as_slice() {
        [] => return None,
        _ if holders.iter().any(is_us) => return None,
        [only] => format!("held by {only}"),
        [first, rest @ ..] => format!("held by {first} and {} more", rest.len()),
    };
    Some(match waiters.iter().position(is_us) {
        Some(0) => format!("{held_by}; you are next"),
        Some(ahead) => format!("{held_by}; you are number {} in line", ahead + 1),
        None => held_by,
    })
}
