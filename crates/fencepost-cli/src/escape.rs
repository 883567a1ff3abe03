//! Everything that is printed, and how other people's text is kept from acting on a terminal.

use std::fmt::{self, Write as _};
use std::io::{self, BufWriter, Write};

use serde::Serialize;

use crate::exit::Failure;
use crate::stderr::Stderr;

/// Writes one line to stderr.
macro_rules! say {
    ($($words:tt)*) => { $crate::escape::say_line(format_args!($($words)*)) };
}
pub(crate) use say;

pub(crate) fn say_line(words: fmt::Arguments<'_>) {
    let line = format!("fencepost: {}\n", inert(&words.to_string()));
    // There is nowhere left to report this failure.
    let _ = Stderr.write_all(line.as_bytes());
}

/// Writes to stdout. A reader that has seen enough, such as head(1), is no error.
pub(crate) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.map_err(Failure::system("write to stdout")),
    }
}

/// Prints one line of JSON. JSON allows some control characters as they are, and we do not.
pub(crate) fn print_json(value: &impl Serialize) -> Result<(), Failure> {
    print(|out| {
        let json = escape(&serde_json::to_string(value)?, |text, hidden| {
            for unit in hidden.encode_utf16(&mut [0; 2]) {
                let _ = write!(text, "\\u{unit:04x}");
            }
        });
        writeln!(out, "{json}")
    })
}

/// The text with its control and invisible characters spelled out, as in `\n` and `\u{1b}`.
pub(crate) fn inert(text: &str) -> String {
    escape(text, |text, hidden| text.extend(hidden.escape_debug()))
}

/// A word from the command line, fit to repeat. It may be a store URL in the wrong place.
pub(crate) fn discreet(word: &str) -> String {
    if may_hold_password(word) {
        return "<hidden, as it may hold a password>".to_owned();
    }
    inert(word)
}

pub(crate) fn may_hold_password(word: &str) -> bool {
    let has_credentials = word.split_once(':').is_some_and(|(_, rest)| rest.contains('@'));
    has_credentials || word.to_lowercase().contains("password=")
}

pub(crate) fn quoted(word: &str) -> String {
    format!("\"{}\"", discreet(word))
}

fn escape(text: &str, spell_out: impl Fn(&mut String, char)) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_hidden(character) {
            spell_out(&mut escaped, character);
        } else {
            escaped.push(character);
        }
    }
    escaped
}

fn is_hidden(character: char) -> bool {
    if character.is_ascii() {
        return character.is_ascii_control();
    }
    // After a letter, the standard library leaves accents and vowel signs as they are.
    format!("a{character}").escape_debug().count() > 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_be_seen_is_spelled_out() {
        let readable = "it's \"cafe\u{301}\" 库存 हिंदी C:\\";
        assert_eq!(inert(readable), readable);
        assert_eq!(inert("\x1b[2J\t\n\x7f\u{9b}\u{202e}"), r"\u{1b}[2J\t\n\u{7f}\u{9b}\u{202e}");
    }
}
