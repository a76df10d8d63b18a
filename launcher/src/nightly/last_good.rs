//! Says what has changed since the last night in which each case passed.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::text::shorten;
use tpgate_judge::verdict::{Outcome, Verdict};

use super::{
    history::History,
    night::{Entry, Night, Score},
};

/// How many cases a line names.
const MAX_NAMED: usize = 4;

/// The values that a run's ranks have for each fact, such as a library's version.
pub fn facts(verdict: &Verdict) -> BTreeMap<String, String> {
    let mut values = BTreeMap::<&str, BTreeSet<String>>::new();
    for info in &verdict.ranks {
        let place = [("hosts", info.host.clone()), ("devices", info.device.to_string())];
        let own = info.facts.iter().map(|(name, value)| (name.as_str(), value.clone()));
        for (name, value) in own.chain(place) {
            values.entry(name).or_default().insert(value);
        }
    }
    values
        .into_iter()
        .map(|(name, all)| (name.to_owned(), Vec::from_iter(all).join(", ")))
        .collect()
}

/// What a night did not record is not compared.
fn differences(now: (&Entry, &Score), then: (&Entry, &Score)) -> Vec<String> {
    let of_case = |score: &Score| {
        let checkpoint = score.checkpoint.clone().unwrap_or_default();
        [
            ("the checkpoint's revision", checkpoint.revision),
            ("the digest of the weights", checkpoint.digest.map(String::from)),
            ("the digest of the prompt", score.prompt_digest.map(String::from)),
            ("the digest of the logits", score.logits_digest.map(String::from)),
            ("the text", score.text.as_ref().map(|text| format!("{text:?}"))),
        ]
    };
    let of_case = of_case(now.1).into_iter().zip(of_case(then.1));
    let mut pairs: Vec<(String, String, String)> = of_case
        .filter_map(|((what, now), (_, then))| Some((what.to_owned(), now?, then?)))
        .collect();
    let (now, then) = (&now.0.facts, &then.0.facts);
    if !now.is_empty() && !then.is_empty() {
        for name in BTreeSet::from_iter(now.keys().chain(then.keys())) {
            let [now, then] = [now, then].map(|it| it.get(name).cloned().unwrap_or("unset".into()));
            pairs.push((format!("`{name}`"), now, then));
        }
    }
    let line = |(what, now, then): (String, String, String)| {
        // Long values are shown from near their first difference.
        let same = now.chars().zip(then.chars()).take_while(|(a, b)| a == b).count();
        let skipped = same.saturating_sub(60);
        let [now, then] =
            [now, then].map(|it| shorten(&String::from_iter(it.chars().skip(skipped)), 120));
        let dots = if skipped > 0 { "…" } else { "" };
        format!("{what} is {dots}{now} and was {dots}{then}")
    };
    pairs.into_iter().filter(|(_, now, then)| now != then).map(line).collect()
}

/// `earlier` has the nights on the same back end. A change that many cases share takes one line.
pub fn changes(night: &Night, earlier: &History) -> Vec<String> {
    let mut cases_of = BTreeMap::<_, Vec<String>>::new();
    for (job, score) in night.scores().filter(|(_, score)| score.verdict != Outcome::NotRun) {
        let key = job.key(&score.name);
        let last_good =
            earlier.get(&key).into_iter().flatten().rfind(|it| it.2.verdict == Outcome::Pass);
        let Some(&(old, old_job, old_score)) = last_good else { continue };
        let mut found = differences((job, score), (old_job, old_score));
        if found.is_empty() && score.verdict == Outcome::Fail && !old_job.facts.is_empty() {
            found.push("nothing that is recorded has changed".to_owned());
        }
        for what in found {
            cases_of.entry((&old.started, what)).or_default().push(key.clone());
        }
    }
    let line = |((started, what), cases): ((&String, String), Vec<String>)| {
        let more = cases.len().saturating_sub(MAX_NAMED);
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        let (day, named) =
            (started.get(..16).unwrap_or(started), &cases[..cases.len().min(MAX_NAMED)]);
        format!("since the pass of {}: {what} ({}{more})", day.replace('T', " "), named.join(", "))
    };
    cases_of.into_iter().map(line).collect()
}
