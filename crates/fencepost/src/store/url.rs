//! Store URLs. Several of them list hosts with commas, which `url::Url` alone cannot parse.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::base::error::{Error, Result};

const QUOTES: [char; 6] = ['"', '\'', '“', '”', '‘', '’'];

/// A URL taken apart and percent-decoded. It prints without credentials or options.
pub(crate) struct StoreUrl {
    /// In lower case.
    pub scheme: String,
    pub user: Option<String>,
    pub password: Option<String>,
    pub hosts: Vec<Host>,
    /// With its leading `/`, if it has one.
    pub path: String,
    options: Vec<UrlOption>,
}

struct UrlOption {
    key: String,
    value: String,
    /// Then it may be the rest of a password with an `&` in it, which no error may show.
    follows_password: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    /// An IPv6 address comes without its brackets.
    pub name: String,
    pub port: Option<u16>,
}

impl StoreUrl {
    /// No error quotes text that could be part of a password.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let is_scheme = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphabetic())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
        };
        let text = text.trim();
        if text.starts_with(QUOTES) {
            return Err(Error::invalid(
                "the store URL is in quotes, which whatever passed it on has kept: remove them",
            ));
        }
        if text.contains(char::is_control) {
            return Err(Error::invalid(
                "the store URL has a line break, a tab or another control character in it",
            ));
        }
        if text.contains(" #") {
            return Err(Error::invalid(
                "the store URL ends in a comment: move that to a line of its own, or write a \
                 '#' that is meant as %23",
            ));
        }
        if text.starts_with('$') {
            return Err(Error::invalid("the store URL is a variable that was not expanded"));
        }
        let is_jdbc = text.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("jdbc:"));
        let text = if is_jdbc { &text[5..] } else { text };
        let scheme = text.split_once(':').filter(|(scheme, _)| is_scheme(scheme));
        let (scheme, rest) = scheme.ok_or_else(|| no_scheme(text))?;
        let (authority, rest) = match rest.strip_prefix("//") {
            Some(rest) => rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len())),
            None => ("", rest),
        };
        // Only a directory's name may hold these as they are.
        let is_directory = scheme.eq_ignore_ascii_case("local");
        if !is_directory && rest.contains(['@', '#']) {
            return Err(Error::invalid(
                "the store URL has a stray '@' or '#'. It should look like \
                 SCHEME://USER:PASSWORD@HOST, with / ? # @ in a password or an option \
                 percent-encoded as %2F %3F %23 %40",
            ));
        }
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        refuse_leftovers(path, "path", is_directory)?;
        let present = |text: String| (!text.is_empty()).then_some(text);
        let url = Self {
            scheme: usual_scheme(&scheme.to_ascii_lowercase()),
            user: present(decode(user, "user name")?),
            password: present(decode(password, "password")?),
            hosts: pieces(hosts, ',').map(Host::parse).collect::<Result<_>>()?,
            path: decode(path, "path")?,
            options: parse_options(query)?,
        };
        if url.scheme == "unix" { url.redis_socket() } else { Ok(url) }
    }

    /// Redis's clients write `unix:///PATH?db=N`. Here a socket is a host that starts with `/`.
    fn redis_socket(mut self) -> Result<Self> {
        if !self.hosts.is_empty() || !self.path.starts_with('/') {
            return Err(Error::invalid("write a socket's whole path: redis+unix:///PATH"));
        }
        let database = self.take_option("db")?.map(|number| format!("/{number}"));
        let name = std::mem::replace(&mut self.path, database.unwrap_or_default());
        Ok(Self { scheme: "redis".into(), hosts: vec![Host { name, port: None }], ..self })
    }

    /// Whether the URL gives an option that has not been taken.
    #[cfg(any(feature = "redis", feature = "zookeeper"))]
    pub(crate) fn has_option(&self, key: &str) -> bool {
        self.options.iter().any(|option| option.key.eq_ignore_ascii_case(key))
    }

    /// Removes an option and returns its value. Keys are compared without regard to case.
    pub(crate) fn take_option(&mut self, key: &str) -> Result<Option<String>> {
        let mut given = self.options.extract_if(.., |given| given.key.eq_ignore_ascii_case(key));
        match (given.next(), given.next()) {
            (first, None) => Ok(first.map(|option| option.value)),
            _ => Err(Error::invalid(format!("the store URL gives option {key:?} twice"))),
        }
    }

    /// Refuses whatever option is left after the store has taken the `known` ones.
    pub(crate) fn refuse_other_options(&self, known: &[&str]) -> Result<()> {
        let Some(option) = self.options.first() else { return Ok(()) };
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        let (key, remedy) = match option.follows_password {
            true => ("after the password".to_owned(), "write an & in a password as %26"),
            false => (format!("{:?}", option.key), "remove it"),
        };
        Err(Error::invalid(format!(
            "unknown option {key} in the store URL: {remedy}. The options of {}: are {known}",
            self.scheme
        )))
    }
}

