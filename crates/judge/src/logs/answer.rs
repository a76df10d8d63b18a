//! Compares one JSON result with what its case expects, and says which parts nothing vouches for.

use tpgate_base::ids::TokenId;
use tpgate_evidence::{Oracle, golden::Golden};
use tpgate_logs::log::{Answer, Log};
use tpgate_numerics::precision::Precision;

use super::Expected;
use crate::oracles::{ned, quoted, text_misses};

/// The generation settings that the manifest gives for a case.
pub struct Generation {
    pub max_new_tokens: usize,
    /// Whether decoding is greedy or seeded, in which case repeats must agree.
    pub repeatable: bool,
    pub runs: usize,
    /// This is `None` for quantised weights, whose tokens may differ from the golden's even where
    /// there is no near tie.
    pub precision: Option<Precision>,
}

/// What a tokenizer makes of some ids. An engine may print either form.
pub struct Decoded {
    pub text: String,
    pub with_special_tokens: String,
}

/// A comparison gives what is wrong as its error. Otherwise it gives what it could not check.
type Comparison<Unchecked = Option<String>> = Result<Unchecked, String>;

/// The ids of each result, and the golden's last token, which may be the end of the sequence.
pub fn ids_to_decode(log: &Log, oracle: &Oracle) -> impl Iterator<Item = Vec<TokenId>> {
    let results = log.answers.entries.keys().filter_map(|answer| answer.token_ids.clone());
    results.chain(golden(oracle).and_then(|golden| Some(vec![golden.steps.last()?.token])))
}

pub fn has_oracle(oracle: &Oracle) -> bool {
    wants_text(oracle) || wants_ids(oracle) || golden(oracle).is_some()
}

fn wants_ids(oracle: &Oracle) -> bool {
    oracle.continuation_token_ids.is_some() || oracle.new_tokens.is_some()
}

fn wants_text(oracle: &Oracle) -> bool {
    oracle.continuation_text.is_some() || oracle.answers.is_some()
}

fn golden(oracle: &Oracle) -> Option<&Golden> {
    oracle.golden.as_ref().filter(|golden| !golden.steps.is_empty())
}

pub fn compare(
    answer: &Answer,
    expected: &Expected,
    generation: &Generation,
) -> Comparison<Vec<String>> {
    let (oracle, limit) = (&expected.oracle, generation.max_new_tokens);
    let (ids, text) = (answer.token_ids.as_deref(), answer.text.as_deref());
    match ids {
        None if wants_ids(oracle) => Err("it has no `token_ids`".to_owned()),
        Some(ids) if !(limit.min(1)..=limit).contains(&ids.len()) => {
            Err(format!("it has {} tokens, and `max_new_tokens` is {limit}", ids.len()))
        }
        _ if text.is_none() && wants_text(oracle) => Err(NO_TEXT.to_owned()),
        _ => text_misses(oracle, ids, text).into_iter().next().map_or(Ok(()), Err),
    }?;
    let unchecked_ids = match (golden(oracle), ids.zip(generation.precision)) {
        (None, _) => None,
        (Some(golden), None) => text_against_golden(text, golden, oracle.thresholds.ned)?,
        (Some(golden), Some((ids, precision))) => {
            ids_against_golden(ids, golden, precision, limit, expected)?
        }
    };
    let unchecked_text = match ids.zip(text) {
        Some((ids, text)) => text_against_ids(text, ids, limit, expected)?,
        None => None,
    };
    // `expected_continuation_token_ids` vouches for every id, where the golden may not.
    let unchecked_ids = unchecked_ids.filter(|_| oracle.continuation_token_ids.is_none());
    Ok(unchecked_ids.into_iter().chain(unchecked_text).collect())
}

const NO_TEXT: &str = "it has no `text`";

