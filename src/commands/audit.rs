//! `tpgate audit`: judges one tapped run against its checkpoint.

use std::{
    io::{IsTerminal, stderr},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use tpgate_audit::{Auditor, ensure_not_wrong_everywhere, ensure_same_shapes, ensure_same_tensors};
use tpgate_base::{
    exit::Exit,
    ids::{Site, TokenId},
    text,
};
use tpgate_checkpoint::{Checkpoint, Source, Tokenizer};
use tpgate_evidence::{
    Backend,
    tap::{EngineCheckpoint, TapJournal},
};
use tpgate_judge::{
    audit::{Measured, TappedRun},
    verdict::Verdict,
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
    /// The back end to compute on
    #[arg(long, ignore_case = true, default_value = "auto")]
    backend: BackendChoice,
    /// Write verdict.json and the reports to this new folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<Exit> {
    let tapped = TappedRun::read(&args.run)?;
    // A folder that cannot be used is refused before the work, and not after it.
    let out = create_out_folder(args.out.as_deref())?;
    let verdict = match tapped.measurable() {
        Some((ranks, precision)) => audit(&args, &tapped, &ranks, precision)?,
        None => tapped.verdict(Measured::default()),
    };
    print_and_publish(&verdict, out.as_deref())
}

/// The folder that the engine loaded from, if this host has it, and otherwise the model's name.
fn recorded_model(loaded: &EngineCheckpoint) -> String {
    let folder = loaded.folder.as_ref().filter(|folder| Path::new(folder).is_dir());
    folder.unwrap_or(&loaded.model).clone()
}

fn audit(
    args: &Args,
    tapped: &TappedRun,
    ranks: &[&TapJournal],
    precision: Precision,
) -> Result<Verdict> {
    let has_logits = ranks.iter().flat_map(|rank| &rank.steps).any(|step| !step.logits.is_empty());
    let open = |model: &str| Checkpoint::open(Source::locate(model, None)?, has_logits);
    let (model, checkpoint) = match (&args.model, &ranks[0].checkpoint) {
        (Some(model), _) => (model.clone(), open(model)?),
        (None, loaded) => {
            let run = args.run.display();
            let loaded = loaded.as_ref().with_context(|| {
                format!("{run}: the tap did not record the engine's checkpoint; pass --model")
            })?;
            let opened = open(&recorded_model(loaded)).with_context(|| {
                format!("{run}: cannot open the engine's checkpoint (--model would name a copy)")
            });
            (loaded.model.clone(), opened?)
        }
    };
    ensure_same_shapes(&model, &checkpoint, ranks, &tapped.requests)?;

    let cores = cores::for_single_process()?;
    let has_threads = cores.threads() > 1;
    let device = Device::for_single_process(cores, args.backend)?;
    if let Some(fault) = &device.fault {
        anyhow::bail!("{}: {fault}; audit on another GPU, or pass --backend cpu", device.id);
    }
    let kernels = device.kernels(Numerics { precision, exact: false })?;
    let auditor =
        Auditor::new(&*kernels, &checkpoint, ranks, has_threads && device.backend == Backend::Cpu);
    let (requests, tokens) = (tapped.requests.len(), ranks[0].rows());
    text::print_error(&format!(
        "auditing {requests} requests, {tokens} tokens in {precision}, on the {} back end",
        device.backend
    ));
    let (mut show, mut has_digests) = (progress(checkpoint.config.sites(true).len()), true);
    // A site's tensors are digested just before they are loaded, so that the disk is read once.
    let audits = auditor.run(&tapped.requests, |site| {
        show(site);
        has_digests &= ensure_same_tensors(&model, &checkpoint, ranks, site)?;
        Ok(())
    })?;
    drop(show);

    let mut notes = vec![text::printable(&format!("audited against {model}"))];
    if !has_digests {
        ensure_not_wrong_everywhere(&model, ranks, &audits)?;
        notes[0] += "; the tap had no digests of the engine's files to compare with it";
    }
    notes.extend(checkpoint.quantization_note());
    let tokenizer = Tokenizer::open(&checkpoint.source).ok();
    let decode = |ids: &[TokenId]| tokenizer.as_ref()?.decode(ids, true).ok();
    Ok(tapped.verdict(Measured { audits, decode: Some(&decode), notes, model }))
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
