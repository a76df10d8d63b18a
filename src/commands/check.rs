//! `tpgate check`: judges a run folder again, or judges another engine's logs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser as Ranged;
use tpgate_base::{
    exit::Exit,
    ids::{MAX_RANKS, TokenId},
    text,
};
use tpgate_checkpoint::{Source, Tokenizer};
use tpgate_evidence::{
    RunId, audit,
    folder::{self, Claimed, TraceHeader},
    probe::{self, ProbeRun},
    served,
};
use tpgate_judge::{
    logs::{Decoded, Expected, Generation, ids_to_decode},
    report,
    verdict::{Outcome, Verdict},
};
use tpgate_logs::log::Log;
use tpgate_manifest::{Manifest, options::count};
use tpgate_numerics::precision::Precision;
use tpgate_runtime::tokenize::Tokenizing;

#[derive(clap::Args)]
pub struct Args {
    /// Run folders, the folders that audits and probes wrote, or the logs of one job; `-` is stdin
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Write verdict.json and the reports to this new folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten, next_help_heading = "For logs")]
    logs: LogFlags,
}

#[derive(clap::Args, Default, PartialEq)]
struct LogFlags {
    /// How many ranks ran [default: the manifest's, else what tpgate's own receipts say, else 1]
    #[arg(long, value_name = "N", value_parser = count(MAX_RANKS))]
    world: Option<usize>,
    /// The prompt's length, which every rank must report
    #[arg(long, value_name = "T", value_parser = Ranged::<usize>::new().range(1..))]
    expect_tokens: Option<usize>,
    /// The job's exit code; any but 0 fails the log
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    exit_code: Option<i32>,
    /// Take the expected prompt, chunks, cache and answer from this manifest
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// The case that the logs come from
    #[arg(long, value_name = "NAME")]
    case: Option<String>,
    /// The tokenizer to count the prompt and decode the result with, in place of the manifest's
    #[arg(long, value_name = "DIR|HUB_ID", requires = "manifest")]
    model: Option<String>,
    /// Do not look for the engine's JSON result
    #[arg(long)]
    prefill_only: bool,
    /// Allow ranks to share a GPU
    #[arg(long)]
    share_gpu: bool,
}

pub fn run(args: Args) -> Result<Exit> {
    let (folders, files): (Vec<_>, Vec<_>) = args.paths.iter().partition(|path| path.is_dir());
    let Some(folder) = folders.first() else {
        let out = create_out_folder(args.out.as_deref())?;
        return print_and_publish(&judge_logs(&args.paths, &args.logs)?, out.as_ref());
    };
    if let Some(file) = files.first() {
        ensure!(file.exists(), "{}: no such file or folder", file.display());
        bail!("{}: a log among run folders; check them separately", file.display());
    }
    ensure!(
        args.logs == LogFlags::default(),
        "{}: a run folder says for itself what was expected; leave out the flags for logs, or name the log files",
        folder.display()
    );
    ensure!(
        args.out.is_none() || folders.len() == 1,
        "--out holds one verdict; check one run folder at a time"
    );
    let verdicts =
        folders.iter().map(|folder| judge_run_folder(folder)).collect::<Result<Vec<_>>>()?;
    let out = create_out_folder(args.out.as_deref())?;
    for (folder, verdict) in folders.iter().zip(&verdicts) {
        if folders.len() > 1 {
            text::print(&format!("{}:", text::printable(&folder.to_string_lossy())));
        }
        print_and_publish(verdict, out.as_ref())?;
    }
    Ok(Exit::of(verdicts.iter().all(|verdict| verdict.verdict == Outcome::Pass)))
}

/// Creates the folder for `--out`. Call this before reading logs, so that a bad folder does not
/// waste stdin, which cannot be read twice.
pub fn create_out_folder(out: Option<&Path>) -> Result<Option<Claimed>> {
    out.map(|out| folder::create(Some(out), "runs")).transpose()
}

/// Prints a verdict, and then writes it to `out`. It prints first, so that the result is not lost
/// if the folder cannot be written.
pub fn print_and_publish(verdict: &Verdict, out: Option<&Claimed>) -> Result<Exit> {
    text::print(report::terminal::render(verdict, tpgate_base::colour::is_wanted()).trim_end());
    if let Some(out) = out {
        report::publish(&out.path, verdict)?;
    }
    Ok(Exit::of(verdict.verdict == Outcome::Pass))
}

fn judge_run_folder(path: &Path) -> Result<Verdict> {
    if path.join(probe::FILE).exists() {
        return Ok(tpgate_judge::probe::judge(&ProbeRun::read(path)?));
    }
    if path.join(audit::FILE).exists() {
        return super::audit::judge_again(path);
    }
    ensure!(
        !path.join(served::LOG).exists(),
        "{}: it has a server's probe and its audit; check the folders of those names in it",
        path.display()
    );
    ensure!(
        TraceHeader::read(path)?.id != RunId::Tap,
        "{}: a tapped run is judged by `tpgate audit`, or against another by `tpgate diff`",
        path.display()
    );
    let (header, evidence) = folder::read(path)?;
    Ok(report::verdict(path, &header, &evidence))
}

