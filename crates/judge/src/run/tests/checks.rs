//! Tests that each check catches the faults that it exists for, and blames the right ranks.

use strum::VariantArray;
use tpgate_base::{
    digest::Digest,
    ids::{Rank, Site, TokenId},
};
use tpgate_evidence::{
    Call, Check, Check::*, DisputedRow, Event, Evidence, FindingKind, Oracle, Real, Reduction,
    Split, Task,
};
use tpgate_numerics::Sampling;

use super::fixtures::*;
use crate::{judge, ned};

#[test]
fn each_check_gives_its_finding_the_kind_of_the_fault() {
    for &check in Check::VARIANTS {
        let mut evidence = clean(4);
        let kind = match check {
            RollCall => {
                evidence.journals.remove(2);
                FindingKind::RankMissing
            }
            Prompt => {
                edit!(evidence, [2], Case(case) => case.prompt[3] = TokenId(5));
                FindingKind::WrongPrompt
            }
            Chunks => {
                edit!(evidence, [2], Receipt(receipt) => receipt.chunks.truncate(2));
                FindingKind::WrongChunks
            }
            Weights => {
                edit!(evidence, [2], Weights(weights) => weights.files.pop_first());
                FindingKind::WrongCheckpoint
            }
            Collective => {
                edit!(evidence, [2], Window(window) => window.results = Digest(1));
                FindingKind::WrongSum
            }
            Parity => {
                set_parity_error(&mut evidence, 2, MLP, error(3, 0.5));
                FindingKind::WrongPartial
            }
            Output => {
                edit!(evidence, [2], Output(output) => output.picks[1].own = TokenId(3));
                FindingKind::OutputDiffers
            }
            Runtime => {
                evidence.journals[2].events.insert(7, Event::Runtime("out of memory".into()));
                FindingKind::RuntimeError
            }
        };
        assert_eq!(fails(&evidence, check, &[2], "").kind, Some(kind), "{check}");
    }
}

#[test]
fn a_journal_or_receipt_from_another_run_rank_or_host_fails_the_roll_call() {
    for (evidence, words) in [
        (with!([2], Hello(hello) => hello.run_id = "another".into()), "never reported"),
        (with!([2], Hello(hello) => hello.rank = Rank(1)), "never reported"),
        (with!([2], Receipt(receipt) => receipt.run = 0), "receipt for another"),
        (with!([2], Receipt(receipt) => receipt.host.clear()), "receipt for another"),
    ] {
        fails(&evidence, RollCall, &[2], words);
    }
    let mut doubled = clean(4);
    doubled.journals.push(clean(4).journals.remove(1));
    fails(&doubled, RollCall, &[1], "doubled");
    let mut extra = clean(2);
    extra.journals.push(clean(3).journals.remove(2));
    edit!(extra, [2], Hello(hello) => hello.world = 2);
    fails(&extra, RollCall, &[2], "doubled");
}

#[test]
fn the_world_must_be_the_expected_one() {
    let short = with!(ALL, Agenda(agenda) => agenda.expected_world = Some(6));
    fails(&short, RollCall, &[4, 5], "each of ranks 4 and 5 is missing");
    assert_eq!(judge(&short).missing_ranks, [Rank(4), Rank(5)]);
    let long = with!(ALL, Agenda(agenda) => agenda.cases[0].expected_world = Some(3));
    fails(&long, RollCall, &[3], "rank 3 (node3, cpu) is one too many");
    assert!(judge(&long).missing_ranks.is_empty());
    assert!(passes(&with!(ALL, Agenda(agenda) => agenda.expected_world = Some(4))));
    let other_flags = with!([0], Agenda(agenda) => agenda.tiered = true);
    fails(&other_flags, RollCall, &[0], "other cases or flags");
}

#[test]
fn each_rank_needs_a_gpu_of_its_own_unless_sharing_was_asked_for() {
    let on = |gpus: [&str; 4]| {
        let mut evidence = with!(ALL, Hello(hello) => hello.device = gpus[hello.rank.0].into());
        edit!(evidence, ALL, Receipt(receipt) => receipt.device = gpus[receipt.rank.0].into());
        evidence
    };
    assert!(passes(&on(["a", "b", "c", "d"])));
    let mut shared = on(["a", "b", "c", "b"]);
    fails(&shared, RollCall, &[1, 3], "--share-gpu");
    edit!(shared, ALL, Agenda(agenda) => agenda.share_gpu = true);
    assert!(passes(&shared));
    fails(&on(["a", "none", "c", "d"]), RollCall, &[1], "no GPU");
    let mixed = with!([3], Hello(hello) => hello.collective = "nccl".into());
    fails(&mixed, RollCall, &[3], "another back end");
}

