//! `fencepost run x -- true` beside flock(1).

use std::ffi::OsString;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use testkit::process::program;

use crate::effort::Effort;
use crate::report::{Comparison, Report, Sample};
use crate::servers::Server;

const WORK: &str = "local:, `fencepost run x -- true`";

pub(crate) fn run(server: &Server, effort: Effort, report: &mut Report) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let flock = [program("flock", "util-linux").into(), file.path().into(), "true".into()];
    let mut ours = vec![std::env::current_exe()?.with_file_name("fencepost").into_os_string()];
    ours.extend(["run", "--store", &server.url, "x", "--", "true"].map(OsString::from));

    let measured = Command::new(program("time", "time")).arg("-f%M").args(&ours).output()?;
    let peak_mb = String::from_utf8(measured.stderr)?.trim().parse::<f64>()? * 1024.0 / 1e6;
    report.fact(WORK, format!("{peak_mb:.1} MB at its peak"));

    let (mut our_times, mut flock_times) = (Sample::default(), Sample::default());
    for _ in 0..effort.rounds {
        our_times.push(mean_millis(&ours, effort)?);
        flock_times.push(mean_millis(&flock, effort)?);
    }
    report.comparisons.push(Comparison {
        work: WORK.to_owned(),
        peer: "flock(1)",
        unit: " ms",
        ours: our_times,
        theirs: flock_times,
        requests: None,
    });
    Ok(())
}

fn mean_millis(words: &[OsString], effort: Effort) -> Result<f64> {
    let (started, mut runs) = (Instant::now(), 0);
    while started.elapsed() < effort.round {
        ensure!(Command::new(&words[0]).args(&words[1..]).status()?.success(), "{words:?} failed");
        runs += 1;
    }
    Ok(started.elapsed().as_secs_f64() * 1000.0 / f64::from(runs))
}
