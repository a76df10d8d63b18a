//! Parses the JSON result that an engine prints.

use serde_json::{Map, Value, from_value};

use crate::log::Answer;

#[derive(Debug, PartialEq)]
pub enum Json {
    Answer(Answer),
    /// The text mentions `token_ids`, but cannot be parsed as a result.
    Torn,
}

/// Returns `None` for text that is not JSON, and for JSON that is not a result, such as a
/// structured log record.
pub fn read(text: &str) -> Option<Json> {
    if !text.starts_with('{') {
        return None;
    }
    let parse = || {
        let mut fields: Map<String, Value> = serde_json::from_str(text)?;
        if !fields.contains_key("token_ids") && !fields.keys().eq(["text"]) {
            return Ok(None);
        }
        let token_ids = from_value(fields.remove("token_ids").unwrap_or_default())?;
        let text = fields.remove("text").or_else(|| fields.remove("generated"));
        let text = from_value(text.unwrap_or_default())?;
        serde_json::Result::Ok(Some(Json::Answer(Answer { token_ids, text })))
    };
    parse().unwrap_or_else(|_| text.contains("\"token_ids\"").then_some(Json::Torn))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;
    use tpgate_base::ids::TokenId;

    use super::*;

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn a_result_reads_back_whole_and_is_torn_if_cut(
            ids in prop::collection::vec(any::<u32>(), 0..9), text in ".{0,30}",
            cut in any::<prop::sample::Index>(),
        ) {
            let line = json!({"token_ids": ids, "decode_ms": 1.5, "text": text}).to_string();
            let token_ids = Some(ids.into_iter().map(TokenId).collect());
            let answer = Answer { token_ids, text: Some(text) };
            prop_assert_eq!(read(&line), Some(Json::Answer(answer)));
            let end = line.floor_char_boundary(12 + cut.index(line.len() - 12));
            prop_assert_eq!(read(&line[..end]), Some(Json::Torn));
        }
    }

    #[test]
    fn other_json_is_not_a_result() {
        assert_eq!(read(r#"{"text": "started", "level": "info"}"#), None);
        assert_eq!(read(r#"{"request": {"token_ids": [1]}}"#), None);
        assert_eq!(read(r#"{"token_ids": [-1]}"#), Some(Json::Torn));
    }
}
