//! An excerpt of a checkpoint: its small files, the headers of its tensors, and a few of those.
//!
//! It opens like the whole checkpoint, and reading any byte that it lacks is an error.

use std::{
    collections::BTreeMap, fs::File, io::Write, ops::Range, os::unix::fs::FileExt, sync::Arc,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tpgate_base::digest::Digest;

use crate::tensors::is_activation_scale;
use crate::{Checkpoint, GENERATION, layout::TensorSpec, quantization::OWN_FILES, tensors::INDEX};

const COPY_BYTES: usize = 1 << 20;

/// Says which bytes an excerpt has. They are all in one file of their own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Excerpt {
    pub(crate) files: BTreeMap<String, FileExcerpt>,
    /// The digests of tensors, most of which are not in the excerpt.
    pub(crate) digests: BTreeMap<String, Digest>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FileExcerpt {
    pub size: usize,
    /// Ranges of the original file, each with the place of its copy. No two of them touch.
    pieces: Vec<(Range<usize>, usize)>,
}

impl FileExcerpt {
    pub fn read_at(&self, bytes: &Arc<File>, offset: usize, into: &mut [u8]) -> Result<()> {
        let has = |range: &Range<usize>| range.start <= offset && offset + into.len() <= range.end;
        let piece = self.pieces.iter().find(|(range, _)| has(range));
        let (range, at) =
            piece.context("it lacks these weights; give the checkpoint with --model")?;
        Ok(bytes.read_exact_at(into, at.saturating_add(offset - range.start) as u64)?)
    }
}

fn merge(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    ranges
}

impl Checkpoint {
    /// Writes the bytes of an excerpt to `out`. A tensor that comes with rows is cut to those, unless
    /// it is quantised.
    pub fn excerpt(
        &self,
        wanted: &[(TensorSpec, Option<Range<usize>>)],
        out: &mut impl Write,
    ) -> Result<Excerpt> {
        let mut ranges = BTreeMap::<&str, Vec<Range<usize>>>::new();
        for name in ["config.json", GENERATION, INDEX].into_iter().chain(OWN_FILES.map(|it| it.0)) {
            if let Some(file) = self.source.optional(name)? {
                ranges.entry(name).or_default().push(0..file.size);
            }
        }
        let mut places = self.tensors.header_places();
        // Opening a checkpoint reads these, to see that they are all zeros.
        let is_spare = |name: &&str| self.tensors.is_spare(name) && !self.used.contains_key(*name);
        // A run that quantises its activations reads all their scales, and those of whole weights.
        let is_scale = |name: &&str| {
            is_activation_scale(name)
                || self.tensors.shape(name).is_some_and(|it| it.iter().all(|it| *it == 1))
        };
        for name in self.tensors.names().filter(|it| is_spare(it) || is_scale(it)) {
            places.push(self.tensors.place(name, None)?);
        }
        for (spec, rows) in wanted {
            let rows = rows.clone().filter(|_| self.tensors.stored_as(&spec.name).is_some());
            for name in self.tensors.validate(spec)? {
                places.push(self.tensors.place(&name, rows.clone())?);
            }
        }
        places.into_iter().for_each(|(file, range)| ranges.entry(file).or_default().push(range));

        let mut excerpt = Excerpt { digests: self.tensors.known_digests(), ..Excerpt::default() };
        let (mut written, mut buffer) = (0, vec![0; COPY_BYTES]);
        for (name, ranges) in ranges {
            let (file, mut pieces) = (self.source.required(name)?, Vec::new());
            for range in merge(ranges) {
                for start in range.clone().step_by(COPY_BYTES) {
                    let buffer = &mut buffer[..COPY_BYTES.min(range.end - start)];
                    file.read_at(start, buffer)?;
                    out.write_all(buffer)?;
                }
                pieces.push((range.clone(), written));
                written += range.len();
            }
            excerpt.files.insert(name.to_owned(), FileExcerpt { size: file.size, pieces });
        }
        Ok(excerpt)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_that_touch_or_overlap_become_one() {
        assert_eq!(super::merge(vec![9..12, 0..4, 4..6, 1..2, 7..10]), [0..6, 7..12]);
    }
}
