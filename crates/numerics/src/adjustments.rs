//! What a request's settings do to its logits before a token is chosen from them: biases, penalties
//! and tokens that are ruled out. vLLM and transformers apply them in this order.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use tpgate_base::ids::TokenId;

/// Each of these leaves a larger logit of one token at least as large as a smaller one of it, so
/// bounds on the logits can be adjusted as the logits are.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Adjustments {
    /// A bias is added to the last token of its word, where the others come just before.
    biases: Vec<(Vec<TokenId>, f32)>,
    repetition_penalty: Option<f32>,
    frequency_penalty: f32,
    presence_penalty: f32,
    bad_words: Vec<Vec<TokenId>>,
    /// Whether a word may begin in the prompt, as in transformers and not in vLLM.
    words_start_in_prompt: bool,
    no_repeat_ngram_size: usize,
    suppressed: Vec<Suppressed>,
    /// If it is given, no other token may be chosen.
    allowed: Option<Vec<TokenId>>,
    /// The prompt with its padding, if that is what the engine's processors see.
    padded_prompt: Option<Vec<TokenId>>,
    /// How many of its first tokens the repetition penalty leaves out.
    unpenalised: usize,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Suppressed {
    tokens: Vec<TokenId>,
    /// They may be chosen again once this many tokens have been generated.
    until: Option<usize>,
}

/// Ids beyond the vocabulary are ignored.
fn change(logits: &mut [f32], token: TokenId, to: impl FnOnce(f32) -> f32) {
    if let Some(logit) = logits.get_mut(token.index()) {
        *logit = to(*logit);
    }
}

pub fn penalise_repeats(logits: &mut [f32], seen: &BTreeSet<TokenId>, penalty: f32) {
    for &token in seen {
        change(logits, token, |logit| if logit < 0.0 { logit * penalty } else { logit / penalty });
    }
}

impl Adjustments {
    pub fn change_nothing(&self) -> bool {
        let repetition_penalty = self.repetition_penalty.filter(|penalty| *penalty == 1.0);
        let (padded_prompt, unpenalised) = (self.padded_prompt.clone(), self.unpenalised);
        *self == Self { repetition_penalty, padded_prompt, unpenalised, ..Self::default() }
    }

    pub fn may_raise_a_logit(&self) -> bool {
        self.biases.iter().any(|(_, bias)| *bias > 0.0)
            || self.repetition_penalty.is_some_and(|penalty| penalty < 1.0)
            || self.frequency_penalty.min(self.presence_penalty) < 0.0
    }

    /// Adjusts rows of logits for the token that follows `generated`.
    pub fn apply(&self, rows: &mut [&mut [f32]], prompt: &[TokenId], generated: &[TokenId]) {
        if self.change_nothing() {
            return;
        }
        let all = [self.padded_prompt.as_deref().unwrap_or(prompt), generated].concat();
        let before = if self.words_start_in_prompt { &all[..] } else { generated };
        let completed = |word: &[TokenId]| {
            word.split_last().filter(|(_, start)| before.ends_with(start)).map(|(last, _)| *last)
        };
        let penalty = self.repetition_penalty.filter(|penalty| *penalty != 1.0);
        let seen =
            penalty.iter().flat_map(|_| all.iter().skip(self.unpenalised)).copied().collect();
        let mut counts = BTreeMap::<TokenId, f32>::new();
        generated.iter().for_each(|token| *counts.entry(*token).or_default() += 1.0);

        let mut banned = Vec::from_iter(self.bad_words.iter().filter_map(|word| completed(word)));
        let is_on = |it: &&Suppressed| it.until.is_none_or(|until| generated.len() < until);
        banned.extend(self.suppressed.iter().filter(is_on).flat_map(|it| &it.tokens));
        if self.no_repeat_ngram_size > 0 {
            let ngrams = all.windows(self.no_repeat_ngram_size).filter_map(<[_]>::split_last);
            banned.extend(ngrams.filter(|(_, start)| all.ends_with(start)).map(|(last, _)| last));
        }
        for logits in rows {
            for (token, bias) in self.biases.iter().filter_map(|it| Some((completed(&it.0)?, it.1)))
            {
                change(logits, token, |logit| logit + bias);
            }
            penalise_repeats(logits, &seen, penalty.unwrap_or(1.0));
            for (&token, count) in &counts {
                let (frequency, presence) = (self.frequency_penalty, self.presence_penalty);
                change(logits, token, |logit| logit - frequency * count - presence);
            }
            banned.iter().for_each(|token| change(logits, *token, |_| f32::NEG_INFINITY));
            if let Some(allowed) = &self.allowed {
                let before = logits.to_vec();
                logits.fill(f32::NEG_INFINITY);
                allowed.iter().for_each(|it| change(logits, *it, |_| before[it.index()]));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NEVER: f32 = f32::NEG_INFINITY;

    /// The logits 4, 4, -4 and 4 after the prompt 0, 2 and the answer 1, 1.
    fn adjusted(settings: Value) -> [f32; 4] {
        let adjustments: Adjustments = serde_json::from_value(settings).unwrap();
        let mut logits = [4.0, 4.0, -4.0, 4.0];
        adjustments.apply(&mut [&mut logits], &[0, 2].map(TokenId), &[TokenId(1); 2]);
        logits
    }

    #[test]
    fn a_repetition_penalty_counts_the_prompt_and_comes_after_the_bias() {
        let settings = json!({"repetition_penalty": 2, "biases": [[[0], 2], [[99], 1]]});
        assert_eq!(adjusted(settings), [3.0, 2.0, -8.0, 4.0]);
        let padded = json!({"repetition_penalty": 2, "padded_prompt": [3, 0, 2]});
        assert_eq!(adjusted(padded)[3], 2.0);
        let skipped =
            json!({"repetition_penalty": 2, "padded_prompt": [3, 0, 2], "unpenalised": 1});
        assert_eq!(adjusted(skipped)[3], 4.0);
    }

    #[test]
    fn frequency_and_presence_count_only_the_answer() {
        let settings = json!({"frequency_penalty": 1, "presence_penalty": 0.5});
        assert_eq!(adjusted(settings), [4.0, 1.5, -4.0, 4.0]);
    }

    #[test]
    fn a_token_is_ruled_out_only_where_its_setting_says() {
        let until = |count: usize| json!({"suppressed": [{"tokens": [3], "until": count}]});
        assert_eq!([adjusted(until(3))[3], adjusted(until(2))[3]], [NEVER, 4.0]);
        let words = json!([[1, 0], [0, 2], [2, 1, 1, 3]]);
        assert_eq!(adjusted(json!({"bad_words": words})), [NEVER, 4.0, -4.0, 4.0]);
        assert_eq!(adjusted(json!({"bad_words": words, "words_start_in_prompt": true}))[3], NEVER);
        assert_eq!(adjusted(json!({"no_repeat_ngram_size": 2})), [4.0, NEVER, -4.0, 4.0]);
        assert_eq!(adjusted(json!({"allowed": [2, 99]})), [NEVER, NEVER, -4.0, NEVER]);
    }
}
