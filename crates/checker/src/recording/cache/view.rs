//! A place at which the engine's residual shows: a layer's keys and values, or the last hidden
//! states.
//!
//! A view's row has all heads' keys, with rope undone, and then their values. Each channel is divided
//! by its usual size, since a few are far larger than the rest and are rounded more coarsely.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::Site;
use tpgate_checkpoint::{Config, Rope};
use tpgate_evidence::{cause::Scaled, measurement::Stage, tap::TensorName};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{Attention, Positions, RmsNorm};

use super::stored::{self, place, read};
use crate::reference::blocks::{Block, Kind};
use crate::{
    downstream::{Direction, Part, ViewPlan},
    recording::Auditor,
    reference::head::HeadReference,
};

/// How many recorded rows the channels' usual sizes are taken from.
const SIZE_ROWS: usize = 256;
/// No channel's usual size is below this share of that of its head, or of the hidden state.
const LEAST_SIZE: f32 = 0.5;

pub enum Source<'a> {
    Cache(&'a RmsNorm, &'a Attention),
    Hidden(RmsNorm),
}

pub struct View<'a> {
    config: &'a Config,
    pub site: Site,
    pub source: Source<'a>,
    pub width: usize,
    pub parts: Vec<Part>,
    /// One over each channel's usual size.
    pub scales: Vec<f32>,
}

/// The reference's rows at a view.
pub struct Expected {
    pub rows: Vec<f32>,
    /// At a cache, the keys and the values before any norm of theirs.
    pub projected: Vec<Tensor>,
}

/// The engine's rows at a view.
pub struct Recorded {
    /// Each channel comes from the first rank that has it.
    pub rows: Vec<f32>,
    pub parts: Vec<Vec<f32>>,
}

impl<'a> View<'a> {
    /// `block` is the site's own, which the LM head does not have. `scales` are found unless they are given.
    pub fn new(
        auditor: &Auditor<'a>,
        site: Site,
        block: Option<&'a Block>,
        scales: Option<Vec<f32>>,
    ) -> Result<Self> {
        let (config, world) = (&auditor.checkpoint.config, auditor.stages.width());
        let (source, width, parts) = match block.map(|it| &it.kind) {
            Some(Kind::Dense(dense)) => {
                let (shape, mut parts) = (config.cache_shape(), Vec::new());
                let [keys, values] = shape.widths();
                for ((stage, first), dim) in
                    [(Stage::Keys, 0), (Stage::Values, keys)].into_iter().zip(shape.dims)
                {
                    let own = stored::columns(auditor, site, dim).into_iter().enumerate();
                    parts.extend(own.map(|(rank, it)| Part {
                        stage,
                        ranks: vec![rank],
                        columns: first + it.start..first + it.end,
                    }));
                }
                let attention = dense.block.attention().context("not an attention block")?;
                (Source::Cache(&dense.block.norm, attention), keys + values, parts)
            }
            _ => {
                let (norm, columns) =
                    (HeadReference::load(&auditor.reference(), &[])?.norm, 0..config.hidden_size);
                let all = Part { stage: Stage::Hidden, ranks: (0..world).collect(), columns };
                (Source::Hidden(norm), config.hidden_size, vec![all])
            }
        };
        let unscaled = Self { config, site, source, width, parts, scales: vec![1.0; width] };
        Ok(Self { scales: scales.unwrap_or_else(|| unscaled.find_scales(auditor)), ..unscaled })
    }

    /// The sizes come from the engine's rows, so they are known before the reference has run.
    fn find_scales(&self, auditor: &Auditor) -> Vec<f32> {
        let passes = auditor.requests.iter().flat_map(|request| &request.passes);
        let all =
            passes.flat_map(|it| (it.first_computed()..it.rows.len()).map(move |at| (it, at)));
        let (mut squares, mut count) = (vec![0.0; self.width], 0);
        let chosen = all.clone().step_by(all.count() / SIZE_ROWS + 1);
        let (rows, spans): (Vec<_>, Vec<_>) =
            chosen.map(|(pass, at)| (pass.rows[at], at..at + 1)).unzip();
        let read = |(rows, spans)| self.recorded(auditor, rows, spans).ok().map(|it| it.rows);
        // A row that is missing is reported for its own request.
        let one_by_one =
            || rows.chunks(1).zip(spans.chunks(1)).filter_map(read).flatten().collect();
        let recorded = Some((&rows[..], &spans[..]))
            .filter(|_| !rows.is_empty())
            .and_then(read)
            .unwrap_or_else(one_by_one);
        for row in
            recorded.chunks_exact(self.width).filter(|row| row.iter().all(|it| it.abs() < 1e15))
        {
            squares.iter_mut().zip(row).for_each(|(sum, it)| *sum += it * it);
            count += 1;
        }
        let (shape, pairs) = (self.config.cache_shape(), self.rope().frequencies.len());
        let (key_width, dims) = match self.source {
            Source::Cache(..) => (shape.widths()[0], shape.dims),
            Source::Hidden(_) => (0, [self.width; 2]),
        };
        let (keys, rest) = squares.split_at_mut(key_width);
        // Rope mixes two channels, so each has the rounding of both.
        for head in keys.chunks_exact_mut(dims[0]) {
            for at in 0..pairs {
                head[at] = (head[at] + head[at + pairs]) / 2.0;
                head[at + pairs] = head[at];
            }
        }
        let of_group = |group: &[f32]| {
            let usual = tpgate_base::vote::median(group.iter().map(|it| f64::from(*it)));
            let least = LEAST_SIZE.powi(2) * usual.unwrap_or(0.0) as f32;
            let scale =
                |sum: &f32| Some((count as f32 / (sum + least)).sqrt()).filter(|it| it.is_normal());
            Vec::from_iter(group.iter().map(|it| scale(it).unwrap_or(1.0)))
        };
        keys.chunks(dims[0]).chain(rest.chunks(dims[1])).flat_map(of_group).collect()
    }

