//! What `run` and `once` are to run.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

pub(crate) struct Work {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// For `status`. It never shows an argument, which may be a secret.
    pub name: String,
    /// Whether the lock is released without regard to what the command left running.
    pub close: bool,
    /// Whether it is a daemon, which HUP reloads and whose workers end with it.
    pub is_service: bool,
}

impl Work {
    /// `None` if there are no words.
    pub(crate) fn of_words(words: &[OsString]) -> Option<Self> {
        let (program, arguments) = words.split_first()?;
        let path = Path::new(program);
        // A shell line that was given by mistake would show its arguments.
        let name = if path.is_file() { file_name(path) } else { first_word(program) };
        let (program, arguments) = (program.clone(), arguments.to_vec());
        let name = name.unwrap_or_else(|| "?".to_owned());
        Some(Self { program, arguments, name, close: false, is_service: false })
    }

    /// With the shell that flock(1) would choose.
    pub(crate) fn of_shell_line(line: &OsStr) -> Option<Self> {
        let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
        let work = Self::of_words(&[shell.unwrap_or("/bin/sh".into()), "-c".into(), line.into()])?;
        Some(Self { name: first_word(line).unwrap_or(work.name), ..work })
    }
}

/// The program that a shell line starts with, unless it starts with more, such as `KEY=secret`.
fn first_word(line: &OsStr) -> Option<String> {
    let word = line.to_str()?.split_whitespace().next()?;
    let is_path = word.chars().all(|one| one.is_alphanumeric() || "/._-+~".contains(one));
    file_name(Path::new(word)).filter(|_| is_path)
}

fn file_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_string_lossy().into_owned())
}
