//! What a log's receipts and error lines show about each rank.

use tpgate_base::{digest::Digest, ids::TokenId};
use tpgate_evidence::{
    Check::{Chunks, Prompt, RollCall, Runtime},
    FindingKind::{RankMissing, WrongReceipt},
    Oracle,
};
use tpgate_judge::logs::Expected;
use tpgate_testing::files::{latin1, utf8_with_mark, utf16, utf16_big_endian};

use crate::{Assertions, log_lines::*};

const UNTAGGED: &str = "[trtmc.prefill] tokens=20 launches=1 max_chunk=20\n";

#[test]
fn a_log_without_receipts_fails() {
    judge("", &four_ranks()).misses(ALL);
    judge("all is well\n", &world(1)).blames(RollCall, &[0]);
}

#[test]
fn untagged_receipts_count_as_one_rank() {
    judge(UNTAGGED, &Expected { world: 1, ..four_ranks() }).passes();
    judge(UNTAGGED.repeat(4), &four_ranks()).fails();
}

#[test]
fn a_rank_beyond_the_world_size_is_blamed() {
    judge(receipts(&[0, 1, 2, 3, 4], 20), &four_ranks()).blames(RollCall, &[4]);
}

#[test]
fn each_repeat_is_checked() {
    judge(receipts(ALL, 20).repeat(3), &four_ranks()).passes();
    for (second, check, rank) in [
        (receipts(&[0, 2, 3], 20) + &receipts(&[1], 24), Prompt, 1),
        (receipts(&[0, 1, 3], 20), RollCall, 2),
        (receipts(&[3], 20), RollCall, 3),
    ] {
        judge(receipts(ALL, 20) + &second, &four_ranks()).blames(check, &[rank]);
    }
}

#[test]
fn without_an_expected_count_ranks_are_compared_and_the_verdict_says_so() {
    judge(receipts(&[0, 1, 2], 20) + &receipts(&[3], 24), &world(4)).blames(Prompt, &[3]);
    judge(receipts(ALL, 20), &world(4)).passes().says("no count is expected");
}

#[test]
fn a_torn_receipt_fails_beside_whole_ones() {
    let torn = "[1,2]<stderr>:[trtmc.prefill] tokens=20 launches=1";
    judge(receipts(ALL, 20) + torn, &four_ranks()).blames(RollCall, &[2]);
}

#[test]
fn echoed_text_cannot_stand_in_for_a_missing_rank() {
    let receipt = receipts(&[3], 20);
    for echo in [
        receipt.replace("stderr", "stdout"),
        format!("[1,0]<stdout>:{receipt}"),
        format!("[1,0]<stderr>:prompt\r{receipt}"),
        format!("+ engine --prompt '{receipt}"),
        format!("3: {UNTAGGED}"),
        result(0, &[7, 8], &format!("\n{receipt}")),
    ] {
        println!("the echo is {echo:?}");
        judge(receipts(&[0, 1, 2], 20) + &echo, &four_ranks()).misses(&[3]);
    }
}

#[test]
fn a_windows_log_with_colours_and_timestamps_is_read_in_any_usual_encoding() {
    let plain = receipts(&[0, 1, 2], 20) + "café\n" + &receipts(&[3], 24);
    let decorate = |line| format!("2026-12-25T03:00:00.1Z \x1b[32m{line}\x1b[0m\r\n");
    let log: String = plain.lines().map(decorate).collect();
    for encode in [utf8_with_mark, utf16, utf16_big_endian, latin1] {
        judge(encode(&log), &four_ranks()).blames(Prompt, &[3]).says("ci.log:5");
    }
}

fn cache_rows(ranks: &[usize], rows: usize) -> String {
    stderr(ranks, &format!("[trtmc] KV cache rows={rows} (bundle max=9)"))
}

