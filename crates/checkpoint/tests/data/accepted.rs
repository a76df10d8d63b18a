//! A checkpoint is the same however its files were saved and wherever they lie.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};
use tpgate_testing::files::{WAYS_TO_SAVE, list, save_again};

use crate::{Model, WEIGHTS, open};

/// Everything that a run takes from the checkpoint.
fn contents(folder: &Path) -> Value {
    let (checkpoint, prompt) = open(folder).unwrap();
    let tensors = &checkpoint.tensors;
    let digest = |name| (name, tensors.digest(name).unwrap());
    json!({
        "config": checkpoint.config.fields().unwrap(),
        "precision": checkpoint.precision(),
        "end tokens": checkpoint.eos,
        "prompt": prompt,
        "tensors": Vec::from_iter(checkpoint.used.keys().map(String::as_str).map(digest)),
    })
}

#[test]
fn every_text_file_may_be_saved_another_way() {
    let clean = contents(&Model::new().folder);
    for (way, encode) in WAYS_TO_SAVE {
        let model = Model::new();
        for file in list(&model.folder).iter().filter(|file| !file.ends_with(WEIGHTS)) {
            save_again(file, encode);
        }
        assert_eq!(contents(&model.folder), clean, "{way}");
    }
}

#[test]
fn a_folder_of_links_with_spaces_in_its_path_is_the_same_checkpoint() {
    let model = Model::new();
    let linked = model.home.path().join("a cache/snapshots/one two");
    fs::create_dir_all(&linked).unwrap();
    for file in list(&model.folder) {
        let name = file.file_name().unwrap();
        symlink(Path::new("../../../my model").join(name), linked.join(name)).unwrap();
    }
    assert_eq!(contents(&linked), contents(&model.folder));
}
