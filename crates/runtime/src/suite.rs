//! Turns flags and manifests into opened checkpoints and tokenised cases. Each rank does this for
//! itself, so that a stale file on one host shows up as a disagreement between ranks.

use std::{cell::RefCell, path::PathBuf, rc::Rc};

use anyhow::{Context, Result, bail, ensure};
use tpgate_base::{
    ids::Rank,
    refusal::{
        Refusal,
        RefusalKind::{BadInput, Unsupported},
    },
};
use tpgate_checkpoint::{
    Checkpoint, DateTime, Source, Tokenizer, family,
    plan::{Parallelism, Plan},
};
use tpgate_evidence::{CaseRecord, PlannedCase, Task};
use tpgate_manifest::{Case, FamilyNotes, Manifest, fault::Fault, options::Options};
use tpgate_numerics::precision::Numerics;

use super::{
    builtin,
    fault::{FaultInjector, site_of},
    prompt,
    tokenize::Tokenizing,
};
use tpgate_manifest::options::CacheType;
use tpgate_numerics::quantizer::Quantizing;

/// One manifest, ready to run.
pub struct Suite {
    pub index: usize,
    /// The model's folder or hub id, or `None` for the built-in model.
    pub model: Option<String>,
    pub checkpoint: Checkpoint,
    pub plan: Plan,
    pub numerics: Numerics,
    pub quantizing: Quantizing,
    pub cases: Vec<CaseRecord>,
    pub notes: Vec<String>,
}

/// Caches the tokenizer of one model at a time, since each takes over 100 MB.
#[derive(Default)]
pub struct TokenizerCache(RefCell<Option<(String, Rc<Tokenizer>)>>);

fn cache_key(source: &Source, revision: Option<&str>) -> String {
    format!("{} {revision:?}", source.label(""))
}

impl TokenizerCache {
    /// It has the tokenizer of a folder.
    pub(crate) fn of(source: &Source, tokenizer: Tokenizer) -> Self {
        Self(Some((cache_key(source, None), tokenizer.into())).into())
    }

    pub fn get(&self, checkpoint: &Checkpoint) -> Result<Rc<Tokenizer>> {
        let key = cache_key(&checkpoint.source, checkpoint.revision());
        let cached =
            self.0.take().filter(|(cached, _)| *cached == key).map(|(_, tokenizer)| tokenizer);
        let tokenizer =
            cached.map_or_else(|| Tokenizer::open_or_empty(&checkpoint.source).map(Rc::new), Ok)?;
        self.0.replace(Some((key, tokenizer.clone())));
        Ok(tokenizer)
    }
}

#[derive(Default)]
pub struct Prepared {
    pub planned: Vec<PlannedCase>,
    /// For each planned case, the reason why this rank cannot run it, if there is one.
    pub refusals: Vec<Option<Refusal>>,
    pub suites: Vec<Suite>,
    pub tokenizers: TokenizerCache,
}

fn manifests(paths: &[PathBuf], options: &Options) -> Result<Vec<Manifest>> {
    let all = match &options.prompt {
        Some(prompt) => {
            ensure!(paths.is_empty(), "give manifests or --prompt, not both");
            let (name, prompt) = ("prompt".to_owned(), Some(prompt.clone()));
            let case = Case {
                name,
                prompt,
                premerge: true,
                use_chat_template: Some(options.chat),
                ..Case::default()
            };
            vec![Manifest::from_case(case).context("--prompt")?]
        }
        None if !paths.is_empty() => tpgate_manifest::load_each(paths)?,
        None if options.model.is_some() => {
            builtin::manifests()?.into_iter().take(1).map(Manifest::for_any_model).collect()
        }
        None => builtin::manifests()?,
    };
    tpgate_manifest::select(all, &options.case, options.tier)
}

