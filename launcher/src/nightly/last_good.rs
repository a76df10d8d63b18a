//! Says what has changed since the last night in which each case passed.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::text::shorten;
use tpgate_judge::verdict::Outcome;

use super::{
    history::History,
    night::{Entry, Night, Score},
};
use crate::serve::JUDGED_BY;

/// How many cases a line names.
const MAX_NAMED: usize = 4;

/// Long values are shown from near their first difference.
fn change(what: &str, now: &str, then: &str) -> String {
    let same = now.chars().zip(then.chars()).take_while(|(a, b)| a == b).count();
    let skipped = same.saturating_sub(60);
    let [now, then] =
        [now, then].map(|it| shorten(&String::from_iter(it.chars().skip(skipped)), 120));
    let dots = if skipped > 0 { "…" } else { "" };
    format!("{what} is {dots}{now} and was {dots}{then}")
}

/// The facts in which two jobs differ, such as a library's version.
pub fn fact_changes(now: &Entry, then: &Entry) -> Vec<String> {
    let [now, then] = [&now.facts, &then.facts];
    // A job that ended early, or a server without the tap, has only some facts.
    let is_alike = now.get(JUDGED_BY) == then.get(JUDGED_BY)
        && now.contains_key("hosts") == then.contains_key("hosts");
    let line = |name: &String| {
        let [now, then] =
            [now, then].map(|it| it.get(name).map(String::as_str).or(is_alike.then_some("unset")));
        (now? != then?).then(|| {
            change(&format!("`{name}`"), now.unwrap_or_default(), then.unwrap_or_default())
        })
    };
    BTreeSet::from_iter(now.keys().chain(then.keys())).into_iter().filter_map(line).collect()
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
    let line = |((what, now), (_, then)): ((&str, Option<String>), (_, Option<String>))| {
        now.zip(then).filter(|(now, then)| now != then).map(|(now, then)| change(what, &now, &then))
    };
    of_case.filter_map(line).chain(fact_changes(now.0, then.0)).collect()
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
