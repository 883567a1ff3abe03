//! What the URLs of PostgreSQL and MySQL have in common.

use crate::base::error::{Error, Result};
use crate::store::StoreUrl;

/// An option's spellings. The first is the usual one.
pub(super) type Spellings = &'static [&'static str];

/// sqlx's, and of no use to plain statements. It is accepted so that one URL can serve both.
pub(super) const STATEMENT_CACHE: Spellings = &["statement-cache-capacity"];

pub(super) struct Address {
    pub host: Option<String>,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: Option<String>,
    /// By their usual spellings.
    pub options: Vec<(&'static str, String)>,
}

impl Address {
    /// `files` are the options whose values are files to read.
    pub(super) fn of(mut url: StoreUrl, plain: &[Spellings], files: &[Spellings]) -> Result<Self> {
        if url.hosts.len() > 1 {
            return Err(Error::invalid(format!(
                "{}: takes one host; use a name or a proxy that follows the primary",
                url.scheme
            )));
        }
        if url.hosts.is_empty() && !url.path.is_empty() && !url.path.starts_with('/') {
            return Err(Error::invalid(format!("write {}://HOST/DATABASE, with //", url.scheme)));
        }
        let (mut options, mut known) = (Vec::new(), Vec::new());
        for spellings in plain.iter().chain(files) {
            let Some(&usual) = spellings.first() else { continue };
            known.push(usual);
            if let Some(value) = take(&mut url, spellings)? {
                // That is libpq's word for the system's authorities.
                if files.contains(spellings) && (usual, &*value) != ("sslrootcert", "system") {
                    check_readable(usual, &value)?;
                }
                options.push((usual, value));
            }
        }
        url.refuse_other_options(&known)?;
        let (host, port) =
            url.hosts.pop().map_or((None, None), |host| (Some(host.name), host.port));
        let database = Some(url.path.trim_matches('/').to_owned()).filter(|name| !name.is_empty());
        let (user, password) = (url.user, url.password);
        let parts =
            [("host", &host), ("user", &user), ("password", &password), ("database", &database)];
        for (key, value) in parts {
            value.iter().try_for_each(|value| refuse_nul(key, value))?;
        }
        options.iter().try_for_each(|(key, value)| refuse_nul(key, value))?;
        Ok(Self { host, port, user, password, database, options })
    }

    pub(super) fn get(&self, option: &str) -> Option<&str> {
        self.options.iter().find(|(key, _)| *key == option).map(|(_, value)| value.as_str())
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

/// Left to the driver, a missing file would look like a server that is down.
fn check_readable(option: &str, path: &str) -> Result<()> {
    std::fs::File::open(path).map(drop).map_err(|error| {
        Error::invalid(format!("the file {path:?} of option {option} cannot be read: {error}"))
    })
}

/// Both protocols end a value at a NUL, and would take what follows for another parameter.
fn refuse_nul(key: &str, value: &str) -> Result<()> {
    if value.contains('\0') {
        return Err(Error::invalid(format!("the store URL's {key} contains a NUL")));
    }
    Ok(())
}

/// URLs of `scheme` with any of these options, whose values are sensible or not.
#[cfg(test)]
pub(super) fn urls(
    scheme: &str,
    options: &[&[Spellings]],
) -> impl proptest::strategy::Strategy<Value = String> + use<> {
    let keys = options.concat().concat().join("|");
    let value =
        "(true|system|require|verify-ca|verify_ca|/|::1|[0-9]{1,6}|%[0-9a-f]{2}|[^&#@]){0,3}";
    let host = r"(db|\[::1\]|%2Frun|[^/?#@]{0,4})(:[0-9]{0,6})?";
    let url = format!(r"{scheme}://(u:secret@)?{host}(/{value})?\?(({keys})={value}&){{0,3}}");
    proptest::string::string_regex(&url).unwrap()
}
