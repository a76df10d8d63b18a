//! Tests of the log scanner on whole logs.

use proptest::{prelude::*, sample::select};
use tpgate_base::ids::TokenId;

use super::{
    prefix::tests::{STAMPED, TAGGED},
    *,
};

const RECEIPT: &str = "[trtmc.prefill] tokens=20 launches=1 max_chunk=20";

fn scanned(text: impl AsRef<[u8]>) -> Log {
    let mut log = Log::default();
    scan(&mut log, "log", None, text.as_ref()).unwrap();
    log
}

fn reporters(log: &Log) -> Vec<usize> {
    log.receipts.entries.values().flat_map(|ranks| ranks.keys().flatten()).map(|r| r.0).collect()
}

fn problems(text: &str) -> Vec<ProblemKind> {
    scanned(text).problems.iter().map(|problem| problem.kind).collect()
}

proptest! {
    #![proptest_config(tpgate_testing::seeded())]
    #[test]
    fn nothing_that_one_rank_prints_is_another_ranks_receipt(
        stamp in select(STAMPED), tag in select(TAGGED), imitated in select(TAGGED),
        before in "[ -~\r\t]{0,9}", inner in select(STAMPED),
    ) {
        let echo = format!("{before}{inner}{}{RECEIPT}", imitated.replace('R', "3"));
        let tag = stamp.to_owned() + &tag.replace('R', "0");
        prop_assert_eq!(reporters(&scanned(format!("{tag}{RECEIPT}\n{tag}{echo}\n"))), [0]);
    }

    #[test]
    fn ranks_that_write_in_pieces_are_read_in_any_interleaving(
        order in Just([0, 1, 2].repeat(10)).prop_shuffle(),
        tag in select(&[
            "[1,R]<stderr>:", "Fri Dec 25 03:00:00 2026[1,R]<stderr>:", "[1,R]<stderr>: ",
            "[R] ", "[defaultR]:",
        ][..]),
    ) {
        let (mut text, mut written) = (String::new(), [0; 3]);
        for rank in order {
            let line = format!("[trtmc] KV cache rows=|256|\n\
                |[trtmc.prefill] tokens=|2{rank}| launches=|1| max_chunk=|30|\n");
            let piece = line.split('|').nth(written[rank]).unwrap();
            text += &(tag.replace('R', &rank.to_string()) + piece);
            written[rank] += 1;
        }
        let log = scanned(text);
        prop_assert!(log.problems.is_empty() && log.cache_rows.entries[&256].len() == 3);
        prop_assert!(log.receipts.entries.keys().map(|prefill| prefill.tokens).eq([20, 21, 22]));
        prop_assert_eq!(reporters(&log), [0, 1, 2]);
    }

    #[test]
    fn a_damaged_receipt_is_never_read_as_more_than_one(
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6),
    ) {
        let mut bytes =
            format!("[1,0]<stderr>:{RECEIPT}\n{{\n\"token_ids\": [1]\n}}\n").into_bytes();
        for (at, byte) in edits {
            bytes.insert(at.index(bytes.len()), byte);
        }
        prop_assert!(reporters(&scanned(bytes)).len() <= 1);
    }
}

#[test]
fn a_receipt_on_stdout_or_in_a_result_is_the_models_text() {
    let result = format!(r#"{{"token_ids": [1], "text": "illegal memory access\n{RECEIPT}"}}"#);
    let log = scanned(format!("[1,0]<stdout>:{RECEIPT}\n[1,0]<stdout>:{result}\n"));
    assert!(
        log.receipts.entries.is_empty() && log.problems.is_empty() && log.quoted_receipt.is_some()
    );
}

#[test]
fn a_receipt_that_is_never_finished_is_torn() {
    for begun in [&RECEIPT[..23], RECEIPT] {
        let log = scanned(format!("[1,2]<stderr>:{begun}[1,3]<stderr>:{RECEIPT}\n"));
        assert_eq!(
            (log.problems[0].kind, log.problems[0].rank),
            (ProblemKind::TornReceipt, Some(Rank(2)))
        );
    }
}

#[test]
fn a_long_result_is_whole_although_its_tag_is_repeated_in_it() {
    assert_eq!(problems(r#"[1,0]<stdout>:{"token_ids": [1, [1,0]<stdout>:2]}"#), []);
}

#[test]
fn a_receipt_after_a_progress_bar_is_read() {
    assert_eq!(reporters(&scanned(format!("[2] \r50%\r100%\r{RECEIPT}\r\n"))), [2]);
}

#[test]
fn a_receipt_under_another_launchers_tag_is_a_problem() {
    assert_eq!(
        problems(&format!("[1,0]<stderr>:{RECEIPT}\n3: {RECEIPT}")),
        [ProblemKind::MismatchedPrefix]
    );
}

#[test]
fn an_indented_result_is_read_and_hides_nothing() {
    let log = scanned(format!(
        "{{\n \"timing\": {{\n }},\n{RECEIPT}\n \"token_ids\": [\n 7,\n 8\n ],\n \
         \"text\": \"{{\"\n}}\n"
    ));
    let answer = log.answers.entries.keys().next().unwrap();
    assert_eq!(answer.token_ids.as_deref(), Some(&[TokenId(7), TokenId(8)][..]));
    assert_eq!(log.receipts.entries.len(), 1);
}
