//! `fencepost break`

use clap::{ArgGroup, Args};
use fencepost::{Client, ErrorKind, Token};

use super::once::note_if_running;
use crate::connect;
use crate::escape::quoted;
use crate::exit::{self, Exit, Failure};
use crate::stderr::say;
use crate::stdout::print;
use crate::store::Store;

const EXAMPLES: &str = "\
Examples:
  fencepost status deploy                          # shows the holder's token
  fencepost break deploy --token 1767225600000000  # only if it still holds
  fencepost break deploy --force                   # whoever holds
  fencepost break deploy --force --now             # and do not wait for it to stop";

/// Take a lock away from its holder
///
/// The holder is told by its next renewal. The next in line is granted, with a greater token, once
/// the holder has stopped or its lease has run out. Exits 1 if nobody holds with the given token.
#[derive(Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("whom").required(true))]
pub(super) struct Break {
    /// The lock, as status shows it
    name: String,

    /// Remove the holder that has this token, and no other
    #[arg(long, value_name = "N", group = "whom", allow_negative_numbers = true)]
    #[arg(value_parser = parse_token)]
    token: Option<Token>,

    /// Remove whoever holds it, other libraries' clients included
    #[arg(long, group = "whom")]
    force: bool,

    /// Grant the next in line at once, while the old holder may still be running
    #[arg(long)]
    now: bool,
}

impl Break {
    pub(super) async fn execute(self, store: &Store) -> Result<Exit, Failure> {
        let remove = async |client: &Client| {
            let removed = match self.token {
                Some(token) => {
                    self.hasten(client.break_lock(&self.name, token)).await.map(Vec::from_iter)
                }
                None => self.hasten(client.force_break(&self.name)).await,
            };
            // A key may be longer than a lock's name.
            let may_be_key = removed
                .as_ref()
                .map_or_else(|error| error.kind() == ErrorKind::Invalid, Vec::is_empty);
            if may_be_key && let Some(note) = note_if_running(client, &self.name).await {
                return Ok((Vec::new(), Some(note)));
            }
            Ok((removed?, None))
        };
        let (removed, note) = connect::with(store, remove).await?;
        if let Some(note) = note {
            return Err(Failure::new(exit::NEGATIVE, format!("{note}: break that name instead")));
        }
        let unchanged = format!("so nothing changed{}", store.reminder());
        let name = quoted(&self.name);
        match (removed.as_slice(), self.token) {
            ([], Some(token)) => {
                let message = format!("nobody holds {name} with token {token}, {unchanged}");
                return Err(Failure::new(exit::NEGATIVE, message));
            }
            ([], None) => say!("nobody holds {name}, {unchanged}"),
            (removed, _) => {
                print(|out| {
                    removed.iter().try_for_each(|holder| writeln!(out, "took {name} from {holder}"))
                })?;
                if !self.now {
                    say!(
                        "{name} will be free when that holder's lease runs out, or sooner if it \
                         reports that it has stopped; if you know that it is dead, add --now"
                    );
                }
            }
        }
        Ok(Exit::SUCCESS)
    }

    fn hasten<T>(&self, call: fencepost::Break<T>) -> fencepost::Break<T> {
        if self.now { call.now() } else { call }
    }
}

/// The library's error would repeat the text, which may be a URL in the wrong place.
fn parse_token(text: &str) -> Result<Token, &'static str> {
    text.parse().map_err(|_| "a token is a whole number, as status shows it")
}