/// Consoles and frameworks have their own names for a scheme, or add their driver's to it.
fn usual_scheme(scheme: &str) -> String {
    let (server, variant) = scheme.split_once('+').unwrap_or((scheme, ""));
    match server {
        "redis" | "valkey" if variant == "unix" => "unix".to_owned(),
        "valkey" | "valkeys" => scheme.replacen("valkey", "redis", 1),
        "mysql2" => "mysql".to_owned(),
        // `+srv` is no driver: it has the host looked up in another way.
        "postgres" | "postgresql" | "mysql" | "mariadb" if variant != "srv" => server.to_owned(),
        _ => scheme.to_owned(),
    }
}

fn no_scheme(text: &str) -> Error {
    Error::invalid(if text.contains("://") {
        "the store URL has no scheme at its start: remove any command or NAME= in front of it"
    } else if text.contains('=') {
        "the store URL has no scheme: write settings such as host=HOST as \
         SCHEME://USER:PASSWORD@HOST/DATABASE"
    } else {
        "the store URL has no scheme: write redis://HOST or local:, say"
    })
}

impl Host {
    fn parse(text: &str) -> Result<Self> {
        refuse_leftovers(text, "host", false)?;
        let url = url::Url::parse(&format!("any://{text}")).map_err(|error| {
            Error::invalid(format!(
                "a host in the store URL is not HOST, HOST:PORT or [IPV6]:PORT: {error}"
            ))
        })?;
        let name = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        Ok(Self { name: decode(name, "host")?, port: url.port() })
    }
}

fn pieces(list: &str, separator: char) -> impl Iterator<Item = &str> {
    list.split(separator).map(str::trim).filter(|piece| !piece.is_empty())
}

fn parse_options(query: &str) -> Result<Vec<UrlOption>> {
    let (mut options, mut follows_password) = (Vec::new(), false);
    for pair in pieces(query, '&') {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let is_password = key.to_ascii_lowercase().ends_with("password");
        // PlanetScale prints this for Node.js.
        let value = if value == r#"{"rejectUnauthorized":true}"# { "true" } else { value };
        // A wrong password is refused by the server, and chooses no other store.
        if !is_password {
            refuse_leftovers(value, "options", true)?;
        }
        let (key, value) = (decode(key, "options")?, decode(value, "options")?);
        options.push(UrlOption { key, value, follows_password });
        follows_password |= is_password;
    }
    Ok(options)
}

/// Refuses what a shell would have removed or replaced, and a crontab, an env file or YAML passes
/// on. Taken as it stands, it would name another store than the same line does in a shell.
fn refuse_leftovers(text: &str, part: &str, may_have_spaces: bool) -> Result<()> {
    // Other errors, and servers, quote these parts.
    if text.to_ascii_lowercase().contains("password=") {
        return Err(Error::invalid(format!(
            "the store URL has a password in its {part}: write SCHEME://USER:PASSWORD@HOST"
        )));
    }
    let has_variable = text.contains(['`', '{', '}'])
        || text.split('$').skip(1).any(|rest| rest.starts_with(|c: char| c.is_alphanumeric() || "_(".contains(c)))
        // systemd's %h, or %NAME% on Windows.
        || text.split('%').skip(1).any(|rest| {
            rest.starts_with(char::is_alphabetic) && rest.get(..2).is_none_or(|digits| hex::decode(digits).is_err())
        });
    let at_an_edge = |is_stray: fn(char) -> bool| {
        text.split('/').any(|piece| piece.starts_with(is_stray) || piece.ends_with(is_stray))
    };
    let has_space = at_an_edge(char::is_whitespace)
        || text.contains(|c: char| c.is_whitespace() && (c != ' ' || !may_have_spaces))
        || (part == "path" && [" --", " ;", "\\ "].iter().any(|stray| text.contains(stray)));
    let (found, escapes) = if has_variable {
        ("a variable that was not expanded", "$ { } ` % as %24 %7B %7D %60 %25")
    } else if text.contains('"') || at_an_edge(|c| QUOTES.contains(&c)) {
        ("a quote", "\" and ' as %22 and %27")
    } else if has_space {
        ("a stray space", "it as %20")
    } else if text.ends_with([';', ',']) {
        ("a stray ';' or ','", "them as %3B and %2C")
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "the store URL has {found} in its {part}. If that is meant, write {escapes}"
    )))
}

