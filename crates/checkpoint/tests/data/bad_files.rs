//! A damaged checkpoint is refused with a message that names the file and the cause.

use std::{fs, os::unix::fs::symlink, process::Command, sync::mpsc, thread, time::Duration};

use serde_json::{Map, Value, json};
use tpgate_base::refusal::{Refusal, RefusalKind};
use tpgate_testing::{
    assert_refused,
    files::{resize, write_json},
};

use crate::{Model, TEMPLATE, WEIGHTS};

const INDEX: &str = "model.safetensors.index.json";
const NORM: &str = "model.norm.weight";

/// The small model after `change` has edited its table of tensors and the bytes that follow it.
fn with_tensors(change: impl FnOnce(&mut Map<String, Value>, &mut Vec<u8>)) -> Model {
    let stored = fs::read(Model::new().path(WEIGHTS)).unwrap();
    let (length, rest) = stored.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(usize::from_le_bytes(*length));
    let (mut table, mut data) = (serde_json::from_slice(header).unwrap(), data.to_vec());
    change(&mut table, &mut data);
    let header = serde_json::to_vec(&table).unwrap();
    Model::with_file(WEIGHTS, [&header.len().to_le_bytes()[..], &header, &data].concat())
}

#[test]
fn a_missing_file_is_named() {
    for name in ["config.json", WEIGHTS, "tokenizer.json"] {
        assert_refused(Model::without(name).open(), &[name, "missing"]);
    }
    assert_refused(Model::without(TEMPLATE).open(), &["chat_template", "plain prompt"]);
}

#[test]
fn a_file_that_is_cut_short_is_named() {
    for (name, bytes, word) in [
        ("config.json", 40, "line 2 column"),
        (WEIGHTS, 50_000, "truncated"),
        ("tokenizer.json", 99, "column"),
    ] {
        let model = Model::new();
        resize(&model.path(name), bytes);
        assert_refused(model.open(), &[name, word]);
    }
}

#[test]
fn a_git_lfs_pointer_in_place_of_the_weights_is_recognised() {
    let model = Model::with_file(WEIGHTS, "version https://git-lfs.github.com/spec/v1\n");
    assert_refused(model.open(), &[WEIGHTS, "Git LFS"]);
}

#[test]
fn a_dangling_link_is_not_taken_for_an_absent_optional_file() {
    let name = "generation_config.json";
    let model = Model::without(name);
    assert!(model.open().is_ok());
    symlink("../blobs/gone", model.path(name)).unwrap();
    assert_refused(model.open(), &[name, "cannot read"]);
}

#[test]
fn a_pipe_is_refused_without_waiting_for_a_writer() {
    let model = Model::without(WEIGHTS);
    assert!(Command::new("mkfifo").arg(model.path(WEIGHTS)).status().unwrap().success());
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(model.open().map(drop)));
    let opened = receiver.recv_timeout(Duration::from_secs(30)).expect("an answer");
    assert_refused(opened, &[WEIGHTS, "not a regular file"]);
}

#[test]
fn a_tensor_of_the_wrong_shape_is_named_with_both_shapes() {
    let model = Model::with_config(&json!({"intermediate_size": 96}));
    assert_refused(model.open(), &["gate_proj.weight", "[64, 32]", "[96, 32]"]);
}

#[test]
fn an_absent_tensor_is_named() {
    let model = with_tensors(|table, _| {
        let norm = table.remove(NORM).unwrap();
        table.insert("x".into(), norm);
    });
    assert_refused(model.open(), &[NORM, "missing"]);
}

#[test]
fn a_tensor_of_integers_is_unsupported_and_named_with_its_type() {
    let model = with_tensors(|table, _| table[NORM]["dtype"] = json!("I16"));
    assert_refused(model.open(), &[NORM, "I16"]);
    assert_eq!(Refusal::of(&model.open().err().unwrap()).kind, RefusalKind::Unsupported);
}

#[test]
fn a_tensor_that_the_model_would_not_use_is_named() {
    let model = with_tensors(|table, data| {
        let offsets = [data.len(), data.len() + 4];
        let extra = json!({"dtype": "F32", "shape": [1], "data_offsets": offsets});
        table.insert("model.extra".into(), extra);
        data.extend([0; 4]);
    });
    assert_refused(model.open(), &["model.extra"]);
}

#[test]
fn an_index_may_only_name_files_that_are_in_the_checkpoint() {
    let model = Model::new();
    let outside = model.home.path().join("outside.safetensors");
    fs::rename(model.path(WEIGHTS), &outside).unwrap();
    for (shard, words) in [
        ("../outside.safetensors", [INDEX, "outside the checkpoint"]),
        (outside.to_str().unwrap(), [INDEX, "outside the checkpoint"]),
        ("part-2.safetensors", ["part-2.safetensors", "missing"]),
    ] {
        write_json(&model.path(INDEX), &json!({"weight_map": {NORM: shard}}));
        assert_refused(model.open(), &words);
    }
}

#[test]
fn an_end_token_that_is_not_a_number_is_refused() {
    let model = Model::with_file("generation_config.json", r#"{"eos_token_id": "x"}"#);
    assert_refused(model.open(), &["generation_config.json", "eos_token_id"]);
}

#[test]
fn a_template_that_fails_is_refused_with_its_line_or_its_own_message() {
    for (source, word) in [("\n{% if %}", ":2)"), ("{{ raise_exception('no!') }}", "no!")] {
        assert_refused(Model::with_file(TEMPLATE, source).open(), &[TEMPLATE, word]);
    }
}

#[test]
fn a_template_that_recurses_or_nests_deeply_does_not_overflow_the_stack() {
    let recurses = "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}".to_owned();
    let nests = ["{{ ", &"(".repeat(99_999), " }}"].concat();
    for source in [recurses, nests] {
        // A rank renders on its main thread, which has 8 MiB of stack. A test's thread has 2.
        let rank = thread::Builder::new().stack_size(8 << 20);
        let opened = rank.spawn(|| Model::with_file(TEMPLATE, source).open().map(drop)).unwrap();
        assert_refused(opened.join().unwrap(), &[TEMPLATE, "recursion"]);
    }
}

#[test]
fn deeply_nested_json_does_not_overflow_the_stack() {
    let nested = format!("{{\"bundle\": {}", "[".repeat(1_000_000));
    for name in ["config.json", "tokenizer_config.json"] {
        assert_refused(Model::with_file(name, &nested).open(), &[name, "recursion limit"]);
    }
}

#[test]
fn a_huge_text_file_is_refused() {
    for name in ["config.json", "tokenizer.json", TEMPLATE] {
        let model = Model::new();
        resize(&model.path(name), 100 << 20);
        assert_refused(model.open(), &[name, "larger than the limit"]);
    }
}

#[test]
fn a_huge_header_is_refused_although_the_file_could_hold_it() {
    let model = Model::with_file(WEIGHTS, (200u64 << 20).to_le_bytes());
    resize(&model.path(WEIGHTS), 256 << 20);
    assert_refused(model.open(), &[WEIGHTS, "claims a header"]);
}
