//! What `doctor` can learn of the servers.

use std::time::Duration;

use super::probe;
use super::session::Session;
use super::settings::USUAL_LEASE;
use crate::base::diagnosis::{Finding, Severity};
use crate::base::error::{ErrorKind, Result};

pub(super) async fn diagnose(session: &Session) -> Result<(String, Vec<Finding>)> {
    session.pulse().await?;
    let settings = &session.settings;
    let (states, configurations) =
        tokio::join!(probe::ask_all(settings, "srvr"), probe::ask_all(settings, "conf"));
    let version = field(&states, "Zookeeper version: ").and_then(|it| it.split(['-', ',']).next());
    let server =
        version.map_or("ZooKeeper".to_owned(), |it| format!("ZooKeeper {}", it.escape_debug()));

    let mut findings = Vec::from_iter(changed_lease(session));
    if session.stands_alone() {
        findings.push(Finding::new(
            "standalone",
            Severity::Note,
            "the server stands alone: locks stop while it is down, and tokens restart if its \
             data is lost",
            "run an ensemble of three or five",
        ));
    } else {
        let tick = field(&configurations, "tickTime=").and_then(|tick| tick.parse().ok());
        findings.extend(long_tick(session, tick.map(Duration::from_millis)));
        findings.extend(stricter_server(session.terms.timeout, &configurations));
        findings.extend(absent_servers(session, &states));
    }
    match session.clock.exactly(session).await {
        Err(error) if error.kind() == ErrorKind::Refused => findings.push(Finding::new(
            "rights",
            Severity::Warning,
            format!("run-once and names that are not paths do not work: {error}"),
            "grant create, read, write and delete on /fencepost, or use a chroot of your own",
        )),
        outcome => drop(outcome?),
    }
    Ok((server, findings))
}

/// What follows `key` in the first reply that has it at the start of a line.
fn field<'a>(replies: &'a [Result<String>], key: &str) -> Option<&'a str> {
    replies.iter().flatten().flat_map(|reply| reply.lines()).find_map(|line| line.strip_prefix(key))
}

fn changed_lease(session: &Session) -> Option<Finding> {
    let (asked, given) = (session.context.lease, session.terms.timeout);
    if asked == USUAL_LEASE {
        return None;
    }
    let (effect, setting) = match given.as_millis().cmp(&asked.as_millis()) {
        std::cmp::Ordering::Equal => return None,
        std::cmp::Ordering::Less => ("a shorter outage loses locks", "raise maxSessionTimeout"),
        std::cmp::Ordering::Greater => {
            ("a dead holder blocks for longer", "lower minSessionTimeout")
        }
    };
    Some(Finding::new(
        "lease",
        Severity::Warning,
        format!("the server changed the lease from {asked:?} to {given:?}, so {effect}"),
        format!("ask for a lease of {given:?}, or {setting} on every server"),
    ))
}

/// Each reconnect negotiates the timeout anew.
fn stricter_server(lease: Duration, configurations: &[Result<String>]) -> Option<Finding> {
    let limits = configurations.chunks(1).filter_map(|one| field(one, "maxSessionTimeout="));
    let least = limits.filter_map(|limit| limit.parse().ok()).map(Duration::from_millis).min()?;
    (least < lease).then(|| {
        Finding::new(
            "lease",
            Severity::Warning,
            format!(
                "one server allows sessions of only {least:?}, so a reconnect to it loses this \
                 client's locks"
            ),
            "give every server the same maxSessionTimeout",
        )
    })
}

/// See `heartbeats.rs` for why a lease must span two ticks.
fn long_tick(session: &Session, tick: Option<Duration>) -> Option<Finding> {
    let (tick, lease) = (tick?, session.terms.timeout);
    (lease / 2 < tick).then(|| {
        Finding::new(
            "tick",
            Severity::Warning,
            format!(
                "the lease of {lease:?} is under two ticks of {tick:?}, so behind a follower \
                 that is cut off, a guard may outlive its session"
            ),
            "use a longer lease, and leave minSessionTimeout at two ticks or more",
        )
    })
}

fn absent_servers(session: &Session, states: &[Result<String>]) -> Option<Finding> {
    let servers = &session.settings.servers;
    let is_down = |state: &Result<String>| match state {
        Ok(reply) => reply.contains("not currently serving"),
        Err(_) => true,
    };
    let down = servers.iter().zip(states).filter(|(_, state)| is_down(state));
    let down: Vec<_> = down.map(|(server, _)| server.to_string()).collect();
    let (problem, remedy) = if servers.len() == 1 {
        let problem = "the URL names one host of an ensemble, so its failure may lose locks";
        (problem.to_owned(), "list every server: zk://a,b,c")
    } else if down.is_empty() {
        return None;
    } else {
        let problem = format!("not serving: {}; another failure may stop locks", down.join(", "));
        (problem, "start these servers, or correct the URL")
    };
    Some(Finding::new("servers", Severity::Note, problem, remedy))
}

#[test]
fn any_server_that_would_shorten_the_lease_is_found() {
    let limits = [40_000, 8_000].map(|ms| Ok(format!("tickTime=2000\nmaxSessionTimeout={ms}\n")));
    assert!(stricter_server(Duration::from_secs(15), &limits).is_some());
    assert!(stricter_server(Duration::from_secs(8), &limits).is_none());
}
