//! The settings file, which cron and sudo find though they drop the user's variables.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use toml::{Table, Value};
use uzers::os::unix::UserExt;

use crate::duration;
use crate::escape::{may_hold_password, quoted};
use crate::exit::Failure;
use crate::shortage::is_shortage;

/// Names the one file to read instead of the other two.
const VARIABLE: &str = "FENCEPOST_SETTINGS";
const IN_HOME: &str = ".config/fencepost.toml";
const SYSTEM_WIDE: &str = "/etc/fencepost.toml";

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Settings {
    pub store: Option<String>,
    pub namespace: Option<String>,
    pub lease: Option<Duration>,
}

/// The files that apply, the one that counts most first.
///
/// Unless `has_store`, they alone stand between the caller and `local:`.
pub(crate) fn load(has_store: bool) -> Result<Vec<(PathBuf, Settings)>, Failure> {
    match env::var_os(VARIABLE).map(PathBuf::from) {
        Some(path) => Ok(vec![read(path).map_err(|failure| failure.context(VARIABLE))?]),
        None => {
            let own = home().map(|home| home.join(IN_HOME));
            search(own.into_iter().chain([SYSTEM_WIDE.into()]), has_store)
        }
    }
}

/// From the user database if the user is in it, since sudo and service managers change `HOME`.
fn home() -> Option<PathBuf> {
    let listed = uzers::get_user_by_uid(uzers::get_effective_uid());
    let home = listed.map(|user| user.home_dir().to_owned()).or_else(env::home_dir);
    home.filter(|home| home.is_absolute())
}

/// Reads on until a file names a store, so that one which sets only the lease hides no store.
fn search(
    paths: impl IntoIterator<Item = PathBuf>,
    has_store: bool,
) -> Result<Vec<(PathBuf, Settings)>, Failure> {
    let (mut found, mut out_of_sight) = (Vec::new(), None);
    for path in paths {
        match fs::symlink_metadata(&path).map_err(|error| (error.kind(), error)) {
            Err((ErrorKind::NotFound | ErrorKind::NotADirectory, _)) => continue,
            // Services are often shut out of a home directory that has no such file.
            Err((ErrorKind::PermissionDenied, error)) => {
                let advice = "so give the store with --store or FENCEPOST_STORE";
                let message = format!("cannot look for settings in {path:?}, {advice}: {error}");
                out_of_sight = Some(Failure::usage(message));
                continue;
            }
            _ => found.push(read(path)?),
        }
        if found.iter().any(|(_, settings)| settings.store.is_some()) {
            return Ok(found);
        }
    }
    out_of_sight.filter(|_| !has_store).map_or(Ok(found), Err)
}

fn read(path: PathBuf) -> Result<(PathBuf, Settings), Failure> {
    let text = match fs::read_to_string(&path) {
        Err(error) if is_shortage(&error) => {
            return Err(Failure::system("read the settings")(error));
        }
        text => text.map_err(|error| error.to_string()),
    };
    let settings = text.and_then(|text| {
        // A failed copy leaves this, and it would mean local:. /dev/null is no such file.
        if text.trim().is_empty() && path.is_file() {
            return Err("the file is empty; name a store in it, or remove it".to_owned());
        }
        parse(&text)
    });
    match settings {
        Ok(settings) => Ok((path, settings)),
        Err(cause) => {
            let path = quoted(&path.to_string_lossy());
            Err(Failure::usage(format!("cannot use the settings in {path}: {cause}")))
        }
    }
}