/// The manifests before the job has started, unless one is a pipe, which can be read only once. One that
/// cannot be read is reported later.
fn preview(paths: &[PathBuf], options: &Options) -> Option<Vec<Manifest>> {
    let can_be_read_again = paths.iter().all(|path| path.is_file() || path.is_dir());
    can_be_read_again.then(|| manifests(paths, options).unwrap_or_default())
}

/// Whether any case may be meant to run more than once.
pub fn has_repeats(paths: &[PathBuf], options: &Options) -> bool {
    let repeats = |it: &Manifest| it.testcases.iter().any(|case| case.determinism_reruns > 0);
    preview(paths, options).is_none_or(|all| all.iter().any(repeats))
}

pub(crate) fn first_model(paths: &[PathBuf], options: &Options) -> Option<String> {
    options.model.clone().or_else(|| preview(paths, options)?.first()?.model())
}

/// Opens every manifest. If one cannot be run, its cases are marked `not_run` and the others go on.
/// `now` is the time that chat templates print.
pub fn prepare(
    paths: &[PathBuf],
    options: &Options,
    world: usize,
    now: DateTime,
    tokenizers: TokenizerCache,
) -> Result<Prepared> {
    let (mut prepared, mut fault_sites) =
        (Prepared { tokenizers, ..Prepared::default() }, Vec::new());
    for (index, manifest) in manifests(paths, options)?.iter().enumerate() {
        let prefix =
            manifest.path.as_ref().map(|path| format!("{}: ", path.display())).unwrap_or_default();
        let opened = match &manifest.unreadable {
            Some(why) => Err(BadInput.because(why)),
            None => Suite::open(index, manifest, options, world, &prepared.tokenizers)
                .and_then(|suite| suite.with_cases(manifest, options, &prepared.tokenizers, now))
                .map_err(|error| Refusal::of(&error).prefixed(&prefix)),
        };
        if let (Ok(suite), Some(fault)) = (&opened, &options.inject) {
            let site = site_of(fault, &suite.checkpoint.config);
            fault_sites.push(site.with_context(|| format!("{prefix}--inject")));
        }
        let cannot_run = opened.map(|suite| prepared.suites.push(suite)).err();
        prepared.refusals.extend(manifest.testcases.iter().map(|_| cannot_run.clone()));
        let family =
            manifest.path.as_deref().map(FamilyNotes::beside).transpose()?.unwrap_or_default();
        prepared.planned.extend(manifest.testcases.iter().map(|case| {
            PlannedCase {
                name: case.name.clone(),
                suite: index,
                expected_world: manifest.tensor_parallel_size.filter(|_| options.world.is_none()),
                // This is filled in from every rank's refusals, once they have been exchanged.
                cannot_run: None,
                excuse: [&case.name, &manifest.name]
                    .iter()
                    .find_map(|name| family.may_not_run.get(*name).cloned()),
            }
        }));
    }
    // A model that lacks the fault's site runs without it, but some model must have it.
    fault_sites
        .into_iter()
        .reduce(|first, next| first.or_else(|error| next.or(Err(error))))
        .transpose()?;
    match prepared.refusals.first().cloned().flatten() {
        Some(why) if prepared.suites.is_empty() => bail!(why),
        _ => Ok(prepared),
    }
}

/// Opens a model's checkpoint or, if `model` is `None`, that of the built-in model with or without
/// experts.
pub fn open_checkpoint(
    model: Option<&str>,
    revision: Option<&str>,
    task: Task,
    with_experts: bool,
) -> Result<Checkpoint> {
    let source = model
        .map_or_else(|| builtin::source(with_experts), |model| Source::locate(model, revision))?;
    Checkpoint::open(source, task != Task::Embedding)
}

