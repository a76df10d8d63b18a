//! Reports that were written in several pieces, put together again.
//!
//! Open MPI 4, MPICH and torchrun tag what they read, line or not. An engine that prints its
//! receipt with `<<` makes seven writes, and its ranks finish together, so their pieces often mix.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;
use tpgate_base::ids::Rank;

use super::prefix::{self, Launcher, Tag};

const MAX_REPORT_BYTES: usize = 1024;
const MAX_OPEN: usize = 8192;

/// A tag in mid-line is believed only after one of these, since they never hold a user's text.
static REPORT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^ ?\[(?:(?:trtmc|tpgate)\.(?:prefill|[a-z]+_timing)\]|trtmc\] KV cache rows=)")
        .unwrap()
});

/// Each rank's unfinished report.
#[derive(Default)]
pub struct LineReassembler(pub BTreeMap<Rank, String>);

impl LineReassembler {
    /// The line that this one finishes, and whose it is.
    pub fn finish(&mut self, mut tag: Tag, mut body: &str) -> (Tag, String) {
        while !tag.on_stdout {
            let begun = self.0.remove(&tag.rank).unwrap_or_default();
            // Open MPI 5 puts a space after each tag, which the report's first piece shows.
            body = body.strip_prefix(' ').filter(|_| begun.starts_with(' ')).unwrap_or(body);
            let piece = next(tag.launcher, body)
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
        text.len() <= MAX_REPORT_BYTES && self.0.len() < MAX_OPEN
    }
}

/// Where this launcher's next tag, or the time stamp before it, starts; the tag; and what follows.
fn next(launcher: Launcher, body: &str) -> Option<(usize, Tag, &str)> {
    let near = &body[..body.floor_char_boundary(MAX_REPORT_BYTES)];
    near.match_indices(|c: char| c == '[' || c.is_ascii_uppercase()).find_map(|(at, _)| {
        let (tag, _, rest) = prefix::split(&near[at..]);
        let tag = tag.filter(|tag| tag.launcher == launcher)?;
        Some((at, tag, &body[near.len() - rest.len()..]))
    })
}
