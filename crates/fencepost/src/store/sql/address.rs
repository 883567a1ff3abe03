//! What the URLs of PostgreSQL and MySQL have in common.

use crate::base::error::{Error, Result};
use crate::store::StoreUrl;
use crate::store::url::Host;

/// An option's spellings. The first is the usual one.
pub(super) type Spellings = &'static [&'static str];

/// Options of sqlx, Prisma and JDBC that change nothing here. With them, one URL serves all.
const IGNORED: &[&str] = &[
    "statement-cache-capacity",
    "statement_cache_size",
    "connection_limit",
    "pool_timeout",
    "socket_timeout",
    "connect_timeout",
    "connectTimeout",
    "socketTimeout",
    "tcpKeepAlive",
];

pub(super) struct Address {
    pub hosts: Vec<Host>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: Option<String>,
    /// By their usual spellings.
    options: Vec<(&'static str, String)>,
}

impl Address {
    pub(super) fn parse(mut url: StoreUrl, known: &[Spellings], ignored: &[&str]) -> Result<Self> {
        if url.hosts.is_empty() && !url.path.is_empty() && !url.path.starts_with('/') {
            return Err(Error::invalid(format!("write {}://HOST/DATABASE, with //", url.scheme)));
        }
        let (mut options, mut names) = (Vec::new(), vec!["user", "password"]);
        let user = url.take_option("user")?.or(url.user.take());
        let password = url.take_option("password")?.or(url.password.take());
        for spellings in known {
            let Some(&usual) = spellings.first() else { continue };
            names.push(usual);
            options.extend(take(&mut url, spellings)?.map(|value| (usual, value)));
        }
        IGNORED.iter().chain(ignored).try_for_each(|key| url.take_option(key).map(drop))?;
        url.refuse_other_options(&names)?;

        let database = Some(url.path.trim_matches('/').to_owned()).filter(|name| !name.is_empty());
        for (key, value) in [("user", &user), ("password", &password), ("database", &database)] {
            value.iter().try_for_each(|value| refuse_nul(key, value))?;
        }
        url.hosts.iter().try_for_each(|host| refuse_nul("host", &host.name))?;
        options.iter().try_for_each(|(key, value)| refuse_nul(key, value))?;
        Ok(Self { hosts: url.hosts, user, password, database, options })
    }

    pub(super) fn get(&self, option: &str) -> Option<&str> {
        self.options.iter().find(|(key, _)| *key == option).map(|(_, value)| value.as_str())
    }

    /// An option that is `true` or `false`.
    pub(super) fn flag(&self, option: &str) -> Result<Option<bool>> {
        let flag = self.get(option).map(|value| value.to_ascii_lowercase().parse());
        flag.transpose()
            .map_err(|_| Error::invalid(format!("option {option} must be true or false")))
    }
}

fn take(url: &mut StoreUrl, spellings: Spellings) -> Result<Option<String>> {
    let mut found = None;
    for spelling in spellings {
        if let Some(value) = url.take_option(spelling)?
            && found.replace(value).is_some()
        {
            return Err(Error::invalid(format!("the store URL gives option {spelling:?} twice")));
        }
    }
    Ok(found)
}

/// Both protocols end a value at a NUL, and would take what follows for another parameter.
pub(super) fn refuse_nul(key: &str, value: &str) -> Result<()> {
    if value.contains('\0') {
        return Err(Error::invalid(format!("the store's {key} contains a NUL")));
    }
    Ok(())
}

/// Checks a dialer on many URLs. `read` gives the user and the database that sqlx is to send.
#[cfg(test)]
pub(super) fn check_urls(
    scheme: &str,
    options: &[Spellings],
    read: impl Fn(StoreUrl) -> Result<[String; 2]>,
) {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::proptest;

    let keys = options.concat().join("|");
    let value =
        "(true|system|require|verify-ca|verify_ca|/|,|::1|[0-9]{1,6}|%[0-9a-f]{2}|[^&#@]){0,3}";
    let host = r"(db|a,b|\[::1\]|%2Frun|[^/?#@]{0,4})(:[0-9]{0,6})?";
    let url = format!(r"{scheme}://(u:secret@)?{host}(/{value})?\?(({keys})={value}&){{0,3}}");
    let urls = proptest::string::string_regex(&url).unwrap();
    proptest!(testkit::seeded(), |(url in urls)| {
        if let Err(error) = StoreUrl::parse(&url).and_then(&read) {
            assert_eq!(error.kind(), crate::ErrorKind::Invalid);
            assert!(!error.to_string().contains("secret"), "{error}");
        }
    });
    proptest!(testkit::seeded(), |(user in "[^\0]{1,9}", database in "[^\0/]{1,9}")| {
        let [u, d] = [&user, &database].map(|it| utf8_percent_encode(it, NON_ALPHANUMERIC));
        let url = StoreUrl::parse(&format!("{scheme}://{u}:secret@db/{d}")).unwrap();
        assert_eq!(read(url).unwrap(), [user, database]);
    });
}
