//! A private network on loopback, whose packets can be dropped between any two programs.
//!
//! A program's group id says which [`Host`] it is on, so servers keep their addresses and clients
//! find them as usual. nftables marks each connection with the hosts at its two ends and with when
//! it was opened. The mark outlasts the socket's owner, so what a closed socket still sends meets
//! the same faults.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};

use crate::process::{program, run};
use crate::proxy::Direction;

/// The group id of host 0, which is never given out: 0 in a mark means "on no host".
const FIRST_GROUP: u32 = 61_000;
/// A connection's mark is its epoch, its caller's host and its listener's host, in 16, 8 and 8 bits.
const CALLER: &str = "ct mark & 0xff00 ==";
const ENDS: &str = "ct mark & 0xffff ==";

static NETWORK: OnceLock<Network> = OnceLock::new();

/// The network of this process and its children. Programs on no host, such as this one, reach all.
pub struct Network(Mutex<State>);

#[derive(Default)]
struct State {
    hosts: u8,
    /// A server is known by its log, which stays the same when it restarts.
    servers: BTreeMap<PathBuf, Host>,
    /// Rises with each rule, and is that rule's key.
    epoch: u16,
    rules: BTreeMap<u16, (Chain, Vec<String>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Chain {
    Filter,
    Redirect,
}

/// One machine of the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host(u8);

/// What becomes of a packet.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    /// Its sender is not told, and TCP sends it again after ever longer pauses.
    Dropped,
    /// It is dropped with a chance of so many percent.
    Lossy(u8),
    /// It is answered with a reset.
    Reset,
}

/// A fault or a route, which lasts until this is dropped.
#[must_use = "dropping it ends it"]
pub struct Rule(&'static Network, u16);

impl Host {
    /// Makes `command` run on this host.
    pub fn place(self, command: &mut Command) {
        command.gid(self.group());
    }

    fn group(self) -> u32 {
        FIRST_GROUP + u32::from(self.0)
    }

    fn as_caller(self) -> u32 {
        u32::from(self.0) << 8
    }
}

impl Network {
    /// A command that runs `path` in new network and mount namespaces. It needs root.
    pub fn isolated(path: &Path) -> Command {
        let mut unshare = Command::new(program("unshare", "util-linux"));
        unshare.args(["--net", "--mount"]).arg(path);
        unshare
    }

    /// Brings up the network of a process that [`isolated`](Self::isolated) has started. From now
    /// on, each server that it starts gets a host of its own.
    ///
    /// Panics in a namespace that is in use, so the machine's own rules are never touched.
    pub fn start() -> &'static Self {
        let ip = || Command::new(program("ip", "iproute2"));
        let links = run(ip().args(["-oneline", "link", "show", "up"]));
        assert!(links.is_empty(), "this is not a fresh network namespace:\n{links}");
        run(ip().args(["link", "set", "lo", "up"]));
        NETWORK.get_or_init(|| Self(Mutex::default()))
    }

    /// A host on which nothing runs yet.
    pub fn add_host(&self) -> Host {
        self.0.lock().unwrap().add_host()
    }

    /// The hosts of all servers so far, running or not.
    pub fn servers(&self) -> Vec<Host> {
        self.0.lock().unwrap().servers.values().copied().collect()
    }

    /// The host of the server that listens at `address`.
    pub fn host_at(&self, address: SocketAddr) -> Host {
        let mut ss = Command::new(program("ss", "iproute2"));
        let listing = run(ss.args(["-Htlnp", &format!("sport = :{}", address.port())]));
        let host = || {
            let pid = listing.split_once("pid=")?.1.split_once(',')?.0;
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            let groups = status.lines().find_map(|line| line.strip_prefix("Gid:"))?;
            let group: u32 = groups.split_whitespace().next()?.parse().ok()?;
            Some(Host(group.checked_sub(FIRST_GROUP)?.try_into().ok()?))
        };
        host().unwrap_or_else(|| panic!("no host listens at {address}: {listing}"))
    }

    /// Gives this fate to the packets from any of `senders` to any of `receivers`.
    ///
    /// A listener's host is known from its first answer, so the packet that opens a connection
    /// always passes.
    pub fn spoil(&'static self, senders: &[Host], receivers: &[Host], fate: Fate) -> Rule {
        let lines = pairs(senders, receivers).flat_map(|(from, to)| {
            [("original", ends(from, to)), ("reply", ends(to, from))]
                .map(|(way, ends)| format!("ct direction {way} {ENDS} {ends} {}", fate.verdict()))
        });
        self.add(Chain::Filter, |_| lines.collect())
    }

    /// Gives this fate to what `near` sends to `far`, which counts as requests, or to the replies,
    /// or to both.
    pub fn spoil_between(
        &'static self,
        near: &[Host],
        far: &[Host],
        direction: Direction,
        fate: Fate,
    ) -> Vec<Rule> {
        let requests = (direction != Direction::Replies).then(|| self.spoil(near, far, fate));
        let replies = (direction != Direction::Requests).then(|| self.spoil(far, near, fate));
        requests.into_iter().chain(replies).collect()
    }

    /// Gives this fate to the connections that `client` now has to any of `servers`. New ones work.
    pub fn spoil_open(
        &'static self,
        client: Host,
        servers: &[Host],
        direction: Direction,
        fate: Fate,
    ) -> Rule {
        let way = match direction {
            Direction::Requests => "ct direction original",
            Direction::Replies => "ct direction reply",
            Direction::Both => "",
        };
        self.add(Chain::Filter, |epoch| {
            let older = format!("{way} ct mark < {}", u32::from(epoch) << 16);
            let line = |&to| format!("{older} {ENDS} {} {}", ends(client, to), fate.verdict());
            servers.iter().map(line).collect()
        })
    }

    /// Sends new connections for `from` to `to`: those of `client`, or everyone's. The latest
    /// route that fits is taken.
    pub fn route(&'static self, client: Option<Host>, from: SocketAddr, to: SocketAddr) -> Rule {
        let who = client.map_or(String::new(), |host| format!("{CALLER} {}", host.as_caller()));
        let line = format!("{who} tcp dport {} redirect to :{}", from.port(), to.port());
        self.add(Chain::Redirect, |_| vec![line])
    }

    fn add(&'static self, chain: Chain, lines: impl FnOnce(u16) -> Vec<String>) -> Rule {
        let mut state = self.0.lock().unwrap();
        let epoch = state.epoch.checked_add(1).expect("too many rules");
        state.epoch = epoch;
        state.rules.insert(epoch, (chain, lines(epoch)));
        state.load();
        Rule(self, epoch)
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.0.lock() {
            state.rules.remove(&self.1);
            state.load();
        }
    }
}

impl Fate {
    fn verdict(self) -> String {
        match self {
            Self::Dropped => "drop".to_owned(),
            Self::Lossy(percent) => format!("numgen random mod 100 < {percent} drop"),
            // The reset itself has the connection's mark, and must pass.
            Self::Reset => "tcp flags & rst == 0 reject with tcp reset".to_owned(),
        }
    }
}

impl State {
    fn add_host(&mut self) -> Host {
        self.hosts = self.hosts.checked_add(1).expect("too many hosts");
        self.load();
        Host(self.hosts)
    }