#[test]
fn a_wrong_prompt_is_shown_from_its_first_differing_token_and_no_output_is_judged() {
    let evidence = with!([0], Case(case) => case.prompt[17] = TokenId(5));
    let shown = "id 5 at 17: \"<109><110><111><112><113><114><115><116>[5]<118><119>\"";
    let cause = fails(&evidence, Prompt, &[0], shown);
    assert_eq!((cause.token_index, cause.chunk), (Some(17), Some(2)));
    assert_eq!(judge(&evidence).cases[0].checks_not_run[0].check, Output);
    assert_eq!(judge(&evidence).cases[0].prompt_token_ids[17], TokenId(117));
    let most = with!([1, 2, 3], Case(case) => case.prompt[0] = TokenId(5));
    fails(&most, Prompt, &[1, 2, 3], "<107>\"\nthe golden");
    let counted = with!(ALL, Case(case) => case.oracle.prompt_tokens = Some(24));
    let shown = "20 prompt tokens where `expected_prompt_tokens` is 24\nits prompt ends \"<100>";
    fails(&counted, Prompt, &ALL, shown);
    fails(&with!([1], Case(case) => case.settings.seed = 1), Prompt, &[1], "other settings");
    let other_oracle = with!([1], Case(case) => case.oracle.kv_cache_rows = Some(64));
    fails(&other_oracle, Prompt, &[1], "other oracles");
}

#[test]
fn without_an_oracle_ranks_are_compared_and_agreement_is_not_called_a_check() {
    let bare = || with!(ALL, Case(case) => case.oracle.golden = None);
    let case = judge(&bare()).cases.remove(0);
    assert_eq!(case.checks_run, [RollCall, Chunks, Weights, Collective, Parity, Runtime]);
    assert!(case.checks_not_run[0].why.starts_with("the ranks agree"));
    assert!(case.checks_not_run[1].why.starts_with("the repeats agree"));
    for (odd, blamed, words) in
        [(&[2][..], &[2][..], "than ranks 0, 1 and 3"), (&[2, 3], &ALL, "tied")]
    {
        let mut evidence = bare();
        edit!(evidence, odd.iter().copied(), Case(case) => case.prompt[3] = TokenId(5));
        fails(&evidence, Prompt, blamed, words);
    }
    let mut tiered = bare();
    edit!(tiered, ALL, Agenda(agenda) => agenda.tiered = true);
    fails(&tiered, Prompt, &[], "make one with: make it");
    assert!(passes(&with!(ALL, Agenda(agenda) => agenda.tiered = true)));
}

#[test]
fn chunks_must_cover_the_prompt_once_in_order_within_the_limit() {
    let replayed = with!([1], Receipt(receipt) => receipt.chunks[2].0 = 8);
    assert_eq!(fails(&replayed, Chunks, &[1], "at position 8").chunk, Some(2));
    for (evidence, words) in [
        (with!([1], Receipt(receipt) => receipt.chunks = vec![(0, 9), (9, 11)]), "limit is 8"),
        (with!([1], Receipt(receipt) => receipt.chunks.truncate(2)), "16 tokens"),
        (with!([1], Receipt(receipt) => receipt.digest = Digest(0)), "other tokens"),
        (with!([1], Case(case) => case.settings.chunk = 9), "chunks of 9"),
    ] {
        fails(&evidence, Chunks, &[1], words);
    }
    for (evidence, words) in [
        (with!(ALL, Case(case) => case.oracle.prefill_chunks = Some(2)), "3 launches"),
        (with!(ALL, Case(case) => case.oracle.prefill_chunk_limit = Some(7)), "limit is 7"),
        (with!(ALL, Case(case) => case.oracle.kv_cache_rows = Some(9)), "64 KV cache rows"),
    ] {
        fails(&evidence, Chunks, &ALL, words);
    }
}

#[test]
fn a_bad_copy_or_config_is_blamed_on_its_rank_even_rank_0() {
    let corrupt = |ranks: &[usize]| {
        with!(ranks.iter().copied(), Weights(weights) => {
            weights.files.get_mut("down").unwrap().1 = Digest(9)
        })
    };
    let words = "`down` in its copy is not that of ranks 1, 2 and 3";
    assert_eq!(fails(&corrupt(&[0]), Weights, &[0], words).site(), Some(MLP));
    let mut with_digests = corrupt(&[1, 2, 3]);
    let digests = [("o".to_owned(), Digest(1)), ("down".to_owned(), Digest(2))];
    edit!(with_digests, ALL, Case(case) => {
        case.oracle.golden.as_mut().unwrap().digests = digests.clone().into()
    });
    fails(&with_digests, Weights, &[1, 2, 3], "the golden was made from");
    let no_config = with!([0], Model(model) => model.setup.config.clear());
    fails(&no_config, Weights, &[0], "`head_dim` is absent and not 8");
    let exact = with!([2], Model(model) => model.setup.numerics.exact = true);
    fails(&exact, Weights, &[2], "runs in fp32 with --exact, and the rest in fp32");
}

