//! What a Redis URL asks for.

use super::dialer::{Address, Dialer};
use crate::base::error::{Error, Result};
use crate::store::tls::{self, Tls};
use crate::store::{Access, StoreUrl};

const OPTIONS: [&str; 3] = ["layout", "replicas", "ignore_data_loss"];
const SENTINEL_OPTIONS: [&str; 2] = ["sentinel_user", "sentinel_password"];

pub(super) struct Settings {
    pub deployment: Deployment,
    /// The server, the sentinels, or some nodes of the cluster. Never empty.
    pub seeds: Vec<Address>,
    pub dialer: Dialer,
    pub layout: Layout,
    pub replicas: Replicas,
    /// Grant also on a server that has just started, or that evicts keys.
    pub ignore_data_loss: bool,
}

pub(super) enum Deployment {
    Single,
    Sentinel { master: String, dialer: Dialer },
    Cluster,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Plain,
    Redisson,
}

/// How many replicas must have a grant, a renewal or a record before it counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Replicas {
    Exactly(u16),
    /// One, while the primary has any that follows it: see [`super::replication`].
    Auto,
}

impl Settings {
    pub(super) fn parse(mut url: StoreUrl, access: Access) -> Result<Self> {
        let scheme = url.scheme.clone();
        let (transport, form) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let mut dialer = Dialer {
            tls: Tls::from_url(&mut url, &access, transport == "rediss")?,
            user: url.user.take(),
            password: url.password.take(),
            access,
            database: 0,
        };
        let path = url.path.trim_matches('/').to_owned();
        let mut known = [&OPTIONS[..], &tls::OPTIONS].concat();
        let (deployment, database, port) = match form {
            "sentinel" => {
                let (master, database) = path.split_once('/').unwrap_or((&path, ""));
                known.extend(SENTINEL_OPTIONS);
                (sentinel(&mut url, master, &dialer)?, database, 26379)
            }
            "cluster" => (Deployment::Cluster, path.as_str(), 6379),
            _ => (Deployment::Single, path.as_str(), 6379),
        };
        if !database.is_empty() {
            dialer.database = database.parse().map_err(|_| {
                Error::invalid(format!("{database:?} in the store URL is not a database number"))
            })?;
        }
        let layout = option(&mut url, "layout", "plain or redisson", |text| match text {
            None | Some("plain") => Some(Layout::Plain),
            Some(text) => (text == "redisson").then_some(Layout::Redisson),
        })?;
        let replicas = option(&mut url, "replicas", "a number, or auto", |text| match text {
            None | Some("auto") => Some(Replicas::Auto),
            Some(text) => text.parse().ok().map(Replicas::Exactly),
        })?;
        let ignore_data_loss = option(&mut url, "ignore_data_loss", "true or false", |text| {
            text.unwrap_or("false").parse().ok()
        })?;
        url.refuse_other_options(&known)?;

        let hosts = url.hosts.into_iter();
        let seeds: Vec<_> = hosts
            .map(|host| Address { host: host.name, port: host.port.unwrap_or(port) })
            .collect();
        if seeds.is_empty() || seeds.iter().any(|seed| seed.host.is_empty()) {
            return Err(Error::invalid(format!(
                "the store URL has no host: write {scheme}://HOST"
            )));
        }
        if seeds.len() > 1 && matches!(deployment, Deployment::Single) {
            return Err(Error::invalid(format!(
                "{scheme}:// takes one host; for several, use {scheme}+sentinel:// or \
                 {scheme}+cluster://"
            )));
        }
        Ok(Self { deployment, seeds, dialer, layout, replicas, ignore_data_loss })
    }
}

