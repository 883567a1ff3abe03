//! What the subcommands print as their result.

use std::fmt::Write as _;
use std::io::{self, BufWriter, Write};

use serde::Serialize;

use crate::escape::escape;
use crate::exit::Failure;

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
