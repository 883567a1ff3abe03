//! Taking a lock away from its holder.
//!
//! A revoked holder's node is swapped for a stand-in with the same number, which every waiter
//! respects as it did the holder. The stand-in belongs to a session of its own that is neither
//! closed nor renewed, so the server removes it after one lease, whatever becomes of the breaker.
//!
//! No release marker passes it: the transaction that would send the holder's also deletes the holder's
//! node, and so fails.

use std::time::Duration;

use zookeeper_client::{self as zk, Acls, CreateMode};

use super::dial::Dialer;
use super::directories::ATTEMPTS;
use super::failure::{Explain, translate};
use super::layout::{self, Contender};
use super::session::Session;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::token::Token;

/// Asked for where a holder does not tell its lease. The server cuts it to the most that it gives.
const LONGEST_LEASE: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) async fn revoke(session: &Session, name: &Name, handle: &[u8]) -> Result<bool> {
    let directory = layout::directory(name);
    for _ in 0..ATTEMPTS {
        let Some(holder) = find(session, &directory, handle).await? else { return Ok(false) };
        if holder.revoked || replace(session, &directory, &holder).await? {
            return Ok(true);
        }
    }
    Err(keeps_changing(&directory))
}

pub(super) async fn evict(session: &Session, name: &Name, handle: &[u8]) -> Result<bool> {
    let directory = layout::directory(name);
    for _ in 0..ATTEMPTS {
        let Some(holder) = find(session, &directory, handle).await? else { return Ok(false) };
        let path = format!("{directory}/{}", holder.node);
        if session.zk.delete(&path, None).await.if_there("delete", &path)?.is_some() {
            return Ok(true);
        }
    }
    Err(keeps_changing(&directory))
}

fn keeps_changing(directory: &str) -> Error {
    Error::unreachable(format_args!("the holder of {directory:?} keeps changing"))
}

/// A handle is a node's name. Its holder may have downgraded or been revoked since.
async fn find(session: &Session, directory: &str, handle: &[u8]) -> Result<Option<Contender>> {
    let (pulse, listing) = tokio::join!(session.pulse(), session.list(directory));
    pulse?;
    let handle = String::from_utf8_lossy(handle);
    Ok(listing?.iter().find(|contender| contender.continues(&handle)).cloned())
}

/// Answers `false` if the holder's node has gone meanwhile.
async fn replace(session: &Session, directory: &str, holder: &Contender) -> Result<bool> {
    let path = format!("{directory}/{}", holder.node);
    let (node, acl) = tokio::join!(session.zk.get_data(&path), session.zk.get_acl(&path));
    let (Some((data, stat)), Some((acl, _))) =
        (node.if_there("read", &path)?, acl.if_there("read the ACL of", &path)?)
    else {
        return Ok(false);
    };
    let Some(token) = holder.inherited.or(Token::new(stat.czxid)) else {
        return Err(Error::new(ErrorKind::Store, format!("{path:?} has no czxid")));
    };
    let lease = holder.id.and_then(|_| layout::lease_in(&data));
    let owner =
        Dialer::new(&session.settings, lease.unwrap_or(LONGEST_LEASE)).await?.open().await?;
    if let Some(lease) = lease.filter(|lease| owner.zk.session_timeout() < *lease) {
        let message = format!(
            "the holder's lease is {lease:?}, but a server gives sessions of only {:?}, so its \
             place cannot be kept until it has stopped: raise maxSessionTimeout, or stop the \
             holder and break the lock with `now`",
            owner.zk.session_timeout()
        );
        return Err(Error::new(ErrorKind::Refused, message));
    }
    let stand_in = format!("{directory}/{}", holder.stand_in(token));
    let swap = async {
        let mut writer = owner.zk.new_multi_writer();
        // With the holder's ACL, whoever could watch that node can watch this one.
        writer.add_create(&stand_in, &data, &CreateMode::Ephemeral.with_acls(Acls::new(&acl)))?;
        writer.add_delete(&path, None)?;
        Ok(writer.commit().await?)
    };
    match owner.run(async { Ok(swap.await) }).await? {
        Ok(_) => Ok(true),
        Err(zk::Error::NoNode | zk::Error::NodeExists) => Ok(false),
        Err(error) => Err(translate(error, "replace", &path)),
    }
}
