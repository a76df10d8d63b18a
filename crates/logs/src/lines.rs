//! Splits a log into lines. It accepts UTF-8, and UTF-16 after a byte-order mark, and uses
//! a bounded amount of memory.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use tpgate_base::files;

use crate::prefix;

/// This is enough for a JSON result that repeats the longest allowed prompt.
pub const MAX_LINE_BYTES: usize = files::MAX_PROMPT_BYTES + (1 << 20);
/// A longer line is split into pieces that overlap by this many bytes, so that a phrase at the
/// boundary is still seen whole.
const OVERLAP: usize = 256;

/// How the files of gzip, zstd, xz and zip begin.
const COMPRESSED: [&[u8]; 4] = [b"\x1f\x8b", b"\x28\xb5\x2f", b"\xfd7z", b"PK\x03"];

pub struct Line<'a> {
    pub number: usize,
    pub text: &'a str,
    /// False for the later pieces of a line that is too long to hold.
    pub at_start: bool,
}

/// Whether the carriage returns in a text divide it into lines. If only its start has a rank's tag,
/// it is one line of that rank, with a progress bar in it.
fn has_lines_of_its_own(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes.trim_ascii_end());
    let is_tagged = |part| prefix::split(&prefix::without_colour(part)).0.is_some();
    let mut tags = text.split('\r').map(is_tagged);
    text.contains('\r') && (tags.next() == Some(false) || tags.any(|tagged| tagged))
}

/// Calls `each` for every line. Invalid bytes become U+FFFD and are not an error, because a log may
/// hold anything beside the lines that matter.
pub fn each(mut source: impl Read, mut each: impl FnMut(Line)) -> io::Result<()> {
    let mut start = Vec::new();
    source.by_ref().take(3).read_to_end(&mut start)?;
    if COMPRESSED.iter().any(|magic| start.starts_with(magic)) {
        return Err(io::Error::other("it is compressed; unpack it first"));
    }
    if let [0, 1..=255, 0] | [1..=255, 0, 1..=255] = start[..] {
        return Err(io::Error::other(files::HAS_ZERO_BYTES));
    }
    let decoded = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(start.as_slice().chain(source));
    let mut reader = BufReader::with_capacity(1 << 16, decoded);
    // A carriage return ends a line only in a log that has no other line endings. Elsewhere it is a
    // progress bar's, or part of an echoed prompt that must not pass for a line of its own.
    let mut first = Vec::new();
    reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut first)?;
    let has_one_line = !first.ends_with(b"\n") || reader.fill_buf()?.is_empty();
    let ending = if has_one_line && has_lines_of_its_own(&first) { b'\r' } else { b'\n' };
    let mut reader = first.as_slice().chain(reader);
    let (mut bytes, mut number, mut at_start) = (Vec::new(), 1, true);
    while reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(ending, &mut bytes)? > 0 {
        let text =
            str::from_utf8(&bytes).map_or_else(|_| String::from_utf8_lossy(&bytes), Into::into);
        // Concatenated files have a byte-order mark where each of them begins.
        let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
        each(Line { number, text, at_start });
        at_start = bytes.ends_with(&[ending]);
        number += usize::from(at_start);
        bytes.drain(..bytes.len().saturating_sub(if at_start { 0 } else { OVERLAP }));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tpgate_testing::files::{utf16, utf16_big_endian};

    use super::*;

    fn lines(bytes: &[u8]) -> Vec<(usize, String)> {
        let mut all = Vec::new();
        each(bytes, |line| all.push((line.number, line.text.to_owned()))).unwrap();
        all
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn every_encoding_and_line_ending_gives_the_same_lines(
            written in prop::collection::vec("[a-z\\[][ -~é中🦀]{0,20}", 1..6),
            mark in prop::sample::select(&["", "\u{feff}"][..]),
            ending in prop::sample::select(&["\n", "\r\n", "\r\r\n", "\r"][..]),
        ) {
            let text = written.join(ending);
            let expected: Vec<_> = (1..).zip(written).collect();
            for bytes in [format!("{mark}{text}").into_bytes(), utf16(&text), utf16_big_endian(&text)] {
                prop_assert_eq!(&lines(&bytes), &expected);
            }
        }
    }

    #[test]
    fn utf16_without_its_mark_is_refused_by_name() {
        for bytes in [b"a\0b\0", b"\0a\0b"] {
            assert!(each(&bytes[..], |_| ()).unwrap_err().to_string().contains("UTF-16"));
        }
    }

    #[test]
    fn a_phrase_across_the_cut_in_a_long_line_is_still_seen_whole() {
        let long = "x".repeat(MAX_LINE_BYTES - 3) + "needle\nnext";
        let all = lines(long.as_bytes());
        assert!(all[1].0 == 1 && all[1].1.ends_with("xneedle"));
        assert_eq!(all[2], (2, "next".to_owned()));
    }
}
