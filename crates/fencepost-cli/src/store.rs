//! Which store to use, by the flags, then the variables, then the settings file.

use std::convert::Infallible;
use std::env;
use std::time::Duration;

use fencepost::{Client, ErrorKind, Handle};

use crate::exit::{self, Failure};
use crate::options::{LEASE_VARIABLE, NAMESPACE_VARIABLE, STORE_VARIABLE, StoreArgs};
use crate::password::PasswordFile;
use crate::settings::{self, Settings};
use crate::stderr::say;
use crate::{duration, name};

const DEFAULT_URL: &str = "local:";

/// Each part is `None` where nothing sets it.
pub(crate) struct Store {
    pub url: Option<Setting<String>>,
    pub namespace: Option<Setting<String>>,
    pub lease: Option<Setting<Duration>>,
    password: Option<PasswordFile>,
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
            password: options.password_file.as_deref().map(PasswordFile::open).transpose()?,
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

    /// A handle names its namespace. Only the flag overrules it, and then the library refuses.
    pub(crate) fn for_handle(mut self, handle: &Handle) -> Self {
        let flag = self.namespace.filter(|namespace| namespace.source == "--namespace");
        self.namespace = flag.or(Setting::of(handle.namespace().map(String::from), "the handle"));
        self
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

    /// One that has sent nothing yet. `status` shows `command` beside its locks.
    pub(crate) fn client(&self, command: Option<String>) -> Result<Client, Failure> {
        let mut builder = Client::builder(self.url()?);
        if let Some(namespace) = &self.namespace {
            builder = builder.namespace(&namespace.value);
        }
        if let Some(lease) = &self.lease {
            builder = builder.lease(lease.value);
        }
        if let Some(command) = command {
            builder = builder.command(command);
        }
        if let Some(file) = self.password.clone() {
            builder = builder.credentials(move || {
                let password = file.clone().current();
                // An empty user stands for the URL's.
                async { Ok::<_, Infallible>((String::new(), password.await)) }
            });
        }
        builder.connect_lazy().map_err(|error| self.explain(error))
    }

    /// Names the file that may be behind a failure to connect, since nobody has it in mind by then.
    pub(crate) fn explain(&self, error: fencepost::Error) -> Failure {
        if error.kind() == ErrorKind::Refused
            && self.password.as_ref().is_some_and(PasswordFile::has_outer_space)
        {
            return Failure::from(error)
                .adding("; the password in its file has a space at one end");
        }
        let mut sources = vec![Setting::source_of(&self.url)];
        if error.kind() == ErrorKind::Invalid {
            sources.extend([Setting::source_of(&self.namespace), Setting::source_of(&self.lease)]);
        }
        let used = self.files.iter().filter(|file| sources.contains(&Some(file)));
        match used.cloned().collect::<Vec<_>>().join(" and ").as_str() {
            "" => error.into(),
            files => Failure::from(error).context(&format!("with the settings in {files}")),
        }
    }

    /// For work that counts on others seeing its lock on `name`.
    pub(crate) fn warn_unless_shared(&self, name: &str) -> Result<(), Failure> {
        let scheme = self.url()?.split(':').next().unwrap_or_default();
        if scheme.eq_ignore_ascii_case("memory") {
            say!("memory: is private to this process, so it keeps nobody out");
        }
        if self.is_default() && name::is_server_url(name) {
            say!("that URL is taken as a name on local:, which is this host only; see --store");
        }
        Ok(())
    }

    /// To follow the news that nothing was found: sudo(8) and ssh(1) drop FENCEPOST_STORE.
    pub(crate) fn reminder(&self) -> &'static str {
        if self.is_default() { " (on local:, for this user and host; see --store)" } else { "" }
    }

    /// A handle does not name its store, and on the wrong one its lock looks lost.
    pub(crate) fn remind_on_loss(&self, failure: Failure) -> Failure {
        if failure.has_code(exit::LOST) { failure.adding(self.reminder()) } else { failure }
    }

    fn is_default(&self) -> bool {
        self.url().is_ok_and(|url| url == DEFAULT_URL)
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
