//! Synthetic checkpoints depend only on the config and the seed, and overwrite nothing.

use std::{fs, path::Path};

use anyhow::Result;
use serde_json::json;
use tpgate_checkpoint::synth::Synth;
use tpgate_testing::{
    assert_refused,
    files::{list, read_json},
};

use crate::{Model, WEIGHTS};

fn synth(like: &Model, seed: u64, to: &Path) -> Result<()> {
    Synth::like(read_json(&like.path("config.json")), seed)?.write(to)
}

#[test]
fn seed_0_gives_the_stored_files_and_another_seed_gives_other_weights() {
    let stored = Model::new();
    let [same, other] = ["same", "other"].map(|name| stored.home.path().join(name));
    synth(&stored, 0, &same).unwrap();
    synth(&stored, 1, &other).unwrap();

    let names =
        |folder| Vec::from_iter(list(folder).iter().map(|it| it.file_name().unwrap().to_owned()));
    assert_eq!(names(&same), names(&stored.folder));
    for name in names(&same) {
        let (made, kept) = (same.join(&name), stored.folder.join(&name));
        if name == "config.json" {
            assert_eq!(read_json(&made), read_json(&kept));
        } else {
            assert!(fs::read(made).unwrap() == fs::read(kept).unwrap(), "{name:?} differs");
        }
    }
    assert!(fs::read(other.join(WEIGHTS)).unwrap() != fs::read(stored.path(WEIGHTS)).unwrap());
}

#[test]
fn the_weights_get_the_same_permissions_as_the_other_files() {
    let model = Model::new();
    let made = model.home.path().join("made");
    synth(&model, 0, &made).unwrap();
    let permissions = |file: &Path| fs::metadata(file).unwrap().permissions();
    for file in list(&made) {
        assert_eq!(permissions(&file), permissions(&made.join(WEIGHTS)), "{}", file.display());
    }
}

#[test]
fn no_file_of_a_checkpoint_is_replaced() {
    let whole = Model::new();
    assert_refused(synth(&whole, 0, &whole.folder), &[WEIGHTS, "already there"]);
    let no_weights = Model::without(WEIGHTS);
    assert_refused(synth(&no_weights, 0, &no_weights.folder), &["already there"]);
}

#[test]
fn a_tensor_that_no_memory_would_hold_is_refused() {
    let model = Model::with_config(&json!({"hidden_size": 1 << 17, "vocab_size": 1 << 22}));
    let planned = Synth::like(read_json(&model.path("config.json")), 0);
    assert_refused(planned, &["embed_tokens", "limit"]);
}