#[test]
fn the_other_ranks_readings_decide_who_has_a_wrong_shard() {
    // Rank 2 owns the shard and rank 1 cross-checks it. The others read it once those two disagree.
    let disputed = |faulty: usize, slot: usize| {
        let mut evidence = with!([faulty], Weights(weights) => {
            weights.shards[slot].1.insert("o".into(), Digest(9))
        });
        edit!(evidence, [0, 3], Weights(weights) => {
            weights.shards.push((Rank(2), [("o".into(), Digest(2))].into()))
        });
        for rank in ALL {
            let values = Real::all(&[1.0, if rank == faulty { 3.0 } else { 2.0 }]);
            let row = DisputedRow {
                tensor: "o".into(),
                row: 5,
                first_column: 10,
                on_disk: false,
                values,
            };
            edit!(evidence, [rank], Weights(weights) => weights.disputed = Some(row.clone()));
        }
        evidence
    };
    let words =
        "its shard of `o` is not what the checkpoint gives\nrow 5, column 11 is 3e0 and not 2e0";
    assert_eq!(fails(&disputed(2, 0), Weights, &[2], words).site(), Some(ATTENTION));
    fails(&disputed(1, 1), Weights, &[1], "rank 2's shard");
    let lacking = with!([2], Weights(weights) => weights.shards[0].1.remove("o"));
    fails(&lacking, Weights, &[1, 2], "tied");
}

/// A run whose ranks hold results with these errors and digests, for token 9 at the attention.
fn split(errors: [f32; 4], digests: [u64; 4]) -> Evidence {
    let results: Vec<_> = digests.into_iter().map(Digest).zip(errors.map(Real)).collect();
    with!([0], Window(window) => if window.positions.start == 0 {
        window.sums[1].split = Some(Split { position: 9, results: results.clone() });
    })
}

#[test]
fn a_wrong_result_is_blamed_by_the_sum_and_else_by_its_bits() {
    let most = split([1.0, 1.0, 1.0, 0.0], [1, 1, 1, 0]);
    let cause = fails(&most, Collective, &[0, 1, 2], "layer 0 attention, chunk 1, token 9");
    assert_eq!((cause.site(), cause.chunk, cause.token_index), (Some(ATTENTION), Some(1), Some(9)));
    fails(&split([0.0; 4], [0, 0, 1, 0]), Collective, &[2], "its bits differ");
    fails(&split([1.0; 4], [0, 1, 0, 0]), Collective, &[1], "its bits differ");
    let alike = with!([0], Window(window) => window.sums[0].error = peak(3, 1e-3));
    fails(&alike, Collective, &ALL, "by 1.0e-3");
    let other_digest = with!([3], Window(window) => window.results = Digest(1));
    fails(&other_digest, Collective, &[3], "other all-reduce results");
    fails(&with!([1], Link(probes) => probes[0].wrong = 1), Collective, &[1], "link check");
    assert_eq!(crate::judge(&clean(2)).ranks[1].link.len(), 1);
}

#[test]
fn a_rank_in_another_call_is_named_and_one_that_gave_up_is_left_to_its_error() {
    let call = |site| Call::AllReduce(Reduction { site, start: 20, elements: 4 });
    let stopped = |odd: Call| {
        let mut evidence = clean(4);
        for journal in &mut evidence.journals {
            journal.events.insert(7, Event::OutOfStep(vec![call(MLP), odd, call(MLP), call(MLP)]));
        }
        evidence
    };
    let cause = fails(&stopped(call(Site::LOGITS)), Collective, &[1], "another collective call");
    assert_eq!((cause.site(), cause.chunk), (Some(MLP), None));
    let mut broken = stopped(Call::GaveUp);
    broken.journals[1].events.insert(7, Event::Runtime("out of memory".into()));
    fails(&broken, Runtime, &[1], "out of memory");
}

