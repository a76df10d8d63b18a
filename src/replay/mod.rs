//! `tpgate replay`: one rank's work again, in one process, against the reference and against what
//! the rank recorded.

mod compare;
mod recorded;
mod redo;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use compare::{Difference, Rows};
use recorded::Recorded;
use redo::Bench;

use crate::{
    evidence::{
        Check, Real,
        bounds::{self, Bounds},
        capture::{self, Capture, Table},
    },
    exit::Exit,
    fault::{Fault, Saboteur},
    ids::{Rank, Site},
    kernels::Values,
    run::{
        cores,
        device::{Backend, Device},
        suite,
    },
    text::{self, printable},
};

const CODE_OR_DATA: &str = "the fault reproduces, so it is in the code or the data";
const NOT_AGAIN: &str =
    "the fault does not reproduce, so it came from the device, the transport or chance";

#[derive(clap::Args)]
pub struct Args {
    /// A run folder
    run: PathBuf,
    /// The rank whose work is redone
    #[arg(long, value_name = "R")]
    rank: usize,
    /// The case [default: the first that failed, or else the first]
    #[arg(long, value_name = "NAME")]
    case: Option<String>,
    /// The checkpoint, if it is not where the rank had it
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: Option<String>,
    /// What to compute on
    #[arg(long, ignore_case = true, default_value = "auto")]
    backend: Backend,
    /// Leave out the fault that the run was given with --inject
    #[arg(long)]
    no_inject: bool,
    /// Write the tensors that were compared to this safetensors file
    #[arg(long, value_name = "FILE")]
    dump: Option<PathBuf>,
}