/// No error repeats a line or a value, which may hold a password.
fn parse(text: &str) -> Result<Settings, String> {
    let table = text.parse::<Table>().map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|byte| *byte == b'\n').count();
        format!(
            "line {line}: {}; the file is TOML, as in store = \"redis://cache\"",
            error.message()
        )
    })?;
    let mut settings = Settings::default();
    for (key, value) in table {
        let outcome = match key.as_str() {
            "store" => store(value).map(|url| settings.store = Some(url)),
            "namespace" => namespace(value).map(|text| settings.namespace = Some(text)),
            "lease" => lease(value).map(|lease| settings.lease = Some(lease)),
            _ => {
                let key = quoted(&key);
                return Err(format!("unknown key {key}; the keys are store, namespace and lease"));
            }
        };
        outcome.map_err(|cause| format!("{key}: {cause}"))?;
    }
    Ok(settings)
}

fn store(value: Value) -> Result<String, String> {
    let url = string(value)?;
    let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
    let is_relative = !rest.is_empty() && !rest.trim_start().starts_with(['/', '~', '?']);
    if scheme.eq_ignore_ascii_case("local") && is_relative {
        let why = "a relative directory would be another store in each working directory";
        return Err(format!("{why}; write local:/DIRECTORY"));
    }
    Ok(url)
}

fn namespace(value: Value) -> Result<String, String> {
    Some(string(value)?).filter(|text| !may_hold_password(text)).ok_or("that is a URL".into())
}

fn lease(value: Value) -> Result<Duration, String> {
    duration::parse(&match value {
        Value::Integer(seconds) => seconds.to_string(),
        Value::Float(seconds) => seconds.to_string(),
        other => string(other)?,
    })
}

fn string(value: Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text),
        other => Err(format!("write text in quotes, not a TOML {}", other.type_str())),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use testkit::seeded;

    fn search_in(files: [Option<&str>; 2]) -> Vec<Settings> {
        let dir = tempfile::tempdir().unwrap();
        let paths = ["own", "system"].map(|name| dir.path().join(name));
        for (path, text) in paths.iter().zip(files) {
            text.inspect(|text| fs::write(path, text).unwrap());
        }
        search(paths, false).unwrap().into_iter().map(|(_, settings)| settings).collect()
    }

    #[test]
    fn the_search_ends_at_the_first_file_that_names_a_store() {
        let [own, system, lease] = ["store = 'zk://a'", "store = 'zk://b'", "lease = 5"];
        let parsed = |text| parse(text).unwrap();
        assert_eq!(search_in([None, None]), []);
        assert_eq!(search_in([None, Some(system)]), [parsed(system)]);
        assert_eq!(search_in([Some(own), Some("never read")]), [parsed(own)]);
        assert_eq!(search_in([Some(lease), Some(system)]), [parsed(lease), parsed(system)]);
    }

    #[test]
    fn a_link_to_nothing_is_not_a_missing_file() {
        let dir = tempfile::tempdir().unwrap();
        let link = dir.path().join("link");
        std::os::unix::fs::symlink("unmounted", &link).unwrap();
        assert!(search([link], true).is_err());
        assert!(search([PathBuf::from("/dev/null").join(IN_HOME)], false).unwrap().is_empty());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_is_written_is_read(
            store in "redis://[ -&(-~é]{0,20}",
            namespace in "[a-z0-9._-]{1,9}",
            millis in 0..u64::from(u32::MAX),
            start in "\u{feff}?",
            end in "( # note)?\r?\n",
        ) {
            let lines =
                [format!("store='{store}'"), format!("namespace = \"{namespace}\""), format!("\tlease = '{millis}ms'")];
            let lease = Some(Duration::from_millis(millis));
            let expected = Settings { store: Some(store), namespace: Some(namespace), lease };
            prop_assert_eq!(parse(&format!("{start}{}{end}", lines.join(&end))), Ok(expected));
        }

        #[test]
        fn no_text_panics_or_gets_its_password_shown(
            text in r#"((store|namespace|lease|x|)[ =.\["']{0,3}(redis://a:hunter2@b|[0-9é]{1,3})[\]"'\\\r]{0,2}\n?){1,3}"#,
        ) {
            prop_assert!(!parse(&text).is_err_and(|cause| cause.contains("hunter2")));
        }
    }
}
