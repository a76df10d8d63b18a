//! A layer's experts as a reference needs them: cut into the slices that several ranks hold, and
//! read only once a token goes to them.
//!
//! An expert's gate and up projections run once, with the slices joined. Then each slice's columns of
//! the down projection are applied separately.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use tpgate_base::ids::Expert;
use tpgate_checkpoint::layout::{Role, TensorSlice, TensorSpec};
use tpgate_kernels::{Activation, Kernels, Matrix, Tensor, group_by_expert};
use tpgate_numerics::routing::Route;

use crate::{CheckpointWeights, WeightSource, weights::expert_specs};

struct SlicedExpert {
    gate: Matrix,
    up: Matrix,
    /// Each slice that has any rows: its index, its columns of the joined ones, and its matrix.
    downs: Vec<(usize, Range<usize>, Matrix)>,
}

/// An expert's gate, up and down projections and, once they are read, its weights.
type Entry = ([TensorSpec; 3], Mutex<Option<Arc<SlicedExpert>>>);

/// The weighted output of one slice of an expert, for the rows that go to it.
pub struct ExpertTerm<'a> {
    pub expert: Expert,
    pub slice: usize,
    pub rows: &'a [usize],
    pub output: &'a Tensor,
}

pub struct ExpertSlices {
    experts: BTreeMap<Expert, Entry>,
    /// The intermediate rows of each slice of a routed expert, and of the shared one, in order.
    rows: [Vec<Range<usize>>; 2],
    /// Whether the back end may read the gate and up projections again for each product.
    lazily: bool,
}

impl ExpertSlices {
    /// `specs` are those of the site.
    pub fn new(
        specs: &[TensorSpec],
        routed: Vec<Range<usize>>,
        shared: Vec<Range<usize>>,
        lazily: bool,
    ) -> Self {
        let experts =
            expert_specs(specs).map(|(expert, specs)| (expert, (specs.clone(), Mutex::default())));
        Self { experts: experts.collect(), rows: [routed, shared], lazily }
    }

    /// The tensors of the site that are not the experts' own.
    pub fn others(spec: &TensorSpec) -> Option<TensorSlice> {
        (!matches!(spec.role, Role::Expert(..))).then(|| spec.whole())
    }

    fn load(
        &self,
        k: &dyn Kernels,
        weights: &CheckpointWeights,
        expert: Expert,
    ) -> Result<Option<Arc<SlicedExpert>>> {
        let ([gate, up, down], loaded) = &self.experts[&expert];
        let mut loaded = loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let slices = self.rows[usize::from(expert == Expert::Shared)].iter().enumerate();
        let held: Vec<_> = slices.filter(|(_, rows)| !rows.is_empty()).collect();
        if let (None, Some((_, first)), Some((_, last))) = (&*loaded, held.first(), held.last()) {
            let joined = first.start..last.end;
            let load = |spec: &TensorSpec| match self.lazily {
                true => weights.load_lazily(k, spec, spec.row_slice(joined.clone())),
                false => k.load(weights.read(spec, &spec.row_slice(joined.clone()))?),
            };
            let columns: Vec<_> =
                held.iter().map(|(_, it)| it.start - first.start..it.end - first.start).collect();
            let parts = weights.split_columns(
                down,
                &TensorSlice { cols: joined.clone(), ..down.whole() },
                &columns,
            )?;
            let downs = held
                .iter()
                .zip(columns)
                .zip(parts)
                .map(|((slice, columns), part)| Ok((slice.0, columns, k.load(part)?)));
            *loaded = Some(Arc::new(SlicedExpert {
                downs: downs.collect::<Result<_>>()?,
                gate: load(gate)?,
                up: load(up)?,
            }));
        }
        Ok(loaded.clone())
    }

    /// Reads the `wanted` experts without waiting for a token to go to them.
    pub fn load_now(
        &self,
        k: &dyn Kernels,
        weights: &CheckpointWeights,
        wanted: impl Fn(&Expert) -> bool,
    ) -> Result<()> {
        let mut experts = self.experts.keys().copied().filter(wanted);
        experts.try_for_each(|expert| self.load(k, weights, expert).map(drop))
    }

    /// For each slice, the partial of a rank that has that slice of every expert on the routes.
    pub fn partials(
        &self,
        k: &dyn Kernels,
        weights: &CheckpointWeights,
        x: &Tensor,
        routes: &[Route],
    ) -> Result<Vec<Tensor>> {
        self.partials_and_terms(k, weights, x, routes, &mut |_| Ok(()))
    }

    /// Like [`Self::partials`], and `each` is shown what each expert adds to each of them.
    pub fn partials_and_terms(
        &self,
        k: &dyn Kernels,
        weights: &CheckpointWeights,
        x: &Tensor,
        routes: &[Route],
        each: &mut dyn FnMut(ExpertTerm) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let slices = 0..self.rows[0].len().max(self.rows[1].len());
        let mut totals =
            slices.map(|_| k.zero_partial(x.rows, x.cols)).collect::<Result<Vec<_>>>()?;
        for (expert, (rows, factors)) in group_by_expert(routes) {
            let Some(sliced) = self.load(k, weights, expert)? else { continue };
            let (x, width) = (k.gather_rows(x, &rows)?, self.experts[&expert].0[2].width());
            let (gate, up) = (k.linear(&x, &sliced.gate, None)?, k.linear(&x, &sliced.up, None)?);
            let active = k.scale_rows(&k.gate(&up, &gate, Activation::Silu)?, &factors)?;
            for (slice, columns, down) in &sliced.downs {
                let own = k.take_cols(&active, columns.clone())?;
                let output = k.partial(&own, down, None, weights.0.config.row_block(width))?;
                k.index_add(&mut totals[*slice], &rows, &output)?;
                each(ExpertTerm { expert, slice: *slice, rows: &rows, output: &output })?;
            }
        }
        Ok(totals)
    }
}