/// Four ranks that must feed 65 tokens in two chunks of at most 64, into a cache of 256 rows.
fn two_chunks() -> Expected {
    let oracle = Oracle {
        prompt_tokens: Some(65),
        prefill_chunks: Some(2),
        prefill_chunk_limit: Some(64),
        kv_cache_rows: Some(256),
        ..Oracle::default()
    };
    Expected { oracle, ..world(4) }
}

#[test]
fn a_rank_that_chunks_the_prompt_differently_is_blamed() {
    let others = cache_rows(ALL, 256) + &chunked_receipts(&[0, 1, 2], 65, 2, 64);
    let log = |launches, longest| others.clone() + &chunked_receipts(&[3], 65, launches, longest);
    judge(log(2, 64), &two_chunks()).passes();
    for (launches, longest) in [(1, 65), (3, 32), (2, 32), (2, 40)] {
        judge(log(launches, longest), &two_chunks()).blames(Chunks, &[3]);
    }
}

#[test]
fn a_rank_whose_cache_size_is_wrong_or_not_logged_is_blamed() {
    for (caches, rank) in [
        (cache_rows(&[0], 2560) + &cache_rows(&[1, 2, 3], 256), 0),
        (cache_rows(&[0, 2, 3], 256), 1),
    ] {
        judge(caches + &chunked_receipts(ALL, 65, 2, 64), &two_chunks()).blames(Chunks, &[rank]);
    }
}

#[test]
fn an_error_fails_a_good_log_and_is_the_cause_of_missing_ranks() {
    let error = stderr(&[2], "[trt] ERROR: an illegal memory access was encountered");
    judge(receipts(ALL, 20) + &error, &four_ranks()).blames(Runtime, &[2]);
    judge(error, &four_ranks()).blames(Runtime, &[2]);
}

/// The receipt that tpgate itself prints, on one of three ranks.
fn ours(rank: usize) -> String {
    format!(
        "[tpgate.prefill] rank={rank} world=3 host=n device=cpu case=france run=0 tokens=20 \
         launches=1 max_chunk=20 kv_rows=256 digest=aaaaaaaaaaaaaaaa\n"
    )
}

#[test]
fn our_own_receipts_show_the_world_size_the_run_and_the_prompts_digest() {
    let with_third = |third: &str| ours(0) + &ours(1) + third;
    judge(with_third(&ours(2)), &world(3)).passes();
    for (third, check) in [
        (String::new(), RollCall),
        (ours(2).replace("aaaaaaaaaaaaaaaa", "bbbbbbbbbbbbbbbb"), Prompt),
        (ours(2).replace("world=3", "world=1"), RollCall),
        (ours(2).replace("run=0", "run=1"), RollCall),
    ] {
        assert_eq!(read(with_third(&third)).stated_world(), Some(3), "{third}");
        judge(with_third(&third), &world(3)).blames(check, &[2]);
    }
}

#[test]
fn our_own_receipts_for_another_case_do_not_count() {
    let spain = Expected { case: Some("spain".into()), ..world(3) };
    judge([0, 1, 2].map(ours).concat(), &spain).blames(RollCall, &[0, 1, 2]);
}

#[test]
fn ranks_that_share_a_gpu_are_blamed_unless_that_is_allowed() {
    let on = |rank, device| ours(rank).replace("cpu", device);
    let log = on(0, "GPU-a") + &on(1, "GPU-b") + &on(2, "GPU-a");
    judge(&log, &world(3)).blames(RollCall, &[0, 2]);
    judge(on(0, "GPU-a") + &on(1, "GPU-b") + &on(2, "GPU-c"), &world(3)).passes();
    judge(&log, &Expected { share_gpu: true, ..world(3) }).passes();
}

#[test]
fn our_own_receipts_are_judged_case_by_case() {
    let france = [0, 1, 2].map(ours).concat();
    let both = france.clone() + &france.replace("france", "spain");
    let names = |expected: &Expected| {
        let verdict = judge(&both, expected);
        Vec::from_iter(verdict.passes().cases.iter().map(|case| case.name.clone()))
    };
    assert_eq!(names(&world(3)), ["france", "spain"]);
    assert_eq!(names(&Expected { case: Some("spain".into()), ..world(3) }), ["spain"]);
    judge(&both, &world(3)).says("the log has several cases");
    judge(&france, &world(3)).omits("the log has several cases");
}

