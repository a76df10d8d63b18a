//! `tpgate audit`: judges the recordings in a tap's folder against their checkpoint.

mod checkpoints;
mod follow;
mod measure;
mod metrics;
pub mod pack;

use std::{
    cell::{LazyCell, RefCell},
    collections::{BTreeMap, BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use measure::Measurer;
use tpgate_base::{exit::Exit, files, ids::TokenId, text::suggest_name};
use tpgate_checker::Pools;
use tpgate_checkpoint::Tokenizer;
use tpgate_evidence::{
    audit::{Audit, Audits},
    tap::{Recording, Stages},
    traced::{Copies, TracedFolder},
};
use tpgate_judge::{
    audit::{Asked, Combined, TappedRun},
    verdict::{UsersText, Verdict},
};
use tpgate_manifest::options::BackendChoice;
use tpgate_numerics::precision::Precision;

use super::check::{create_out_folder, print_and_publish};
use crate::workers::{self, Part};

/// The verdict of `--follow` lists this many cases that failed, and this many that passed.
const FOLLOWED_CASES: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that the tap recorded into
    run: PathBuf,
    /// The engine's checkpoint; give it again for each that has weights from a trainer [default: the one that the tap recorded]
    #[arg(long = "model", value_name = "DIR|HUB_ID")]
    models: Vec<String>,
    /// A copy of a LoRA adapter that the engine loaded; it may be given more than once
    #[arg(long = "adapter", value_name = "DIR")]
    adapters: Vec<PathBuf>,
    /// Judge only the request with this name or client's id; it may be given more than once
    #[arg(long = "case", value_name = "NAME")]
    cases: Vec<String>,
    /// The precision that the engine should compute in [default: the one that it was asked for]
    #[arg(long, value_name = "fp32|bf16|fp16")]
    precision: Option<Precision>,
    #[command(flatten)]
    text: ShowText,
    /// The back end to compute on
    #[arg(long, ignore_case = true, default_value = "auto")]
    backend: BackendChoice,
    /// Go on auditing requests as they are recorded, until SIGINT or SIGTERM
    #[arg(long)]
    follow: bool,
    /// Keep the counts of requests and findings in this file, in Prometheus's text format
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
    /// Write verdict.json and the reports to this new folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

#[derive(clap::Args, Default)]
pub struct ShowText {
    /// Include the recorded requests' text and token ids; only you can then read the files
    #[arg(long)]
    show_text: bool,
}

impl ShowText {
    pub fn choice(&self) -> UsersText {
        if self.show_text { UsersText::Shown } else { UsersText::Hidden }
    }
}

/// What one audit keeps from one recording to the next.
struct Session<'a> {
    args: &'a Args,
    part: Part,
    measurer: Option<Measurer<'a>>,
    /// With several ranks, the journals of the latest recording that was read.
    copies: RefCell<Copies>,
    combined: Combined,
    /// For each replica, its latest start and the pooled evidence of that.
    pools: BTreeMap<PathBuf, (u64, Pools)>,
}

impl Args {
    /// Those of an audit that another command needs.
    pub fn of(
        run: PathBuf,
        model: Option<String>,
        adapters: Vec<PathBuf>,
        case: Option<String>,
        text: ShowText,
    ) -> Self {
        let (models, cases, (precision, follow, metrics, out)) =
            (model.into_iter().collect(), case.into_iter().collect(), Default::default());
        Self {
            run,
            models,
            adapters,
            cases,
            precision,
            text,
            backend: BackendChoice::Auto,
            follow,
            metrics,
            out,
        }
    }
}

/// What the other ranks need in order to read a recording as rank 0 has: its folder, its weight,
/// its journals and the names of the requests to measure.
type Assigned = (PathBuf, usize, Copies, HashSet<String>);

pub fn run(args: Args) -> Result<Exit> {
    workers::run(args.backend, args.out.as_deref(), |part| match part.workers.rank {
        0 => lead(&args, Session::new(&args, part)),
        _ => Session::new(&args, part).help().map(|()| Exit::Passed),
    })
}

fn lead(args: &Args, mut session: Session) -> Result<Exit> {
    if args.follow {
        let out = create_out_folder(args.out.as_deref())?;
        session.follow()?;
        return print_and_publish(&session.combined.verdict(), out.as_ref());
    }
    let mut out = None;
    // A folder that cannot be used is refused before the work, and not after it.
    let audits = session.audit_all(&mut || {
        if out.is_none() {
            out = create_out_folder(args.out.as_deref())?;
        }
        Ok(())
    })?;
    let exit = print_and_publish(&session.combined.verdict(), out.as_ref())?;
    session.write_metrics()?;
    out.map_or(Ok(exit), |out| Audits::write(audits, &out.path).map(|()| exit))
}

/// Reads the recording of an audit that is stored in `folder`.
fn read_again(audit: &Audit, folder: &Path) -> Result<TappedRun> {
    let Audit { ref cases, precision, weight, .. } = *audit;
    let asked = Asked { cases, precision, weight, trusted: &|_| None };
    let read = TracedFolder::read(&audit.recording).and_then(|it| TappedRun::new(it, &asked));
    let tapped = read.with_context(|| {
        format!("{}: cannot read the recording that it is about", folder.display())
    })?;
    let measured = tapped.measurable().map_or(0, |_| tapped.requests.len());
    ensure!(
        tapped.digests() == audit.journals && audit.requests.len() == measured,
        "{}: {} has changed since this audit of it; audit it again",
        folder.display(),
        audit.recording.display()
    );
    Ok(tapped)
}

/// Holds what an audit has stored in `folder` to today's bounds. It needs no checkpoint.
pub fn judge_again(folder: &Path) -> Result<Verdict> {
    let mut combined = Combined::new(UsersText::Hidden, None);
    for audit in Audits::read(folder)? {
        combined.add(&read_again(&audit, folder)?, &audit, &|_| None);
    }
    Ok(combined.verdict())
}

impl<'a> Session<'a> {
    fn new(args: &'a Args, part: Part) -> Self {
        let combined = Combined::new(args.text.choice(), args.follow.then_some(FOLLOWED_CASES));
        Self {
            args,
            part,
            measurer: None,
            copies: RefCell::default(),
            combined,
            pools: BTreeMap::new(),
        }
    }

    fn measurer(&mut self) -> Result<Measurer<'a>> {
        self.measurer.take().map_or_else(|| Measurer::open(self.args, &mut self.part), Ok)
    }

    /// Measures this rank's share of each recording that rank 0 assigns.
    fn help(&mut self) -> Result<()> {
        let measurer = self.measurer()?;
        while let Some((path, weight, mut copies, names)) =
            self.part.workers.assigned::<Assigned>()?
        {
            let mut tapped = self.read_path(&path, weight, Some(&mut copies))?;
            tapped.retain(|it| names.contains(&it.name));
            let ranks = tapped.measurable().with_context(|| {
                format!(
                    "{}: it is not what rank 0 has; put it on a file system that they share",
                    path.display()
                )
            })?;
            measurer.measure(
                &tapped,
                Stages(&ranks),
                &mut Audit::default(),
                &mut Pools::default(),
            )?;
        }
        Ok(())
    }

    fn read_path(
        &self,
        path: &Path,
        weight: usize,
        copies: Option<&mut Copies>,
    ) -> Result<TappedRun> {
        let Args { models, cases, precision, .. } = self.args;
        let named = LazyCell::new(|| checkpoints::open(models.first()?, false).ok());
        let trusted = |tensor: &str| named.as_ref()?.tensors.digest(tensor).ok();
        let asked = Asked { cases, precision: *precision, weight, trusted: &trusted };
        TappedRun::new(TracedFolder::read_with_copies(path, copies)?, &asked)
    }

    /// Audits each recording in the folder. `before` is called once that has been read.
    fn audit_all(&mut self, before: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Audit>> {
        let run = &self.args.run;
        ensure!(
            run.exists(),
            "{}: no such folder; if TPGATE_TAP named it, install the tap in vLLM's environment",
            run.display()
        );
        let found = Some(Recording::all_in(run)).filter(|it| !it.is_empty());
        let (recordings, mut audits) =
            (found.unwrap_or_else(|| vec![Recording::at(run)]), Vec::new());
        self.ensure_cases_are_recorded(&recordings)?;
        for recording in &recordings {
            let Some(tapped) = self.read(recording, recordings.len())? else { continue };
            before()?;
            audits.push(self.audit(recording, &tapped)?.1);
        }
        Ok(audits)
    }

    /// It gets one part in `weight` of the chance of a false alarm. Returns `None` if the tap has
    /// deleted it meanwhile, or was killed while it created it.
    fn read(&self, recording: &Recording, weight: usize) -> Result<Option<TappedRun>> {
        let copies = &mut *self.copies.borrow_mut();
        copies.clear();
        let read = self.read_path(
            &recording.path,
            weight,
            (self.part.workers.world > 1).then_some(copies),
        );
        if weight > 1 && !recording.exists() {
            return Ok(None);
        }
        Ok(Some(read?).filter(|it| recording.number == 0 || !it.was_never_begun()))
    }

    fn ensure_cases_are_recorded(&self, recordings: &[Recording]) -> Result<()> {
        let (mut known, mut is_sound) = (BTreeSet::new(), true);
        for recording in recordings.iter().filter(|_| !self.args.cases.is_empty()) {
            let Some(tapped) = self.read(recording, recordings.len())? else { continue };
            is_sound &= tapped.is_sound();
            known.extend(tapped.names);
        }
        let unknown = self.args.cases.iter().find(|name| is_sound && !known.contains(*name));
        unknown.map_or(Ok(()), |name| {
            let advice = suggest_name(name, known.iter().map(String::as_str));
            anyhow::bail!("--case {name:?} is not in the recording; {advice}")
        })
    }

    /// Measures and judges a recording's requests. Returns the verdict on those alone.
    fn audit(&mut self, recording: &Recording, tapped: &TappedRun) -> Result<(Verdict, Audit)> {
        let (args, mut tokenizer) = (self.args, None);
        let mut audit = Audit {
            recording: std::path::absolute(&recording.path)?,
            replica: recording.replica.clone(),
            needs_all_replicas: recording.replica != args.run,
            journals: tapped.digests(),
            cases: args.cases.clone(),
            precision: args.precision,
            weight: tapped.weight,
            ..Audit::default()
        };
        if let Some(ranks) = tapped.measurable() {
            let (measurer, copies) = (self.measurer()?, self.copies.take());
            let names = HashSet::<_>::from_iter(tapped.requests.iter().map(|it| &it.name));
            self.part.workers.assign(|_| (&recording.path, tapped.weight, &copies, &names))?;
            let (start, pools) = self.pools.entry(recording.replica.clone()).or_default();
            if std::mem::replace(start, tapped.start()) != tapped.start() {
                *pools = Pools::default();
            }
            let checkpoint = self.measurer.insert(measurer).measure(
                tapped,
                Stages(&ranks),
                &mut audit,
                pools,
            )?;
            tokenizer = checkpoint
                .filter(|_| args.text.show_text)
                .and_then(|it| Tokenizer::open(&it.source).ok());
        }
        let decode = |ids: &[TokenId]| tokenizer.as_ref()?.decode(ids, true).ok();
        Ok((self.combined.add(tapped, &audit, &decode), audit))
    }

    fn write_metrics(&self) -> Result<()> {
        let Some(path) = &self.args.metrics else { return Ok(()) };
        let now = jiff::Timestamp::now().as_second() as f64;
        files::write_atomic(path, metrics::render(self.combined.counts(), now).as_bytes())
    }
}
