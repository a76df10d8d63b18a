//! Reads manifests. A manifest names a model, the prompts to run on it, and the expected results
//! (oracles) to check against.

mod case;
mod case_files;
mod family_notes;
pub mod fault;
mod find;
pub mod options;
mod prompt;
mod select;
#[cfg(test)]
mod tests;
mod thresholds;
mod trtmc;
mod weakness;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use case::{Case, Tier};
use case_files::CaseFile;
pub use family_notes::FamilyNotes;
pub use find::{find, find_notes};
use schemars::JsonSchema;
pub use select::{load_all, load_each, select};
use serde::Deserialize;
use serde_json::Value;
use tpgate_base::files;
use tpgate_evidence::{Task, golden};
use tpgate_numerics::precision::Precision;
pub use weakness::weaknesses;

pub const DEFAULT_CHUNK: usize = 64;

/// A model and the cases to run on it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    /// The format's version, which is 1.
    schema: Option<u32>,
    #[serde(rename = "$schema")]
    _editor_hint: Option<String>,
    #[serde(default)]
    pub name: String,
    /// A Hugging Face hub id, or a checkpoint folder.
    pub hf_id: Option<String>,
    pub hf_revision: Option<String>,
    pub family: Option<String>,
    #[serde(default)]
    pub task: Task,
    /// The precision to run in. The default is the one that the checkpoint is stored in.
    pub precision: Option<Precision>,
    pub quantization: Option<Value>,
    /// The KV cache's capacity in tokens. The default is the model's limit.
    pub max_sequence_length: Option<usize>,
    /// The expected world size. If it is absent, any world size is accepted.
    pub tensor_parallel_size: Option<usize>,
    pub prefill_chunk: Option<usize>,
    pub testcases: Vec<Case>,
    // These four keys configure the build of another engine. They are accepted and ignored.
    bundle: Option<Value>,
    fp32_layers: Option<Value>,
    trust_remote_code: Option<Value>,
    reference_mode: Option<Value>,
    /// The file that the manifest was read from. It is `None` for the built-in suite and
    /// `--prompt`.
    #[serde(skip)]
    pub path: Option<PathBuf>,
    /// The keys that were given but have no effect in tpgate.
    #[serde(skip)]
    pub ignored: Vec<String>,
    /// Why the file could not be read, if this only stands in for it; see [`load_each`].
    #[serde(skip)]
    pub unreadable: Option<String>,
}

impl Manifest {
    pub fn parse(text: &str) -> Result<Self> {
        let written: Value = files::parse_unambiguous_json(text)?;
        let mut json = written.clone();
        let trtmc::Translation { cases, ignored } = trtmc::translate(&mut json)?;
        // An error in the text itself can be given with its line and column.
        let mut manifest: Self =
            if json == written { files::parse_json(text)? } else { files::from_value(&json)? };
        manifest.testcases.iter_mut().zip(cases).for_each(|(case, trtmc)| case.trtmc = trtmc);
        manifest.validate()?;
        let other_engine_keys = [
            ("bundle", &manifest.bundle),
            ("fp32_layers", &manifest.fp32_layers),
            ("trust_remote_code", &manifest.trust_remote_code),
            ("reference_mode", &manifest.reference_mode),
        ];
        let given = other_engine_keys.iter().filter(|(_, value)| value.is_some());
        manifest.ignored = given.map(|(key, _)| key.to_string()).chain(ignored).collect();
        Ok(manifest)
    }

    pub fn from_case(case: Case) -> Result<Self> {
        ensure!(!case.text().is_empty(), "`prompt` is empty; give it some text");
        let manifest = Self { name: case.name.clone(), testcases: vec![case], ..Self::default() };
        manifest.validate().map(|()| manifest)
    }

    fn validate(&self) -> Result<()> {
        ensure!(matches!(self.schema, None | Some(1)), "`schema` is not 1; upgrade tpgate");
        ensure!(!self.testcases.is_empty(), "`testcases` is empty; add a case");
        for (key, value) in [
            ("max_sequence_length", self.max_sequence_length),
            ("tensor_parallel_size", self.tensor_parallel_size),
            ("prefill_chunk", self.prefill_chunk),
        ] {
            ensure!(value != Some(0), "`{key}` is 0; leave it out or make it at least 1");
        }
        ensure!(
            self.tensor_parallel_size <= Some(tpgate_base::ids::MAX_RANKS),
            "`tensor_parallel_size` is beyond any model's heads"
        );
        let validate = |(index, case): (usize, &Case)| {
            case.validate(self.task).with_context(|| format!("`testcases[{index}]`"))
        };
        self.testcases.iter().enumerate().try_for_each(validate)
    }

    /// Reads a manifest, together with its cases' threshold files and goldens.
    pub fn load(path: &Path) -> Result<Self> {
        let mut manifest =
            Self::parse(&files::read_text(path)?).with_context(|| path.display().to_string())?;
        if manifest.name.is_empty() {
            manifest.name = path.file_stem().unwrap_or_default().to_string_lossy().into();
        }
        manifest.path = Some(path.to_owned());
        for case in &mut manifest.testcases {
            if let Some(file) = CaseFile::Thresholds.find(path, &case.name) {
                case.thresholds =
                    thresholds::read(&file, case, manifest.task, &mut manifest.ignored)?;
            }
            if let Some(file) = CaseFile::Golden.find(path, &case.name) {
                let golden = golden::Golden::read(&file, case.reference_precision)?;
                case.accept_golden(golden, manifest.task)
                    .with_context(|| file.display().to_string())?;
            }
        }
        Ok(manifest)
    }

    /// Removes the goldens, expected values and model settings, so that the built-in cases can run
    /// on any model.
    pub fn for_any_model(self) -> Self {
        let without_oracles = |case: Case| Case {
            golden: None,
            expected_prompt_tokens: None,
            expected_prompt_token_ids: None,
            expected_continuation_token_ids: None,
            expected_continuation_text: None,
            expected_answers: None,
            expected_prefill_chunks: None,
            expected_prefill_chunk_limit: None,
            expected_kv_cache_rows: None,
            ..case
        };
        let testcases = self.testcases.into_iter().map(without_oracles).collect();
        Self { name: self.name, testcases, ..Self::default() }
    }

    /// The most tokens in one of a case's prefill launches.
    pub fn chunk(&self, case: &Case) -> usize {
        self.prefill_chunk.or(case.trtmc.prefill_chunk).unwrap_or(DEFAULT_CHUNK)
    }

    pub fn label(&self) -> String {
        self.path.as_ref().map_or_else(|| self.name.clone(), |path| path.display().to_string())
    }

    /// The model to load. If `hf_id` names a folder relative to the manifest's folder, this is the
    /// path of that folder. Otherwise it is `hf_id` as written.
    pub fn model(&self) -> Option<String> {
        let id = self.hf_id.as_ref()?;
        let nearby =
            self.path.as_ref().map(|path| path.with_file_name(id)).filter(|folder| folder.is_dir());
        Some(nearby.map_or_else(|| id.clone(), |folder| folder.display().to_string()))
    }

    /// The quantisation that the manifest asks for, if any.
    pub fn quantized(&self) -> Option<String> {
        let asked = self.quantization.as_ref()?;
        let asked = asked.as_str().map_or_else(|| asked.to_string(), str::to_lowercase);
        (!matches!(asked.as_str(), "" | "none" | "false")).then_some(asked)
    }
}