#[test]
fn parity_blames_the_ranks_that_the_recheck_confirms() {
    let rechecked = |world, error, wrong: fn(usize, usize) -> bool| {
        let mut evidence = clean(world);
        set_parity_error(&mut evidence, 1, MLP, error);
        rechecked(evidence, MLP, error, wrong)
    };
    let wrong = error(9, 0.3);
    let confirmed = rechecked(4, wrong, |checker, subject| subject == 1 && checker != 1);
    let words =
        "its partial is off by 3.0e-1; the bound here is 2.0e-4; within it: ranks 0, 2 and 3";
    let cause = fails(&confirmed, Parity, &[1], words);
    assert_eq!((cause.site(), cause.chunk, cause.token_index), (Some(MLP), Some(1), Some(9)));
    let ratios = &judge(&confirmed).cases[0].error_over_bound[2];
    assert_eq!((ratios.site, ratios.ranks[2]), (MLP, Some(Real(0.0))));
    assert!(ratios.ranks[1].unwrap().exceeds(1.0));
    fails(&rechecked(4, wrong, |_, _| true), Parity, &ALL, "off by");
    let only_the_accuser = |checker, subject| (checker, subject) == (0, 1);
    fails(&rechecked(4, wrong, only_the_accuser), Parity, &[0], "its own reference");
    fails(&rechecked(2, wrong, only_the_accuser), Parity, &[0, 1], "tied");
    fails(&rechecked(4, error(2, f32::NAN), |_, subject| subject == 1), Parity, &[1], "not finite");
}

#[test]
fn only_the_earliest_wrong_value_is_the_cause() {
    let both = |site, position| {
        let mut evidence = split([0.0, 0.0, 0.0, 1.0], [0, 0, 0, 1]);
        set_parity_error(&mut evidence, 1, site, error(position, 0.3));
        evidence
    };
    fails(&both(MLP, 7), Parity, &[1], "chunk 0");
    fails(&both(ATTENTION, 15), Parity, &[1], "chunk 1");
    fails(&both(Site::EMBED, 15), Parity, &[1], "other tokens were fed");
    fails(&both(MLP, 8), Collective, &[3], "chunk 1");
    assert_eq!(judge(&both(MLP, 8)).findings.len(), 1);
    let mut twice = both(MLP, 0);
    set_parity_error(&mut twice, 2, ATTENTION, error(8, 0.3));
    fails(&twice, Parity, &[1], "chunk 0");
}

#[test]
fn ranks_and_repeats_must_agree_on_the_output() {
    let other_pick = with!([2], Output(output) => output.picks[1].own = TokenId(3));
    assert_eq!(fails(&other_pick, Output, &[2], "picked id 3").token_index, Some(1));
    let other_logits = with!([2], Output(output) => output.logits_digest = Digest(1));
    fails(&other_logits, Output, &[2], "other logits");
    fails(&with!([2], Output(output) => output.text.clear()), Output, &[2], "other text");
    let repeat = |change: fn(&mut tpgate_evidence::Output)| {
        let mut evidence = clean(4);
        for journal in &mut evidence.journals {
            let Event::Output(output) = &mut journal.events[15] else { unreachable!() };
            change(output);
        }
        evidence
    };
    let other_token = repeat(|output| output.picks[1].taken = TokenId(3));
    fails(&other_token, Output, &[], "run 1 differs from run 0 at generated token 1");
    fails(&repeat(|output| output.logits_digest = Digest(1)), Output, &[], "other logits");
}

#[test]
fn the_output_must_meet_its_golden_except_at_a_near_tie() {
    let mut other = with!(ALL, Output(output) => output.picks[1].own = TokenId(9));
    fails(&other, Output, &[], "token 1 is id 9 where the golden has id 2");
    edit!(other, ALL, Case(case) => case.oracle.golden.as_mut().unwrap().steps[1].top[1].1 = 5.0);
    edit!(other, ALL, Output(output) => output.picks[1].golden_logits[1] = Real(5.0));
    assert!(passes(&other));
    for (evidence, words) in [
        (with!(ALL, Output(output) => output.picks[1].taken = TokenId(9)), "the golden has id 2"),
        (with!(ALL, Output(output) => output.picks[0].golden_logits[1] = Real(1.1)), "top logits"),
        (with!(ALL, Output(output) => output.picks[0].golden_logits.clear()), "NaN"),
    ] {
        fails(&evidence, Output, &[], words);
    }
}

