//! What a `zk://` URL says.

use zookeeper_client::Acls;

use super::layout::flaw_in;
use super::tls::Tls;
use crate::base::error::{Error, Result};
use crate::store::StoreUrl;
use crate::store::url::Host;

const DEFAULT_PORT: u16 = 2181;
const OPTIONS: [&str; 5] = ["acl", "tls", "ca", "cert", "key"];

pub(super) struct Settings {
    pub servers: Vec<Host>,
    /// `/` if there is none.
    pub chroot: String,
    /// `USER:PASSWORD`.
    pub digest: Option<String>,
    /// For every node that this client creates.
    pub acls: Acls<'static>,
    pub tls: Option<Tls>,
}

impl Settings {
    pub(super) fn new(mut url: StoreUrl) -> Result<Self> {
        let [acl, tls, ca, cert, key] = OPTIONS.map(|option| url.take_option(option));
        url.refuse_other_options(&OPTIONS)?;
        if url.hosts.is_empty() {
            return Err(Error::invalid("the store URL has no host: write zk://HOST:2181"));
        }
        let chroot = url.path.trim_end_matches('/');
        if let Some(flaw) = flaw_in(chroot) {
            return Err(Error::invalid(format!("the store URL's chroot is wrong: {flaw}")));
        }
        let digest = match (url.user, url.password) {
            (None, None) => None,
            // The server takes the user's name to end at the first colon.
            (Some(user), Some(password)) if !user.contains(':') => {
                Some(format!("{user}:{password}"))
            }
            _ => {
                return Err(Error::invalid(
                    "ZooKeeper's digest login needs a user without ':' and a password: \
                     write zk://USER:PASSWORD@HOST",
                ));
            }
        };
        let acls = match (acl?.map(|text| text.to_ascii_lowercase()).as_deref(), &digest) {
            (Some("open"), _) | (None, None) => Acls::anyone_all(),
            (Some("creator"), _) | (None, Some(_)) => Acls::creator_all(),
            _ => return Err(Error::invalid("the store URL's option acl is open or creator")),
        };
        let files = [ca?, cert?, key?];
        let has_files = files.iter().any(Option::is_some);
        let secure = match tls?.map(|text| text.to_ascii_lowercase().parse()) {
            None => has_files,
            Some(Ok(false)) if has_files => {
                return Err(Error::invalid("the store URL has tls=false beside ca, cert or key"));
            }
            Some(Ok(secure)) => secure,
            Some(Err(_)) => {
                return Err(Error::invalid("the store URL's option tls is true or false"));
            }
        };
        let with_port = |host: Host| Host { port: Some(port_of(&host)), ..host };
        let servers: Vec<_> = url.hosts.into_iter().map(with_port).collect();
        Ok(Self {
            tls: secure.then(|| Tls::load(files, &servers)).transpose()?,
            chroot: if chroot.is_empty() { "/" } else { chroot }.to_owned(),
            servers,
            digest,
            acls,
        })
    }

    /// The servers as the transport wants them.
    pub(super) fn connect_string(&self) -> String {
        self.servers.iter().map(|server| self.endpoint(server)).collect::<Vec<_>>().join(",")
    }

    pub(super) fn endpoint(&self, server: &Host) -> String {
        let scheme = if self.tls.is_some() { "tcp+tls" } else { "tcp" };
        format!("{scheme}://{server}")
    }
}

/// A server as the resolver wants it.
pub(super) fn address_of(server: &Host) -> (&str, u16) {
    (&server.name, port_of(server))
}

fn port_of(server: &Host) -> u16 {
    server.port.unwrap_or(DEFAULT_PORT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(url: &str) -> Result<Settings> {
        Settings::new(StoreUrl::parse(url)?)
    }

    #[test]
    fn a_curator_connect_string_follows_the_scheme() {
        let settings = settings("zk://app:s%2Fcret@a, b:2182,[::1]/shop/locks/").unwrap();
        assert_eq!(settings.connect_string(), "tcp://a:2181,tcp://b:2182,tcp://[::1]:2181");
        assert_eq!(settings.chroot, "/shop/locks");
        assert_eq!(settings.digest.as_deref(), Some("app:s/cret"));
    }

    #[test]
    fn each_mistake_is_named() {
        for (url, cause) in [
            ("zk:///app", "no host"),
            ("zk://a/b//c", "chroot"),
            ("zk://app@a", "USER:PASSWORD"),
            ("zk://a?acl=mine", "open or creator"),
            ("zk://a?tls=maybe", "true or false"),
            ("zk://a?tls=false&ca=x", "tls=false"),
            ("zk://a?ca=/no/such.pem", "/no/such.pem"),
            ("zk://a?cert=x", "cert and key"),
            ("zk://a?timeout=3", "\"timeout\""),
        ] {
            let error = settings(url).err().expect(url);
            assert!(error.to_string().contains(cause), "{url}: {error}");
        }
    }
}
