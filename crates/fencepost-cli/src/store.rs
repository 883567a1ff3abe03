//! Which store to use, by the flags, then the variables, then the settings file, and connecting.

use std::env;
use std::time::Duration;

use fencepost::{Client, ErrorKind};

use crate::exit::{self, Failure};
use crate::options::{LEASE_VARIABLE, NAMESPACE_VARIABLE, STORE_VARIABLE, StoreArgs, WaitArgs};
use crate::settings::{self, Settings};
use crate::stderr::say;
use crate::{duration, name};

const DEFAULT_URL: &str = "local:";
/// How the URLs of the stores on servers start.
const SERVER_SCHEMES: [&str; 5] = ["redis", "zk", "postgres", "mysql", "mariadb"];
/// How long we stay to tidy up once the outcome is known. The lease covers whatever is left.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// However short `-w` is, a sound store must have time to connect.
const LEAST_TO_CONNECT: Duration = Duration::from_secs(1);

/// Each part is `None` where nothing sets it.
pub(crate) struct Store {
    pub url: Option<Setting<String>>,
    pub namespace: Option<Setting<String>>,
    pub lease: Option<Setting<Duration>>,
    /// The settings files that were read.
    files: Vec<String>,
}

pub(crate) struct Setting<T> {
    pub value: T,
    /// A flag, a variable or a file's path.
    pub source: String,
}

impl Store {
    pub(crate) fn choose(options: StoreArgs) -> Result<Self, Failure> {
        let text = |text: &str| Some(text.to_owned());
        let mut store = Self {
            url: given(options.url, "--store", STORE_VARIABLE, text),
            namespace: given(options.namespace, "--namespace", NAMESPACE_VARIABLE, text),
            lease: given(options.lease, "--lease", LEASE_VARIABLE, |text| {
                duration::parse(text).ok()
            }),
            files: Vec::new(),
        };
        for (path, Settings { store: url, namespace, lease }) in
            settings::load(store.url.is_some())?
        {
            let path = path.display().to_string();
            store.url = store.url.or(Setting::of(url, &path));
            store.namespace = store.namespace.or(Setting::of(namespace, &path));
            store.lease = store.lease.or(Setting::of(lease, &path));
            store.files.push(path);
        }
        Ok(store)
    }

    pub(crate) fn url(&self) -> Result<&str, Failure> {
        let Some(Setting { value, source }) = &self.url else { return Ok(DEFAULT_URL) };
        let url = value.trim();
        // Falling back to local: would let every host run at once.
        if url.is_empty() {
            return Err(Failure::usage(format!("the store URL from {source} is empty")));
        }
        match url.chars().find(|one| name::is_invisible(*one)) {
            Some(stray) => Err(Failure::usage(format!(
                "the store URL from {source} contains the invisible character {stray:?}: remove it"
            ))),
            None => Ok(url),
        }
    }

    pub(crate) async fn connect(&self) -> Result<Client, Failure> {
        let mut builder = Client::builder(self.url()?);
        if let Some(namespace) = &self.namespace {
            builder = builder.namespace(&namespace.value);
        }
        if let Some(lease) = &self.lease {
            builder = builder.lease(lease.value);
        }
        builder.connect().await.map_err(|error| {
            // Nobody has the file in mind when a call fails.
            let mut sources = vec![Setting::source_of(&self.url)];
            if error.kind() == ErrorKind::Invalid {
                sources
                    .extend([Setting::source_of(&self.namespace), Setting::source_of(&self.lease)]);
            }
            let used = self.files.iter().filter(|file| sources.contains(&Some(file)));
            let files = used.cloned().collect::<Vec<_>>().join(" and ");
            if !files.is_empty() {
                return Failure::from(error).context(&format!("with the settings in {files}"));
            }
            error.into()
        })
    }

    /// Like [`connect`](Self::connect), for work that counts on others seeing its lock on `name`.
    pub(crate) async fn connect_shared(
        &self,
        name: &str,
        wait: &WaitArgs,
    ) -> Result<Client, Failure> {
        let scheme = self.url()?.split(':').next().unwrap_or_default();
        if scheme.eq_ignore_ascii_case("memory") {
            say!("memory: is private to this process, so it keeps nobody out");
        }
        if self.is_default() && is_server_url(name) {
            say!("that URL is taken as a name on local:, which is this host only; see --store");
        }
        let Some(timeout) = wait.timeout.filter(|timeout| !timeout.is_zero()) else {
            return self.connect().await;
        };
        let limit = timeout.max(LEAST_TO_CONNECT);
        tokio::time::timeout(limit, self.connect()).await.unwrap_or_else(|_| {
            let message = format!("the store is unreachable: no answer within {limit:?}");
            Err(Failure::new(exit::UNREACHABLE, message))
        })
    }

    /// To follow the news that nothing was found: sudo(8) and ssh(1) drop FENCEPOST_STORE.
    pub(crate) fn reminder(&self) -> &'static str {
        if self.is_default() { " (on local:, for this user and host; see --store)" } else { "" }
    }

    fn is_default(&self) -> bool {
        self.url().is_ok_and(|url| url == DEFAULT_URL)
    }

    /// Connects, does the work, and closes whatever the outcome.
    pub(crate) async fn with<T>(
        &self,
        work: impl AsyncFnOnce(&Client) -> fencepost::Result<T>,
    ) -> Result<T, Failure> {
        let client = self.connect().await?;
        let outcome = work(&client).await;
        disconnect(&client).await;
        Ok(outcome?)
    }
}

impl<T> Setting<T> {
    fn of(value: Option<T>, source: &str) -> Option<Self> {
        value.map(|value| Self { value, source: source.to_owned() })
    }

    fn source_of(setting: &Option<Self>) -> Option<&String> {
        setting.as_ref().map(|setting| &setting.source)
    }
}

/// clap has already let the flag override the variable. This finds out which of them it took.
fn given<T: PartialEq>(
    value: Option<T>,
    flag: &str,
    variable: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Option<Setting<T>> {
    let is_variable = env::var(variable).is_ok_and(|text| parse(&text) == value);
    Setting::of(value, if is_variable { variable } else { flag })
}

fn is_server_url(word: &str) -> bool {
    let scheme = word.trim().split_once("://").unwrap_or_default().0.to_ascii_lowercase();
    SERVER_SCHEMES.iter().any(|known| scheme.starts_with(known))
}

/// Leaves every queue and disconnects, without waiting through an outage.
pub(crate) async fn disconnect(client: &Client) {
    if !matches!(tokio::time::timeout(CLOSE_TIMEOUT, client.close()).await, Ok(Ok(()))) {
        tracing::debug!("the store did not confirm that we left");
    }
}
