//! The results, and their Markdown tables.

use std::fmt;

/// One figure from each round.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sample(Vec<f64>);

impl Sample {
    pub(crate) fn push(&mut self, figure: f64) {
        self.0.push(figure);
        self.0.sort_by(f64::total_cmp);
    }

    fn median(&self) -> f64 {
        f64::midpoint(self.0[(self.0.len() - 1) / 2], self.0[self.0.len() / 2])
    }

    /// The median, and half the range as a share of it.
    fn describe(&self, unit: &str) -> String {
        let (median, range) = (self.median(), self.0[self.0.len() - 1] - self.0[0]);
        let decimals = usize::from(median < 100.0);
        format!("{median:.decimals$}{unit} ±{:.0}%", 50.0 * range / median)
    }
}

pub(crate) struct Comparison {
    pub work: String,
    pub peer: &'static str,
    pub unit: &'static str,
    pub ours: Sample,
    pub theirs: Sample,
    /// Our requests for each grant, and the peer's.
    pub requests: Option<(f64, f64)>,
}

impl Comparison {
    fn ratio(&self) -> f64 {
        self.ours.median() / self.theirs.median()
    }
}

#[derive(Default)]
pub(crate) struct Report {
    /// What was measured on.
    pub setting: Vec<String>,
    pub comparisons: Vec<Comparison>,
    /// Table rows of figures that have no peer.
    facts: Vec<String>,
}

impl Report {
    pub(crate) fn fact(&mut self, work: impl fmt::Display, seen: String) {
        self.facts.push(format!("| {work} | {seen} |"));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}.\n", self.setting.join("; "))?;
        writeln!(f, "| Work | Peer | Ours | Peer's | Ratio | Requests, ours / peer's |")?;
        writeln!(f, "|---|---|--:|--:|--:|--:|")?;
        for row in &self.comparisons {
            let requests = row.requests.map(|(ours, theirs)| format!("{ours:.2} / {theirs:.2}"));
            writeln!(
                f,
                "| {} | {} | {} | {} | {:.2} | {} |",
                row.work,
                row.peer,
                row.ours.describe(row.unit),
                row.theirs.describe(row.unit),
                row.ratio(),
                requests.unwrap_or_default(),
            )?;
        }
        writeln!(f, "\n| Work | Measured |\n|---|---|")?;
        self.facts.iter().try_for_each(|row| writeln!(f, "{row}"))
    }
}
