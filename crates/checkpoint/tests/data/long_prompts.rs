//! The early refusal of a prompt that is too long.

use serde_json::json;
use tpgate_checkpoint::{Source, Tokenizer};
use tpgate_testing::files::{read_json, write_json};

use crate::Model;

#[test]
fn a_prompt_that_just_fits_is_encoded_and_one_that_is_far_too_long_is_not() {
    let model = Model::new();
    // A token that is cut in two becomes as many tokens as it has bytes.
    let (path, long_token) = (model.path("tokenizer.json"), format!("<{}>", "x".repeat(301)));
    let mut json = read_json(&path);
    json["added_tokens"][0]["content"] = json!(long_token);
    write_json(&path, &json);
    let tokenizer = Tokenizer::open(&Source::Folder(model.folder.clone())).unwrap();
    for text in [&long_token, "<|im_start|>", "東京 a"] {
        let prompt = text.repeat(140_000 / text.len());
        let whole = tokenizer.encode(&prompt, true).unwrap();
        let within = |limit| tokenizer.encode_within(&prompt, true, limit).unwrap();
        assert_eq!(within(whole.len()).as_ref(), Some(&whole));
        // So few long tokens fit in a piece that its edges can account for all of them.
        assert!(text == long_token || within(whole.len() / 8).is_none());
    }
}
