//! From flags and manifests to models and token ids. Each rank does this alone, so that a stale
//! file on one host shows.

use std::{cell::RefCell, path::PathBuf, rc::Rc};

use anyhow::{Context, Result, bail, ensure};
use tpgate_base::refusal::{Refusal, RefusalKind::Unsupported};
use tpgate_checkpoint::{Checkpoint, Source, Tokenizer, family, plan::Plan};
use tpgate_evidence::{CaseRecord, Planned, Task};
use tpgate_manifest::{Case, FamilyNotes, Manifest, options::Options};
use tpgate_numerics::precision::Numerics;

use super::{builtin, prompt};

/// One manifest, ready to run.
pub struct Suite {
    pub index: usize,
    /// A folder or hub id; `None` for the built-in model.
    pub model: Option<String>,
    pub checkpoint: Checkpoint,
    pub plan: Plan,
    pub numerics: Numerics,
    pub cases: Vec<CaseRecord>,
    pub notes: Vec<String>,
}

/// Holds the tokenizer of one model at a time, since each takes over 100 MB.
#[derive(Default)]
pub struct Tokenizers(RefCell<Option<(String, Rc<Tokenizer>)>>);

impl Tokenizers {
    pub fn of(&self, checkpoint: &Checkpoint) -> Result<Rc<Tokenizer>> {
        let key = format!("{} {:?}", checkpoint.source.label(""), checkpoint.revision());
        let held = self.0.take().filter(|(held, _)| *held == key).map(|(_, tokenizer)| tokenizer);
        let tokenizer =
            held.map_or_else(|| Tokenizer::open(&checkpoint.source).map(Rc::new), Ok)?;
        self.0.replace(Some((key, tokenizer.clone())));
        Ok(tokenizer)
    }
}

#[derive(Default)]
pub struct Prepared {
    pub planned: Vec<Planned>,
    /// For each planned case, why this rank cannot run it.
    pub obstacles: Vec<Option<Refusal>>,
    pub suites: Vec<Suite>,
    pub tokenizers: Tokenizers,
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
                use_chat_template: options.chat,
                ..Case::default()
            };
            vec![Manifest::of_one(case).context("--prompt")?]
        }
        None if !paths.is_empty() => tpgate_manifest::load_all(paths)?,
        None if options.model.is_some() => vec![builtin::manifest()?.for_any_model()],
        None => vec![builtin::manifest()?],
    };
    tpgate_manifest::select(all, &options.case, options.tier)
}

/// A model that cannot be run leaves its cases `not_run`, and the rest go on. A fault in a
/// manifest refuses the whole run.
pub fn prepare(paths: &[PathBuf], options: &Options, world: usize) -> Result<Prepared> {
    let mut prepared = Prepared::default();
    for (index, manifest) in manifests(paths, options)?.iter().enumerate() {
        let within = || {
            manifest.path.as_ref().map(|path| format!("{}: ", path.display())).unwrap_or_default()
        };
        let mut cannot_run = None;
        match Suite::open(index, manifest, options, world, &prepared.tokenizers) {
            Ok(mut suite) => {
                let filled = suite.fill(manifest, options, &prepared.tokenizers);
                filled.map_err(|error| Refusal::of(&error).prefixed(&within()))?;
                prepared.suites.push(suite);
            }
            Err(error) => cannot_run = Some(Refusal::of(&error).prefixed(&within())),
        }
        prepared.obstacles.extend(manifest.testcases.iter().map(|_| cannot_run.clone()));
        let family =
            manifest.path.as_deref().map(FamilyNotes::beside).transpose()?.unwrap_or_default();
        prepared.planned.extend(manifest.testcases.iter().map(|case| {
            Planned {
                name: case.name.clone(),
                suite: index,
                expected_world: manifest.tensor_parallel_size.filter(|_| options.world.is_none()),
                cannot_run: cannot_run.as_ref().map(Refusal::to_string),
                excuse: [&case.name, &manifest.name]
                    .iter()
                    .find_map(|name| family.may_not_run.get(*name).cloned()),
            }
        }));
    }
    match prepared.obstacles.first().cloned().flatten() {
        Some(why) if prepared.suites.is_empty() => bail!(why),
        _ => Ok(prepared),
    }
}

/// Opens the built-in model for `None`.
pub fn checkpoint(model: Option<&str>, revision: Option<&str>, task: Task) -> Result<Checkpoint> {
    let source = model.map_or_else(builtin::source, |model| Source::locate(model, revision))?;
    Checkpoint::open(source, task != Task::Embedding)
}

impl Suite {
    fn open(
        index: usize,
        manifest: &Manifest,
        options: &Options,
        world: usize,
        tokenizers: &Tokenizers,
    ) -> Result<Self> {
        let model = options.model.clone().or_else(|| manifest.model());
        ensure!(
            model.is_some() || manifest.path.is_none(),
            "`hf_id` is missing; add it, or pass --model"
        );
        let revision = manifest.hf_revision.as_deref().filter(|_| model == manifest.model());
        let opened = checkpoint(model.as_deref(), revision, manifest.task);
        if let Some(asked) = manifest.quantized() {
            ensure!(
                opened
                    .as_ref()
                    .is_ok_and(|it| asked == "fp8" && it.config.weight_block_size.is_some()),
                Unsupported.because(format!("`quantization` {asked} asks for another engine's own calibration, which tpgate \
                 cannot repeat; use a checkpoint that is stored as block-scaled FP8"))
            );
        }
        let checkpoint = opened?;
        tokenizers.of(&checkpoint)?;
        let precision =
            options.precision.or(manifest.precision).map_or_else(|| checkpoint.precision(), Ok)?;
        let model = match &checkpoint.source {
            Source::Folder(folder) => Some(std::path::absolute(folder)?.display().to_string()),
            _ => model,
        };
        Ok(Self {
            index,
            model,
            plan: Plan::new(&checkpoint.config, world)?,
            checkpoint,
            numerics: Numerics { precision, exact: options.exact },
            cases: Vec::new(),
            notes: Vec::new(),
        })
    }

    fn fill(
        &mut self,
        manifest: &Manifest,
        options: &Options,
        tokenizers: &Tokenizers,
    ) -> Result<()> {
        let config = &self.checkpoint.config;
        if let Some(asked) =
            manifest.family.as_ref().filter(|asked| !family::answers_to(config.family, asked))
        {
            let file = self.checkpoint.source.label("config.json");
            bail!(
                "`family` is {asked:?} but family {} claims {file}; correct `family` or the model",
                config.family
            );
        }
        if let Some(fault) = &options.inject {
            crate::fault::site_of(fault, config).context("--inject")?;
        }
        for (keys, what) in [
            (&manifest.ignored, manifest.label()),
            (&config.unread, self.checkpoint.source.label("config.json")),
        ] {
            self.notes.extend(
                (!keys.is_empty()).then(|| {
                    format!("{what}: ignored, having no effect here: {}", keys.join(", "))
                }),
            );
        }
        let tokenizer = tokenizers.of(&self.checkpoint)?;
        for case in &manifest.testcases {
            let record = prompt::record(
                manifest,
                case,
                options,
                &self.checkpoint,
                &tokenizer,
                &mut self.notes,
            );
            self.cases.push(record.with_context(|| format!("case {:?}", case.name))?);
        }
        Ok(())
    }
}
