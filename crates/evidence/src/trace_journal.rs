//! Reads the records of a journal that `diff` needs. Another engine has to write only these.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tpgate_base::ids::{Site, TokenId};
use tpgate_numerics::precision::Numerics;

use crate::{
    Hello,
    journal::read_records,
    trace::{Floats, Row, Trace},
};

/// One value for each token position.
pub type Rows<T = Row> = BTreeMap<usize, T>;

/// What one rank recorded at one site.
#[derive(Clone, Default)]
pub struct SiteTrace {
    pub input: Rows,
    pub partial: Rows,
    pub result: Rows,
    pub columns: Vec<usize>,
    pub pieces: Rows<Vec<f32>>,
}

/// One rank's first run of one case.
#[derive(Clone, Default)]
pub struct Sequence {
    pub name: String,
    pub numerics: Option<Numerics>,
    /// The prompt's tokens, followed by the generated ones.
    pub tokens: Vec<TokenId>,
    pub prompt_len: usize,
    /// The positions whose token was picked for having the largest logit.
    pub greedy: BTreeSet<usize>,
    pub sites: BTreeMap<Site, SiteTrace>,
}

#[derive(Clone, Default)]
pub struct TraceJournal {
    pub hello: Option<Hello>,
    pub sequences: Vec<Sequence>,
    pub errors: Vec<String>,
    numerics: Option<Numerics>,
    /// The token with the largest logit in the latest forward pass, if the engine recorded it.
    likeliest: Option<TokenId>,
    /// The run that the current lines belong to. Only the traces of run 0 are kept.
    run: usize,
}

/// One line of a journal, which has exactly one key. Keys that are not listed here are ignored.
#[derive(Deserialize)]
struct Line {
    hello: Option<Hello>,
    model: Option<Model>,
    case: Option<Case>,
    run: Option<usize>,
    fed: Option<Vec<TokenId>>,
    likeliest: Option<TokenId>,
    trace: Option<Trace>,
    output: Option<Output>,
    runtime: Option<String>,
}

#[derive(Deserialize)]
struct Model {
    setup: Setup,
}

#[derive(Deserialize)]
struct Setup {
    numerics: Numerics,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    #[serde(default)]
    prompt: Vec<TokenId>,
}

#[derive(Deserialize)]
struct Output {
    picks: Vec<Pick>,
}

#[derive(Deserialize)]
struct Pick {
    taken: TokenId,
    above: usize,
}

impl TraceJournal {
    /// An error means that the file cannot be trusted.
    pub fn read(path: &Path) -> Result<Self> {
        let mut journal = Self::default();
        read_records(path, |line| journal.add_line(tpgate_base::files::parse_json(line)?))?;
        Ok(journal)
    }

    fn add_line(&mut self, line: Line) -> Result<()> {
        self.hello = self.hello.take().or(line.hello);
        self.numerics = line.model.map(|model| model.setup.numerics).or(self.numerics);
        self.likeliest = line.likeliest.or(self.likeliest);
        self.errors.extend(line.runtime);
        self.run = line.run.unwrap_or(self.run);
        if let Some(Case { name, prompt: tokens }) = line.case {
            ensure!(
                self.sequences.iter().all(|known| known.name != name),
                "a second case named {name:?}"
            );
            self.sequences.push(Sequence {
                name,
                prompt_len: tokens.len(),
                tokens,
                ..Sequence::default()
            });
            (self.run, self.likeliest) = (0, None);
        }
        if self.run > 0 || (line.fed.is_none() && line.output.is_none() && line.trace.is_none()) {
            return Ok(());
        }
        let sequence = self.sequences.last_mut().context("no `case` comes before it")?;
        if let Some(fed) = line.fed {
            let start = sequence.tokens.len();
            if self.likeliest.take().is_some_and(|likeliest| fed == [likeliest]) {
                sequence.greedy.insert(start);
            }
            // Generated tokens are fed one at a time.
            if fed.len() > 1 || start == 0 {
                sequence.prompt_len = start + fed.len();
            }
            sequence.tokens.extend(fed);
        }
        for pick in line.output.into_iter().flat_map(|output| output.picks) {
            sequence.greedy.extend((pick.above == 0).then_some(sequence.tokens.len()));
            sequence.tokens.push(pick.taken);
        }
        let Some(trace) = line.trace else { return Ok(()) };
        sequence.numerics = self.numerics;
        sequence.sites.entry(trace.site()?).or_default().add(trace)
    }
}