fn text_against_golden(text: Option<&str>, golden: &Golden, bound: f64) -> Comparison {
    let text = text.ok_or(NO_TEXT)?;
    let distance = ned(text, &golden.text);
    if distance <= bound {
        return Ok(Some("the golden was compared with the text only, and not with ids".to_owned()));
    }
    let (text, wanted) = (quoted(text), quoted(&golden.text));
    Err(format!("{text} is {distance:.2} from the golden's {wanted}; the bound is {bound}"))
}

fn ids_against_golden(
    ids: &[TokenId],
    golden: &Golden,
    precision: Precision,
    limit: usize,
    expected: &Expected,
) -> Comparison {
    let (count, steps) = (ids.len(), golden.steps.len());
    // Only the first differing token is judged. After a near tie, the engine continues from a token
    // that the golden did not take, so the golden says nothing about the rest.
    if let Some((index, (&id, step))) =
        ids.iter().zip(&golden.steps).enumerate().find(|(_, (id, step))| **id != step.token)
    {
        if !golden.nearly_ties(step, id, precision) {
            return Err(format!(
                "generated token {index} is id {id} where the golden has id {}, and they are no \
                 near tie",
                step.token
            ));
        }
        return Ok((index + 1 < limit).then(|| {
            format!("the rest of the answer, after a near tie at generated token {index}")
        }));
    }
    if count == steps.min(limit) {
        return Ok(None);
    }
    // A golden that is shorter than `max_new_tokens` either ends in EOS, which an engine may leave
    // out, or was made with a lower limit. Only a tokenizer can tell which.
    let last = expected.decoded.get(&vec![golden.steps[steps - 1].token]);
    let ends_in_eos = last.map(|last| last.text.is_empty() && !last.with_special_tokens.is_empty());
    if count + 1 == steps && ends_in_eos.unwrap_or(steps < limit) {
        Ok(None)
    } else if ends_in_eos != Some(true) && ids.get(steps).is_some() {
        Ok(Some(format!("the answer from generated token {steps} on, where the golden has ended")))
    } else {
        Err(format!("it has {count} tokens, and the golden has {steps}"))
    }
}

/// Engines differ in the white space at the ends of a text, and in what they print for a character
/// of which they have only some bytes.
fn trimmed(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == char::REPLACEMENT_CHARACTER)
}

/// The text without a last word such as `<|im_end|>`. A golden's text has no special tokens.
fn without_end_marker(text: &str) -> &str {
    let marked = text.strip_suffix('>').and_then(|text| text.rsplit_once('<'));
    marked.filter(|(_, name)| !name.contains(' ')).map_or(text, |(before, _)| trimmed(before))
}

fn text_against_ids(text: &str, ids: &[TokenId], limit: usize, expected: &Expected) -> Comparison {
    let text = trimmed(text);
    let wrong =
        |wanted| format!("its text is {}, and its ids give {}", quoted(text), quoted(wanted));
    if let Some(decoded) = expected.decoded.get(ids) {
        let forms = [trimmed(&decoded.text), trimmed(&decoded.with_special_tokens)];
        return if forms.contains(&text) { Ok(None) } else { Err(wrong(&decoded.text)) };
    }
    let unchecked = "that the text is what the ids decode to; pass --model for the tokenizer";
    let agrees =
        |golden: &&Golden| ids.iter().zip(&golden.steps).all(|(id, step)| *id == step.token);
    let Some(golden) = golden(&expected.oracle).filter(agrees) else {
        return Ok(Some(unchecked.to_owned()));
    };
    let (wanted, bare) = (trimmed(&golden.text), without_end_marker(text));
    let (count, steps) = (ids.len(), golden.steps.len());
    let whole = count == steps || (count + 1 == steps && steps < limit);
    // Where one list of ids is the start of the other, so is its text.
    let fits = match whole {
        true => text == wanted || bare == wanted,
        false if ids.get(steps).is_some() => text.starts_with(wanted),
        false => wanted.starts_with(bare),
    };
    if fits { Ok((!whole).then(|| unchecked.to_owned())) } else { Err(wrong(&golden.text)) }
}