fn judge_logs(paths: &[PathBuf], flags: &LogFlags) -> Result<Verdict> {
    let LogFlags { share_gpu, prefill_only, exit_code, .. } = *flags;
    let case = flags.case.clone();
    let mut expected = Expected { case, share_gpu, prefill_only, exit_code, ..Expected::default() };
    let manifest = flags.manifest.as_ref().map(|path| one_case(path, flags.case.as_slice()));
    let (manifest, mut tokenizer) = (manifest.transpose()?, None);
    if let Some(manifest) = &manifest {
        tokenizer = expect_from_manifest(&mut expected, manifest, flags)?;
    }
    let mut prefer_flag = |flag, given: Option<usize>, key, listed: Option<usize>| {
        if let Some((given, listed)) = given.zip(listed).filter(|(given, listed)| given != listed) {
            let note = format!("{flag} {given} replaces the manifest's `{key}` of {listed}");
            expected.notes.push(note);
        }
        given.or(listed)
    };
    let listed_world = manifest.as_ref().and_then(|manifest| manifest.tensor_parallel_size);
    let world = prefer_flag("--world", flags.world, "tensor_parallel_size", listed_world);
    expected.oracle.prompt_tokens = prefer_flag(
        "--expect-tokens",
        flags.expect_tokens,
        "expected_prompt_tokens",
        expected.oracle.prompt_tokens,
    );

    let log = tpgate_logs::read(paths)?;
    ensure!(
        world.is_some() || !log.needs_world(),
        "the receipts have ranks but no world size, so a missing rank would not show; pass --world N"
    );
    expected.world = world.or(log.stated_world()).unwrap_or(1);
    if !(prefill_only || log.answers.entries.is_empty())
        && let Some(tokenizer) = tokenizer.or_else(|| local_tokenizer(manifest.as_ref()?))
    {
        decode_results(&mut expected, &log, &tokenizer);
    }
    Ok(tpgate_judge::logs::judge(&log, &expected))
}

/// Ids that cannot be decoded are left out, and the judge reports their text as not checked.
fn decode_results(expected: &mut Expected, log: &Log, tokenizer: &Tokenizer) {
    let decode = |ids: Vec<TokenId>| {
        let text = tokenizer.decode(&ids, true).ok()?;
        let with_special_tokens = tokenizer.decode(&ids, false).ok()?;
        Some((ids, Decoded { text, with_special_tokens }))
    };
    expected.decoded = ids_to_decode(log, &expected.oracle).filter_map(decode).collect();
}

fn one_case(path: &PathBuf, names: &[String]) -> Result<Manifest> {
    let manifests = tpgate_manifest::load_all(std::slice::from_ref(path))?;
    let mut manifests = tpgate_manifest::select(manifests, names, None)?;
    let cases: Vec<_> =
        manifests.iter().flat_map(|it| &it.testcases).map(|case| &case.name).collect();
    if let [first, _, ..] = cases[..] {
        bail!("{}: has {} cases; pick one, as in --case {first:?}", path.display(), cases.len());
    }
    Ok(manifests.remove(0))
}

/// Returns the tokenizer, if it was needed to count the prompt.
fn expect_from_manifest(
    expected: &mut Expected,
    manifest: &Manifest,
    flags: &LogFlags,
) -> Result<Option<Tokenizer>> {
    let case = &manifest.testcases[0];
    expected.case = Some(case.name.clone());
    expected.oracle = case.oracle();
    expected.capacity =
        manifest.max_sequence_length.filter(|_| case.trtmc.kv_cache_bytes.is_none());
    expected.max_receipts = case.trtmc.one_receipt.then_some(case.determinism_reruns + 1);
    if case.trtmc.needs_golden && case.golden.is_none() {
        let note = "`require_answer_and_distance` needs a golden, so the distance is unchecked";
        expected.notes.push(note.to_owned());
    }
    let precision = manifest.precision.unwrap_or(Precision::Bf16);
    expected.generation = Some(Generation {
        max_new_tokens: case.new_tokens(manifest.task),
        repeatable: case.sampling().is_none() || case.seed.is_some(),
        runs: case.determinism_reruns + 1,
        precision: manifest.quantized().is_none().then_some(precision),
    });
    if flags.model.is_none()
        && (expected.oracle.knows_prompt_length() || flags.expect_tokens.is_some())
    {
        return Ok(None);
    }
    let advice = || {
        format!("{}: cannot count the prompt (--model or --expect-tokens would)", manifest.label())
    };
    let source = locate(manifest, flags.model.as_deref()).with_context(advice)?;
    let tokenizer = Tokenizer::open(&source).with_context(advice)?;
    let tokenizing =
        Tokenizing { tokenizer: &tokenizer, source: &source, now: tpgate_checkpoint::now() };
    expected.prompt = tokenizing.prompt(case, usize::MAX).with_context(advice)?;
    expected.bare_prompt_tokens = tokenizing.bare_count(case).with_context(advice)?;
    expected.notes.extend(tokenizer.note.clone());
    Ok(Some(tokenizer))
}

fn locate(manifest: &Manifest, model: Option<&str>) -> Result<Source> {
    match model {
        Some(model) if manifest.hf_id.as_deref() != Some(model) => Source::locate(model, None),
        _ => Source::locate(
            &manifest.model().context("no `hf_id`")?,
            manifest.hf_revision.as_deref(),
        ),
    }
}

/// The manifest's tokenizer, if it is in a folder or in the hub's cache. Nothing is downloaded.
fn local_tokenizer(manifest: &Manifest) -> Option<Tokenizer> {
    let mut source = locate(manifest, None).ok()?;
    if let Source::Hub(hub) = &mut source {
        hub.offline = true;
    }
    Tokenizer::open(&source).ok()
}