impl SiteTrace {
    fn add(&mut self, trace: Trace) -> Result<()> {
        let Trace { start, columns, .. } = trace;
        let row = |values: &[f32]| Row(std::array::from_fn(|at| values[at]));
        insert_rows(&mut self.input, start, trace.input, Floats::ROW, row).context("`input`")?;
        insert_rows(&mut self.partial, start, trace.partial, Floats::ROW, row)
            .context("`partial`")?;
        insert_rows(&mut self.result, start, trace.result, Floats::ROW, row).context("`result`")?;
        if columns.is_empty() && trace.pieces.is_none() {
            return Ok(());
        }
        ensure!(
            columns.len() > 1 && columns.is_sorted(),
            "`columns` needs two or more ascending boundaries"
        );
        ensure!(
            self.columns.is_empty() || self.columns == columns,
            "`columns` changed within a case"
        );
        self.columns = columns;
        insert_rows(&mut self.pieces, start, trace.pieces, self.columns.len() - 1, <[f32]>::to_vec)
            .context("`pieces`")
    }
}

/// Splits `values` into rows of `width` floats, and stores them from position `start` on.
fn insert_rows<T>(
    rows: &mut Rows<T>,
    start: usize,
    values: Option<Floats>,
    width: usize,
    make: impl Fn(&[f32]) -> T,
) -> Result<()> {
    let Some(Floats(values)) = values else { return Ok(()) };
    ensure!(values.len() % width == 0, "{} floats are not rows of {width}", values.len());
    ensure!(start <= tpgate_base::ids::MAX_POSITIONS, "`start` is beyond any model's positions");
    for (position, row) in (start..).zip(values.chunks(width)) {
        if rows.insert(position, make(row)).is_some() {
            bail!("position {position} is traced twice");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;
    use tpgate_base::digest::Digest;

    use super::*;

    /// A journal of `count` tokens that are fed `chunk` at a time.
    fn journal_text(count: usize, chunk: usize) -> String {
        let mut lines = vec![json!({"case": {"name": "a"}})];
        for positions in Vec::from_iter(0..count).chunks(chunk) {
            let result =
                Floats(positions.iter().flat_map(|&at| [at as f32; Floats::ROW]).collect());
            lines.push(json!({"fed": positions}));
            let trace = json!({"module": "layers.3.mlp", "start": positions[0], "result": result});
            lines.push(json!({"trace": trace}));
        }
        let seal = lines
            .iter()
            .fold(Digest(0), |seal, line| seal.then(Digest::of(line.to_string().as_bytes()).0));
        lines.iter().chain([&json!({"sealed": seal})]).map(|line| format!("{line}\n")).collect()
    }

    fn read(bytes: &[u8]) -> Result<TraceJournal> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        TraceJournal::read(file.path())
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn rows_land_on_their_positions_at_any_chunk_size(
            count in 1..20usize, chunk in 1..20usize,
        ) {
            let sequence = read(journal_text(count, chunk).as_bytes()).unwrap().sequences.remove(0);
            let rows = &sequence.sites[&Site::at(3, tpgate_base::ids::Op::Mlp)].result;
            let norms = rows.iter().map(|(&at, row)| (at, row.norm()));
            prop_assert!(norms.eq((0..count).map(|at| (at, at as f32))));
            prop_assert_eq!(sequence.tokens.len(), count);
        }

        #[test]
        fn a_journal_that_is_cut_or_changed_anywhere_is_not_trusted(
            at in any::<prop::sample::Index>(), flip in 1..32u8,
        ) {
            let mut bytes = journal_text(5, 2).into_bytes();
            let at = at.index(bytes.len() - 1);
            prop_assert!(read(&bytes[..at]).is_err());
            bytes[at] ^= flip;
            prop_assert!(read(&bytes).is_err());
        }
    }
}
