//! What one sweep through the model computes of each pass, and the residuals that it carries along.

use std::ops::Range;

use anyhow::Result;
use tpgate_evidence::tap::requests::Pass;
use tpgate_kernels::{Kernels, Perturbed, Tensor};
use tpgate_model::LayerState;

use super::Work;
use crate::recording::{Auditor, pass::chunks};

/// The spans of positions that are compared, and the seeds of the perturbed runs.
pub type Runs = (Vec<Range<usize>>, Range<u64>);

/// The reference's run over some positions of a pass, and any perturbed runs beside it.
pub struct Track<'w, 'a> {
    pub pass: &'a Pass,
    /// A prefix that is computed for the tracks behind it has none.
    pub work: Option<&'w mut Work<'a>>,
    pub spans: Vec<Range<usize>>,
    pub seeds: Range<u64>,
    pub chunks: Vec<Range<usize>>,
    /// Each run's residual for each chunk. The first run is the reference's own.
    pub residuals: Vec<Vec<Tensor>>,
    /// The index of the prefix that it goes on from.
    pub prefix: Option<usize>,
    /// For a prefix, each run's state at its end, in each block before the latest view.
    pub states: Vec<Vec<LayerState>>,
    /// Why the recording is not enough to go on with it.
    pub missing: Option<String>,
}

pub struct Tracks<'w, 'a> {
    /// Tokens need each other only through the engine's cache, unless the model has recurrent blocks.
    /// Each cached prefix is then computed, once for all the passes that have it.
    pub prefixes: Vec<Track<'w, 'a>>,
    pub own: Vec<Track<'w, 'a>>,
}

/// Whether two passes read the same rows from the cache.
pub fn have_same_prefix(a: &Pass, b: &Pass) -> bool {
    let end = a.first_own;
    end == b.first_own
        && (&a.rows[..end], &a.tokens[..end], &a.other_prefixes)
            == (&b.rows[..end], &b.tokens[..end], &b.other_prefixes)
}

impl Auditor<'_> {
    pub(super) fn is_recurrent(&self) -> bool {
        self.checkpoint.config.deltanet.is_some()
    }

    /// The kernels of a perturbed run, whose rows do not depend on how the requests are batched.
    pub(super) fn perturbed<'k>(&self, k: &'k dyn Kernels, seed: u64) -> Perturbed<'k> {
        Perturbed::by_value(k, seed, self.rounding_in_fp32().step.unwrap_or_default())
    }
}

impl<'w, 'a> Track<'w, 'a> {
    /// If `residual` has any rows, they take the embedding's place.
    fn new(
        auditor: &Auditor,
        pass: &'a Pass,
        computed: &[Range<usize>],
        seeds: Range<u64>,
        residual: &[f32],
    ) -> Result<Self> {
        // A chunk is compared or not, and has last hidden states or not, as a whole.
        let divide = |span: &Range<usize>| {
            let inner =
                [pass.first_own, pass.first_computed()].map(|it| it.clamp(span.start, span.end));
            [span.start..inner[0], inner[0]..inner[1], inner[1]..span.end]
        };
        let chunks = Vec::from_iter(computed.iter().flat_map(divide).flat_map(chunks));
        let (hidden, precision) = (auditor.hidden(), auditor.precision());
        let embed = |at: &Range<usize>| {
            if residual.is_empty() {
                let round = |rows: &mut [f32]| precision.round_all(rows);
                return auditor.reference().embed(&pass.tokens[at.clone()], precision, round);
            }
            let rows = &residual[(at.start - chunks[0].start) * hidden..][..at.len() * hidden];
            auditor.k.tensor(at.len(), hidden, rows.to_vec())
        };
        let mut residuals = vec![chunks.iter().map(embed).collect::<Result<Vec<_>>>()?];
        for k in seeds.clone().map(|seed| auditor.perturbed(auditor.k, seed)) {
            residuals
                .push(residuals[0].iter().map(|it| k.apply(it.clone())).collect::<Result<_>>()?);
        }
        let (work, spans, prefix, states, missing) = Default::default();
        Ok(Self { pass, work, spans, seeds, chunks, residuals, prefix, states, missing })
    }

    /// One past the last position that it computes.
    pub fn end(&self) -> usize {
        self.chunks.last().map_or(0, |it| it.end)
    }

    pub fn give_up(&mut self, why: String) {
        self.work.iter_mut().for_each(|it| it.missing = Some(why.clone()));
        self.missing = Some(why);
    }
}

impl<'w, 'a> Tracks<'w, 'a> {
    pub fn new(auditor: &Auditor, due: Vec<(&'w mut Work<'a>, Runs)>) -> Result<Self> {
        let (mut prefixes, mut own) = (Vec::<Track>::new(), Vec::new());
        for (work, (spans, seeds)) in auditor.by_prefix(due, |it| Some(it.0.pass.pass)) {
            tracing::debug!(request = ?work.pass.request.name, ?spans, ?seeds, "a sweep");
            let (pass, end) = (work.pass.pass, spans.last().map_or(0, |it| it.end));
            let (mut computed, mut prefix) = (spans.clone(), None);
            if auditor.is_recurrent() {
                // A pack has the residual of every position.
                let is_whole = work.kept_view.is_some() || !work.residual.is_empty();
                let first = if is_whole { 0 } else { pass.first_own };
                computed = Vec::from_iter(std::iter::once(first..end));
                prefix = prefixes
                    .iter()
                    .position(|it| it.seeds == seeds && have_same_prefix(it.pass, pass));
                if prefix.is_none() && first > 0 {
                    tracing::debug!(tokens = first, ?seeds, "a prefix");
                    prefix = Some(prefixes.len());
                    prefixes.push(Track::new(
                        auditor,
                        pass,
                        std::slice::from_ref(&(0..first)),
                        seeds.clone(),
                        &[],
                    )?);
                }
            }
            let given = if work.kept_view.is_none() { &work.residual[..] } else { &[] };
            let track = Track::new(auditor, pass, &computed, seeds, given)?;
            own.push(Track { work: Some(work), spans, prefix, ..track });
        }
        Ok(Self { prefixes, own })
    }
}
