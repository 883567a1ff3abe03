//! `fencepost status --interrupted`

use std::io::{self, Write};

use fencepost::once::Interrupted;
use serde_json::{Value, json};
use tabwriter::TabWriter;

use super::history::SCOPE;
use super::once::HOW_TO_SETTLE;
use crate::connect;
use crate::escape::escaped;
use crate::exit::{Exit, Failure};
use crate::stderr::say;
use crate::stdout::{print, print_json};
use crate::store::Store;

pub(super) async fn list(store: &Store, as_json: bool) -> Result<Exit, Failure> {
    let runs = connect::with(store, async |client| client.interrupted_runs().await).await?;
    if as_json {
        print_json(&runs.iter().map(to_json).collect::<Vec<_>>())?;
    } else if runs.is_empty() {
        say!("no run is interrupted{}", store.reminder());
    } else {
        print(|out| write_table(out, &runs))?;
        if runs.iter().any(|run| run.scope() == Some(SCOPE)) {
            say!("these stopped midway. {HOW_TO_SETTLE}");
        }
    }
    Ok(Exit::SUCCESS)
}

fn to_json(run: &Interrupted) -> Value {
    json!({ "scope": run.scope(), "key": run.key(), "lock": run.lock_name() })
}

fn write_table(out: &mut dyn Write, runs: &[Interrupted]) -> io::Result<()> {
    let mut table = TabWriter::new(out);
    writeln!(table, "SCOPE\tKEY\tLOCK")?;
    for run in runs {
        let [scope, key] = [run.scope(), run.key()].map(|text| escaped(text.unwrap_or("-")));
        writeln!(table, "{scope}\t{key}\t{}", run.lock_name())?;
    }
    table.flush()
}