fn decode(text: &str, part: &str) -> Result<String> {
    percent_decode_str(text).decode_utf8().map(Into::into).map_err(|_| {
        Error::invalid(format!("a % escape in the store URL's {part} is not UTF-8; write % as %25"))
    })
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.contains(':') {
            write!(f, "[{}]", self.name)?;
        } else {
            write!(f, "{}", self.name.escape_debug())?;
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.scheme)?;
        for (index, host) in self.hosts.iter().enumerate() {
            write!(f, "{}{host}", if index == 0 { "//" } else { "," })?;
        }
        write!(f, "{}", self.path.escape_debug())
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn no_text_panics_or_prints_a_control_character(
            text in r#"(local:|zk://|redis://u:)?([]\[/:@,?&=%$#'" a1é]|%0A|%ff|(?s:.)){0,12}"#,
        ) {
            let printed = StoreUrl::parse(&text).map_or_else(|e| e.to_string(), |url| url.to_string());
            prop_assert!(!printed.contains(char::is_control), "{printed:?}");
        }

        #[test]
        fn any_text_passes_once_it_is_escaped(parts: [String; 4], port: u16) {
            let [user, password, path, value] = parts.each_ref().map(|part| utf8_percent_encode(part, NON_ALPHANUMERIC));
            let text = format!("zk://{user}:{password}@a:{port},[::1]/{path}?key={value}\r\n");
            let mut url = StoreUrl::parse(&text).unwrap();
            let value = url.take_option("key").unwrap();
            let found = [url.user, url.password, Some(url.path[1..].to_owned()), value];
            prop_assert_eq!(found.map(Option::unwrap_or_default), parts);
            prop_assert_eq!(url.hosts.iter().map(|host| host.port).collect::<Vec<_>>(), [Some(port), None]);
        }

        #[test]
        fn a_password_is_never_printed(before in "[ -~]{0,4}", after in "[ -~]{0,4}") {
            let parsed = StoreUrl::parse(&format!("redis://u:{before}hunter{after}@host/0"));
            let printed = parsed.map_or_else(|error| error.to_string(), |url| url.to_string());
            prop_assert!(!printed.contains("hunter"), "{printed}");
        }
    }

    #[test]
    fn what_a_shell_would_have_changed_is_refused_on_every_scheme() {
        for start in
            ["local:", "zk://host", "postgres://host", "mysql://host", "redis+sentinel://host"]
        {
            for (end, cause) in [
                (" /shop", "space"),
                ("/shop /locks", "space"),
                ("/shop ?", "space"),
                ("/shop --lease 5s", "space"),
                ("/shop ; locks", "space"),
                ("/my\\ shop", "space"),
                ("/my\u{a0}shop", "space"),
                ("\"/shop\"", "quote"),
                ("/'shop'", "quote"),
                ("/shop”", "quote"),
                ("/shop;", "';'"),
                ("/shop # locks", "comment"),
                ("/shop\r/locks", "line break"),
                ("/shop\nLEASE=5", "line break"),
                ("$HOME/shop", "variable"),
                ("/${APP}", "variable"),
                ("/$(whoami)", "variable"),
                ("/`whoami`", "variable"),
                ("/{{app}}", "variable"),
                ("/%h/shop", "variable"),
                ("/%APP%", "variable"),
                ("/shop?schema=$APP", "variable"),
                ("/shop?schema='app'", "quote"),
            ] {
                let text = format!("{start}{end}");
                // Space around a host is dropped, as in a list.
                if text.contains("host /") {
                    assert_eq!(
                        StoreUrl::parse(&text).unwrap().to_string(),
                        format!("{start}/shop")
                    );
                    continue;
                }
                let error = StoreUrl::parse(&text).err().expect(&text).to_string();
                assert!(error.contains(cause), "{text:?}: {error}");
            }
        }
        for (text, cause) in [("\"local:/shop\"", "quotes"), ("$STORE", "variable")] {
            assert!(StoreUrl::parse(text).err().unwrap().to_string().contains(cause));
        }
    }

    #[test]
    fn odd_names_and_passwords_that_no_shell_explains_pass() {
        for text in [
            "local:/home/o'brien/Drive - Shop/c#/100%/share$",
            "redis://u:$ecret'{@host",
            "postgres://host/shop?password=$ecret'&options=-c lock_timeout=5s --work_mem=1MB",
        ] {
            assert!(StoreUrl::parse(text).is_ok(), "{text}");
        }
    }

    #[test]
    fn a_pasted_url_is_taken_apart() {
        let mut url =
            StoreUrl::parse(" \tREDIS+Sentinel://app:p%40ss+@w@[::1]:26379, b/main?DB=2&\n")
                .unwrap();
        assert_eq!(url.to_string(), "redis+sentinel://[::1]:26379,b/main");
        assert_eq!(url.user.as_deref(), Some("app"));
        assert_eq!(url.password.as_deref(), Some("p@ss+@w"));
        assert_eq!(url.hosts[0], Host { name: "::1".into(), port: Some(26379) });
        assert!(url.refuse_other_options(&[]).unwrap_err().to_string().contains("\"DB\""));
        assert_eq!(url.take_option("db").unwrap().as_deref(), Some("2"));
        url.refuse_other_options(&["db"]).unwrap();
    }

    #[test]
    fn other_names_of_a_scheme_are_taken() {
        for (text, usual) in [
            ("JDBC:postgresql://db/shop", "postgresql://db/shop"),
            ("postgresql+psycopg://db/shop", "postgresql://db/shop"),
            ("mysql+pymysql://db/shop", "mysql://db/shop"),
            ("mysql2://db/shop", "mysql://db/shop"),
            ("mysql+srv://db/shop", "mysql+srv://db/shop"),
            ("valkeys+cluster://a,b", "rediss+cluster://a,b"),
            ("unix://:secret@/run/redis.sock?db=2", "redis:///run/redis.sock/2"),
            ("redis+unix:/run/redis.sock", "redis:///run/redis.sock"),
        ] {
            assert_eq!(StoreUrl::parse(text).unwrap().to_string(), usual);
        }
        for (text, remedy) in [
            ("psql 'postgres://db/shop'", "in front of it"),
            ("DATABASE_URL=postgres://db/shop", "in front of it"),
            ("host=db dbname=shop", "SCHEME://"),
            ("unix://redis.sock", "whole path"),
            ("postgres://app:p#ss@db/shop", "%23"),
        ] {
            assert!(StoreUrl::parse(text).err().unwrap().to_string().contains(remedy), "{text}");
        }
    }

    #[test]
    fn a_directory_is_a_path_in_each_form() {
        for text in ["local:/a b/me@x", "local:///a%20b/me@x"] {
            assert_eq!(StoreUrl::parse(text).unwrap().path, "/a b/me@x");
        }
    }

    #[test]
    fn no_error_shows_a_piece_of_a_password() {
        for text in [
            "redis://u:hunter/hunter@host",
            "redis://u:1?hunter=hunter@host",
            "redis://u:1#hunter@host",
            "redis://u:hunter",
            "redis://u:hunter%ff@host",
            "redis:u:hunter@host",
            ":hunter@host",
            "jdbc:mysql://host/shop;password=hunter",
            "mysql://host;Password=hunter",
            "mysql://host/shop?ssl-mode=required;password=hunter",
            "host=db password=hunter",
        ] {
            let error = StoreUrl::parse(text).err().expect(text);
            assert!(!error.to_string().contains("hunter"), "{error}");
        }
        let mut url = StoreUrl::parse("postgres://host/shop?password=a&hunter").unwrap();
        url.take_option("password").unwrap();
        let error = url.refuse_other_options(&[]).unwrap_err().to_string();
        assert!(error.contains("%26") && !error.contains("hunter"), "{error}");
    }
}
