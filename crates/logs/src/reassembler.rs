//! Reassembles report lines, such as receipts, that several ranks wrote in interleaved pieces.
//!
//! Open MPI 4, MPICH and torchrun tag every piece of output that they read, even if it is not a
//! whole line. An engine that prints its receipt with `<<` makes seven writes, and its ranks finish
//! at the same time, so the pieces of different ranks are often mixed.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;
use tpgate_base::ids::Rank;

use super::prefix::{self, Launcher, Tag};

const MAX_REPORT_BYTES: usize = 1024;
const MAX_UNFINISHED: usize = 8192;

/// Matches the start of a report line. A tag in the middle of a line is trusted only after such a
/// start, because report lines never contain a user's text.
static REPORT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^ ?\[(?:(?:trtmc|tpgate)\.(?:prefill|[a-z]+_timing)\]|trtmc\] KV cache rows=)")
        .unwrap()
});

/// Each rank's unfinished report.
#[derive(Default)]
pub struct LineReassembler(pub BTreeMap<Rank, String>);

impl LineReassembler {
    /// Takes one line of the log, which may hold pieces from several ranks. It stores the
    /// unfinished pieces, and returns the line that the last piece completes, with its writer's
    /// tag.
    pub fn finish(&mut self, mut tag: Tag, mut body: &str) -> (Tag, String) {
        while !tag.on_stdout {
            let begun = self.0.remove(&tag.rank).unwrap_or_default();
            // Open MPI 5 puts a space after each tag. If the report's first piece began with that
            // space, it is removed from the later pieces.
            body = body.strip_prefix(' ').filter(|_| begun.starts_with(' ')).unwrap_or(body);
            let piece = next_tag(tag.launcher, body)
                .map(|(end, tag, rest)| (begun.clone() + &body[..end], tag, rest));
            match piece {
                Some((text, next, rest)) if self.has_room(&text) && REPORT.is_match(&text) => {
                    self.0.insert(tag.rank, text);
                    (tag, body) = (next, rest);
                }
                _ => return (tag, begun + body),
            }
        }
        (tag, body.to_owned())
    }

    fn has_room(&self, text: &str) -> bool {
        text.len() <= MAX_REPORT_BYTES && self.0.len() < MAX_UNFINISHED
    }
}

/// Finds this launcher's next tag in `body`. It returns the offset of the tag (or of the time stamp
/// before it), the tag, and the text after it.
fn next_tag(launcher: Launcher, body: &str) -> Option<(usize, Tag, &str)> {
    let near = &body[..body.floor_char_boundary(MAX_REPORT_BYTES)];
    near.match_indices(|c: char| c == '[' || c.is_ascii_uppercase()).find_map(|(at, _)| {
        let (tag, _, rest) = prefix::split_at_tag(&near[at..]);
        let tag = tag.filter(|tag| tag.launcher == launcher)?;
        Some((at, tag, &body[near.len() - rest.len()..]))
    })
}