fn sentinel(url: &mut StoreUrl, master: &str, data: &Dialer) -> Result<Deployment> {
    if master.is_empty() {
        return Err(Error::invalid(format!(
            "the store URL names no master: write {}://HOST,HOST/MASTER",
            url.scheme
        )));
    }
    let dialer = Dialer {
        tls: data.tls.clone(),
        user: url.take_option("sentinel_user")?,
        password: url.take_option("sentinel_password")?,
        ..Dialer::default()
    };
    Ok(Deployment::Sentinel { master: master.to_owned(), dialer })
}

fn option<T>(
    url: &mut StoreUrl,
    name: &str,
    choices: &str,
    parse: impl Fn(Option<&str>) -> Option<T>,
) -> Result<T> {
    let text = url.take_option(name)?.map(|text| text.trim().to_ascii_lowercase());
    parse(text.as_deref()).ok_or_else(|| {
        Error::invalid(format!("option {name} is {:?}: give {choices}", text.unwrap_or_default()))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ErrorKind;

    fn parse(url: &str) -> Result<Settings> {
        Settings::parse(StoreUrl::parse(url)?, Access::default())
    }

    #[test]
    fn each_form_has_its_defaults() {
        let single = parse(" REDIS://[::1]/3/?Layout=Redisson ").unwrap();
        assert_eq!(single.seeds[0].to_string(), "[::1]:6379");
        assert_eq!((single.dialer.database, single.layout), (3, Layout::Redisson));
        assert_eq!(single.replicas, Replicas::Auto);

        let watched = parse("redis+sentinel://:a@one,two:1/main/2?sentinel_password=b").unwrap();
        let Deployment::Sentinel { master, dialer } = watched.deployment else { panic!() };
        assert_eq!((master.as_str(), watched.seeds[0].port), ("main", 26379));
        assert_eq!((dialer.password.as_deref(), dialer.database), (Some("b"), 0));
        assert_eq!((watched.dialer.password.as_deref(), watched.dialer.database), (Some("a"), 2));
        assert_eq!(watched.replicas, Replicas::Auto);
    }

    #[test]
    fn a_bad_url_is_refused_with_its_cause() {
        for (url, cause) in [
            ("redis://", "no host"),
            ("redis://a,b", "one host"),
            ("redis://a/x", "database number"),
            ("redis://a?layout=curator", "curator"),
            ("redis://a?replicas=-1", "replicas"),
            ("redis://a?ignore_data_loss=maybe", "true or false"),
            ("redis://a?ca=ca.pem", "rediss"),
            ("redis://a?sentinel_user=u", "sentinel_user"),
            ("rediss://a?cert=cert.pem", "key"),
            ("rediss://a?ca=/no/such.pem", "/no/such.pem"),
            ("redis+sentinel://a", "MASTER"),
            ("redis+cluster://a/x", "database number"),
        ] {
            let error = parse(url).err().expect(url);
            assert_eq!(error.kind(), ErrorKind::Invalid, "{url}");
            assert!(error.to_string().contains(cause), "{url}: {error}");
        }
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn any_url_is_taken_or_refused_without_showing_its_password(
            form in "(|\\+sentinel|\\+cluster)",
            rest in "([a1:,/?&=%\\[\\]é ]|replicas=|layout=|ignore_data_loss=|ca=|auto|true){0,12}",
        ) {
            if let Err(error) = parse(&format!("redis{form}://app:hunter2@{rest}")) {
                prop_assert_eq!(error.kind(), ErrorKind::Invalid);
                prop_assert!(!error.to_string().contains("hunter2"), "{}", error);
            }
        }

        #[test]
        fn what_a_url_says_is_read_back(
            host in "[a-z]{1,9}", port in 1_u16.., database: u32, count: u16, ignores: bool,
        ) {
            let options = format!("replicas={count}&ignore_data_loss={ignores}");
            let read = parse(&format!("redis://{host}:{port}/{database}?{options}")).unwrap();
            prop_assert_eq!((read.seeds, read.dialer.database), (vec![Address { host, port }], database));
            prop_assert_eq!((read.replicas, read.ignore_data_loss), (Replicas::Exactly(count), ignores));
        }
    }
}
