//! Finds the first value in which a rank differs, and says whether the difference reproduces.

use anyhow::Result;
use tpgate_base::{ids::Site, text::printable};
use tpgate_evidence::{
    Check, Real,
    bounds::{self, Bounds},
    capture::Capture,
};
use tpgate_model::{Difference, Rows};
use tpgate_numerics::Values;

use super::replayer::{ReplayedSite, Replayer};

const REPRODUCES: &str = "the fault reproduces, so it is in the code or the data";
const DOES_NOT_REPRODUCE: &str =
    "the fault does not reproduce, so it came from the device, the transport or chance";

/// What a replay found.
#[derive(Default)]
pub struct ReplayReport {
    pub lines: Vec<String>,
    /// What the result says about the fault's cause, or `None` if nothing differs.
    pub conclusion: Option<&'static str>,
    pub tensors: Vec<(&'static str, Rows)>,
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
    let Some((own, others)) = replayer.recorded.disputed_row() else { return Ok(None) };
    let Some((column, recorded_value, others_value)) = own.first_difference(&others.values) else {
        return Ok(None);
    };
    let reloaded = replayer.reload(own)?;
    let rows = |values: &[Real]| {
        Rows::new(
            own.row,
            values.len(),
            &Values::Real(values.iter().map(|value| value.0).collect()),
        )
    };
    let reloaded_value = reloaded.get(column - own.first_column).map_or(f32::NAN, |value| value.0);
    let lines = vec![
        format!(
            "first difference: weight {}, row {}, column {column}",
            printable(&own.tensor),
            own.row
        ),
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

fn describe_bounds(bounds: Bounds) -> String {
    if bounds.same_bits {
        return "in this run a partial must have the reference's bits".to_owned();
    }
    let (token, median) = (Real(bounds.token), Real(bounds.median));
    let yardstick = if bounds.uses_yardstick { ", or less by its yardstick," } else { "" };
    format!("the bounds are {token} for a token{yardstick} and {median} for the median")
}

/// Finds the first element in which an all-reduce's result is too far from what it should be.
fn first_beyond(result: &Rows, expected: &Rows, norms: &[f64], bound: f32) -> Option<Difference> {
    result.locate(expected, norms, &result.errors(expected, norms), bound)
}

/// Examines the step that the run captured. It compares the rank's partial with the reference, and
/// then the all-reduce's result with the sum of the ranks' partials.
fn explain_capture(replayer: &Replayer, capture: &Capture) -> Result<ReplayReport> {
    let (recorded, site) = (replayer.recorded, capture.place.site);
    let recorded_partial = Rows::from_capture(capture, "partial")?;
    let input =
        recorded.capture(None)?.map(|input| Rows::from_capture(&input, "input")).transpose()?;
    let ReplayedSite { replayed, mut expected, errors } =
        replayer.replay_site(site, input.as_ref(), Some(&recorded_partial))?;
    let expected = expected.swap_remove(0);
    let (bounds, norms) = (Bounds::at(&recorded.model.setup, site), expected.norms());
    // The run may have blamed this rank for less than the median bound. A partial that the replay
    // computes with at least half of that error has reproduced it.
    let recorded_error = errors[1].worst().0;
    let is_small_fault = recorded.blamed(Check::Parity)
        && recorded_error > bounds.smallest()
        && recorded_error <= bounds.median;
    let threshold = if is_small_fault { recorded_error / 2.0 } else { bounds.median };
    let reproduced = replayed.locate(&expected, &norms, &errors[0], threshold);
    let mut report = ReplayReport::default();
    if let Some(at) =
        recorded_partial.locate(&expected, &norms, &errors[1], threshold).or(reproduced)
    {
        report.lines = vec![
            describe_difference(replayer, site, "partial", &at),
            format!(
                "  recorded {:e}, reference {:e}, replayed {:e}",
                recorded_partial.at(&at),
                expected.at(&at),
                replayed.at(&at)
            ),
            format!("  that token is off by {}; {}", at.error, describe_bounds(bounds)),
        ];
        report.conclusion =
            Some(if reproduced.is_some() { REPRODUCES } else { DOES_NOT_REPRODUCE });
        if recorded.blamed(Check::Parity) || errors[1].first_beyond(bounds.token).is_some() {
            report.tensors = vec![
                ("recorded", recorded_partial),
                ("expected", expected),
                ("replayed", replayed),
            ];
            return Ok(report);
        }
    }
    let (result, (sum, partial_norms)) =
        (Rows::from_capture(capture, "result")?, recorded.sum_of_partials(&recorded_partial)?);
    let others = recorded.other_rank_result()?.filter(|_| recorded.blamed(Check::Collective));
    let setup = &recorded.model.setup;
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
        let tensors =
            vec![("recorded", recorded_partial), ("expected", expected), ("replayed", replayed)];
        return Ok(ReplayReport { lines, conclusion, tensors });
    };
    report.lines = vec![
        describe_difference(replayer, site, "all-reduce result", &at),
        format!(
            "  recorded {:e}, {source} {:e}; its own partial was right",
            result.at(&at),
            sum.at(&at)
        ),
    ];
    (report.conclusion, report.tensors) =
        (Some(DOES_NOT_REPRODUCE), vec![("recorded", result), ("expected", sum)]);
    Ok(report)
}

/// Replays every site in turn, for a run that captured no tensors. The reference supplies the other
/// ranks' partials.
fn replay_all_sites(replayer: &Replayer) -> Result<ReplayReport> {
    let (recorded, mut input) = (replayer.recorded, None);
    let sites = &recorded.model.setup.sites;
    for &site in sites {
        let ReplayedSite { replayed, expected: all, errors } =
            match replayer.replay_site(site, input.as_ref(), None) {
                Ok(partials) => partials,
                Err(error) if recorded.blamed(Check::Runtime) => {
                    let lines =
                        vec![format!("error at {site}: {}", printable(&format!("{error:#}")))];
                    return Ok(ReplayReport {
                        lines,
                        conclusion: Some(REPRODUCES),
                        ..ReplayReport::default()
                    });
                }
                Err(error) => return Err(error),
            };
        let (expected, bound) =
            (&all[recorded.rank.0], Bounds::at(&recorded.model.setup, site).token);
        if let Some(at) = replayed.locate(expected, &expected.norms(), &errors[0], bound) {
            let values = format!(
                "  replayed {:e}, reference {:e}; that token is off by {}",
                replayed.at(&at),
                expected.at(&at),
                at.error
            );
            let lines = vec![describe_difference(replayer, site, "partial", &at), values];
            let tensors = vec![("expected", expected.clone()), ("replayed", replayed)];
            return Ok(ReplayReport { lines, conclusion: Some(REPRODUCES), tensors });
        }
        if site != Site::LOGITS {
            input = Some(replayer.next_input(input.as_ref(), &all)?);
        }
    }
    let mut lines = vec![format!(
        "redid {} sites over {} tokens, and all match the reference",
        sites.len(),
        recorded.tokens.len()
    )];
    let Some(cause) = recorded.cause() else {
        return Ok(ReplayReport { lines, ..ReplayReport::default() });
    };
    lines.extend(format!("the run's finding was: {}", cause.message).lines().map(printable));
    let conclusion = match cause.check {
        Check::Prompt | Check::Chunks | Check::Weights => {
            "that fault is in the data: in what the rank was given, and not in its arithmetic"
        }
        _ => DOES_NOT_REPRODUCE,
    };
    Ok(ReplayReport { lines, conclusion: Some(conclusion), ..ReplayReport::default() })
}
