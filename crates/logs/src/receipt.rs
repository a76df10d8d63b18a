//! Parses the two kinds of receipt line: TensorRT-Model-Connect's and tpgate's.

use std::collections::BTreeMap;

use tpgate_base::{digest::Digest, ids::Rank};

use crate::log::{Prefill, TpgateFields};

const TRTMC_MARKER: &str = "[trtmc.prefill]";
const TPGATE_MARKER: &str = "[tpgate.prefill]";

/// The rank, run, host and device that a `[tpgate.prefill]` receipt names as its source.
#[derive(Debug, PartialEq)]
pub struct Origin {
    pub rank: Rank,
    pub run: usize,
    pub host_and_device: (String, tpgate_evidence::DeviceId),
}

#[derive(Debug, PartialEq)]
pub enum ParsedReceipt {
    Complete(Prefill, Option<Origin>),
    /// The text starts like a receipt, but is cut short or mixed with other output.
    Torn,
    /// A complete receipt follows an unfinished line, so the rank that wrote it is unknown.
    AfterPartialLine,
    /// The text only mentions a receipt, as an echoed prompt might.
    Quoted,
}

/// Returns `None` if the text contains no part of a receipt.
pub fn read(text: &str) -> Option<ParsedReceipt> {
    let markers = [TRTMC_MARKER, TPGATE_MARKER];
    // Ten characters are enough to tell a marker from `[tpgate]`, `[trtmc]` and `[trtmc.perf]`.
    let starts_alike = |marker: &&str| text.starts_with(&marker[..10]);
    let begun = |marker: &&str| text.starts_with(marker) || marker.starts_with(text);
    if markers
        .iter()
        .any(|marker| starts_alike(marker) && (begun(marker) || text[1..].contains('[')))
    {
        return Some(parse(text).unwrap_or(ParsedReceipt::Torn));
    }
    let (before, rest) =
        text.split_at(markers.iter().filter_map(|marker| text.rfind(marker)).max()?);
    let set_apart = before.ends_with([' ', '\t', '"', '\'', '`', '='])
        && !before.ends_with(">: ")
        && !before.ends_with("] ");
    Some(if set_apart || parse(rest).is_none() {
        ParsedReceipt::Quoted
    } else {
        ParsedReceipt::AfterPartialLine
    })
}

fn parse(text: &str) -> Option<ParsedReceipt> {
    let mut words = text.split_ascii_whitespace();
    let marker = words.next().filter(|marker| [TRTMC_MARKER, TPGATE_MARKER].contains(marker))?;
    let mut fields = BTreeMap::new();
    // Unknown fields are allowed, since a later release may add some. Brackets, words without `=`
    // and repeated fields are the signs of interleaved output.
    for word in words {
        let (key, value) = word.split_once('=').filter(|_| !word.contains(['[', ']']))?;
        if fields.len() > 64 || fields.insert(key, value).is_some() {
            return None;
        }
    }
    let word = |key| fields.get(key).copied().filter(|value| (1..=1024).contains(&value.len()));
    let number = |key| word(key)?.parse::<usize>().ok();
    let (mut tpgate, mut origin) = (None, None);
    if marker == TPGATE_MARKER {
        let digest = word("digest").filter(|digits| digits.len() == 16)?;
        tpgate = Some(TpgateFields {
            case: word("case")?.to_owned(),
            world: number("world")
                .filter(|world| (1..=tpgate_base::ids::MAX_RANKS).contains(world))?,
            kv_rows: number("kv_rows")?,
            digest: Digest::try_from(digest.to_owned()).ok()?,
        });
        let host_and_device = (word("host")?.to_owned(), word("device")?.into());
        origin = Some(Origin { rank: Rank(number("rank")?), run: number("run")?, host_and_device });
    }
    let (tokens, chunks) = (number("tokens")?, Some((number("launches")?, number("max_chunk")?)));
    Some(ParsedReceipt::Complete(Prefill { tokens, chunks, tpgate }, origin))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tpgate_base::text::word;

    use super::*;
    use tpgate_evidence::Receipt;

    fn receipts() -> impl Strategy<Value = Receipt> {
        let names = ("\\PC{1,12}", "\\PC{1,12}", "\\PC{1,12}");
        let chunks = prop::collection::vec((0..1usize, 1..99usize), 1..5);
        (names, 0..64usize, 0..9usize, any::<u64>(), chunks).prop_map(
            |((host, device, case), rank, run, digest, chunks)| {
                let (rank, digest) = (Rank(rank), Digest(digest));
                Receipt {
                    rank,
                    world: 64,
                    host,
                    device: device.into(),
                    case,
                    run,
                    kv_rows: 256,
                    kv_rows_used: Vec::new(),
                    digest,
                    chunks,
                }
            },
        )
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn our_receipt_reads_back_as_it_was_written(r in receipts()) {
            let case = word(&r.case);
            let tpgate = Some(TpgateFields { case, world: 64, kv_rows: 256, digest: r.digest });
            let chunks = Some((r.chunks.len(), r.max_chunk()));
            let prefill = Prefill { tokens: r.tokens(), chunks, tpgate };
            let host_and_device = (word(&r.host), word(&r.device.to_string()).into());
            let origin = Origin { rank: r.rank, run: r.run, host_and_device };
            let expected = ParsedReceipt::Complete(prefill, Some(origin));
            prop_assert_eq!(read(&r.to_string()), Some(expected));
        }

        #[test]
        fn a_receipt_cut_anywhere_is_torn(
            receipt in receipts(), cut in any::<prop::sample::Index>(),
        ) {
            let line = receipt.to_string();
            let start = &line[..10 + cut.index(line.len() - 10)];
            prop_assert_eq!(read(start), Some(ParsedReceipt::Torn));
            let mixed = format!("{start}[1,2]<stderr>:{line}");
            prop_assert_eq!(read(&mixed), Some(ParsedReceipt::Torn));
        }

        #[test]
        fn a_receipt_after_other_text_is_never_whole(
            before in "\\PC{1,20}", receipt in receipts(),
        ) {
            prop_assume!(!before.trim().is_empty());
            let parsed = read(&format!("{before}{receipt}"));
            let whole = matches!(parsed, Some(ParsedReceipt::Complete(..)));
            prop_assert!(!whole);
        }
    }

    #[test]
    fn only_a_receipt_run_into_by_other_output_counts_against_the_log() {
        let line = "[trtmc.prefill] tokens=20 launches=1 max_chunk=20";
        for (text, wanted) in [
            (format!("loading...{line}"), Some(ParsedReceipt::AfterPartialLine)),
            (format!("loading[1,2]<stderr>: {line}"), Some(ParsedReceipt::AfterPartialLine)),
            (format!("prompt: {line}"), Some(ParsedReceipt::Quoted)),
            ("[trtmc.prefill_timing] ms=3".to_owned(), None),
            (line.replace("=20 ", "=99999999999999999999 "), Some(ParsedReceipt::Torn)),
        ] {
            assert_eq!(read(&text), wanted, "{text}");
        }
    }
}
