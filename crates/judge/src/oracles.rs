//! Compares generated tokens and text with the values that the manifest expects.

use tpgate_base::{ids::TokenId, text};
use tpgate_evidence::Oracle;

const THINK: &str = "<think>";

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

/// Whether `answer` occurs in `text`, and not only inside a longer run of ASCII letters or digits.
/// Other scripts get no such rule, since many of them put no spaces between words.
fn contains_answer(text: &str, answer: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric();
    let joins = |left: &str, right: &str| left.ends_with(is_word) && right.starts_with(is_word);
    text.char_indices().any(|(at, _)| {
        let (before, rest) = text.split_at(at);
        rest.strip_prefix(answer)
            .is_some_and(|after| !joins(before, answer) && !joins(answer, after))
    })
}

pub fn quoted(text: &str) -> String {
    format!("\"{}\"", text::printable(&text::shorten(text, 120)))
}

/// What is wrong with the length of the bare prompt, to follow the name of whoever counted it.
pub fn bare_prompt_miss(oracle: &Oracle, count: Option<usize>) -> Option<String> {
    let is_missed = |wanted: Option<usize>, holds: fn(&usize, &usize) -> bool| {
        wanted.filter(|wanted| !count.is_some_and(|count| holds(&count, wanted)))
    };
    let exact = is_missed(oracle.bare_prompt_tokens, usize::eq).map(|it| ("expected", it));
    let floor = is_missed(oracle.min_bare_prompt_tokens, usize::ge).map(|it| ("minimum", it));
    let (key, wanted) = exact.or(floor)?;
    let count = count.map_or("an unknown number of".to_owned(), |count| count.to_string());
    Some(format!(
        "has {count} prompt tokens without template or special tokens, where \
         `{key}_prompt_tokens` is {wanted}"
    ))
}

/// Returns one message for each of the manifest's expected outputs that is not met.
pub fn text_misses(oracle: &Oracle, tokens: Option<&[TokenId]>, text: Option<&str>) -> Vec<String> {
    let mut misses = Vec::new();
    let differ = |(ids, wanted): &(&[TokenId], &[TokenId])| match oracle.only_start {
        true => !ids.starts_with(wanted),
        false => ids != wanted,
    };
    if let Some((ids, wanted)) = tokens.zip(oracle.continuation_token_ids.as_deref()).filter(differ)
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
    if let Some((ids, wanted)) = tokens.zip(oracle.new_tokens).filter(|(ids, n)| ids.len() != *n) {
        misses.push(format!(
            "{} tokens were generated, and `reference_mode` calls for exactly {wanted}",
            ids.len()
        ));
    }
    let Some(text) = text else { return misses };
    if let Some(wanted) = &oracle.continuation_text {
        let length =
            if oracle.only_start { normalised(wanted).chars().count() } else { usize::MAX };
        let compared: String = normalised(text).chars().take(length).collect();
        let (distance, bound) = (ned(&compared, wanted), oracle.thresholds.ned);
        if distance > bound {
            misses.push(format!(
                "the text is {distance:.2} from `expected_continuation_text` in edit distance; \
                 the bound is {bound}\ngot {}\nexpected {}",
                quoted(text),
                quoted(wanted)
            ));
        }
    }
    let golden_thinks = oracle.golden.as_ref().is_some_and(|golden| golden.text.contains(THINK));
    if oracle.no_thinking && text.contains(THINK) && !golden_thinks {
        misses.push(format!(
            "the text has {THINK} although `enable_thinking` is false\ngot {}",
            quoted(text)
        ));
    }
    let has = |answer: &String| contains_answer(&normalised(text), &normalised(answer));
    if let Some(answers) = oracle.answers.as_ref().filter(|answers| !answers.iter().any(has)) {
        misses.push(format!(
            "the text has none of `expected_answers`\ngot {}\nexpected {}",
            quoted(text),
            quoted(&answers.join("\" or \""))
        ));
    }
    misses
}