    /// Replaces all rules in one transaction.
    fn load(&self) {
        // A new connection may get the ports of one that a fault has silenced, and so its entry.
        let mut marks = String::from("tcp flags & (syn | ack) == syn ct mark set 0\n");
        for host in (1..=self.hosts).map(Host) {
            let (owner, listener) = (format!("meta skgid {}", host.group()), host.0);
            let opened = u32::from(self.epoch) << 16 | host.as_caller();
            writeln!(marks, "{owner} ct direction original ct mark 0 ct mark set {opened}")
                .unwrap();
            writeln!(marks, "{owner} ct direction reply ct mark set ct mark | {listener}").unwrap();
        }
        let [filters, redirects] = [Chain::Filter, Chain::Redirect].map(|wanted| {
            let rules = self.rules.values().rev().filter(|(chain, _)| *chain == wanted);
            rules.flat_map(|(_, lines)| lines.clone()).collect::<Vec<_>>().join("\n")
        });
        // Packets are dropped as they arrive: on their way out, the sender would be told.
        let script = format!(
            "add table inet testkit
            flush table inet testkit
            table inet testkit {{
                chain marks {{ type filter hook output priority mangle;\n{marks}\n}}
                chain routes {{ type nat hook output priority -100;\n{redirects}\n}}
                chain faults {{ type filter hook input priority filter;\n{filters}\n}}
            }}\n"
        );
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, script).unwrap();
        run(Command::new(program("nft", "nftables")).arg("--file").arg(file.path()));
    }
}

/// If this process has a network, puts the server that writes to `log` on its host.
pub(crate) fn place_server(command: &mut Command, log: &Path) {
    let Some(network) = NETWORK.get() else { return };
    let mut state = network.0.lock().unwrap();
    let host = state.servers.get(log).copied().unwrap_or_else(|| state.add_host());
    state.servers.insert(log.to_owned(), host);
    host.place(command);
}

fn ends(caller: Host, listener: Host) -> u32 {
    caller.as_caller() | u32::from(listener.0)
}

fn pairs<'a>(from: &'a [Host], to: &'a [Host]) -> impl Iterator<Item = (Host, Host)> + 'a {
    from.iter().flat_map(move |&from| to.iter().map(move |&to| (from, to)))
}
