//! `tpgate audit`: judges one tapped run against its checkpoint.

use std::{
    cell::LazyCell,
    io::{IsTerminal, stderr},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tpgate_base::{
    exit::Exit,
    ids::{Site, TokenId},
    text,
};
use tpgate_checker::recording::{Auditor, SameModel};
use tpgate_checkpoint::{Checkpoint, Source, Tokenizer};
use tpgate_evidence::{
    Backend,
    audit::{Audit, RequestAudit},
    tap::{Arithmetic, EngineCheckpoint, TapJournal},
    traced::TracedFolder,
};
use tpgate_judge::{
    audit::{Asked, TappedRun},
    verdict::{UsersText, Verdict},
};
use tpgate_manifest::options::BackendChoice;
use tpgate_numerics::precision::{Numerics, Precision};
use tpgate_runtime::{cores, device::Device};

use super::check::{create_out_folder, print_and_publish};

/// Where there is no terminal, progress is a line this often.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// The folder that the tap recorded into
    run: PathBuf,
    /// The engine's checkpoint [default: the one that the tap recorded]
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: Option<String>,
    /// Judge only this request; it may be given more than once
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
    /// Write verdict.json and the reports to this new folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

#[derive(clap::Args)]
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

pub fn run(args: Args) -> Result<Exit> {
    let named = LazyCell::new(|| open(args.model.as_ref()?, false).ok());
    let trusted = |tensor: &str| named.as_ref()?.tensors.digest(tensor).ok();
    let asked = Asked { cases: &args.cases, precision: args.precision, trusted: &trusted };
    let tapped = read(&args.run, &asked)?;
    // A folder that cannot be used is refused before the work, and not after it.
    let out = create_out_folder(args.out.as_deref())?;
    let mut audit = Audit {
        recording: std::path::absolute(&args.run)?,
        journals: tapped.digests(),
        cases: args.cases.clone(),
        precision: args.precision,
        ..Audit::default()
    };
    let (text, checkpoint) = (args.text.choice(), measure(&args, &tapped, &mut audit)?);
    let shown = checkpoint.filter(|_| args.text.show_text);
    let tokenizer = shown.and_then(|it| Tokenizer::open(&it.source).ok());
    let decode = |ids: &[TokenId]| tokenizer.as_ref()?.decode(ids, true).ok();
    let exit = print_and_publish(&tapped.verdict(&audit, &decode, text), out.as_ref())?;
    out.map_or(Ok(exit), |out| audit.write(&out.path).map(|()| exit))
}

/// Holds what an audit has stored in `folder` to today's bounds. It needs no checkpoint.
pub fn judge_again(folder: &Path) -> Result<Verdict> {
    let audit = Audit::read(folder)?;
    let asked = Asked { cases: &audit.cases, precision: audit.precision, trusted: &|_| None };
    let tapped = read(&audit.recording, &asked).with_context(|| {
        format!("{}: cannot read the recording that it is about", folder.display())
    })?;
    let measured = tapped.measurable().map_or(0, |_| tapped.requests.len());
    ensure!(
        tapped.digests() == audit.journals && audit.requests.len() == measured,
        "{}: {} has changed since this audit of it; audit it again",
        folder.display(),
        audit.recording.display()
    );
    Ok(tapped.verdict(&audit, &|_| None, UsersText::Hidden))
}

fn read(run: &Path, asked: &Asked) -> Result<TappedRun> {
    let folder = run.display();
    ensure!(
        !run.join("dp-0").is_dir(),
        "{folder}: it holds a run for each data-parallel replica; audit each, from {folder}/dp-0 on"
    );
    ensure!(
        run.exists(),
        "{folder}: no such folder; if TPGATE_TAP named it, install the tap in vLLM's environment"
    );
    TappedRun::new(TracedFolder::read(run)?, asked)
}

fn open(model: &str, with_head: bool) -> Result<Checkpoint> {
    Checkpoint::open(Source::locate(model, None)?, with_head)
}

/// The folder that the engine loaded from, if this host has it, and otherwise the model's name.
fn recorded_model(loaded: &EngineCheckpoint) -> String {
    let folder = loaded.folder.as_ref().filter(|folder| Path::new(folder).is_dir());
    folder.unwrap_or(&loaded.model).clone()
}

/// Returns the checkpoint, and what the user calls it.
fn open_checkpoint(args: &Args, ranks: &[&TapJournal]) -> Result<(String, Checkpoint)> {
    let has_logits = ranks.iter().flat_map(|rank| &rank.steps).any(|step| !step.logits.is_empty());
    if let Some(model) = &args.model {
        return Ok((model.clone(), open(model, has_logits)?));
    }
    let run = args.run.display();
    let loaded = ranks[0].checkpoint.as_ref().with_context(|| {
        format!("{run}: the tap did not record the engine's checkpoint; pass --model")
    })?;
    let checkpoint = open(&recorded_model(loaded), has_logits).with_context(|| {
        format!("{run}: cannot open the engine's checkpoint (--model would name a copy)")
    })?;
    Ok((loaded.model.clone(), checkpoint))
}

/// Fills in `audit`, and returns the checkpoint that it was measured against, if any.
fn measure(args: &Args, tapped: &TappedRun, audit: &mut Audit) -> Result<Option<Checkpoint>> {
    let Some(ranks) = &tapped.measurable() else { return Ok(None) };
    let (model, mut checkpoint) = open_checkpoint(args, ranks)?;
    SameModel { model: &model, checkpoint: &checkpoint, ranks }
        .ensure_same_shapes(&tapped.requests)?;
    let settings = ranks[0].config.as_ref().map(|settings| checkpoint.use_settings(settings));
    let overrides = settings.transpose().context(args.run.display().to_string())?;
    let same = SameModel { model: &model, checkpoint: &checkpoint, ranks };
    let (requests, has_digests) = measure_requests(args, tapped, &same)?;
    audit.sites = checkpoint.config.sites(true).len();

    let mut notes = vec![text::printable(&format!("audited against {model}"))];
    if !has_digests {
        same.ensure_not_all_wrong(&requests, tapped.threshold(audit.sites))?;
        notes[0] += "; the tap had no digests of the engine's files to compare with it";
    }
    notes.extend(overrides.filter(|lines| !lines.is_empty()).map(|lines| {
        let lines = text::printable(&lines.join("; "));
        format!("the engine's own config was used, which differs from the checkpoint's: {lines}")
    }));
    if checkpoint.config.multipliers.logits != 1.0 && !ranks[0].scaled_logits {
        let note = "the tap cannot tell if it saw the logits before `logits_scaling` or after it, \
                    so that factor shows only in the odds of sampled tokens";
        notes.push(note.to_owned());
    }
    notes.extend(checkpoint.quantization_note());
    (audit.requests, audit.notes, audit.model) = (requests, notes, model);
    Ok(Some(checkpoint))
}

/// Returns each request's audit, and whether the tap had a digest of every tensor.
fn measure_requests(
    args: &Args,
    tapped: &TappedRun,
    same: &SameModel,
) -> Result<(Vec<RequestAudit>, bool)> {
    let SameModel { checkpoint, ranks, .. } = *same;
    let cores = cores::for_single_process()?;
    let has_threads = cores.threads() > 1;
    let device = Device::for_single_process(cores, args.backend)?;
    if let Some(fault) = &device.fault {
        anyhow::bail!("{}: {fault}; audit on another GPU, or pass --backend cpu", device.id);
    }
    let in_parallel = has_threads && device.backend == Backend::Cpu;
    // Nearly every run has one arithmetic, and so one pass through the checkpoint.
    let mut groups = Vec::<(&Arithmetic, Vec<usize>)>::new();
    for (index, arithmetic) in tapped.arithmetics.iter().enumerate() {
        match groups.iter_mut().find(|(known, _)| *known == arithmetic) {
            _ if tapped.requests[index].passes.is_empty() => {}
            Some((_, group)) => group.push(index),
            None => groups.push((arithmetic, vec![index])),
        }
    }
    let (mut audits, mut has_digests) =
        (vec![RequestAudit::default(); tapped.requests.len()], true);
    let sites = checkpoint.config.sites(true).len();
    let threshold = tapped.threshold(sites);
    for (arithmetic, group) in groups {
        let (precision, backend) = (arithmetic.precision, &device.backend);
        let kernels = device.kernels(Numerics { precision, exact: false })?;
        let requests = Vec::from_iter(group.iter().map(|index| &tapped.requests[*index]));
        let tokens: usize = requests.iter().map(|request| request.own_rows().count()).sum();
        text::print_error(&format!(
            "auditing {} requests, {tokens} tokens in {precision}, on the {backend} back end",
            requests.len()
        ));
        let mut show = progress(sites);
        let auditor = Auditor::new(&*kernels, checkpoint, ranks, arithmetic, &requests, threshold);
        // A site's tensors are digested just before they are loaded, so that the disk is read once.
        let measured = auditor.run(in_parallel, &mut |site| {
            show(site);
            has_digests &= same.ensure_same_tensors(site)?;
            Ok(())
        })?;
        group.into_iter().zip(measured).for_each(|(index, audit)| audits[index] = audit);
    }
    Ok((audits, has_digests))
}

fn progress(sites: usize) -> impl FnMut(Site) {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} sites, {eta} left: {msg}");
    let bar = ProgressBar::new(sites as u64).with_style(style.expect("a fixed template"));
    let (mut done, mut last_line) = (0, Instant::now());
    move |site| {
        bar.set_position(done);
        bar.set_message(site.to_string());
        if !stderr().is_terminal() && last_line.elapsed() >= LINE_INTERVAL {
            text::print_error(&format!("auditing {site}, after {done} of {sites} sites"));
            last_line = Instant::now();
        }
        done += 1;
    }
}
