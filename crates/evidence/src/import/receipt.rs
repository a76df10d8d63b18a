//! The two receipt lines: TensorRT-Model-Connect's and ours.

use std::collections::BTreeMap;

use tpgate_base::{digest::Digest, ids::Rank};

use crate::log::{Own, Prefill};

const THEIRS: &str = "[trtmc.prefill]";
const OURS: &str = "[tpgate.prefill]";

/// What our own receipt says of its writer.
#[derive(Debug, PartialEq)]
pub struct Signature {
    pub rank: Rank,
    pub run: usize,
    pub seat: (String, crate::DeviceId),
}

#[derive(Debug, PartialEq)]
pub enum Reading {
    Whole(Prefill, Option<Signature>),
    /// It starts as a receipt and is not one.
    Torn,
    /// A whole receipt follows an unfinished line, so nobody knows whose it is.
    Glued,
    Quoted,
}

/// `None` if the text has nothing of a receipt.
pub fn read(text: &str) -> Option<Reading> {
    let markers = [THEIRS, OURS];
    // Ten letters tell a marker from `[tpgate]`, `[trtmc]` and `[trtmc.perf]`.
    let cut = |marker: &&str| text.starts_with(&marker[..10]);
    let begun = |marker: &&str| text.starts_with(marker) || marker.starts_with(text);
    if markers.iter().any(|marker| cut(marker) && (begun(marker) || text[1..].contains('['))) {
        return Some(parse(text).unwrap_or(Reading::Torn));
    }
    let (before, rest) =
        text.split_at(markers.iter().filter_map(|marker| text.rfind(marker)).max()?);
    let set_apart = before.ends_with([' ', '\t', '"', '\'', '`', '='])
        && !before.ends_with(">: ")
        && !before.ends_with("] ");
    Some(if set_apart || parse(rest).is_none() { Reading::Quoted } else { Reading::Glued })
}

fn parse(text: &str) -> Option<Reading> {
    let mut words = text.split_ascii_whitespace();
    let marker = words.next().filter(|marker| [THEIRS, OURS].contains(marker))?;
    let mut fields = BTreeMap::new();
    // A later release may add fields, but a tear leaves brackets, bare words or a field twice.
    for word in words {
        let (key, value) = word.split_once('=').filter(|_| !word.contains(['[', ']']))?;
        if fields.len() > 64 || fields.insert(key, value).is_some() {
            return None;
        }
    }
    let word = |key| fields.get(key).copied().filter(|value| (1..=1024).contains(&value.len()));
    let number = |key| word(key)?.parse::<usize>().ok();
    let (mut own, mut signature) = (None, None);
    if marker == OURS {
        let digest = word("digest").filter(|digits| digits.len() == 16)?;
        own = Some(Own {
            case: word("case")?.to_owned(),
            world: number("world")
                .filter(|world| (1..=tpgate_base::ids::MAX_RANKS).contains(world))?,
            kv_rows: number("kv_rows")?,
            digest: Digest::try_from(digest.to_owned()).ok()?,
        });
        let seat = (word("host")?.to_owned(), word("device")?.into());
        signature = Some(Signature { rank: Rank(number("rank")?), run: number("run")?, seat });
    }
    let (tokens, launches, max_chunk) =
        (number("tokens")?, number("launches")?, number("max_chunk")?);
    Some(Reading::Whole(Prefill { tokens, launches, max_chunk, own }, signature))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Receipt;
    use tpgate_base::text::word;

    fn ours() -> impl Strategy<Value = Receipt> {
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
                    digest,
                    chunks,
                }
            },
        )
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn our_receipt_reads_back_as_it_was_written(r in ours()) {
            let own = Some(Own { case: word(&r.case), world: 64, kv_rows: 256, digest: r.digest });
            let said = Prefill { tokens: r.tokens(), launches: r.chunks.len(), max_chunk: r.max_chunk(), own };
            let signature = Signature { rank: r.rank, run: r.run, seat: (word(&r.host), word(&r.device.to_string()).into()) };
            prop_assert_eq!(read(&r.to_string()), Some(Reading::Whole(said, Some(signature))));
        }

        #[test]
        fn a_receipt_cut_anywhere_is_torn(receipt in ours(), cut in any::<prop::sample::Index>()) {
            let line = receipt.to_string();
            let start = &line[..10 + cut.index(line.len() - 10)];
            prop_assert_eq!(read(start), Some(Reading::Torn));
            prop_assert_eq!(read(&format!("{start}[1,2]<stderr>:{line}")), Some(Reading::Torn));
        }

        #[test]
        fn a_receipt_after_other_text_is_never_whole(before in "\\PC{1,20}", receipt in ours()) {
            prop_assume!(!before.trim().is_empty());
            let whole = matches!(read(&format!("{before}{receipt}")), Some(Reading::Whole(..)));
            prop_assert!(!whole);
        }
    }

    #[test]
    fn only_a_receipt_run_into_by_other_output_counts_against_the_log() {
        let line = "[trtmc.prefill] tokens=20 launches=1 max_chunk=20";
        assert_eq!(read(&format!("loading...{line}")), Some(Reading::Glued));
        assert_eq!(read(&format!("loading[1,2]<stderr>: {line}")), Some(Reading::Glued));
        assert_eq!(read(&format!("prompt: {line}")), Some(Reading::Quoted));
        assert_eq!(read("[trtmc.prefill_timing] ms=3"), None);
        assert_eq!(read(&line.replace("=20 ", "=99999999999999999999 ")), Some(Reading::Torn));
    }
}
