use tpgate_base::ids::{Op, Rank, Site, TokenId};
use tpgate_evidence::{
    Oracle, Real,
    audit::MeasuredChoice,
    cause::{Cause, Scaled, Setting},
    measurement::{Measurement, Phase, Reading, Stage, Statistic},
    probe::{Answer, Lean, Logprobs, Outcome, Request, Round, Sensitivity},
};

use super::*;
use crate::verdict::Outcome::{NotRun, Pass};

fn measured(error: f32, phase: Phase) -> Option<Measurement> {
    let readings = vec![Reading { phase, ..Reading::of_token(Statistic::Error, 2, error, 0.01) }];
    Some(Measurement { readings, ..Measurement::new(Site::LOGITS, Stage::Logprobs, Rank(0), 1) })
}

fn exchange(case: &str) -> Exchange {
    let prompt = [4, 5, 6].map(TokenId).to_vec();
    let answer = Answer {
        prompt_ids: Some(prompt.clone()),
        tokens: vec![TokenId(7)],
        text: "Paris".to_owned(),
        logprobs: vec![Logprobs::default()],
        ..Answer::default()
    };
    let request =
        Request { case: case.to_owned(), prompt, is_fixed: case == "fixed", ..Request::default() };
    let (chosen, likeliest, standing, place) = Default::default();
    let choice = MeasuredChoice {
        position: 3,
        chosen,
        likeliest,
        gap: Real(0.0),
        tie: Real(0.1),
        standing,
        place,
    };
    let own = Exchange::new(request, Outcome::Answered(answer));
    Exchange { measured: measured(0.01, Phase::Prefill), choices: vec![choice], ..own }
}

fn answer(round: &mut Round) -> &mut Answer {
    let Outcome::Answered(answer) = &mut round.exchanges[0].outcome else { panic!() };
    answer
}

fn lean(size: f32) -> Lean {
    Lean {
        phases: vec![Phase::Decode],
        tokens: 400,
        size: Real(size),
        bound: Real(0.03),
        cause: Some(Cause::Factor(Scaled::Output, 1.0 + size)),
        site: Some(Site::at(3, Op::Mlp)),
        ranks: vec![Rank(1)],
    }
}

fn judged(edit: impl FnOnce(&mut Round)) -> Verdict {
    let exchanges = ["chat", "chat", "fixed"].map(exchange).to_vec();
    let [at_half, at_nine_tenths, at_all] = [0.02, 0.04, 0.0801].map(Real);
    let sensitivity =
        vec![Sensitivity { phases: vec![Phase::Prefill], at_half, at_nine_tenths, at_all }];
    let mut round = Round { seed: 1, weight: 1, exchanges, lean: Some(lean(0.02)), sensitivity };
    edit(&mut round);
    judge(&ProbeRun { world: Some(2), round, ..ProbeRun::default() })
}

#[track_caller]
fn fails(check: Check, words: &str, edit: impl FnOnce(&mut Round)) -> Finding {
    let verdict = judged(edit);
    let cause = verdict.findings.first().expect("a finding").clone();
    assert!(verdict.verdict != Pass && verdict.reproduce.is_some());
    assert!(cause.check == check && cause.message.contains(words), "{cause:?}");
    cause
}

#[test]
fn a_pass_says_what_it_could_have_caught() {
    let verdict = judged(|_| {});
    assert_eq!((verdict.verdict, verdict.cases.len(), verdict.reproduce), (Pass, 2, None));
    assert!(
        verdict.cases.iter().all(|it| it.checks_run.len() == 4 && it.checks_not_run.is_empty())
    );
    assert_eq!(
        Vec::from_iter(verdict.cases.iter().map(|it| it.smallest_fault)),
        [None, Some(0.0801)]
    );
    assert!(
        verdict.notes[0].contains("3 answers, and 12 tokens")
            && verdict.notes[1].ends_with("8.1% at all")
    );
    assert!(judged(|it| it.lean = None).notes.last().unwrap().starts_with("no directions"));
}

#[test]
fn a_wrong_prompt_is_the_cause_whatever_else_is_wrong() {
    let other = |round: &mut Round| {
        round.lean = Some(lean(0.5));
        answer(round).prompt_ids = Some([4, 9, 6].map(TokenId).to_vec());
    };
    assert_eq!(fails(Check::Prompt, "another prompt", other).token_index, Some(1));
    fails(Check::Prompt, "counts 7 tokens", |it| answer(it).prompt_tokens = Some(7));
    let expected = Oracle { prompt_tokens: Some(2), ..Oracle::default() };
    fails(Check::Prompt, "`expected_prompt_tokens`", |it| {
        it.exchanges[1].request.oracle = Some(expected)
    });
}

#[test]
fn a_lean_beyond_its_bound_names_only_what_was_singled_out() {
    for size in [-0.05, f32::NAN] {
        let found = fails(Check::Parity, "rank 1 is wrong at layer 3 mlp, in decode", |it| {
            it.lean = Some(lean(size))
        });
        assert_eq!((found.site(), found.ranks), (Some(Site::at(3, Op::Mlp)), vec![Rank(1)]));
    }
    let unnamed = Lean { cause: None, site: None, ranks: Vec::new(), ..lean(0.05) };
    assert!(fails(Check::Parity, "no one cause", |it| it.lean = Some(unnamed)).ranks.is_empty());
}

#[test]
fn a_breach_has_its_position_and_phase_and_one_with_a_cause_comes_first() {
    let found = fails(Check::Parity, "token 2 on, after a cache hit", |it| {
        it.exchanges[1].measured = measured(0.1, Phase::AfterCacheHit)
    });
    assert_eq!((found.token_index, found.layer), (Some(2), None));
    fails(Check::Parity, "rope has a base of 10", |round| {
        round.exchanges.iter_mut().for_each(|it| it.measured = measured(f32::NAN, Phase::Prefill));
        round.exchanges[2].measured.as_mut().unwrap().cause =
            Some(Cause::Setting(Setting::RopeBase(10.0)));
    });
}

#[test]
fn a_wrong_choice_a_missed_answer_and_a_failed_request_are_findings() {
    assert_eq!(
        fails(Check::Output, "greedy", |it| it.exchanges[0].choices[0].gap = Real(0.2)).token_index,
        Some(0)
    );
    let expected = Oracle { answers: Some(vec!["Rome".to_owned()]), ..Oracle::default() };
    fails(Check::Output, "`expected_answers`", |it| {
        it.exchanges[0].request.oracle = Some(expected)
    });
    fails(Check::Runtime, "1 of its 2 requests", |it| {
        it.exchanges[1].outcome = Outcome::Failed("cut".to_owned())
    });
}

#[test]
fn what_was_not_seen_is_never_a_pass() {
    fails(Check::RollCall, "nothing was checked", |round| {
        round.exchanges.iter_mut().for_each(|it| it.measured = None)
    });
    let part = judged(|it| it.exchanges[1].outcome = Outcome::LeftOut("refused".to_owned()));
    assert_eq!(part.cases[0].verdict, NotRun);
    assert_eq!(judged(|it| it.exchanges[2].measured = None).cases[1].verdict, NotRun);
    let missed = judged(|round| {
        round.exchanges[0].request.follows_prefix = true;
        answer(round).cached_tokens = Some(0);
    });
    assert!(missed.cases[0].checks_not_run[0].why.contains("nothing from a prefix cache"));
}
