//! Reads the records of a journal that `diff` and `audit` need. Another engine has to write only
//! these.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, de::IgnoredAny};
use tpgate_base::{
    digest::Digest,
    files::parse_json,
    ids::{Site, TokenId},
};
use tpgate_numerics::precision::{Numerics, Precision};
use tpgate_numerics::quantizer::Quantizing;

use crate::{
    Hello,
    journal::{NO_SEAL, read_records_so_far},
    tap::{self, TapJournal},
    trace::{Floats, Row, TopLogits, Trace},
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
    /// The token that had the largest logit, by the position that it would take. This may be the
    /// position after the last of `tokens`.
    pub likeliest: Rows<TokenId>,
    /// The largest logits, by position in the same way.
    pub top: Rows<TopLogits>,
    /// Whether `tokens` ends with a token that was generated and never fed. tpgate records that
    /// token, but a tap sees only the tokens that are fed.
    pub has_last_token: bool,
    pub sites: BTreeMap<Site, SiteTrace>,
    /// Whether the recording ended before the engine did, so that `tokens` may not be all.
    pub is_cut: bool,
    /// Whether the recording lacks the rows of its cached prefix.
    pub lacks_prefix: bool,
    /// Whether its tokens may have been drawn at random, so that no other run need have them.
    pub is_sampled: bool,
    /// Whether its tokens were chosen after penalties or biases. `top` is then adjusted by those.
    pub is_adjusted: bool,
    /// After those, how far at least the tokens that `top` does not list are below the largest.
    pub unlisted_gap: BTreeMap<usize, f32>,
    /// Why the tap could not follow it.
    pub unfollowed: Option<String>,
}

/// What a tap knows about the job that it ran in. Its ranks never communicate, so they have no
/// random id to share, and this is what tells one run's journals from another's.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Job {
    /// When recording began, in seconds since 1970 by the clock of the rank's host.
    pub started: f64,
    /// It is absent if the recording never ended.
    pub ended: Option<f64>,
    /// An id that the user gave to this run and to no other.
    pub run_id: Option<String>,
    /// The launcher's id for the job. Other runs may have had the same one.
    pub launcher_id: Option<String>,
    /// How many taps this rank had opened before in the same job.
    pub earlier_taps: Option<usize>,
}

#[derive(Clone, Default)]
pub struct TraceJournal {
    pub hello: Option<Hello>,
    pub sequences: Vec<Sequence>,
    pub errors: Vec<String>,
    pub job: Option<Job>,
    /// Whether one of tpgate's own ranks wrote it, in which case the run has a verdict of its own.
    pub from_tpgate: bool,
    /// Whether that rank quantised its activations or its KV cache.
    pub quantizes: bool,
    /// A digest of all its records.
    pub digest: Digest,
    /// A tap's requests and steps. Its `sequences` are made from them only for `diff`.
    pub tap: Option<TapJournal>,
    /// Whether a tap's journal lacks its seal, as it does if its process was killed.
    pub is_unsealed: bool,
    /// Whether it was still being written while the run was read.
    pub is_growing: bool,
    numerics: Option<Numerics>,
    /// Whether the current case's picks were made after a repetition penalty.
    penalised: bool,
    /// The run that the current lines belong to. Only the traces of run 0 are kept.
    run: usize,
}

/// One line of a journal, which has exactly one key. Keys that are not listed here are ignored.
#[derive(Deserialize)]
struct Line {
    hello: Option<Hello>,
    job: Option<Job>,
    agenda: Option<IgnoredAny>,
    model: Option<Model>,
    case: Option<Case>,
    run: Option<usize>,
    fed: Option<Vec<TokenId>>,
    likeliest: Option<TokenId>,
    top: Option<TopLogits>,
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
    #[serde(default)]
    reduce_precision: Precision,
    #[serde(default)]
    quantizing: Quantizing,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    #[serde(default)]
    prompt: Vec<TokenId>,
    settings: Option<Settings>,
}

#[derive(Deserialize)]
struct Settings {
    repetition_penalty: Option<f32>,
    sampling: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Output {
    picks: Vec<Pick>,
}

#[derive(Deserialize)]
struct Pick {
    own: Option<TokenId>,
    taken: TokenId,
    above: usize,
}

impl TraceJournal {
    /// An error means that the file cannot be trusted.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_from(path, || std::fs::File::open(path))
    }

    /// `open` gives the text of the journal at `path`.
    pub(crate) fn read_from<R: Read>(
        path: &Path,
        open: impl FnOnce() -> io::Result<R>,
    ) -> Result<Self> {
        let (mut journal, tensors) = (Self::default(), path.with_extension("bin"));
        // The tensors are locked first, so that they stay as the journal describes them.
        let file = tap::open_locked(&tensors);
        journal.is_unsealed = !read_records_so_far(open()?, |line| {
            journal.digest = journal.digest.then(Digest::of(line.as_bytes()).0);
            let hello = journal.hello.as_ref();
            if hello.is_some_and(|hello| tap::has_tensors(&hello.run_id, hello.schema)) {
                TapJournal::add(&mut journal.tap, parse_json(line)?)?;
            }
            journal.add_line(parse_json(line)?)
        })?;
        ensure!(journal.tap.is_some() || !journal.is_unsealed, NO_SEAL);
        if let Some((tap, hello)) = journal.tap.as_mut().zip(journal.hello.as_ref()) {
            tap.finish(hello.schema, !journal.is_unsealed)?;
            let name = tensors.file_name().unwrap_or_default().display();
            file.and_then(|file| tap.verify_tensors(file)).with_context(|| name.to_string())?;
        }
        Ok(journal)
    }

