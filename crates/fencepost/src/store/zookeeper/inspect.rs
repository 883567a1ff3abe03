//! Looking at queues from outside.

use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use zookeeper_client::Stat;

use super::failure::{Explain, unless_unreadable};
use super::layout::{self, Contender, LOCKS};
use super::listing::Listing;
use super::session::Session;
use super::walk::{WIDTH, paths_in_use};
use crate::base::error::Result;
use crate::base::name::Name;
use crate::base::status::Participant;
use crate::base::token::Token;
use crate::store::{Extent, Queue};

/// How often a queue is read again because its holders left while it was read.
const ROUNDS: usize = 8;

pub(super) async fn inspect(session: &Session, name: &Name, extent: Extent) -> Result<Queue> {
    layout::check(name)?;
    let directory = layout::directory(name);
    // The listing queues behind the sync, so a follower shows what the leader has.
    drop(session.zk.sync("/"));
    let listing = session.list(&directory).await?;
    let time = if listing.iter().len() == 0 { None } else { time(session).await };
    describe(session, &directory, listing, extent, time).await
}

pub(super) async fn list(session: &Session, prefix: &str) -> Result<Vec<(Name, Queue)>> {
    session.ping().await?;
    let mut names = Vec::new();
    if !prefix.starts_with('/') {
        let segments = session.zk.list_children(LOCKS).await.if_there("list", LOCKS)?;
        let all = segments.iter().flatten().filter_map(|segment| layout::unescape(segment));
        names
            .extend(all.filter(|name| name.as_str().starts_with(prefix) && !layout::is_path(name)));
    }
    if prefix.is_empty() || prefix.starts_with('/') {
        names.extend(paths_in_use(session, prefix).await?);
    }
    let time = if names.is_empty() { None } else { time(session).await };
    let look = |name: Name| async move {
        let directory = layout::directory(&name);
        let queue = async {
            let listing = session.list(&directory).await?;
            describe(session, &directory, listing, Extent::Everyone, time).await
        };
        let queue = unless_unreadable(queue.await)?.unwrap_or_default();
        let ours = queue.holders.iter().chain(&queue.waiters).any(|it| !it.foreign);
        Ok(ours.then_some((name, queue)))
    };
    let queues = stream::iter(names).map(look).buffer_unordered(WIDTH);
    queues.try_filter_map(|queue| std::future::ready(Ok(queue))).try_collect().await
}

/// Reading the clock takes a write. An onlooker who may not write sees no ages.
async fn time(session: &Session) -> Option<i64> {
    session.clock.roughly(session).await.ok()
}

async fn describe(
    session: &Session,
    directory: &str,
    mut listing: Listing,
    extent: Extent,
    time: Option<i64>,
) -> Result<Queue> {
    let mut queue = Queue::default();
    for _ in 0..ROUNDS {
        let holders = listing.holders();
        let wanted = if extent == Extent::Holders { holders } else { usize::MAX };
        let reads = listing.iter().take(wanted).enumerate().map(|(place, contender)| async move {
            let path = format!("{directory}/{}", contender.node);
            let node = session.zk.get_data(&path).await.if_there("read", &path)?;
            Ok(node.map(|(data, stat)| participant(contender, &data, &stat, place < holders, time)))
        });
        let seen: Result<Vec<_>> = try_join_all(reads).await;
        (queue.holders, queue.waiters) =
            seen?.into_iter().flatten().partition(|it| it.token.is_some());
        if holders == 0 || !queue.holders.is_empty() {
            break;
        }
        listing = session.list(directory).await?;
    }
    Ok(queue)
}

fn participant(
    contender: &Contender,
    data: &[u8],
    stat: &Stat,
    holds: bool,
    time: Option<i64>,
) -> Participant {
    let age = time.map(|time| u64::try_from(time.saturating_sub(stat.ctime)).unwrap_or(0));
    let known = Participant {
        token: contender.inherited.or(Token::new(stat.czxid)).filter(|_| holds),
        age: age.map(Duration::from_millis),
        foreign: contender.id.is_none(),
        broken: contender.revoked,
        ..Participant::of(contender.kind, contender.node.as_bytes())
    };
    if !known.foreign {
        return known.described_by(data);
    }
    // Curator writes its address, unless the application gives it something else.
    match str::from_utf8(data).ok().filter(|text| !text.is_empty()).map(str::to_owned) {
        Some(text) if text.parse::<IpAddr>().is_ok() => Participant { host: Some(text), ..known },
        label => Participant { label, ..known },
    }
}