    /// What can be told apart at this view, if `blocks` are those since the view before it.
    pub fn plan(&self, auditor: &Auditor, blocks: &[Block]) -> ViewPlan {
        let (all, mut directions) = (Vec::from_iter(0..auditor.stages.width()), Vec::new());
        for &Block { site, ref ranks, holders, ref plain, .. } in blocks {
            for of in [Scaled::Output].into_iter().chain(plain.as_ref().map(|_| Scaled::Adapter)) {
                let each = ranks.iter().chain((ranks.len() > 1).then_some(&all)).enumerate();
                directions.extend(each.map(|(term, ranks)| {
                    let scaled = if term < holders { Scaled::ExpertsOf(term) } else { of };
                    Direction { site, stage: Stage::Downstream, ranks: ranks.clone(), scaled }
                }));
            }
        }
        let (own, site, scaled) = (self.own_directions().into_iter(), self.site, Scaled::Output);
        directions.extend(own.map(|Part { stage, ranks, .. }| Direction {
            site,
            stage,
            ranks,
            scaled,
        }));
        let blocks = blocks.iter().map(|it| it.site).collect();
        ViewPlan { site: self.site, blocks, parts: self.parts.clone(), directions }
    }

    /// The parts that a factor of their own is fitted to: each rank's, and then all ranks' together.
    pub fn own_directions(&self) -> Vec<Part> {
        let together = |parts: &[Part]| Part {
            stage: parts[0].stage,
            ranks: parts.iter().flat_map(|it| it.ranks.clone()).collect(),
            columns: parts[0].columns.start..parts[parts.len() - 1].columns.end,
        };
        let stages = self.parts.chunk_by(|a, b| a.stage == b.stage).filter(|it| it.len() > 1);
        self.parts.iter().cloned().chain(stages.map(together)).collect()
    }

    fn scale(&self, rows: &mut [f32], columns: &Range<usize>) {
        for row in rows.chunks_exact_mut(columns.len()) {
            row.iter_mut().zip(&self.scales[columns.clone()]).for_each(|(it, by)| *it *= by);
        }
    }

    fn rope(&self) -> &Rope {
        self.config.rope_of(self.config.attention_at(self.site).unwrap_or_default())
    }

    /// Returns what undoes the rope of the keys at some positions.
    fn without_rope(
        &self,
        k: &dyn Kernels,
        spans: &[Range<usize>],
    ) -> Result<impl Fn(&Tensor) -> Result<Tensor>> {
        let (rope, rows) = (self.rope(), spans.iter().map(Range::len).sum());
        let backwards = k.tensor(
            rows,
            2 * rope.frequencies.len(),
            rope.undoing(spans.iter().cloned().flatten()),
        )?;
        Ok(move |keys: &Tensor| k.rope(keys, &backwards, self.config.cache_shape().dims[0]))
    }

    /// `x` is the residual. If its `positions` are given, the rows are quantised as the cache's are.
    pub fn expected(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        positions: Option<&Positions>,
    ) -> Result<Expected> {
        let (mut rows, projected) = match &self.source {
            Source::Hidden(norm) => (k.take(norm.apply(k, x)?)?, Vec::new()),
            Source::Cache(norm, attention) => {
                let projected = attention.project_keys_and_values(k, &norm.apply(k, x)?)?;
                let [mut keys, mut values] = attention.normalize(k, &projected)?;
                if let Some(at) = positions.filter(|_| attention.cached[0].is_some()) {
                    [keys, values] = attention.as_cached(k, [keys, values], at)?;
                    keys = self.without_rope(k, &at.spans)?(&keys)?;
                }
                let mut rows = vec![0.0; x.rows * self.width];
                place(&mut rows, self.width, &(0..keys.cols), &k.download(&keys)?.real());
                place(
                    &mut rows,
                    self.width,
                    &(keys.cols..self.width),
                    &k.download(&values)?.real(),
                );
                (rows, projected.into())
            }
        };
        self.scale(&mut rows, &(0..self.width));
        Ok(Expected { rows, projected })
    }

    /// `rows` has the recording's row for each position of the `spans`.
    pub fn recorded(
        &self,
        auditor: &Auditor,
        rows: &[usize],
        spans: &[Range<usize>],
    ) -> Result<Recorded> {
        let (k, without_rope) = (auditor.k, self.without_rope(auditor.k, spans)?);
        let of_part = |Part { stage, ranks, columns }: &Part| {
            let of_rank = |name| read(auditor, ranks[0], (self.site, name), rows, columns.len());
            let mut values = match stage {
                Stage::Keys => {
                    let keys = k.tensor(rows.len(), columns.len(), of_rank(TensorName::Keys)?)?;
                    k.take(without_rope(&keys)?)?
                }
                Stage::Values => of_rank(TensorName::Values)?,
                _ => k.read(&auditor.shared_rows(self.site, TensorName::Input, rows)?)?,
            };
            self.scale(&mut values, columns);
            Ok(values)
        };
        let parts: Vec<Vec<f32>> = self.parts.iter().map(of_part).collect::<Result<_>>()?;
        let mut joined = vec![0.0; rows.len() * self.width];
        for (part, values) in self.parts.iter().zip(&parts).rev() {
            place(&mut joined, self.width, &part.columns, values);
        }
        Ok(Recorded { rows: joined, parts })
    }
}
