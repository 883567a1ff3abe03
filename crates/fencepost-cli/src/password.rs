//! `--password-file`

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::exit::Failure;
use crate::shortage::is_shortage;

/// Far more than the tokens that hosted databases take for passwords.
const MOST_BYTES: u64 = 64 * 1024;

#[derive(Clone)]
pub(crate) struct PasswordFile {
    /// `None` for a pipe, which gives its text only once.
    path: Option<PathBuf>,
    latest: Arc<Mutex<String>>,
}

impl PasswordFile {
    /// No error repeats the path, which may be the password itself by mistake.
    pub(crate) fn open(path: &Path) -> Result<Self, Failure> {
        let password = read(path).map_err(|error| match is_shortage(&error) {
            true => Failure::system("read the password file")(error),
            false => Failure::usage(format!("cannot use the file of --password-file: {error}")),
        })?;
        let path = path.is_file().then(|| path.to_owned());
        Ok(Self { path, latest: Arc::new(Mutex::new(password)) })
    }

    /// Whether it starts or ends with a space, which is more often pasted along than meant.
    pub(crate) fn has_outer_space(&self) -> bool {
        let latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.trim() != *latest
    }

    /// Reads it again. While it is being replaced, and is missing or empty, the last one stands.
    pub(crate) async fn current(self) -> String {
        // A slow disk must not delay the renewals on this thread.
        let fresh = match self.path {
            Some(path) => tokio::task::spawn_blocking(move || read(&path)).await.ok(),
            None => None,
        };
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        match fresh {
            Some(Ok(password)) => *latest = password,
            Some(Err(error)) => tracing::debug!(%error, "the last password is used again"),
            None => {}
        }
        latest.clone()
    }
}

fn read(path: &Path) -> io::Result<String> {
    let mut text = File::open(path)?.take(MOST_BYTES);
    let password = io::read_to_string(&mut text)?;
    if text.limit() == 0 {
        return Err(io::Error::other("it is too large to be a password"));
    }
    parse(&password).map(str::to_owned).map_err(io::Error::other)
}

/// Spaces are kept, since a password may have them.
fn parse(text: &str) -> Result<&str, &'static str> {
    let lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']);
    match lines.filter(|line| !line.trim().is_empty()).collect::<Vec<_>>()[..] {
        [] => Err("it is empty"),
        [line] if line.contains(char::is_control) => {
            Err("it has a tab or another control character; save only the password, as UTF-8")
        }
        [line] => Ok(line),
        _ => Err("it has several lines, and must hold only the password"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_blank_lines_and_a_byte_order_mark_are_dropped() {
        for text in [" p#ss ", " p#ss \n", " p#ss \r\n\r\n", "\u{feff} p#ss \r", "\n p#ss \n  \n"] {
            assert_eq!(parse(text), Ok(" p#ss "), "{text:?}");
        }
    }
}
