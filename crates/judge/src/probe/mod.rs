//! `tpgate probe`: judges a server by its answers, and by what was measured of those.

mod case;
mod notes;
mod parity;
mod prompt;
#[cfg(test)]
mod tests;

use tpgate_evidence::{
    Check, Finding,
    probe::{Exchange, ProbeRun},
};

use self::case::Judged;
pub use self::notes::NO_DIRECTIONS;
use crate::{
    distribution::Skews,
    verdict::{RunInfo, Server, Verdict, VerdictBuilder},
};

pub fn judge(run: &ProbeRun) -> Verdict {
    let (round, threshold) = (&run.round, run.round.threshold());
    let (backend, collective) = ("server".to_owned(), "unknown".to_owned());
    let info =
        RunInfo { world_size: run.world.unwrap_or(0), backend, collective, ranks: Vec::new() };
    let mut verdict = VerdictBuilder::new(info);
    verdict.notes(notes::of(run));

    let breach = |it: &Exchange| it.measured.as_ref()?.breach(threshold);
    let drawn = round
        .exchanges
        .iter()
        .map(|it| (if breach(it).is_none() { &it.choices[..] } else { &[] }, None));
    let skews = Skews::default().find(drawn, round.weight);
    let mut cases = Vec::<Vec<Judged>>::new();
    for (exchange, skew) in round.exchanges.iter().zip(skews) {
        let judged = Judged { exchange, breach: breach(exchange), skew };
        match cases.iter_mut().find(|it| it[0].exchange.request.case == exchange.request.case) {
            Some(case) => case.push(judged),
            None => cases.push(vec![judged]),
        }
    }
    cases.iter().for_each(|requests| case::add(&mut verdict, run, requests));
    // A wrong prompt makes the rest wrong, and of the rest, a finding with a cause says the most.
    let has_cause = |it: &Finding| it.layer.is_some() || it.message.contains(parity::FITS);
    verdict.sort_findings(|it: &Finding| match it.check {
        Check::Prompt => 0,
        Check::Parity if has_cause(it) => 1,
        Check::Parity => 2,
        Check::Runtime => 3,
        _ => 4,
    });

    let mut verdict = verdict.finish();
    let (url, model, offered) = (run.url.clone(), run.served_model.clone(), run.offered.clone());
    verdict.server = Some(Server { url, model, offered, facts: run.facts.clone() });
    verdict.reproduce = (!verdict.findings.is_empty()).then(|| run.reproduce.clone());
    verdict
}
