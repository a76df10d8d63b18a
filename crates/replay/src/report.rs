//! What differs, and whether it does so again.

use anyhow::Result;
use tpgate_base::{ids::Site, text::printable};
use tpgate_evidence::{
    Check, Real,
    bounds::{self, Bounds},
    capture::Capture,
};
use tpgate_numerics::Values;

use tpgate_model::{Difference, Rows};

use super::redo::{Redone, Replayer};

const CODE_OR_DATA: &str = "the fault reproduces, so it is in the code or the data";
const NOT_AGAIN: &str =
    "the fault does not reproduce, so it came from the device, the transport or chance";

/// What a replay found.
#[derive(Default)]
pub struct ReplayReport {
    pub lines: Vec<String>,
    /// `None` if nothing differs.
    pub conclusion: Option<&'static str>,
    pub tensors: Vec<(&'static str, Rows)>,
}

pub fn explain(replayer: &Replayer) -> Result<ReplayReport> {
    match (weights(replayer)?, replayer.recorded.capture(Some(replayer.recorded.rank))?) {
        (Some(report), _) => Ok(report),
        (None, Some(capture)) => captured(replayer, &capture),
        (None, None) => uncaptured(replayer),
    }
}

/// The weight row that this rank held differently from the rest, if there was one.
fn weights(replayer: &Replayer) -> Result<Option<ReplayReport>> {
    let Some((own, usual)) = replayer.recorded.disputed_row() else { return Ok(None) };
    let Some((column, held, right)) = own.first_difference(&usual.values) else { return Ok(None) };
    let again = replayer.reload(own)?;
    let rows = |values: &[Real]| {
        Rows::new(
            own.row,
            values.len(),
            &Values::Real(values.iter().map(|value| value.0).collect()),
        )
    };
    let now = again.get(column - own.first_column).map_or(f32::NAN, |value| value.0);
    let lines = vec![
        format!(
            "first difference: weight {}, row {}, column {column}",
            printable(&own.tensor),
            own.row
        ),
        format!("  recorded {held:e}, other ranks {right:e}, loaded again {now:e}"),
    ];
    let conclusion =
        if usual.first_difference(&again).is_some() { CODE_OR_DATA } else { NOT_AGAIN };
    let tensors = vec![
        ("recorded", rows(&own.values)),
        ("expected", rows(&usual.values)),
        ("replayed", rows(&again)),
    ];
    Ok(Some(ReplayReport { lines, conclusion: Some(conclusion), tensors }))
}

fn located(replayer: &Replayer, site: Site, tensor: &str, at: &Difference) -> String {
    let module = site.module(&replayer.checkpoint.layout.prefix);
    format!(
        "first difference: the {tensor} of {module} ({site}), token {}, element {}",
        at.position, at.column
    )
}

/// The first element in which an all-reduce's result is too far from what it should be.
fn first_beyond(result: &Rows, expected: &Rows, sizes: &[f64], bound: f32) -> Option<Difference> {
    result.locate(expected, sizes, &result.errors(expected, sizes), bound)
}

/// The launch that the run kept: its partial against the reference, then its sum against its inputs.
fn captured(replayer: &Replayer, capture: &Capture) -> Result<ReplayReport> {
    let (recorded, site) = (replayer.recorded, capture.place.site);
    let held = Rows::of(capture, "partial")?;
    let input = recorded.capture(None)?.map(|input| Rows::of(&input, "input")).transpose()?;
    let Redone { replayed: again, mut expected, errors } =
        replayer.site(site, input.as_ref(), Some(&held))?;
    let expected = expected.swap_remove(recorded.rank.0);
    let (bounds, norms) = (Bounds::at(&recorded.model.setup, site), expected.norms());
    let redone = again.locate(&expected, &norms, &errors[0], bounds.median);
    let mut report = ReplayReport::default();
    if let Some(at) = held.locate(&expected, &norms, &errors[1], bounds.median).or(redone) {
        report.lines = vec![
            located(replayer, site, "partial", &at),
            format!(
                "  recorded {:e}, reference {:e}, replayed {:e}",
                held.at(&at),
                expected.at(&at),
                again.at(&at)
            ),
            format!(
                "  that token is off by {}; the bounds are {} for a token and {} for the median",
                at.error,
                Real(bounds.token),
                Real(bounds.median)
            ),
        ];
        report.conclusion = Some(if redone.is_some() { CODE_OR_DATA } else { NOT_AGAIN });
        if recorded.blamed(Check::Parity) || errors[1].first_beyond(bounds.token).is_some() {
            report.tensors = vec![("recorded", held), ("expected", expected), ("replayed", again)];
            return Ok(report);
        }
    }
    let (result, (sum, size)) = (Rows::of(capture, "result")?, recorded.sum_of_partials(&held)?);
    let others = recorded.usual_result()?.filter(|_| recorded.blamed(Check::Collective));
    let wrong = first_beyond(&result, &sum, &size, bounds::SUM);
    let (at, sum, source) = match (wrong, others) {
        (Some(at), _) => (Some(at), sum, "the sum of the ranks' partials"),
        (None, Some(others)) => {
            (first_beyond(&result, &others, &others.norms(), 0.0), others, "other ranks")
        }
        (None, None) => (None, sum, ""),
    };
    let Some(at) = at else {
        let checker = recorded.blamed(Check::Parity).then_some(NOT_AGAIN);
        let lines = vec![format!(
            "its recorded and replayed partials at {site} match the reference, and its result is their sum"
        )];
        let tensors = vec![("recorded", held), ("expected", expected), ("replayed", again)];
        return Ok(ReplayReport { lines, conclusion: checker, tensors });
    };
    report.lines = vec![
        located(replayer, site, "all-reduce result", &at),
        format!(
            "  recorded {:e}, {source} {:e}; its own partial was right",
            result.at(&at),
            sum.at(&at)
        ),
    ];
    (report.conclusion, report.tensors) =
        (Some(NOT_AGAIN), vec![("recorded", result), ("expected", sum)]);
    Ok(report)
}

/// With nothing kept, every site in turn. The reference stands in for the other ranks.
fn uncaptured(replayer: &Replayer) -> Result<ReplayReport> {
    let (recorded, mut input) = (replayer.recorded, None);
    let sites = &recorded.model.setup.sites;
    for &site in sites {
        let Redone { replayed: again, expected: all, errors } =
            match replayer.site(site, input.as_ref(), None) {
                Ok(partials) => partials,
                Err(error) if recorded.blamed(Check::Runtime) => {
                    let lines =
                        vec![format!("error at {site}: {}", printable(&format!("{error:#}")))];
                    return Ok(ReplayReport {
                        lines,
                        conclusion: Some(CODE_OR_DATA),
                        ..ReplayReport::default()
                    });
                }
                Err(error) => return Err(error),
            };
        let (expected, bound) =
            (&all[recorded.rank.0], Bounds::at(&recorded.model.setup, site).token);
        if let Some(at) = again.locate(expected, &expected.norms(), &errors[0], bound) {
            let values = format!(
                "  replayed {:e}, reference {:e}; that token is off by {}",
                again.at(&at),
                expected.at(&at),
                at.error
            );
            let lines = vec![located(replayer, site, "partial", &at), values];
            let tensors = vec![("expected", expected.clone()), ("replayed", again)];
            return Ok(ReplayReport { lines, conclusion: Some(CODE_OR_DATA), tensors });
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
        _ => NOT_AGAIN,
    };
    Ok(ReplayReport { lines, conclusion: Some(conclusion), ..ReplayReport::default() })
}
