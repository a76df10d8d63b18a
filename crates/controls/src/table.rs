//! Prints the result of `controls`: a table with a row for each fault and a column for each check.

use strum::VariantArray;
use tpgate_base::text;
use tpgate_evidence::{Check, Finding, Oracle};
use tpgate_judge::verdict::Verdict;
use tpgate_numerics::precision::Precision;

use super::catalogue::Control;

const CHECKS: &[Check] = Check::VARIANTS;

#[derive(Default)]
pub struct Row {
    spec: String,
    pub trials: usize,
    /// For each check, the number of trials in which it had a finding.
    found: [usize; CHECKS.len()],
    /// The number of trials that a comparison of the output text alone would have caught.
    caught_by_text: usize,
    pub misjudgements: Vec<Finding>,
    /// The reason to show if there were no trials.
    pub skip_reason: String,
}

impl Row {
    pub fn new(control: &Control) -> Self {
        let skip_reason = "it changes nothing in this model at this world size".to_owned();
        Self { spec: control.label(), skip_reason, ..Self::default() }
    }

    pub fn add(&mut self, verdict: &Verdict, clean: &Verdict, misjudgement: Option<Finding>) {
        self.trials += 1;
        for (count, &check) in self.found.iter_mut().zip(CHECKS) {
            *count += usize::from(verdict.findings.iter().any(|finding| finding.check == check));
        }
        let answered = verdict.cases.first().filter(|case| !case.token_ids.is_empty());
        let text_differs = |text: &str| {
            tpgate_judge::ned(text, &clean.cases[0].text) > Oracle::default().thresholds.ned
        };
        self.caught_by_text += usize::from(answered.is_some_and(|case| text_differs(&case.text)));
        self.misjudgements.extend(misjudgement);
    }

    fn cells(&self) -> Vec<String> {
        let count = |count: usize| if count == 0 { "·".to_owned() } else { count.to_string() };
        let result = if self.misjudgements.is_empty() { "caught" } else { "WRONG" };
        let mut cells = vec![self.spec.clone(), self.trials.to_string()];
        cells.extend(self.found.map(count));
        cells.extend([count(self.caught_by_text), result.to_owned()]);
        cells
    }
}

pub fn render(
    model: &str,
    precision: Precision,
    rows: &[Row],
    smallest_scale: Option<f64>,
) -> String {
    let (tried, skipped): (Vec<&Row>, Vec<&Row>) = rows.iter().partition(|row| row.trials > 0);
    let mut heading = vec!["fault".to_owned(), "trials".to_owned()];
    heading.extend(CHECKS.iter().map(Check::to_string));
    heading.extend(["output-only", "result"].map(String::from));
    let cells = [heading].into_iter().chain(tried.iter().map(|row| row.cells()));
    let total = |count: fn(&Row) -> usize| rows.iter().map(count).sum::<usize>();
    let (trials, caught_by_text) = (total(|row| row.trials), total(|row| row.caught_by_text));
    let model = text::printable(model);
    let mut lines = vec![
        format!("controls on {model}, {precision}: the trials in which each check had a finding"),
        tpgate_base::table::render(cells),
    ];
    for alike in skipped.chunk_by(|a, b| a.skip_reason == b.skip_reason) {
        let specs: Vec<&str> = alike.iter().map(|row| row.spec.as_str()).collect();
        lines.push(format!("not tried: {} ({})", specs.join(" "), alike[0].skip_reason));
    }
    lines.push(format!(
        "{} of {trials} faults were caught and blamed rightly; comparing the output text alone shows {caught_by_text} and names no rank",
        trials - total(|row| row.misjudgements.len())
    ));
    if let Some(error) = smallest_scale {
        lines.push(format!("smallest scale error caught in {precision}: {error:.0e}"));
    }
    lines.join("\n") + "\n"
}
