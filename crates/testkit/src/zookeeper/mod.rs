//! ZooKeeper: a server that stands alone, and an ensemble of three.

mod ensemble;
mod kazoo;
mod server;

use std::net::SocketAddr;

pub use self::ensemble::Ensemble;
pub use self::kazoo::kazoo;
pub use self::server::Server;
use crate::tls::Certificates;

/// The URL of these servers.
pub fn url_of(addresses: &[SocketAddr]) -> String {
    let hosts: Vec<_> = addresses.iter().map(SocketAddr::to_string).collect();
    format!("zk://{}", hosts.join(","))
}

/// How servers are set up. By default they are Debian's, start cheaply, tick every 100 ms, take
/// any lease, sweep containers five times a second, and survive a kill but not a power cut.
#[derive(Clone, Default)]
pub struct Options {
    production: bool,
    partitionable: bool,
    variant: Option<String>,
    jaas: Option<String>,
    tls: Vec<String>,
    extra: Vec<String>,
}

impl Options {
    /// The defaults, on the [variant](Self::variant) that `FENCEPOST_ZOOKEEPER` names, if any.
    pub fn new() -> Self {
        Self { variant: std::env::var("FENCEPOST_ZOOKEEPER").ok(), ..Self::default() }
    }

    /// The timing of ZooKeeper's sample configuration, on a JVM that starts cheaply.
    pub fn stock_timing(self) -> Self {
        self.config("tickTime=2000\ninitLimit=10\nsyncLimit=5\nmaxSessionTimeout=40000")
    }

    /// Takes this SASL login, by DIGEST-MD5.
    pub fn sasl(self, user: &str, password: &str) -> Self {
        let module = "org.apache.zookeeper.server.auth.DigestLoginModule";
        let jaas = format!("Server {{ {module} required user_{user}=\"{password}\"; }};");
        Self { jaas: Some(jaas), ..self }
            .config("authProvider.1=org.apache.zookeeper.server.auth.SASLAuthenticationProvider")
            .config("fips-mode=false")
    }

    /// As deployed for real: fsync, the JVM's own flags, and ZooKeeper's own tick and sweep.
    pub fn production(self) -> Self {
        Self { production: true, ..self }
    }

    /// Sends the traffic within an ensemble through proxies, for [`Ensemble::cut_off`].
    pub fn partitionable(self) -> Self {
        Self { partitionable: true, ..self }
    }

    /// Runs the server that comes with this variant of `interop/curator`.
    pub fn variant(self, variant: &str) -> Self {
        Self { variant: Some(variant.to_owned()), ..self }
    }

    /// Also listens on [`Server::secure_address`], where clients must show a certificate.
    pub fn tls(self, certificates: &Certificates) -> Self {
        let tls = vec![
            "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory".to_owned(),
            format!("ssl.keyStore.location={}", certificates.server_bundle.display()),
            format!("ssl.trustStore.location={}", certificates.ca.display()),
            "ssl.keyStore.type=PEM\nssl.trustStore.type=PEM".to_owned(),
            "ssl.hostnameVerification=false".to_owned(),
        ];
        Self { tls, ..self }
    }

    /// Adds a line to `zoo.cfg`, which overrides any earlier one.
    pub fn config(mut self, line: &str) -> Self {
        self.extra.push(line.to_owned());
        self
    }

    fn settings(&self, secure: SocketAddr) -> Vec<String> {
        let always = "maxClientCnxns=0 maxSessionTimeout=86400000 admin.enableServer=false \
                      4lw.commands.whitelist=*";
        let pace = if self.production {
            "tickTime=2000 initLimit=10 syncLimit=5"
        } else {
            "tickTime=100 initLimit=300 syncLimit=100 forceSync=no preAllocSize=1024"
        };
        let mut lines: Vec<_> = always.split(' ').chain(pace.split(' ')).map(Into::into).collect();
        if !self.tls.is_empty() {
            lines.push(format!("secureClientPortAddress={}", secure.ip()));
            lines.push(format!("secureClientPort={}", secure.port()));
        }
        [lines, self.tls.clone(), self.extra.clone()].concat()
    }
}
