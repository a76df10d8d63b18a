//! Judges the tokens that an engine chose, by its requests' sampling settings.

use tpgate_evidence::{Real, audit::MeasuredChoice};
use tpgate_numerics::Sampling;

use crate::{
    distribution::{FALSE_ALARM, Skew},
    verdict::UsersText,
};

const LIKELIEST: &str = "the likeliest token";

/// The position of a request's first wrong choice, or else of its skew, and what is wrong there.
pub fn first_wrong(
    choices: &[MeasuredChoice],
    sampling: Option<Sampling>,
    skew: Option<Skew>,
    text: UsersText,
) -> Option<(usize, String)> {
    let wrong =
        choices.iter().filter_map(|it| Some((it.position, wrong_choice(it, sampling, text)?)));
    wrong.min().or_else(|| skew.map(|it| (it.position, skew_message(it))))
}

fn wrong_choice(
    choice: &MeasuredChoice,
    sampling: Option<Sampling>,
    text: UsersText,
) -> Option<String> {
    let MeasuredChoice { position, gap, tie, .. } = *choice;
    let token = match choice.chosen.map(|it| text.id(it, "")) {
        Some(id) if !id.is_empty() => format!("token {position}, which is {id},"),
        _ => format!("token {position}"),
    };
    if gap.0 == f32::INFINITY {
        return Some(format!(
            "{token} is one that its request rules out there\nlook at `min_tokens`, the bad \
                 words and the allowed ids in the sampler"
        ));
    }
    let Some((sampling, standing)) = sampling.zip(choice.standing) else {
        return gap.exceeds(tie.0).then(|| {
            format!(
                "the greedy choice of {token} is not {}\nits logit is {gap} below the largest, \
                     after any penalties and biases; a tie here is at most {tie}",
                choice.likeliest.map_or(LIKELIEST.into(), |it| text.id(it, LIKELIEST))
            )
        });
    };
    Some(format!(
        "{token} is one that `{}` rules out\n{} tokens are likelier, and have {:.1}% of the \
             probability; it has {} times that of the likeliest",
        sampling.rules_out(&standing)?,
        standing.above,
        100.0 * standing.mass_above,
        Real(standing.relative)
    ))
}

fn skew_message(skew: Skew) -> String {
    let Skew { position, tokens, requests, favours_unlikely } = skew;
    let (which, cause) = match favours_unlikely {
        true => ("unlikely", "too high, or logits that are not the model's"),
        false => ("likely", "too low, or a filter that keeps too few"),
    };
    let from = match requests {
        1 => format!("from token {position} on"),
        _ => format!("in this request and the {} sampled before it", requests - 1),
    };
    format!(
        "the sampler draws {which} tokens more often than its settings allow\n{tokens} tokens show \
         it, {from}; a right sampler does this in at most one run of {:.0}\nlook for a temperature \
         that is {cause}",
        FALSE_ALARM.recip()
    )
}
