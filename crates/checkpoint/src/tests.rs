//! Tests that a damaged checkpoint gives an error or a usable result, and never a panic.

use std::sync::Arc;

use proptest::{prelude::*, sample::Index};
use serde_json::{Value, json};
use tpgate_base::ids::Rank;
use tpgate_testing::damaged;

use super::{synth::Synth, *};
use crate::plan::Plan;

fn hybrid() -> Value {
    json!({"model_type": "qwen3_5", "text_config": {
        "vocab_size": 263, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-6,
        "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 64, "dtype": "float16",
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]},
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100, "factor": 2, "beta_fast": 8,
                            "partial_rotary_factor": 0.5, "original_max_position_embeddings": 32},
    }})
}

fn files() -> std::collections::BTreeMap<&'static str, Arc<[u8]>> {
    let Ok(Source::Memory(files)) = Synth::like(hybrid(), 0).unwrap().in_memory() else { panic!() };
    files
}

/// Splits a safetensors file into its header and its data.
fn split(weights: &[u8]) -> (Value, &[u8]) {
    let length = u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    (serde_json::from_slice(&weights[8..8 + length]).unwrap(), &weights[8 + length..])
}

fn read_all(weights: &[u8]) -> Result<()> {
    let mut files = files();
    files.insert("model.safetensors", weights.into());
    let Checkpoint { config, layout, tensors, .. } = Checkpoint::open(Source::Memory(files), true)?;
    let read =
        |spec: &layout::TensorSpec| tensors.read(spec, &spec.whole(), Precision::Bf16).map(drop);
    layout.all(&config).iter().try_for_each(read)
}

#[test]
fn the_undamaged_files_are_read() {
    read_all(&files()["model.safetensors"]).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..tpgate_testing::seeded() })]

    #[test]
    fn a_config_that_is_accepted_has_finite_numbers_and_a_plan(json in damaged(hybrid())) {
        let Ok(config) = Config::parse(&json) else { return Ok(()) };
        prop_assert!(config.rope.cos_sin(0..3).iter().all(|value| value.is_finite()));
        prop_assert!(config.rms_norm_eps.is_normal());
        let plan = Plan::new(&config, plan::Parallelism::UNSHARDED).unwrap();
        for spec in Layout::usual(&config).at(&config, config.sites(true)[1]) {
            let slice = plan.shard(Rank(0)).slice(&config, &spec).unwrap();
            prop_assert_eq!((slice.row_count(), slice.cols.len()), (spec.shape[0], spec.width()));
        }
    }

    #[test]
    fn an_error_in_a_header_names_the_file(header in damaged(split(&files()["model.safetensors"]).0)) {
        let (header, files) = (header.to_string(), files());
        let data = split(&files["model.safetensors"]).1;
        let weights = [&header.len().to_le_bytes(), header.as_bytes(), data].concat();
        if let Err(error) = read_all(&weights) {
            prop_assert!(error.to_string().starts_with("built-in model.safetensors: "), "{error}");
        }
    }

    #[test]
    fn weights_cut_short_anywhere_are_called_truncated(end: Index) {
        let weights = &files()["model.safetensors"];
        let error = read_all(&weights[..end.index(weights.len())]).unwrap_err();
        prop_assert!(error.to_string().contains("truncated"), "{error}");
    }

    #[test]
    fn tojson_reads_back_as_the_message(message in "\\PC*[\\x00-\\x1f\"\\\\]?", ascii: bool) {
        let source = format!("{{{{ messages | tojson(indent=1, ensure_ascii={ascii}) }}}}");
        let chat = Chat { messages: vec![json!({"content": message})], ..Chat::default() };
        let rendered = template::render(&source, &Default::default(), &chat).unwrap();
        prop_assert!(!ascii || rendered.is_ascii());
        prop_assert_eq!(&serde_json::from_str::<Value>(&rendered).unwrap()[0]["content"], &message);
    }
}
