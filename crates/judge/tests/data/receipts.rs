//! What a log's receipts and error lines show about each rank.

use tpgate_evidence::{
    Check::{Chunks, Prompt, RollCall, Runtime},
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
    judge(&log, &Expected { share_gpu: true, ..world(3) }).passes();
}