    fn add_line(&mut self, line: Line) -> Result<()> {
        ensure!(self.hello.is_none() || line.hello.is_none(), "a second `hello`");
        self.hello = self.hello.take().or(line.hello);
        self.job = line.job.or(self.job.take());
        self.from_tpgate |= line.agenda.is_some();
        if let Some(Model { setup: Setup { numerics, reduce_precision, quantizing } }) = line.model
        {
            self.quantizes |= quantizing.of_activations();
            // Sums in 16 bits set two runs as far apart as computing in that type does.
            self.numerics =
                Some(Numerics { precision: numerics.precision.max(reduce_precision), ..numerics });
        }
        self.errors.extend(line.runtime);
        self.run = line.run.unwrap_or(self.run);
        if let Some(Case { name, prompt: tokens, settings }) = line.case {
            let is_new = self.sequences.iter().all(|known| known.name != name);
            ensure!(is_new, "a second case named {name:?}");
            self.sequences.push(Sequence {
                name,
                prompt_len: tokens.len(),
                is_sampled: settings.as_ref().is_some_and(|it| it.sampling.is_some()),
                tokens,
                ..Sequence::default()
            });
            let penalty = settings.and_then(|settings| settings.repetition_penalty);
            (self.run, self.penalised) = (0, penalty.is_some_and(|penalty| penalty != 1.0));
        }
        if self.run > 0 {
            return Ok(());
        }
        if let Some(sequence) = self.sequences.last_mut() {
            sequence.add_logits(line.likeliest, line.top)?;
        }
        if line.fed.is_none() && line.output.is_none() && line.trace.is_none() {
            return Ok(());
        }
        let sequence = self.sequences.last_mut().context("no `case` comes before it")?;
        if let Some(fed) = line.fed {
            let start = sequence.tokens.len();
            if sequence.likeliest.get(&start).is_some_and(|&likeliest| fed == [likeliest]) {
                sequence.greedy.insert(start);
            }
            // Generated tokens are fed one at a time.
            if fed.len() > 1 || start == 0 {
                sequence.prompt_len = start + fed.len();
            }
            sequence.tokens.extend(fed);
        }
        for pick in line.output.into_iter().flat_map(|output| output.picks) {
            let position = sequence.tokens.len();
            if pick.above == 0 {
                sequence.greedy.insert(position);
                let likeliest = pick.own.filter(|_| !self.penalised);
                sequence.likeliest.extend(likeliest.map(|token| (position, token)));
            }
            sequence.tokens.push(pick.taken);
            sequence.has_last_token = true;
        }
        let Some(trace) = line.trace else { return Ok(()) };
        sequence.numerics = self.numerics;
        sequence.sites.entry(trace.site()?).or_default().add(trace)
    }
}

impl Sequence {
    /// Stores what the latest forward pass says about the next token.
    fn add_logits(&mut self, likeliest: Option<TokenId>, top: Option<TopLogits>) -> Result<()> {
        let next = self.tokens.len();
        self.likeliest.extend(likeliest.map(|token| (next, token)));
        let Some(top) = top else { return Ok(()) };
        let descending = !top.is_finite() || top.logits.0.is_sorted_by(|a, b| a >= b);
        ensure!(
            !top.ids.is_empty() && top.ids.len() == top.logits.0.len() && descending,
            "`top` needs one or more `ids`, and as many `logits`, largest first"
        );
        self.likeliest.entry(next).or_insert(top.ids[0]);
        self.top.insert(next, top);
        Ok(())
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
    use tpgate_testing::{assert_refused, files::sealed};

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
        sealed(&lines)
    }

    fn read(bytes: &[u8]) -> Result<TraceJournal> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        TraceJournal::read(file.path())
    }

    #[test]
    fn top_logits_that_could_not_show_a_gap_are_refused() {
        let with_top = |ids: &[u32], logits: &[f32]| {
            let top = json!({"ids": ids, "logits": Floats(logits.to_vec()), "rms": 1});
            read(sealed(&[json!({"case": {"name": "a"}}), json!({"top": top})]).as_bytes())
        };
        let sequence = with_top(&[7, 3], &[2.0, 0.5]).unwrap().sequences.remove(0);
        assert_eq!(sequence.likeliest[&0], TokenId(7));
        assert_eq!([3, 4].map(|id| sequence.top[&0].gap(TokenId(id))), [Some(1.5), None]);
        assert_refused(with_top(&[], &[]), &["line 2", "`top`"]);
        assert_refused(with_top(&[7, 3], &[2.0]), &["`top`"]);
        assert_refused(with_top(&[7, 3], &[0.5, 2.0]), &["largest first"]);
    }

    #[test]
    fn a_pick_is_the_likeliest_token_only_without_a_repetition_penalty() {
        let likeliest = |penalty: f32, above: usize| {
            let case = json!({"name": "a", "settings": {"repetition_penalty": penalty}});
            let picks = json!({"picks": [{"own": 5, "taken": 6, "above": above}]});
            let text = sealed(&[json!({"case": case}), json!({"output": picks})]);
            read(text.as_bytes()).unwrap().sequences[0].likeliest.get(&0).copied()
        };
        assert_eq!(likeliest(1.0, 0), Some(TokenId(5)));
        assert_eq!((likeliest(1.1, 0), likeliest(1.0, 2)), (None, None));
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
