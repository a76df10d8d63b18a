//! A continuation against what its manifest expects.

use tpgate_base::{ids::TokenId, text};
use tpgate_evidence::Oracle;

fn folded(text: &str) -> String {
    // Going through capitals first folds letters such as ß, which have no single lower case.
    text.to_uppercase().to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Edit distance over the longer length, after folding case and collapsing white space.
pub fn ned(a: &str, b: &str) -> f64 {
    let (a, b) = (folded(a), folded(b));
    strsim::levenshtein(&a, &b) as f64 / a.chars().count().max(b.chars().count()).max(1) as f64
}

pub fn quoted(text: &str) -> String {
    format!("\"{}\"", text::printable(&text::shorten(text, 120)))
}

/// One message for each of the manifest's oracles that the output misses.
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
        let (distance, most) = (ned(text, wanted), oracle.thresholds.ned);
        if distance > most {
            misses.push(format!(
                "the text is {distance:.2} from `expected_continuation_text` in edit distance; the bound is {most}\ngot {}\nexpected {}",
                quoted(text),
                quoted(wanted)
            ));
        }
    }
    let has = |answer: &String| folded(text).contains(&folded(answer));
    if let Some(answers) = oracle.answers.as_ref().filter(|answers| !answers.iter().any(has)) {
        misses.push(format!(
            "the text has none of `expected_answers`\ngot {}\nexpected {}",
            quoted(text),
            quoted(&answers.join("\" or \""))
        ));
    }
    misses
}
