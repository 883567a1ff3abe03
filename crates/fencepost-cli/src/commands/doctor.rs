//! `fencepost doctor`

use std::io::{self, Write};
use std::time::Duration;

use clap::Args;
use fencepost::{Diagnosis, Finding, Severity};
use serde_json::{Value, json};

use crate::connect;
use crate::escape::escaped;
use crate::exit::{self, Exit, Failure};
use crate::stdout::{print, print_json};
use crate::store::{Setting, Store};

const EXAMPLES: &str = "\
Examples:
  fencepost doctor --store redis://cache
  fencepost doctor --json | jq -e '.findings == []'  # fail on any finding";

/// Check that the store works, and name each setting that weakens a promise
///
/// It takes and releases a real lock, and says where each setting came from. Warnings leave the exit
/// status at 0. If locks do not work it is 1, or 77 for a missing right.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Doctor {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub(super) async fn execute(self, store: &Store) -> Result<Exit, Failure> {
        let (diagnosis, lease) =
            connect::with(store, async |client| Ok((client.diagnose().await?, client.lease())))
                .await?;
        if self.json {
            print_json(&to_json(&diagnosis, lease, store))?;
        } else {
            print(|out| write_report(out, &diagnosis, lease, store))?;
        }
        let errors = diagnosis.findings.iter().filter(|one| one.severity >= Severity::Error);
        let codes =
            errors.map(|one| if one.code == "rights" { exit::REFUSED } else { exit::NEGATIVE });
        Ok(codes.max().map_or(Exit::SUCCESS, Exit::Code))
    }
}

fn to_json(diagnosis: &Diagnosis, lease: Duration, store: &Store) -> Value {
    let finding = |finding: &Finding| {
        json!({
            "code": finding.code,
            "severity": word_for(finding.severity),
            "problem": finding.problem,
            "remedy": finding.remedy,
        })
    };
    json!({
        "server": diagnosis.server,
        "round_trip_ms": diagnosis.round_trip.map(milliseconds),
        "lease_ms": lease.as_millis(),
        "namespace": store.namespace.as_ref().map(|namespace| &namespace.value),
        "sources": {
            "store": source_of(&store.url),
            "namespace": source_of(&store.namespace),
            "lease": source_of(&store.lease),
        },
        "findings": diagnosis.findings.iter().map(finding).collect::<Vec<_>>(),
    })
}

fn write_report(
    out: &mut dyn Write,
    diagnosis: &Diagnosis,
    lease: Duration,
    store: &Store,
) -> io::Result<()> {
    writeln!(out, "server:      {}", escaped(&diagnosis.server))?;
    match diagnosis.round_trip {
        Some(time) => writeln!(out, "round trip:  {:.2} ms to take a lock", milliseconds(time))?,
        None => writeln!(out, "round trip:  no lock could be taken")?,
    }
    writeln!(out, "lease:       {}", humantime::format_duration(lease))?;
    if let Some(namespace) = &store.namespace {
        writeln!(out, "namespace:   {}", escaped(&namespace.value))?;
    }
    let sources = [
        ("store", source_of(&store.url)),
        ("namespace", source_of(&store.namespace)),
        ("lease", source_of(&store.lease)),
    ];
    let sources = sources.map(|(what, source)| match source {
        Some(source) => format!("{what} from {}", escaped(source)),
        None => format!("{what} by default"),
    });
    writeln!(out, "settings:    {}", sources.join(", "))?;
    if diagnosis.findings.is_empty() {
        writeln!(out, "\nNo setting weakens a promise.")?;
    }
    for Finding { code, severity, problem, remedy, .. } in &diagnosis.findings {
        writeln!(out, "\n{} [{code}]: {}", word_for(*severity), escaped(problem))?;
        writeln!(out, "  remedy: {}", escaped(remedy))?;
    }
    Ok(())
}

fn source_of<T>(setting: &Option<Setting<T>>) -> Option<&str> {
    setting.as_ref().map(|setting| setting.source.as_str())
}

fn word_for(severity: Severity) -> &'static str {
    match severity {
        Severity::Note => "note",
        Severity::Warning => "warning",
        _ => "error",
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}
