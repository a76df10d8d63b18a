//! How `diff` pairs the cases of two runs, and what it asks of a case before it compares the sites.

use tpgate_evidence::{Backend, Hello};

use super::*;

/// A one-rank run whose cases have these names, and prompts that start with these ids.
fn with_cases(label: &str, cases: &[(&str, u32)]) -> Run {
    let mut run = Run { label: label.to_owned(), ..flat(1) };
    let sequences = &mut run.journals.get_mut(&Rank(0)).unwrap().sequences;
    let template = sequences.remove(0);
    for &(name, first) in cases {
        let mut sequence = Sequence { name: name.to_owned(), ..template.clone() };
        sequence.tokens[0] = TokenId(first);
        sequences.push(sequence);
    }
    run
}

fn outcomes(a: &Run, b: &Run, only: Option<&str>) -> Vec<String> {
    let cases = compared(a, b, only).unwrap().cases;
    cases.iter().map(|case| format!("{} {:?}", case.name, case.verdict)).collect()
}

#[test]
fn cases_are_paired_by_name_and_then_by_prompt() {
    let a = with_cases("a", &[("x", 1), ("y", 2), ("z", 3)]);
    let b = with_cases("b", &[("new", 4), ("renamed", 2), ("x", 3)]);
    assert_eq!(outcomes(&a, &b, None), ["x Fail", "renamed Pass", "z NotRun", "new NotRun"]);
    assert_eq!(outcomes(&a, &b, Some("y")), ["renamed Pass"]);
    assert_eq!(outcomes(&a, &b, Some("renamed")), ["renamed Pass"]);
    assert_refused(compared(&a, &b, Some("z")), &["a and b have no case with the same"]);
    assert_refused(compared(&a, &b, Some("neww")), &["selects nothing", "\"new\"?"]);
}

#[test]
fn a_case_that_only_one_run_has_is_no_pass() {
    let (one, two) = (with_cases("one", &[("x", 1)]), with_cases("two", &[("w", 2), ("x", 1)]));
    assert_reports(&one, &two, Outcome::Fail, &["only two has this case"]);
    assert_reports(&two, &one, Outcome::Fail, &["only two has this case"]);
    assert_eq!(outcomes(&one, &two, None), ["x Pass", "w NotRun"]);
    assert_eq!(outcomes(&one, &two, Some("x")), ["x Pass"]);
}

#[test]
fn two_lone_cases_are_compared_whatever_their_names() {
    let (a, b) = (with_cases("a", &[("x", 1)]), with_cases("b", &[("y", 2)]));
    assert_eq!(cause(&a, &b), Some((Check::Prompt, vec![], None, Some(0))));
    let words = ["the prompts differ at token 0", "b has id 2, with a prompt of 30"];
    assert_reports(&a, &b, Outcome::Fail, &words);
    assert_refused(compared(&a, &with_cases("idle", &[]), None), &["idle: it ran no case"]);
}

#[test]
fn a_token_belongs_to_the_prompt_if_it_does_in_either_run() {
    let changed = |at: usize, prompt_len, only: Option<usize>| {
        let run = edited(flat(3), |rank, it| {
            it.prompt_len = prompt_len;
            if only.is_none_or(|only| only == rank) {
                it.tokens[at] = TokenId(99);
            }
        });
        let (check, ranks, _, token) = cause(&flat(1), &run).unwrap();
        assert_eq!(token, Some(at));
        (check, ranks)
    };
    assert_eq!(changed(29, 20, None), (Check::Prompt, vec![]));
    assert_eq!(changed(30, 30, None), (Check::Output, vec![]));
    assert_eq!(changed(29, 30, Some(1)), (Check::Prompt, vec![1]));
    assert_eq!(changed(30, 30, Some(1)), (Check::Output, vec![1]));
}

#[test]
fn ranks_that_generate_different_tokens_still_have_their_sites_compared() {
    let run = edited(flat(3), |rank, it| {
        it.prompt_len = 30;
        it.tokens[30] = if rank == 1 { TokenId(99) } else { it.tokens[30] };
    });
    assert!(verdict(&flat(1), &run).cases[0].checks_run.contains(&Check::Parity));
}

#[test]
fn a_rank_that_did_not_run_the_case_is_the_only_finding() {
    let mut run = edited(flat(3), |_, it| {
        it.tokens[0] = TokenId(99);
        trace(it, MLP).input.clear();
    });
    run.journals.get_mut(&Rank(1)).unwrap().sequences.clear();
    assert_eq!(cause(&flat(1), &run), Some((Check::RollCall, vec![1], None, None)));
    let verdict = verdict(&flat(1), &run);
    assert_eq!((verdict.findings.len(), verdict.cases[0].precision), (1, None));
}

#[test]
fn a_failed_case_gets_no_note_that_its_sites_agree() {
    let good = flat(1);
    let sites = edited(flat(2), |_, it| _ = trace(it, MLP).result.insert(3, row(1.0)));
    let tokens = edited(flat(2), |_, it| it.tokens[35] = TokenId(99));
    assert!(verdict(&good, &sites).notes.is_empty() && verdict(&good, &tokens).notes.is_empty());
}

#[test]
fn the_noise_is_that_of_the_coarser_run_unless_both_are_exact_on_one_back_end() {
    let run = |precision, exact, backend: Backend| {
        let mut run = edited(flat_in(1, precision), |_, it| {
            it.numerics = Some(Numerics { precision, exact })
        });
        run.journals.get_mut(&Rank(0)).unwrap().hello = Some(Hello { backend, ..Hello::default() });
        run
    };
    let used = |a: &Run, b: &Run, asked| {
        compare([a, b], None, asked, UsersText::Shown).unwrap().cases[0].precision.unwrap()
    };
    let (exact, plain) =
        (run(Precision::Bf16, true, Backend::Cpu), run(Precision::Bf16, false, Backend::Cpu));
    assert_eq!(used(&exact, &exact, None), Precision::Fp32);
    assert_eq!(used(&exact, &run(Precision::Bf16, true, Backend::Cuda), None), Precision::Bf16);
    assert_eq!(used(&exact, &run(Precision::Fp16, true, Backend::Cpu), None), Precision::Bf16);
    assert_eq!(used(&plain, &plain, None), Precision::Bf16);
    assert_eq!(used(&plain, &plain, Some(Precision::Fp16)), Precision::Fp16);
}

#[test]
fn a_case_without_results_tokens_or_a_precision_is_refused() {
    let refused = |edit: fn(&mut Sequence), words| {
        let run = edited(flat(1), |_, it| edit(it));
        assert_refused(compared(&run, &run, None), &[words]);
    };
    refused(|it| it.sites.clear(), "has no layer's result");
    refused(|it| it.numerics = None, "no `model` line");
    refused(|it| (it.tokens, it.prompt_len) = (Vec::new(), 0), "no `fed` line");
}