impl Suite {
    fn open(
        index: usize,
        manifest: &Manifest,
        options: &Options,
        world: usize,
        tokenizers: &TokenizerCache,
    ) -> Result<Self> {
        let model = options.model.clone().or_else(|| manifest.model());
        ensure!(
            model.is_some() || manifest.path.is_none(),
            "`hf_id` is missing; add it, or pass --model"
        );
        let revision = manifest.hf_revision.as_deref().filter(|_| model == manifest.model());
        let with_experts = manifest.name == builtin::MOE;
        // The checkpoint is opened first, so that a damaged one is never excused as unsupported.
        let mut checkpoint =
            open_checkpoint(model.as_deref(), revision, manifest.task, with_experts)?;
        let quantizing = Quantizing {
            quantized_inputs: options.quantize_activations
                && checkpoint.says_to_quantize().quantized_inputs,
            fp8_cache: options.kv_cache_dtype == CacheType::Fp8,
            ..Quantizing::default()
        };
        checkpoint.quantize(quantizing)?;
        if let Some(asked) = manifest.quantized() {
            ensure!(
                checkpoint.config.quantization.as_ref().is_some_and(|it| it.is_called(&asked)),
                Unsupported.because(format!(
                    "`quantization` {asked} asks for another engine's own calibration, which tpgate \
                     cannot repeat; use a checkpoint that is stored so, such as one in FP8, NVFP4 or W4A16"
                ))
            );
        }
        let tokenizer = tokenizers.get(&checkpoint)?;
        if manifest.testcases.iter().any(|case| case.prompt_token_ids.is_none()) {
            tokenizer.ensure_present()?;
        }
        let precision =
            options.precision.or(manifest.precision).unwrap_or_else(|| checkpoint.precision());
        let model = match &checkpoint.source {
            Source::Folder(folder) => Some(std::path::absolute(folder)?.display().to_string()),
            _ => model,
        };
        let expert_parallel = options.expert_parallel && checkpoint.config.moe.is_some();
        let file = checkpoint.source.label("config.json");
        let unused_flags = [
            (options.expert_parallel && !expert_parallel, "experts", "--expert-parallel"),
            (
                options.quantize_activations && !quantizing.quantized_inputs,
                "quantised activations",
                "--quantize-activations",
            ),
        ];
        let unused_flags = unused_flags.into_iter().filter(|it| it.0).map(|(_, what, flag)| {
            format!("{file}: the model has no {what}, so {flag} had no effect on it")
        });
        Ok(Self {
            index,
            model,
            plan: Plan::new(&checkpoint.config, Parallelism { world, expert_parallel })?,
            notes: unused_flags.chain(checkpoint.quantization_note()).collect(),
            checkpoint,
            quantizing,
            numerics: Numerics { precision, exact: options.exact },
            cases: Vec::new(),
        })
    }

    pub fn injector<'a>(&'a self, fault: Option<&'a Fault>, rank: Rank) -> FaultInjector<'a> {
        FaultInjector::new(fault, &self.checkpoint, rank, self.plan.parallelism)
    }

    fn with_cases(
        mut self,
        manifest: &Manifest,
        options: &Options,
        tokenizers: &TokenizerCache,
        now: DateTime,
    ) -> Result<Self> {
        let (checkpoint, notes) = (&self.checkpoint, &mut self.notes);
        let Checkpoint { config, source, .. } = checkpoint;
        let file = source.label("config.json");
        if let Some(asked) = &manifest.family {
            ensure!(
                family::has_name_or_alias(config.family, asked),
                "`family` is {asked:?} but family {} claims {file}; correct `family` or the model",
                config.family
            );
        }
        for (keys, what) in [(&manifest.ignored, manifest.label()), (&config.unread, file)] {
            if !keys.is_empty() {
                notes.push(format!("{what}: ignored, having no effect here: {}", keys.join(", ")));
            }
        }
        let tokenizer = tokenizers.get(checkpoint)?;
        notes.extend(source.unconfirmed_files());
        notes.extend(tokenizer.note.clone());
        let tokenizing = Tokenizing { tokenizer: &tokenizer, source, now };
        for case in &manifest.testcases {
            let record = prompt::record(manifest, case, options, checkpoint, &tokenizing, notes);
            self.cases.push(record.with_context(|| format!("case {:?}", case.name))?);
        }
        Ok(self)
    }
}
