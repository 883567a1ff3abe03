//! Choosing a server, and logging in to it.

use std::collections::HashSet;
use std::time::Duration;

use backon::BackoffBuilder;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use zookeeper_client::{self as zk, SaslOptions, SessionInfo};

use super::connection::{Connection, now};
use super::failure::Explain;
use super::probe;
use super::settings::{Logins, Settings};
use crate::base::error::{Error, Result};
use crate::base::timeout::backoff;
use crate::store::url::Host;

/// How long a server may take to give a session before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(500);
/// How often a login is sent with the request, to a server that takes it in no other way.
const LOGIN_ATTEMPTS: usize = 8;
/// Of the session that tells servers apart. It must not expire meanwhile, however short the lease.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(15);

/// Opens connections for sessions of one timeout.
#[derive(Clone)]
pub(super) struct Dialer<'a> {
    settings: &'a Settings,
    logins: Logins,
    timeout: Duration,
}

impl<'a> Dialer<'a> {
    pub(super) async fn new(settings: &'a Settings, timeout: Duration) -> Result<Self> {
        Ok(Self { settings, logins: settings.logins().await?, timeout })
    }

    /// A new session, on whichever server gives one first.
    pub(super) async fn open(&self) -> Result<Connection> {
        let mut outcome = self.race().await;
        if is_unanswered(&outcome) {
            // A server that answers the probe may only have been slow.
            probe::any_serves(self.settings).await?;
            outcome = self.race().await;
        }
        if is_unanswered(&outcome) {
            return Err(Error::unreachable(format_args!(
                "ZooKeeper is up, but hung up or was silent for {:?} when asked for a session: \
                 check the login, and give a slow server a longer lease",
                self.silence()
            )));
        }
        outcome.explain("open a session on", &self.settings.hosts())
    }

    /// Moves a session to a new connection. `None` if it has expired.
    pub(super) async fn resume(&self, session: &SessionInfo) -> Result<Option<Connection>> {
        // Each server that is asked takes the session from the others. So only one is asked, which
        // has just shown that it serves.
        let server = match &self.settings.servers[..] {
            [only] => only.clone(),
            _ => {
                let trial = self.open().await?;
                trial.close_on_drop();
                trial.server
            }
        };
        let outcome = self.connect(&server, Some(session)).await;
        if is_unanswered(&outcome) {
            probe::any_serves(self.settings).await?;
        }
        match outcome {
            Err(zk::Error::SessionExpired) => Ok(None),
            outcome => outcome.map(Some).explain("resume the session on", &server.to_string()),
        }
    }

    /// For a URL in which one server stands alone. Any other host must be that server by another
    /// name, or each would grant the same lock. Only the server that made a session can resume it.
    pub(super) async fn check_one_server(&self) -> Result<()> {
        let servers = &self.settings.servers;
        if servers.len() == 1 {
            return Ok(());
        }
        let dialer = Self { timeout: TRIAL_TIMEOUT, ..self.clone() };
        let trial = dialer.open().await?.zk.session().clone();
        let resumed = join_all(servers.iter().map(|server| dialer.connect(server, Some(&trial))));
        if resumed.await.iter().any(|outcome| matches!(outcome, Err(zk::Error::SessionExpired))) {
            return Err(Error::invalid(
                "the store URL's hosts are not one ensemble, so each would grant the same lock: \
                 name only one, or list them all as server.N in each zoo.cfg",
            ));
        }
        Ok(())
    }

    /// How long a server may say nothing before it is left. That outlasts a slow disk, and leaves
    /// time to reach another server while guards are valid.
    fn silence(&self) -> Duration {
        (self.timeout / 4).clamp(Duration::from_millis(500), Duration::from_secs(10))
    }

    /// Fails once every server has. Those that hang up, as all do during an election, are asked
    /// again while a silent one is awaited.
    async fn race(&self) -> Result<Connection, zk::Error> {
        let servers = &self.settings.servers;
        let attempt = |index: usize, pause: Option<Duration>| async move {
            if let Some(pause) = pause {
                sleep(pause).await;
            }
            (index, self.connect(&servers[index], None).await)
        };
        let first = getrandom::u32().map_or(0, |random| random as usize % servers.len());
        let mut untried = (first..servers.len()).chain(0..first);
        let (mut attempts, mut failed) = (FuturesUnordered::new(), HashSet::new());
        let mut pauses = backoff(HEAD_START / 2).build();
        loop {
            attempts.extend(untried.next().map(|index| attempt(index, None)));
            if let Ok(Some((index, outcome))) = timeout(HEAD_START, attempts.next()).await {
                failed.insert(index);
                if !is_unanswered(&outcome) || failed.len() == servers.len() {
                    return outcome;
                }
                attempts.push(attempt(index, pauses.next()));
            }
        }
    }

    /// The transport sends a login right behind its request for a session. A server on Netty, as
    /// each with TLS is, may answer the login first, and the transport then hangs up.
    async fn connect(
        &self,
        server: &Host,
        session: Option<&SessionInfo>,
    ) -> Result<Connection, zk::Error> {
        let mut anonymous = zk::Client::connector()
            .with_session_timeout(self.timeout)
            .with_connection_timeout(self.silence())
            .with_fail_eagerly();
        if let Some(session) = session {
            anonymous = anonymous.with_session(session.clone());
        }
        let open = |connector| Connection::open(self.settings, connector, server);
        let (logged_in, digests) = match &self.logins {
            Logins::None => return open(anonymous).await,
            Logins::Digest(digests) => {
                let first = digests.first().map_or("", String::as_str);
                (anonymous.clone().with_auth("digest", first.as_bytes()), &digests[..])
            }
            Logins::Sasl(user, password) => {
                let login = SaslOptions::digest_md5(user.clone(), password.clone());
                (anonymous.clone().with_sasl(login), &[][..])
            }
        };
        let (start, mut anonymous) = (now(), (!digests.is_empty()).then_some(anonymous));
        for _ in 0..LOGIN_ATTEMPTS {
            match open(logged_in.clone()).await {
                Ok(connection) => return log_in(connection, digests.get(1..).unwrap_or(&[])).await,
                Err(zk::Error::NoHosts) if now().since(start) < self.silence() => {}
                Err(error) => return Err(error),
            }
            // This costs a round trip more, but leaves the server no two answers to swap. With
            // `enforce.auth.enabled` it is refused, at the ping that ends the handshake.
            if let Some(anonymous) = anonymous.take() {
                match open(anonymous).await {
                    Err(zk::Error::AuthFailed) => {}
                    outcome => return log_in(outcome?, digests).await,
                }
            }
        }
        Err(zk::Error::NoHosts)
    }
}

/// One at a time, since the answers to two logins cannot be told apart.
async fn log_in(connection: Connection, digests: &[String]) -> Result<Connection, zk::Error> {
    for digest in digests {
        tokio::select! {
            biased;
            outcome = connection.zk.auth("digest", digest.as_bytes()) => outcome?,
            () = connection.lost() => return Err(zk::Error::NoHosts),
        }
    }
    Ok(connection)
}

/// The transport does not say why.
fn is_unanswered(outcome: &Result<Connection, zk::Error>) -> bool {
    matches!(outcome, Err(zk::Error::NoHosts | zk::Error::Timeout))
}