/// What a replay found.
#[derive(Default)]
struct Story {
    lines: Vec<String>,
    /// `None` if nothing differs.
    conclusion: Option<&'static str>,
    tensors: Vec<(&'static str, Rows)>,
}

pub fn run(args: Args) -> Result<Exit> {
    let recorded = Recorded::read(&args.run, Rank(args.rank), args.case.as_deref())?;
    let (model, setup) =
        (args.model.as_ref().or(recorded.model.model.as_ref()), &recorded.model.setup);
    let revision = recorded.model.revision.as_deref().filter(|_| args.model.is_none());
    let checkpoint =
        suite::checkpoint(model.map(String::as_str), revision, recorded.case.settings.task)
            .context("the run's checkpoint cannot be opened; say where it is with --model")?;
    ensure!(
        checkpoint.config.fields()? == setup.config,
        "{}: not the config that the rank ran; pass the run's checkpoint with --model",
        checkpoint.source.label("config.json")
    );
    let vocabulary = checkpoint.config.vocab_size;
    ensure!(
        recorded.tokens.iter().all(|id| id.index() < vocabulary),
        "{}: the journal has tokens that the model lacks",
        args.run.display()
    );
    let injected = recorded.header.injected.as_ref().filter(|_| !args.no_inject);
    let fault: Option<Fault> = injected.map(|spec| spec.parse()).transpose()?;
    let device = Device::alone(cores::alone()?, args.backend)?;
    let saboteur =
        Saboteur::new(fault.as_ref(), &checkpoint, recorded.rank, recorded.header.world)?;
    let kernels = device.kernels(setup.numerics)?;
    let bench = Bench::new(&recorded, &checkpoint, &*kernels, &saboteur)?;

    let (rank, case) = (recorded.rank, printable(&recorded.case.name));
    text::say(&format!(
        "replaying rank {rank} of {}, case {case}, {}, on {}",
        recorded.header.world, setup.numerics.precision, device.name
    ));
    if let Some(spec) = injected {
        text::say(&format!(
            "the run was given --inject {}, which is applied again; --no-inject leaves it out",
            printable(spec)
        ));
    }
    let story = match (weights(&bench)?, recorded.capture(Some(rank))?) {
        (Some(story), _) => story,
        (None, Some(capture)) => captured(&bench, &capture)?,
        (None, None) => uncaptured(&bench)?,
    };
    story.lines.iter().for_each(|line| text::say(line));
    text::say(
        story
            .conclusion
            .unwrap_or(&format!("no difference: rank {rank}'s work is within its bounds")),
    );
    if let Some(path) = args.dump.filter(|_| !story.tensors.is_empty()) {
        let tables: Vec<_> = story
            .tensors
            .into_iter()
            .map(|(name, rows)| {
                (name, Table { cols: rows.cols, values: Values::Real(rows.values) })
            })
            .collect();
        let named: Vec<_> = tables.iter().map(|(name, table)| (*name, table)).collect();
        crate::files::write_whole(&path, &capture::encode(&named, None)?)?;
        let names: Vec<&str> = named.iter().map(|(name, _)| *name).collect();
        text::say(&format!("wrote {} to {}", names.join(", "), printable(&path.to_string_lossy())));
    }
    Ok(Exit::of(story.conclusion.is_none()))
}

/// The weight row that this rank held differently from the rest, if there was one.
fn weights(bench: &Bench) -> Result<Option<Story>> {
    let Some((own, usual)) = bench.recorded.disputed_row() else { return Ok(None) };
    let Some((column, held, right)) = own.first_difference(&usual.values) else { return Ok(None) };
    let again = bench.reload(own)?;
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
    Ok(Some(Story { lines, conclusion: Some(conclusion), tensors }))
}

fn located(bench: &Bench, site: Site, tensor: &str, at: &Difference) -> String {
    let module = site.module(&bench.checkpoint.layout.prefix);
    format!(
        "first difference: the {tensor} of {module} ({site}), token {}, element {}",
        at.position, at.column
    )
}

/// The launch that the run kept: its partial against the reference, then its sum against its inputs.
fn captured(bench: &Bench, capture: &Capture) -> Result<Story> {
    let (recorded, site) = (bench.recorded, capture.place.site);
    let held = Rows::of(capture, "partial")?;
    let input = recorded.capture(None)?.map(|input| Rows::of(&input, "input")).transpose()?;
    let (again, mut all) = bench.site(site, input.as_ref(), held.positions().end)?;
    let (again, expected) =
        (again.from(held.start), all.swap_remove(recorded.rank.0).from(held.start));
    ensure!(
        expected.values.len() == held.values.len(),
        "the run's captures do not fit this checkpoint"
    );
    let bounds = Bounds::at(&recorded.model.setup, site);
    let redone = compare::first_difference(&again, &expected, bounds.median);
    let mut story = Story::default();
    if let Some(at) = compare::first_difference(&held, &expected, bounds.median).or(redone) {
        story.lines = vec![
            located(bench, site, "partial", &at),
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
        story.conclusion = Some(if redone.is_some() { CODE_OR_DATA } else { NOT_AGAIN });
        if recorded.blamed(Check::Parity)
            || compare::first_difference(&held, &expected, bounds.token).is_some()
        {
            story.tensors = vec![("recorded", held), ("expected", expected), ("replayed", again)];
            return Ok(story);
        }
    }
    let (result, (sum, size)) = (Rows::of(capture, "result")?, recorded.sum_of_partials(&held)?);
    let others = recorded.usual_result()?.filter(|_| recorded.blamed(Check::Collective));
    let wrong = compare::first_beyond(&result, &sum, &size, bounds::SUM);
    let (at, sum, source) = match (wrong, others) {
        (Some(at), _) => (Some(at), sum, "the sum of the ranks' partials"),
        (None, Some(others)) => {
            (compare::first_difference(&result, &others, 0.0), others, "other ranks")
        }
        (None, None) => (None, sum, ""),
    };
    let Some(at) = at else {
        let checker = recorded.blamed(Check::Parity).then_some(NOT_AGAIN);
        let lines = vec![format!(
            "its recorded and replayed partials at {site} match the reference, and its result is their sum"
        )];
        let tensors = vec![("recorded", held), ("expected", expected), ("replayed", again)];
        return Ok(Story { lines, conclusion: checker, tensors });
    };
    story.lines = vec![
        located(bench, site, "all-reduce result", &at),
        format!(
            "  recorded {:e}, {source} {:e}; its own partial was right",
            result.at(&at),
            sum.at(&at)
        ),
    ];
    (story.conclusion, story.tensors) =
        (Some(NOT_AGAIN), vec![("recorded", result), ("expected", sum)]);
    Ok(story)
}

/// With nothing kept, every site in turn. The reference stands in for the other ranks.
fn uncaptured(bench: &Bench) -> Result<Story> {
    let (recorded, mut input) = (bench.recorded, None);
    let sites = &recorded.model.setup.sites;
    for &site in sites {
        let (again, all) = match bench.site(site, input.as_ref(), recorded.tokens.len()) {
            Ok(partials) => partials,
            Err(error) if recorded.blamed(Check::Runtime) => {
                let lines = vec![format!("error at {site}: {}", printable(&format!("{error:#}")))];
                return Ok(Story { lines, conclusion: Some(CODE_OR_DATA), ..Story::default() });
            }
            Err(error) => return Err(error),
        };
        let (expected, bound) =
            (&all[recorded.rank.0], Bounds::at(&recorded.model.setup, site).token);
        if let Some(at) = compare::first_difference(&again, expected, bound) {
            let values = format!(
                "  replayed {:e}, reference {:e}; that token is off by {}",
                again.at(&at),
                expected.at(&at),
                at.error
            );
            let lines = vec![located(bench, site, "partial", &at), values];
            let tensors = vec![("expected", expected.clone()), ("replayed", again)];
            return Ok(Story { lines, conclusion: Some(CODE_OR_DATA), tensors });
        }
        if site != Site::LOGITS {
            input = Some(bench.next_input(input.as_ref(), &all)?);
        }
    }
    let mut lines = vec![format!(
        "redid {} sites over {} tokens, and all match the reference",
        sites.len(),
        recorded.tokens.len()
    )];
    let Some(cause) = recorded.cause() else { return Ok(Story { lines, ..Story::default() }) };
    lines.extend(format!("the run's finding was: {}", cause.message).lines().map(printable));
    let conclusion = match cause.check {
        Check::Prompt | Check::Chunks | Check::Weights => {
            "that fault is in the data: in what the rank was given, and not in its arithmetic"
        }
        _ => NOT_AGAIN,
    };
    Ok(Story { lines, conclusion: Some(conclusion), ..Story::default() })
}
