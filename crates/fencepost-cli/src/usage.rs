//! Reads the command line, and explains a bad one without repeating a password or an escape code.

use std::io::Write;

use clap::builder::StyledStr;
use clap::error::{ContextKind, ContextValue, Error, ErrorKind};
use clap::{CommandFactory, Parser};

use crate::commands::Cli;
use crate::escape::redacted;
use crate::exit::{self, Exit};
use crate::options::{LEASE_VARIABLE, NAMESPACE_VARIABLE};
use crate::stderr::Stderr;

const FORM: &str = "to take a lock, write: fencepost run [OPTIONS] NAME COMMAND...";

/// Exits after `--help`, `--version` or a mistake.
pub(crate) fn parse() -> Cli {
    // clap does this by itself only while FENCEPOST_STORE is unset.
    if std::env::args_os().len() <= 1 {
        let _ = write!(Stderr, "{}", Cli::command().render_help());
        Exit::Code(exit::USAGE).end();
    }
    Cli::try_parse().unwrap_or_else(|mut error| {
        let variable = variable_at_fault(&error);
        redact(&mut error);
        advise(&mut error);
        if let Some(variable) = variable {
            suggest(&mut error, &format!("the value is that of {variable}"));
        }
        error.exit()
    })
}

/// clap blames the flag for a bad value in its variable.
fn variable_at_fault(error: &Error) -> Option<&'static str> {
    let value = error.get(ContextKind::InvalidValue)?.to_string();
    let flag = error.get(ContextKind::InvalidArg)?.to_string();
    [("--namespace", NAMESPACE_VARIABLE), ("--lease", LEASE_VARIABLE)]
        .into_iter()
        .find(|(of, variable)| {
            flag.starts_with(of) && std::env::var(variable).is_ok_and(|set| set == value)
        })
        .map(|(_, variable)| variable)
}

fn redact(error: &mut Error) {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand]
    {
        if let Some(ContextValue::String(word)) = error.get(kind) {
            let shown = redacted(word);
            if shown != *word {
                error.insert(kind, ContextValue::String(shown));
                // Tips repeat the word.
                error.remove(ContextKind::Suggested);
            }
        }
    }
}

/// Meets the habits that people bring from flock(1).
fn advise(error: &mut Error) {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let given = |word: &str| words.iter().any(|given| given == word);
    let takes_command = given("run") || given("once");
    let word = error.get(ContextKind::InvalidArg).map(ContextValue::to_string).unwrap_or_default();
    let is_first = words.first().is_some_and(|first| *first == *word);
    let tip = match (error.kind(), word.as_str()) {
        (ErrorKind::UnknownArgument, "-c" | "--command") if given("once") => {
            "for a shell line, write: -- sh -c 'LINE'"
        }
        (ErrorKind::UnknownArgument, _) if is_first => FORM,
        (ErrorKind::UnknownArgument, _) if given("once") && !given("--") => {
            "the command to run goes after '--'"
        }
        (ErrorKind::UnknownArgument, _) if takes_command => {
            // clap's advice, to put the word after `--`, would run it as the command.
            error.remove(ContextKind::Suggested);
            return;
        }
        (ErrorKind::InvalidSubcommand, _)
            if error.get(ContextKind::SuggestedSubcommand).is_none() =>
        {
            FORM
        }
        _ => return,
    };
    suggest(error, tip);
}

fn suggest(error: &mut Error, tip: &str) {
    let tip = StyledStr::from(tip.to_owned());
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip]));
}
