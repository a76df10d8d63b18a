//! A layer's experts as a reference needs them: cut into the slices that several ranks hold, and
//! read only once a token goes to them.
//!
//! An expert's gate and up projections run once, with the slices joined. Then each slice's columns
//! of the down projection are applied separately.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use tpgate_base::{ids::Expert, sync::lock};
use tpgate_checkpoint::layout::{TensorSlice, TensorSpec};
use tpgate_kernels::{ExpertInput, ExpertOutput, Tensor, group_by_expert};
use tpgate_model::{expert_input, expert_output, expert_specs};
use tpgate_numerics::routing::Route;

use super::{Loading, Reference};

/// How many ranks have whole experts, and whether one of them runs an expert for the token at a
/// position.
pub type Owners<'a> = (usize, &'a dyn Fn(usize, usize, Expert) -> bool);

struct SlicedExpert {
    input: ExpertInput,
    /// Each slice that has any rows: its index, its columns of the joined ones, and its matrix.
    downs: Vec<(usize, Range<usize>, ExpertOutput)>,
}

/// An expert's tensors and, once they are read, its weights.
type Entry = (Vec<TensorSpec>, Mutex<Option<Arc<SlicedExpert>>>);

/// The weighted output of one slice of an expert, for the rows that go to it.
pub struct ExpertTerm<'a> {
    pub expert: Expert,
    pub rank: usize,
    pub rows: &'a [usize],
    pub output: &'a Tensor,
}

pub struct ExpertSlices {
    experts: BTreeMap<Expert, Entry>,
    /// The intermediate rows of each slice of a routed expert, and of the shared one, in order.
    rows: [Vec<Range<usize>>; 2],
    loading: Loading,
}

impl ExpertSlices {
    /// `specs` are those of the site.
    pub fn new(
        specs: &[TensorSpec],
        routed: Vec<Range<usize>>,
        shared: Vec<Range<usize>>,
        loading: Loading,
    ) -> Self {
        let experts =
            expert_specs(specs).map(|(expert, specs)| (expert, (specs.to_vec(), Mutex::default())));
        Self { experts: experts.collect(), rows: [routed, shared], loading }
    }

    fn load(&self, reference: &Reference, expert: Expert) -> Result<Option<Arc<SlicedExpert>>> {
        let (specs, loaded) = &self.experts[&expert];
        let (k, config, down) = (reference.kernels, &reference.checkpoint.config, &specs[2]);
        let mut loaded = lock(loaded);
        let slices = self.rows[usize::from(expert == Expert::Shared)].iter().enumerate();
        let held: Vec<_> = slices.filter(|(_, rows)| !rows.is_empty()).collect();
        if let (None, Some((_, first)), Some((_, last))) = (&*loaded, held.first(), held.last()) {
            let joined = first.start..last.end;
            let load = |spec: &TensorSpec| {
                reference.matrix(spec, spec.row_slice(joined.clone()), self.loading)
            };
            let columns: Vec<_> =
                held.iter().map(|(_, it)| it.start - first.start..it.end - first.start).collect();
            let slice = TensorSlice { cols: joined.clone(), ..down.whole() };
            let parts = reference.weights().split_columns(down, &slice, &columns)?;
            let mut downs = Vec::new();
            for (((index, _), columns), part) in held.iter().zip(columns).zip(parts) {
                let bias = specs.get(5).filter(|_| joined.start + columns.start == 0);
                let bias =
                    bias.map(|it| reference.matrix(it, it.whole(), self.loading)).transpose()?;
                downs.push((*index, columns, expert_output(config, specs, k.load(part)?, bias)));
            }
            *loaded = Some(Arc::new(SlicedExpert {
                input: expert_input(k, config, specs, load)?,
                downs,
            }));
        }
        Ok(loaded.clone())
    }

    /// Reads the `wanted` experts without waiting for a token to go to them.
    pub fn load_now(&self, reference: &Reference, wanted: impl Fn(&Expert) -> bool) -> Result<()> {
        let mut experts = self.experts.keys().copied().filter(wanted);
        experts.try_for_each(|expert| self.load(reference, expert).map(drop))
    }

    /// What each slice of the shared expert adds to the rows of `x`.
    pub fn shared(
        &self,
        reference: &Reference,
        x: &Tensor,
        routes: &[Route],
    ) -> Result<Vec<Tensor>> {
        let routes = Vec::from_iter(routes.iter().map(|it| it.only(|it| it == Expert::Shared)));
        self.partials(reference, x, &routes, None, &mut |_| Ok(()))
    }

    /// Returns the partial of each rank, and shows `each` what every expert adds to it. Without
    /// `owners`, a rank has one slice of every expert on the routes.
    pub fn partials(
        &self,
        reference: &Reference,
        x: &Tensor,
        routes: &[Route],
        owners: Option<Owners>,
        each: &mut dyn FnMut(ExpertTerm) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        if let Some((ranks, runs)) = owners {
            let of_rank = |rank: usize| {
                let own = routes.iter().map(|it| it.only(|expert| runs(rank, it.position, expert)));
                let each = &mut |it: ExpertTerm| each(ExpertTerm { rank, ..it });
                Ok(self.partials(reference, x, &Vec::from_iter(own), None, each)?.remove(0))
            };
            return (0..ranks).map(of_rank).collect();
        }
        let k = reference.kernels;
        let slices = 0..self.rows[0].len().max(self.rows[1].len());
        let mut totals =
            slices.map(|_| k.zero_partial(x.rows, x.cols)).collect::<Result<Vec<_>>>()?;
        for (expert, (rows, factors)) in group_by_expert(routes) {
            let Some(sliced) = self.load(reference, expert)? else { continue };
            let active = sliced.input.apply(k, &k.gather_rows(x, &rows)?)?;
            for (slice, columns, down) in &sliced.downs {
                let output = down.partial(k, &k.take_cols(&active, columns.clone())?, &factors)?;
                k.index_add(&mut totals[*slice], &rows, &output)?;
                each(ExpertTerm { expert, rank: *slice, rows: &rows, output: &output })?;
            }
        }
        Ok(totals)
    }
}
