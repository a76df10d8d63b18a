//! An excerpt of a rank's journal, which has a few tensors of one request. It has no token ids, and
//! its rows are numbered as that request's positions.

use std::{
    fs::File,
    io::{Seek, Write},
    sync::Arc,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tpgate_base::ids::{MAX_POSITIONS, Site, TokenId};

use super::{
    CacheSetup, Replica, Segment, Step, TapJournal, TensorName,
    layout::{Entry, Layout},
    records::Shard,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct JournalExcerpt {
    key: u32,
    scaled_logits: bool,
    shards: Vec<(Site, Shard)>,
    cache: Option<CacheSetup>,
    first_layer: usize,
    replica: Option<Replica>,
    layouts: Vec<Vec<Entry>>,
    steps: Vec<StepExcerpt>,
}

/// The request's rows in one step.
#[derive(Clone, Serialize, Deserialize)]
struct StepExcerpt {
    first_row: usize,
    rows: usize,
    logits: Vec<usize>,
    layout: usize,
    offset: u64,
}

impl TapJournal {
    /// `rows` has the row of each position from `first` on. Their bytes are added to `out`.
    pub fn excerpt(
        &self,
        (first, rows): (usize, &[usize]),
        is_wanted: &dyn Fn(Site, TensorName) -> bool,
        out: &mut File,
    ) -> Result<JournalExcerpt> {
        let wanted = |layout: usize| {
            self.layouts[layout].slots.iter().filter(|(key, _)| is_wanted(key.0, key.1))
        };
        let entries = |at| wanted(at).map(|(key, slot)| Entry::of(key.0, key.1, slot)).collect();
        let (mut steps, mut first_row) = (Vec::new(), first);
        for run in rows.chunk_by(|a, b| a + 1 == *b && !self.begins_segment(*b)) {
            if let Some(&Step { layout, .. }) = self.step_with(run[0]) {
                let (offset, mut bytes) = (out.stream_position()?, Vec::new());
                for (&(site, name, is_sketch), _) in wanted(layout) {
                    self.for_each_run((site, name), is_sketch, run, |_, stored| {
                        bytes.extend_from_slice(stored.map_or(&[], |it| it.1));
                    })?;
                }
                out.write_all(&bytes)?;
                let logits = (0..run.len()).filter(|at| self.has_logits(run[*at])).collect();
                steps.push(StepExcerpt { first_row, rows: run.len(), logits, layout, offset });
            }
            first_row += run.len();
        }
        let Self { key, scaled_logits, cache, first_layer, replica, .. } = *self;
        let shards = self.shards.iter().filter(|it| {
            is_wanted(*it.0, TensorName::Partial) || is_wanted(*it.0, TensorName::Keys)
        });
        let (shards, layouts) = (
            shards.map(|(site, it)| (*site, *it)).collect(),
            (0..self.layouts.len()).map(entries).collect(),
        );
        Ok(JournalExcerpt {
            key,
            scaled_logits,
            shards,
            cache,
            first_layer,
            replica,
            layouts,
            steps,
        })
    }
}

impl JournalExcerpt {
    pub fn open(self, bytes: Arc<File>) -> Result<TapJournal> {
        let Self { key, scaled_logits, shards, cache, first_layer, replica, layouts, steps } = self;
        let mut journal = TapJournal::default();
        (journal.key, journal.scaled_logits, journal.cache) = (key, scaled_logits, cache);
        (journal.first_layer, journal.replica, journal.file) = (first_layer, replica, Some(bytes));
        journal.shards = shards.into_iter().collect();
        journal.layouts = layouts.into_iter().map(Layout::new).collect::<Result<_>>()?;
        let mut end = 0;
        for StepExcerpt { first_row, rows, logits, layout, offset } in steps {
            ensure!(
                first_row >= end
                    && first_row.saturating_add(rows) <= MAX_POSITIONS
                    && layout < journal.layouts.len(),
                "a step is out of order, or has no layout"
            );
            end = first_row + rows;
            let segments = vec![Segment { tokens: vec![TokenId(0); rows], ..Segment::default() }];
            journal.steps.push(Step {
                segments,
                rows,
                logits,
                offset: Some(offset),
                first_row,
                layout,
                ..Step::default()
            });
        }
        Ok(journal)
    }
}