#[test]
fn the_output_must_meet_each_oracle_of_its_manifest() {
    let expecting = |oracle: Oracle| with!(ALL, Case(case) => case.oracle = oracle.clone());
    let tokens = |ids| Oracle { continuation_token_ids: Some(ids), ..Oracle::default() };
    let text = |text: &str| Oracle { continuation_text: Some(text.into()), ..Oracle::default() };
    let answers = |answers| Oracle { answers: Some(answers), ..Oracle::default() };
    let mut exact = text("Paris, France");
    exact.thresholds.ned = 0.0;
    let either = answers(vec!["Rome".into(), "PARIS".into()]);
    for met in [tokens(ids([1, 2])), text(" PARIS \n france"), either, exact].map(expecting) {
        assert!(passes_check(&met, Output));
    }
    for (missed, words) in [
        (tokens(ids([1])), "token 1 is id 2 where `expected_continuation_token_ids` has nothing"),
        (text("Paris, Texas"), "expected \"Paris, Texas\""),
        (answers(vec!["Rome".into()]), "none of"),
    ] {
        fails(&expecting(missed), Output, &[], words);
    }
    assert_eq!((ned("Straße", "STRASSE"), ned("abcd", "abx"), ned("", "")), (0.0, 0.5, 0.0));
}

#[test]
fn each_token_must_be_one_that_the_settings_allow() {
    let sampled = |above, mass_above, relative| {
        let sampling = Some(Sampling { temperature: 1.0, top_k: 3, top_p: 0.9, min_p: 0.1 });
        let mut evidence = with!(ALL, Case(case) => {
            (case.settings.sampling, case.oracle.golden) = (sampling, None)
        });
        edit!(evidence, ALL, Output(output) => {
            let pick = &mut output.picks[1];
            pick.above = above;
            (pick.mass_above, pick.relative) = (Real(mass_above), Real(relative))
        });
        evidence
    };
    assert!(passes(&sampled(2, 0.9, 0.1)) && passes_check(&sampled(0, 0.0, 1.0), Output));
    fails(&sampled(3, 0.5, 0.5), Output, &[], "top_k");
    fails(&sampled(1, 0.91, 0.5), Output, &[], "top_p");
    fails(&sampled(1, 0.5, 0.09), Output, &[], "min_p");
    fails(&sampled(1, 0.5, f32::NAN), Output, &[], "min_p");
    fails(&with!(ALL, Output(output) => output.picks[0].above = 1), Output, &[], "greedy");
    fails(&with!(ALL, Output(output) => output.picks[0].finite = false), Output, &[], "not finite");
    fails(&with!(ALL, Case(case) => case.settings.eos = ids([1])), Output, &[], "call for 1");
    fails(&with!(ALL, Case(case) => case.settings.max_new_tokens = 3), Output, &[], "call for 3");
}

#[test]
fn an_embedding_is_judged_by_its_cosine() {
    let embedded = |values: &[f32]| {
        let mut evidence = with!(ALL, Output(output) => output.embedding = Real::all(values));
        edit!(evidence, ALL, Case(case) => {
            case.settings.task = Task::Embedding;
            case.oracle.golden.as_mut().unwrap().embedding = Some(vec![6.0, 8.0])
        });
        evidence
    };
    assert!(passes(&embedded(&[3.0, 4.0])));
    fails(&embedded(&[4.0, 3.0]), Output, &[], "is 0.9600000");
    fails(&embedded(&[3.0, 4.0, 0.0]), Output, &[], "cosine");
    fails(&embedded(&[3.0, f32::NAN]), Output, &[], "not finite");
    fails(&embedded(&[]), Output, &[], "not finite");
}

#[test]
fn a_sampled_case_needs_no_top_k_and_no_steps_in_its_golden() {
    let sampling = Some(Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 });
    assert!(passes(&with!(ALL, Case(case) => {
        case.settings.sampling = sampling;
        case.oracle.golden.as_mut().unwrap().steps.clear()
    })));
}

#[test]
fn one_rank_and_one_run_are_not_said_to_agree() {
    let mut evidence = clean(1);
    edit!(evidence, [0], Case(case) => (case.oracle.golden, case.settings.runs) = (None, 1));
    evidence.journals[0].events.drain(11..16);
    let case = judge(&evidence).cases.remove(0);
    assert_eq!(case.checks_not_run.len(), 3);
    assert!(case.checks_not_run.iter().all(|skipped| !skipped.why.contains("agree")));
}

#[test]
fn bad_shards_are_grouped_by_site_and_a_lone_rank_is_tied_with_nobody() {
    let corrupted = |world, tensors: &[(usize, &str)]| {
        let mut evidence = clean(world);
        for &(owner, name) in tensors {
            edit!(evidence, [owner], Weights(weights) => {
                weights.shards[0].1.insert(name.into(), Digest(99))
            });
        }
        evidence
    };
    fails(&corrupted(6, &[(1, "o"), (3, "o"), (5, "down")]), Weights, &ALL, "attention");
    assert!(
        !fails(&corrupted(1, &[(0, "o")]), Weights, &[0], "its shard").message.contains("tied")
    );
}
