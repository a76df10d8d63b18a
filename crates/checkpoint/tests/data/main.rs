//! Checkpoints on disk: sound ones, damaged ones and those that `synth` writes.

mod accepted;
mod bad_config;
mod bad_files;
mod changed;
mod long_prompts;
mod slices;
mod synth;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tpgate_base::ids::TokenId;
use tpgate_checkpoint::{Chat, Checkpoint, Source, Tokenizer};
use tpgate_testing::files::{copy_folder, in_repository, merged, read_json, write_json};

const WEIGHTS: &str = "model.safetensors";
const TEMPLATE: &str = "chat_template.jinja";

/// A temporary copy of a small synthetic checkpoint, which a test may damage.
struct Model {
    /// The folder above the checkpoint's.
    home: TempDir,
    folder: PathBuf,
}

impl Model {
    fn new() -> Self {
        let home = TempDir::new().unwrap();
        let folder = home.path().join("my model");
        copy_folder(&in_repository("manifests/synthetic/tiny-qwen3"), &folder);
        Self { home, folder }
    }

    /// Adds or replaces these keys of `config.json`.
    fn with_config(keys: &Value) -> Self {
        let model = Self::new();
        let path = model.path("config.json");
        write_json(&path, &merged(read_json(&path), keys));
        model
    }

    fn with_file(name: &str, bytes: impl AsRef<[u8]>) -> Self {
        let model = Self::new();
        fs::write(model.path(name), bytes).unwrap();
        model
    }

    fn without(name: &str) -> Self {
        let model = Self::new();
        fs::remove_file(model.path(name)).unwrap();
        model
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    fn open(&self) -> Result<(Checkpoint, Vec<TokenId>)> {
        open(&self.folder)
    }
}

/// Opens a checkpoint and tokenises a chat prompt with it, as a rank does before it runs a case.
fn open(folder: &Path) -> Result<(Checkpoint, Vec<TokenId>)> {
    let checkpoint = Checkpoint::open(Source::locate(folder.to_str().unwrap(), None)?, true)?;
    let tokenizer = Tokenizer::open(&checkpoint.source)?;
    let messages = vec![json!({"role": "user", "content": "Größe\n東京"})];
    let text = tokenizer.chat(&checkpoint.source, &Chat { messages, ..Chat::default() })?;
    let prompt = tokenizer.encode(&text, false)?;
    Ok((checkpoint, prompt))
}
