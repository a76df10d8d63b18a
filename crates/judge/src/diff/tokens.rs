//! Compares the two runs' tokens. They must be the same, and as many, unless rounding explains why
//! the runs chose differently.

use tpgate_base::ids::{Site, TokenId};
use tpgate_evidence::{Finding, FindingKind, Real, trace_journal::Sequence};
use tpgate_numerics::precision::Precision;

use super::run_case::{RunCase, TensorRole};
use crate::verdict::{CheckResult, Examined};

/// Two logits are a near tie if their gap, relative to the largest logit, is at most this many
/// times the noise level. `docs/figures.md` has the measurements of clean runs.
const TIE_MULTIPLE: f32 = 2.0;
/// Rounding moves all lanes of a sketch by about as much. A lane that moved this many times as far
/// as any other was moved by something else.
const MAX_LANE_MULTIPLE: f32 = 4.0;

pub fn prompts_differ(sides: &[RunCase; 2], position: usize) -> Finding {
    let [a, b] = sides.each_ref().map(|RunCase { run, sequence, text, .. }| {
        let token = sequence
            .tokens
            .get(position)
            .map_or("nothing".to_owned(), |id| text.id(*id, "a token there"));
        format!("{} has {token}, with a prompt of {} tokens", run.label, sequence.prompt_len)
    });
    let message = format!("the prompts differ at token {position}\n{a}\n{b}");
    Finding::new(FindingKind::WrongPrompt, [], message).at_token(position)
}

/// Whether a tap's recording ended after the tokens that the runs have in common.
pub fn recording_ends(sides: &[RunCase; 2], common_len: usize) -> bool {
    sides.iter().any(|side| side.sequence.is_cut && side.sequence.tokens.len() == common_len)
}

/// The `output` check. The runs have their first `common_len` tokens in common, and their traces
/// of those agree, with a relative error of about `noise`.
pub fn check(
    sides: &[RunCase; 2],
    common_len: usize,
    precision: Precision,
    noise: f32,
) -> CheckResult {
    let [a, b] = sides.each_ref().map(|side| side.sequence);
    if a.is_sampled || b.is_sampled {
        return CheckResult::not_run("its tokens are sampled, so two right runs need not agree");
    }
    let prompt_len = a.prompt_len.max(b.prompt_len);
    let fail = |position, message| {
        let finding = Finding::new(FindingKind::OutputDiffers, [], message).at_token(position);
        CheckResult::ran(Examined::records("generated token", 1), [finding])
    };
    let excuse = |what: &str, position: usize, tokens: [TokenId; 2]| {
        let choice = Choice { sides, position, tokens };
        choice.excuse(precision, noise).map_err(|why| {
            let id = |at: usize| sides[at].text.id(tokens[at], ["one token", "another"][at]);
            let [a, b] = [0, 1].map(|at| format!("{} has {}", sides[at].run.label, id(at)));
            fail(position, format!("{what} differ at token {position}\n{a}, and {b}\n{why}"))
        })
    };
    // The likeliest tokens are compared too, since a tap never sees the last token of an answer,
    // and since a run may be fed tokens that it did not choose.
    let mut last_choice = None;
    for (&position, &token) in a.likeliest.range(..=common_len) {
        let Some(&other) = b.likeliest.get(&position).filter(|other| **other != token) else {
            continue;
        };
        match excuse("the likeliest tokens", position, [token, other]) {
            Ok(why) => last_choice = (position == common_len).then_some(why),
            Err(failed) => return failed,
        }
    }
    if let (Some(&x), Some(&y)) = (a.tokens.get(common_len), b.tokens.get(common_len)) {
        return match excuse("the continuations", common_len, [x, y]) {
            Ok(why) => CheckResult::not_run(format!("{why}; nothing after it was compared")),
            Err(failed) => failed,
        };
    }
    if a.tokens.len() != b.tokens.len() && recording_ends(sides, common_len) {
        return CheckResult::not_run("a recording ends before the answer does");
    }
    let fed = |sequence: &Sequence| sequence.tokens.len() - usize::from(sequence.has_last_token);
    if a.tokens.len() != b.tokens.len() && fed(a) != fed(b) {
        let [short, long] = if a.tokens.len() == common_len { [0, 1] } else { [1, 0] };
        // A run that took the other side of a tie may have taken the token that ends an answer.
        if let Some(why) = last_choice.filter(|_| !sides[short].sequence.has_last_token) {
            return CheckResult::not_run(format!("{why}; nothing after it was compared"));
        }
        let message = format!(
            "{} stops after {common_len} tokens, and {} goes on to {}\n\
             either it was cut short, or the runs were given different limits on new tokens",
            sides[short].run.label,
            sides[long].run.label,
            sides[long].sequence.tokens.len()
        );
        return fail(common_len, message);
    }
    let generated = common_len - prompt_len;
    let none = (generated == 0).then_some("the runs do not both go on past the prompt");
    let generated = Examined::records("generated token", generated);
    CheckResult::ran(generated, []).unless_skipped(last_choice.or(none.map(str::to_owned)))
}

