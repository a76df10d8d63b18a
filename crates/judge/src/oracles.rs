//! Compares generated tokens and text with the values that the manifest expects.

use tpgate_base::{ids::TokenId, text};
use tpgate_evidence::Oracle;

fn normalised(text: &str) -> String {
    // Converting to upper case first makes letters such as ß equal to their expanded form, ss.
    text.to_uppercase().to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The normalised edit distance: the Levenshtein distance divided by the length of the longer text.
/// Case is ignored, and each run of white space counts as one space.
pub fn ned(a: &str, b: &str) -> f64 {
    let (a, b) = (normalised(a), normalised(b));
    strsim::levenshtein(&a, &b) as f64 / a.chars().count().max(b.chars().count()).max(1) as f64
}

pub fn quoted(text: &str) -> String {
    format!("\"{}\"", text::printable(&text::shorten(text, 120)))
}

/// Returns one message for each of the manifest's expected outputs that is not met.
pub fn text_misses(oracle: &Oracle, tokens: Option<&[TokenId]>, text: Option<&str>) -> Vec<String> {
    let mut misses = Vec::new();
    if let Some((ids, wanted)) =
        tokens.zip(oracle.continuation_token_ids.as_deref()).filter(|(a, b)| a != b)
    {
        let at = ids.iter().zip(wanted).take_while(|(a, b)| a == b).count();
        let token =
            |ids: &[TokenId]| ids.get(at).map_or("nothing".to_owned(), |id| format!("id {id}"));
        misses.push(format!(
            "generated token {at} is {} where `expected_continuation_token_ids` has {}",
            token(ids),
            token(wanted)
        ));
    }
    let Some(text) = text else { return misses };
    if let Some(wanted) = &oracle.continuation_text {
        let (distance, bound) = (ned(text, wanted), oracle.thresholds.ned);
        if distance > bound {
            misses.push(format!(
                "the text is {distance:.2} from `expected_continuation_text` in edit distance; \
                 the bound is {bound}\ngot {}\nexpected {}",
                quoted(text),
                quoted(wanted)
            ));
        }
    }
    let has = |answer: &String| normalised(text).contains(&normalised(answer));
    if let Some(answers) = oracle.answers.as_ref().filter(|answers| !answers.iter().any(has)) {
        misses.push(format!(
            "the text has none of `expected_answers`\ngot {}\nexpected {}",
            quoted(text),
            quoted(&answers.join("\" or \""))
        ));
    }
    misses
}
