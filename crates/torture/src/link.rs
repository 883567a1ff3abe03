//! The faults of one worker's link to the store.

use std::cell::Cell;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use testkit::network::{Fate, Host, Network, Rule};
use testkit::proxy::{Direction, Proxy};
use tokio::time::sleep;

/// Longer than the 5 seconds after which a client gives up on any request, and shorter than the
/// pause after which TCP then sends it again.
const STALL: Duration = Duration::from_millis(5600);

#[derive(Clone, Copy, Debug)]
pub(crate) enum LinkFault {
    /// Its connections are replaced by slow ones.
    Delay,
    /// Some packets are dropped, so connections overtake each other.
    Loss,
    /// Every connection is reset, new ones too.
    Cut,
    /// Open connections are reset.
    Reset,
    /// Open connections go silent for good.
    Strand,
    /// Open connections hold requests back, and deliver them once the client has given up.
    Stall,
    /// Traffic stops, and arrives late.
    Hold(Direction),
    /// Traffic stops, and never arrives.
    Swallow(Direction),
}

impl LinkFault {
    pub(crate) const ALL: [Self; 11] = [
        Self::Delay,
        Self::Loss,
        Self::Cut,
        Self::Reset,
        Self::Strand,
        Self::Stall,
        Self::Hold(Direction::Requests),
        Self::Hold(Direction::Replies),
        Self::Hold(Direction::Both),
        Self::Swallow(Direction::Requests),
        Self::Swallow(Direction::Replies),
    ];
}

pub(crate) struct Link {
    pub host: Host,
    network: &'static Network,
    /// What became of the connections that a fault has ended. Each such rule covers those before.
    ended: Cell<Option<Rule>>,
}

impl Link {
    pub(crate) fn new(network: &'static Network) -> Self {
        Self { host: network.add_host(), network, ended: Cell::new(None) }
    }

    /// Does `fault` between this host and `servers`, which listen at `addresses`.
    pub(crate) async fn suffer(
        &self,
        fault: LinkFault,
        (servers, addresses): (&[Host], &[SocketAddr]),
        duration: Duration,
        mut rng: Rng,
    ) {
        let Self { host, network, .. } = *self;
        let spoil = |direction, fate| network.spoil_between(&[host], servers, direction, fate);
        let spoil_open = |direction, fate| network.spoil_open(host, servers, direction, fate);
        let end_open = |fate| self.ended.set(Some(spoil_open(Direction::Both, fate)));
        let (mut rules, mut proxies) = (Vec::new(), Vec::new());
        match fault {
            // nftables cannot delay a packet, and not every kernel has netem.
            LinkFault::Delay => {
                let delay = Duration::from_millis(rng.u64(5..600));
                for &address in addresses {
                    let proxy = Proxy::start(address);
                    proxy.delay(delay);
                    rules.push(network.route(Some(host), address, proxy.address()));
                    proxies.push(proxy);
                }
                end_open(Fate::Reset);
            }
            LinkFault::Loss => rules = spoil(Direction::Both, Fate::Lossy(rng.u8(5..40))),
            LinkFault::Cut => rules = spoil(Direction::Both, Fate::Reset),
            LinkFault::Reset => end_open(Fate::Reset),
            LinkFault::Strand => end_open(Fate::Dropped),
            // Replies still arrive, so that a client goes on to its next step and sends that.
            LinkFault::Stall => rules.push(spoil_open(Direction::Requests, Fate::Dropped)),
            LinkFault::Hold(direction) | LinkFault::Swallow(direction) => {
                rules = spoil(direction, Fate::Dropped);
            }
        }
        sleep(if let LinkFault::Stall = fault { STALL } else { duration }).await;
        if let LinkFault::Swallow(_) = fault {
            end_open(Fate::Dropped);
        }
        drop(rules);
    }
}