/// A position for which the two runs have different tokens.
struct Choice<'a> {
    sides: &'a [RunCase<'a>; 2],
    position: usize,
    tokens: [TokenId; 2],
}

impl Choice<'_> {
    /// Says why both tokens may be right, or else why they cannot be.
    fn excuse(&self, precision: Precision, noise: f32) -> Result<String, String> {
        let position = self.position;
        let is_unmeasured = |RunCase { sequence, .. }: &RunCase| {
            let measures = |token: &TokenId| {
                let unlisted = sequence.unlisted_gap.get(&position);
                sequence.top.get(&position).is_some_and(|top| {
                    let is_far = |gap: &f32| *gap > TIE_MULTIPLE * noise * top.scale();
                    top.ids.contains(token) || unlisted.is_some_and(is_far)
                })
            };
            sequence.is_adjusted && !self.tokens.iter().all(measures)
        };
        let mut gaps = Vec::new();
        for (side, token) in self.sides.iter().zip(self.tokens).filter(|it| !is_unmeasured(it.0)) {
            let (label, sequence) = (&side.run.label, side.sequence);
            let Some(top) = sequence.top.get(&position) else {
                if sequence.greedy.contains(&position)
                    || sequence.likeliest.get(&position) == Some(&token)
                {
                    continue;
                }
                return Err(format!(
                    "nothing shows that {label} took its largest logit; is it sampled?"
                ));
            };
            let bound = TIE_MULTIPLE * noise * top.scale();
            for (token, unnamed) in self.tokens.into_iter().zip(["the first", "the second"]) {
                let id = side.text.id(token, unnamed);
                let gap = top.gap(token).map(Real).ok_or_else(|| {
                    format!("{id} is not among the {} largest logits of {label}", top.ids.len())
                })?;
                if gap.exceeds(bound) {
                    return Err(format!(
                        "in {label}, {id} is {gap} below the largest logit; a near tie is at \
                         most {}",
                        Real(bound)
                    ));
                }
                gaps.push(gap);
            }
        }
        match gaps.into_iter().reduce(Real::worse) {
            Some(gap) => Ok(format!(
                "the runs take different sides of a near tie at token {position}, with a gap of {gap}"
            )),
            None if self.sides.iter().any(is_unmeasured) => Ok(format!(
                "the runs choose different tokens at token {position}, after penalties or biases \
                 that leave the gap between them unknown; `tpgate audit` judges each choice"
            )),
            None => self.excuse_without_gap(precision),
        }
    }

    /// Decides from what there is, if both runs chose greedily and neither recorded its top logits.
    fn excuse_without_gap(&self, precision: Precision) -> Result<String, String> {
        let position = self.position;
        let [a, b] = self.sides.each_ref().map(|side| side.sequence.likeliest.get(&position));
        // At a near tie in its golden, tpgate takes the golden's token and not its own.
        if a.is_some() && a == b {
            return Ok(format!("a run follows its golden at a near tie at token {position}"));
        }
        let unmeasured = "neither run recorded the gap between their logits";
        if precision == Precision::Fp32 {
            return Err(format!("{unmeasured}, and rounding in fp32 hardly ever changes a token"));
        }
        // Without traced logits, a difference is let through only if the runs did not go on with it.
        let went_on = self.sides.iter().zip(self.tokens);
        let went_on =
            went_on.filter(|(side, token)| side.sequence.tokens.get(position) == Some(token));
        match self.logits_moved_as_noise().or((went_on.count() < 2).then_some(true)) {
            Some(true) => Ok(format!(
                "the runs choose different tokens at token {position}, which rounding in \
                 {precision} may explain, but {unmeasured}"
            )),
            Some(false) => {
                Err(format!("{unmeasured}, and rounding does not explain their sketches"))
            }
            None => Err(format!("{unmeasured}, and the logits there were not traced")),
        }
    }

    /// Whether the lanes that hold the two tokens' logits differ between the runs, and by no more
    /// than the other lanes suggest. It is `None` unless both runs traced those logits.
    fn logits_moved_as_noise(&self) -> Option<bool> {
        let row = |side: &RunCase<'_>| {
            let rows = side.rows(Site::LOGITS, TensorRole::Result);
            rows.get(&self.position.checked_sub(1)?).map(|row| **row)
        };
        let (a, b) = (row(&self.sides[0])?, row(&self.sides[1])?);
        let (mut theirs, mut others) = (0.0f32, 0.0f32);
        for (lane, (x, y)) in a.lanes().iter().zip(b.lanes()).enumerate() {
            let holds_one = self.tokens.iter().any(|token| token.index() % a.lanes().len() == lane);
            let furthest = if holds_one { &mut theirs } else { &mut others };
            *furthest = furthest.max((x - y).abs());
        }
        Some(theirs > 0.0 && theirs <= MAX_LANE_MULTIPLE * others)
    }
}