#[test]
fn the_verdict_lists_the_device_of_each_rank_in_the_world() {
    let verdict = judge([0, 1, 2, 3].map(ours).concat().replace("cpu", "GPU-a"), &world(3));
    let listed =
        verdict.ranks.iter().map(|info| format!("{} {} {}", info.rank, info.host, info.device));
    assert_eq!(Vec::from_iter(listed), ["0 n GPU-a", "1 n GPU-a", "2 n GPU-a"]);
}

#[test]
fn a_digest_is_compared_with_the_known_ids() {
    let ids = vec![TokenId(1); 20];
    let expected = Expected { prompt: Some(ids.clone()), ..world(3) };
    let wrong = [0, 1, 2].map(ours).concat();
    let right = wrong.replace("aaaaaaaaaaaaaaaa", &Digest::of_tokens(&ids).to_string());
    let verdict = judge(&right, &expected);
    assert_eq!(verdict.passes().checks_fully(Prompt).cases[0].prompt_token_ids, ids);
    let verdict = judge(&wrong, &expected);
    assert_eq!(verdict.blames(Prompt, &[0, 1, 2]).cases[0].prompt_token_ids, []);
    judge(&wrong, &world(3)).passes().says("only between receipts");
    judge(receipts(&[0, 1, 2], 20), &expected).passes().says("the receipts have no digest");
}

#[test]
fn one_receipt_and_no_expected_count_check_nothing_of_the_prompt() {
    let ran = |log: String, expected| judge(log, &expected).cases[0].checks_run.contains(&Prompt);
    assert!(!ran(receipts(&[0], 20), world(1)));
    assert!(ran(receipts(&[0], 20), Expected { world: 1, ..four_ranks() }));
    assert!(ran(receipts(&[0, 1], 20), world(2)));
}

#[test]
fn ranks_that_differ_with_no_majority_are_all_blamed_in_a_few_lines() {
    let all_differ = |world_size| {
        let log: String = (0..world_size).map(|rank| receipts(&[rank], 20 + rank)).collect();
        judge(log, &world(world_size))
    };
    all_differ(2).blames(Prompt, &[0, 1]).says("rank 1 had 21 prompt tokens; they differ");
    all_differ(8).omits(" more");
    all_differ(11).says("and 3 more");
}

#[test]
fn counts_that_no_chunking_gives_are_blamed() {
    let alone = |tokens, launches, longest| {
        judge(chunked_receipts(&[0], tokens, launches, longest), &world(1))
    };
    for (tokens, launches, longest) in [(0, 1, 0), (20, 0, 20), (20, 2, 20), (21, 2, 10)] {
        alone(tokens, launches, longest).blames(Chunks, &[0]).says("cannot have fed");
    }
    alone(20, 2, 19).passes();
    alone(20, 2, 10).passes();
}

#[test]
fn ranks_that_all_miss_the_expected_chunking_are_all_blamed() {
    let judged = |launches, longest| {
        judge(cache_rows(ALL, 256) + &chunked_receipts(ALL, 65, launches, longest), &two_chunks())
    };
    judged(1, 65).blames(Chunks, ALL).says("over the limit of 64");
    judged(3, 32).blames(Chunks, ALL).says("launches=3, not the expected 2");
}

#[test]
fn a_chunking_mismatch_points_at_the_odd_receipt_unless_the_prompts_differ() {
    let second = chunked_receipts(&[0, 1, 2], 20, 1, 20) + &chunked_receipts(&[3], 20, 2, 12);
    judge(receipts(ALL, 20) + &second, &four_ranks())
        .blames(Chunks, &[3])
        .says("launches=2 max_chunk=12")
        .says("ci.log:8)");
    let verdict = judge(receipts(&[0, 1, 2], 20) + &receipts(&[3], 24), &four_ranks());
    assert_eq!(verdict.findings.len(), 1);
}

