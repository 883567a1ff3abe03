//! What a `zk://` URL says.

use std::sync::OnceLock;
use std::time::Duration;

use zookeeper_client::Acls;

use super::layout::flaw_in;
use super::tunnels::Tunnels;
use crate::base::error::{Error, Result};
use crate::store::tls::{self, Tls};
use crate::store::url::Host;
use crate::store::{Access, StoreUrl};

/// The most that a server gives with stock settings, and this store's default. Whoever asks for it
/// is not warned of a server that gives another.
pub(super) const USUAL_LEASE: Duration = Duration::from_secs(40);
const DEFAULT_PORT: u16 = 2181;
const OPTIONS: [&str; 3] = ["acl", "auth", "tls"];

pub(super) struct Settings {
    pub servers: Vec<Host>,
    /// `/` if there is none.
    pub chroot: String,
    /// For every node that this client creates.
    pub acls: Acls<'static>,
    tls: Option<(Tls, Tunnels)>,
    user: Option<String>,
    password: Option<String>,
    sasl: bool,
    access: Access,
    first_digest: OnceLock<String>,
}

/// What a connection logs in with.
#[derive(Clone)]
pub(super) enum Logins {
    None,
    /// Each is `USER:PASSWORD`.
    Digest(Vec<String>),
    Sasl(String, String),
}

impl Settings {
    pub(super) fn new(mut url: StoreUrl, access: &Access) -> Result<Self> {
        let [acl, auth, secure] = OPTIONS
            .map(|option| Ok::<_, Error>(url.take_option(option)?.map(|it| it.to_lowercase())));
        let secure = secure?.map_or(Ok(tls::is_implied(&url, access)), |text| text.parse());
        let secure =
            secure.map_err(|_| Error::invalid("the store URL's option tls is true or false"))?;
        let tls = Tls::from_url(&mut url, access, secure)?;
        url.refuse_other_options(&[&OPTIONS[..], &tls::OPTIONS[..]].concat())?;
        if url.hosts.is_empty() {
            return Err(Error::invalid("the store URL has no host: write zk://HOST:2181"));
        }
        let chroot = url.path.trim_end_matches('/');
        if let Some(flaw) = flaw_in(chroot) {
            return Err(Error::invalid(format!("the store URL's chroot is wrong: {flaw}")));
        }
        let sasl = match auth?.as_deref() {
            None | Some("digest") => false,
            Some("sasl") => true,
            _ => {
                return Err(Error::invalid(
                    "the store URL's option auth is digest, or sasl for DIGEST-MD5. Kerberos is \
                     not supported: give the server a DigestLoginModule user, or use TLS with a \
                     client certificate",
                ));
            }
        };
        let is_in_url = sasl || url.user.is_some() || url.password.is_some();
        if is_in_url && access.credentials.is_none() {
            checked(url.user.clone(), url.password.clone(), sasl)?;
        }
        let acls = match (acl?.as_deref(), is_in_url || access.credentials.is_some()) {
            (Some("open"), _) | (None, false) => Acls::anyone_all(),
            (Some("creator"), _) | (None, true) => Acls::creator_all(),
            _ => return Err(Error::invalid("the store URL's option acl is open or creator")),
        };
        let with_port = |host: Host| Host { port: Some(port_of(&host)), ..host };
        let servers: Vec<_> = url.hosts.into_iter().map(with_port).collect();
        let tunnels = tls.as_ref().map(|tls| Tunnels::bind(tls, &servers)).transpose()?;
        Ok(Self {
            chroot: if chroot.is_empty() { "/" } else { chroot }.to_owned(),
            servers,
            acls,
            tls: tls.zip(tunnels),
            user: url.user,
            password: url.password,
            sasl,
            access: access.clone(),
            first_digest: OnceLock::new(),
        })
    }

    /// Asks for the credentials anew.
    ///
    /// To the server, a digest user with a new password is someone else. So the first digest is
    /// always sent too, and every node of this client is open to it.
    pub(super) async fn logins(&self) -> Result<Logins> {
        let (user, password) = match self.access.login().await? {
            Some(login) => (login.user.or_else(|| self.user.clone()), Some(login.password)),
            None if self.password.is_none() => return Ok(Logins::None),
            None => (self.user.clone(), self.password.clone()),
        };
        let (user, password) = checked(user, password, self.sasl)?;
        if self.sasl {
            return Ok(Logins::Sasl(user, password));
        }
        let digest = format!("{user}:{password}");
        let mut digests = vec![digest.clone(), self.first_digest.get_or_init(|| digest).clone()];
        digests.dedup();
        Ok(Logins::Digest(digests))
    }

    pub(super) fn tls(&self) -> Option<&Tls> {
        self.tls.as_ref().map(|(tls, _)| tls)
    }

    /// The servers, for a message.
    pub(super) fn hosts(&self) -> String {
        self.servers.iter().map(Host::to_string).collect::<Vec<_>>().join(",")
    }

    /// A server as the transport wants it.
    pub(super) fn endpoint(&self, server: &Host) -> String {
        match &self.tls {
            Some((_, tunnels)) => tunnels.endpoint(server),
            None => format!("tcp://{server}"),
        }
    }
}

/// The server takes a digest user's name to end at the first colon.
fn checked(user: Option<String>, password: Option<String>, sasl: bool) -> Result<(String, String)> {
    user.filter(|user| sasl || !user.contains(':')).zip(password).ok_or_else(|| {
        Error::invalid(
            "a ZooKeeper login needs a user without ':' and a password: \
             write zk://USER:PASSWORD@HOST",
        )
    })
}

pub(super) fn port_of(server: &Host) -> u16 {
    server.port.unwrap_or(DEFAULT_PORT)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn settings(url: &str) -> Result<Settings> {
        Settings::new(StoreUrl::parse(url)?, &Access::default())
    }

    #[test]
    fn a_curator_connect_string_follows_the_scheme() {
        let settings = settings("zk://app:s%2Fcret@a, b:2182,[::1]/shop/locks/").unwrap();
        assert_eq!(settings.hosts(), "a:2181,b:2182,[::1]:2181");
        assert_eq!(settings.chroot, "/shop/locks");
        let logins = settings.logins().now_or_never();
        assert!(matches!(logins, Some(Ok(Logins::Digest(it))) if it == ["app:s/cret"]));
    }

    #[test]
    fn each_mistake_is_named() {
        for (url, cause) in [
            ("zk:///app", "no host"),
            ("zk://a/b//c", "chroot"),
            ("zk://app@a", "USER:PASSWORD"),
            ("zk://a?auth=sasl", "USER:PASSWORD"),
            ("zk://a?auth=gssapi", "Kerberos is not supported"),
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
