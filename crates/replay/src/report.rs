//! Finds the first value in which a rank differs, and says whether the difference reproduces.

use anyhow::Result;
use tpgate_base::{ids::Site, text::printable};
use tpgate_checker::ranks::{Difference, Rows};
use tpgate_evidence::{
    Check, Real,
    bounds::{self, Comparison},
    capture::Capture,
    rounding::Rounding,
};
use tpgate_numerics::Values;

use super::replayer::{ReplayedSite, Replayer};

const REPRODUCES: &str = "the fault reproduces, so it is in the code or the data";
const DOES_NOT_REPRODUCE: &str =
    "the fault does not reproduce, so it came from the device, the transport or chance";

/// What a replay found.
pub struct ReplayReport {
    pub lines: Vec<String>,
    /// What the result says about the fault's cause, or `None` if nothing differs.
    pub conclusion: Option<&'static str>,
    pub tensors: Vec<(&'static str, Rows)>,
}

impl ReplayReport {
    fn new(lines: Vec<String>, conclusion: Option<&'static str>) -> Self {
        Self { lines, conclusion, tensors: Vec::new() }
    }
}

pub fn explain(replayer: &Replayer) -> Result<ReplayReport> {
    match (explain_weights(replayer)?, replayer.recorded.capture(Some(replayer.recorded.rank))?) {
        (Some(report), _) => Ok(report),
        (None, Some(capture)) => explain_capture(replayer, &capture),
        (None, None) => replay_all_sites(replayer),
    }
}

/// Reports the weight row that this rank held differently from the others, if there was one.
fn explain_weights(replayer: &Replayer) -> Result<Option<ReplayReport>> {
    let Some((own, others)) = &replayer.recorded.disputed_row else { return Ok(None) };
    let Some((column, recorded_value, others_value)) = own.first_difference(&others.values) else {
        return Ok(None);
    };
    let reloaded = replayer.reload(own)?;
    let rows = |values: &[Real]| {
        let numbers = Values::Real(values.iter().map(|value| value.0).collect());
        Rows::new(own.row, values.len(), &numbers)
    };
    let reloaded_value = reloaded.get(column - own.first_column).map_or(f32::NAN, |value| value.0);
    let tensor = printable(&own.tensor);
    let lines = vec![
        format!("first difference: weight {tensor}, row {}, column {column}", own.row),
        format!(
            "  recorded {recorded_value:e}, other ranks {others_value:e}, loaded again {reloaded_value:e}"
        ),
    ];
    let conclusion =
        if others.first_difference(&reloaded).is_some() { REPRODUCES } else { DOES_NOT_REPRODUCE };
    let tensors = vec![
        ("recorded", rows(&own.values)),
        ("expected", rows(&others.values)),
        ("replayed", rows(&reloaded)),
    ];
    Ok(Some(ReplayReport { lines, conclusion: Some(conclusion), tensors }))
}

fn describe_difference(replayer: &Replayer, site: Site, tensor: &str, at: &Difference) -> String {
    let module = replayer.checkpoint.layout.module(site);
    format!(
        "first difference: the {tensor} of {module} ({site}), token {}, element {}",
        at.position, at.column
    )
}

/// Finds the first element in which rows are further than `bound` from those that they should be.
fn first_beyond(rows: &Rows, expected: &Rows, norms: &[f64], bound: f32) -> Option<Difference> {
    let (position, _) = rows.errors(expected, norms).first_beyond(bound)?;
    Some(rows.locate(expected, norms, position, bound))
}

fn locate(rows: &Rows, expected: &Rows, breach: Option<Comparison>) -> Option<Difference> {
    breach.map(|it| rows.locate(expected, &expected.norms(), it.reading.position, it.bound))
}

/// Examines the step that the run captured. It compares the rank's partial with the reference, and
/// then the all-reduce's result with the sum of the ranks' partials.
fn explain_capture(replayer: &Replayer, capture: &Capture) -> Result<ReplayReport> {
    let (recorded, site) = (replayer.recorded, capture.place.site);
    let recorded_partial = Rows::from_capture(capture, "partial")?;
    let input =
        recorded.capture(None)?.map(|input| Rows::from_capture(&input, "input")).transpose()?;
    let ReplayedSite { replayed, mut expected, breaches } =
        replayer.replay_site(site, input.as_ref(), Some(&recorded_partial))?;
    let (expected, setup) = (expected.swap_remove(0), &recorded.model.setup);
    // The run may have needed a whole window to show a small fault, and has captured one step of
    // it. A partial that the replay computes with at least half of that step's error has reproduced
    // it.
    let norms = expected.norms();
    let worst = recorded_partial.errors(&expected, &norms).peaks.last().map_or(0.0, |it| it.1.0);
    let is_small_fault = recorded.blamed(Check::Parity)
        && breaches[1].is_none()
        && worst > Rounding::of_ranks(setup.numerics.precision).noise(0.0) / 4.0;
    let [reproduced, wrong] =
        [(&replayed, breaches[0]), (&recorded_partial, breaches[1])].map(|(rows, breach)| {
            let small =
                || first_beyond(rows, &expected, &norms, worst / 2.0).filter(|_| is_small_fault);
            locate(rows, &expected, breach).or_else(small)
        });
    let partials =
        [("recorded", &recorded_partial), ("expected", &expected), ("replayed", &replayed)];
    let tensors = Vec::from(partials.map(|(name, rows)| (name, rows.clone())));
    if let Some(at) = wrong.or(reproduced.filter(|_| recorded.blamed(Check::Parity))) {
        let bound = match breaches[1].or(breaches[0]).map(|it| it.bound) {
            Some(0.0) => "in this run a partial must have the reference's bits".to_owned(),
            Some(bound) => format!("the bound here is {}", Real(bound)),
            None => "that is beyond its bound only over more tokens than were captured".to_owned(),
        };
        let [own, right, again] = [&recorded_partial, &expected, &replayed].map(|it| it.at(&at));
        let lines = vec![
            describe_difference(replayer, site, "partial", &at),
            format!("  recorded {own:e}, reference {right:e}, replayed {again:e}"),
            format!("  that token is off by {}; {bound}", at.error),
        ];
        let conclusion = Some(if reproduced.is_some() { REPRODUCES } else { DOES_NOT_REPRODUCE });
        return Ok(ReplayReport { lines, conclusion, tensors });
    }
    let (result, (sum, partial_norms)) =
        (Rows::from_capture(capture, "result")?, recorded.sum_of_partials(&recorded_partial)?);
    let others = recorded.other_rank_result()?.filter(|_| recorded.blamed(Check::Collective));
    let underflow = setup.sum_precision(site).underflow_norm(sum.cols);
    let sizes: Vec<f64> = partial_norms.iter().map(|norm| norm + underflow).collect();
    let wrong =
        first_beyond(&result, &sum, &sizes, bounds::sum(setup, site, recorded.header.world));
    let (at, sum, source) = match (wrong, others) {
        (Some(at), _) => (Some(at), sum, "the sum of the ranks' partials"),
        (None, Some(others)) => {
            (first_beyond(&result, &others, &others.norms(), 0.0), others, "other ranks")
        }
        (None, None) => (None, sum, ""),
    };
    let Some(at) = at else {
        let conclusion = recorded.blamed(Check::Parity).then_some(DOES_NOT_REPRODUCE);
        let lines = vec![format!(
            "its recorded and replayed partials at {site} match the reference, and its result is their sum"
        )];
        return Ok(ReplayReport { lines, conclusion, tensors });
    };
    let [own, right] = [&result, &sum].map(|it| it.at(&at));
    let lines = vec![
        describe_difference(replayer, site, "all-reduce result", &at),
        format!("  recorded {own:e}, {source} {right:e}; its own partial was right"),
    ];
    let tensors = vec![("recorded", result), ("expected", sum)];
    Ok(ReplayReport { lines, conclusion: Some(DOES_NOT_REPRODUCE), tensors })
}

/// Replays every site in turn, for a run that captured no tensors. The reference supplies the other
/// ranks' partials.
fn replay_all_sites(replayer: &Replayer) -> Result<ReplayReport> {
    let (recorded, mut input) = (replayer.recorded, None);
    let sites = &recorded.model.setup.sites;
    for &site in sites {
        let ReplayedSite { replayed, expected: all, breaches } =
            match replayer.replay_site(site, input.as_ref(), None) {
                Ok(partials) => partials,
                Err(error) if recorded.blamed(Check::Runtime) => {
                    let line = format!("error at {site}: {}", printable(&format!("{error:#}")));
                    return Ok(ReplayReport::new(vec![line], Some(REPRODUCES)));
                }
                Err(error) => return Err(error),
            };
        let expected = &all[recorded.rank.0];
        if let Some(at) = locate(&replayed, expected, breaches[0]) {
            let [again, right] = [&replayed, expected].map(|it| it.at(&at));
            let lines = vec![
                describe_difference(replayer, site, "partial", &at),
                format!(
                    "  replayed {again:e}, reference {right:e}; that token is off by {}",
                    at.error
                ),
            ];
            let tensors = vec![("expected", expected.clone()), ("replayed", replayed)];
            return Ok(ReplayReport { lines, conclusion: Some(REPRODUCES), tensors });
        }
        if site != Site::LOGITS {
            input = Some(replayer.next_input(site, input.as_ref(), &all)?);
        }
    }
    let mut lines = vec![format!(
        "redid {} sites over {} tokens, and all match the reference",
        sites.len(),
        recorded.tokens.len()
    )];
    let Some(cause) = &recorded.cause else { return Ok(ReplayReport::new(lines, None)) };
    lines.extend(format!("the run's finding was: {}", cause.message).lines().map(printable));
    let conclusion = match cause.check {
        Check::Prompt | Check::Chunks | Check::Weights => {
            "that fault is in the data: in what the rank was given, and not in its arithmetic"
        }
        _ => DOES_NOT_REPRODUCE,
    };
    Ok(ReplayReport::new(lines, Some(conclusion)))
}