#[test]
fn a_cache_must_hold_the_prompt_and_be_alike_on_all_ranks() {
    let judged = |caches: String| judge(caches + &receipts(ALL, 20), &four_ranks());
    judged(cache_rows(ALL, 20)).passes();
    judged(cache_rows(ALL, 19)).blames(Chunks, ALL).says("19 rows for 20 tokens");
    judged(cache_rows(&[0, 1, 2], 32) + &cache_rows(&[3], 64)).blames(Chunks, &[3]);
}

#[test]
fn max_sequence_length_is_compared_with_the_cache_or_listed_as_not_checked() {
    let expected = Expected { capacity: Some(256), ..four_ranks() };
    let judged = |caches: String| judge(caches + &receipts(ALL, 20), &expected);
    judged(cache_rows(ALL, 256)).passes().checks_fully(Chunks);
    judged(cache_rows(ALL, 128)).blames(Chunks, ALL);
    judged(cache_rows(&[0, 1, 2], 256)).passes().says("chunks (rank 3 wrote no `KV cache rows=`");
    judge(receipts(ALL, 20), &four_ranks()).passes().checks_fully(Chunks);
    let smaller = Expected { capacity: Some(128), ..world(3) };
    judge([0, 1, 2].map(ours).concat(), &smaller).blames(Chunks, &[0, 1, 2]);
}

#[test]
fn missing_receipts_come_with_the_advice_that_fits() {
    let advice = "is stderr in the log?";
    judge("all is well\n", &four_ranks()).says(advice);
    judge("Killed\n", &four_ranks()).omits(advice);
    judge(receipts(&[0], 20), &four_ranks()).omits(advice).omits("other cases");
    judge(ours(0), &Expected { case: Some("spain".into()), ..world(3) }).says("other cases");
    judge(receipts(ALL, 20) + UNTAGGED, &four_ranks()).fails();
    judge(UNTAGGED, &four_ranks()).says("a receipt has no rank");
}

#[test]
fn only_a_rank_with_too_few_receipts_is_missing() {
    let france = [0, 1, 2].map(ours).concat();
    for (log, kind, missing, words) in [
        (france.clone() + &ours(0) + &ours(1), RankMissing, &[2][..], "for 1 of the runs"),
        (france.clone() + &ours(2), WrongReceipt, &[], "for 2 of the runs"),
        (ours(0) + &ours(1) + &ours(2).replace("run=0", "run=1"), WrongReceipt, &[], "with run 1"),
    ] {
        let verdict = judge(log, &world(3));
        verdict.blames(RollCall, &[2]).misses(missing).says(words);
        assert_eq!(verdict.findings[0].kind, Some(kind));
    }
}

#[test]
fn a_receipt_whose_rank_contradicts_its_prefix_is_not_trusted() {
    let log = [0, 1, 2].map(ours).concat() + "[1,1]<stderr>:" + &ours(2);
    judge(log, &world(3)).blames(RollCall, &[1]).says("a rank prefix that does not fit");
}

#[test]
fn a_file_that_is_named_twice_is_not_a_repeat_and_a_compressed_one_is_refused() {
    let folder = tempfile::TempDir::new().unwrap();
    let paths = ["ci.log", "./ci.log", "err.gz"].map(|name| folder.path().join(name));
    std::fs::write(&paths[0], receipts(ALL, 20)).unwrap();
    std::fs::write(&paths[2], b"\x1f\x8b\x08\x00").unwrap();
    assert_eq!(tpgate_logs::read(&paths[..2]).unwrap().lines, 4);
    let error = tpgate_logs::read(&paths).err().unwrap();
    assert!(
        format!("{error:#}").ends_with("err.gz: cannot read it: it is compressed; unpack it first")
    );
}
