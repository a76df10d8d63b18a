//! Faults in a device's arithmetic.

use anyhow::{Result, bail};
use tpgate_base::ids::TokenId;
use tpgate_checkpoint::layout::Role;
use tpgate_kernels::{
    AttentionInputs, DeltaRuleInputs, Experts, Kernels, KvCache, Matrix, Operands, Softmax, Tensor,
    Wrapper,
};
use tpgate_manifest::fault::Kind;
use tpgate_numerics::{FIXED_ONE, Sampling, precision::Precision, routing::Route};

use super::Faulty;

/// What a rank's kernels are being used for.
#[derive(Clone, Copy, PartialEq)]
pub enum KernelUse {
    Model,
    Reference,
}

type FaultyKernels<'a> = Faulty<'a, (&'a dyn Kernels, KernelUse)>;

impl FaultyKernels<'_> {
    fn active_fault(&self) -> Option<Kind> {
        self.1.active_fault().filter(|_| self.0.1 == KernelUse::Model)
    }

    /// Applies the fault to a partial, if it is active and is of a kind that affects partials.
    fn corrupt_partial(&self, correct: Tensor) -> Result<Tensor> {
        let (k, injector) = (self.0.0, self.1);
        let stale = self.0.1 == KernelUse::Model
            && injector.kind() == Some(Kind::Stale)
            && injector.at_target_site();
        let previous =
            if stale { injector.state().previous.replace(correct.clone()) } else { None };
        match self.active_fault() {
            Some(Kind::Drop) => injector.edit(k, &correct, |_, _| 0.0),
            Some(Kind::Scale) => {
                injector.edit(k, &correct, |_, value| value * injector.magnitude(1.05))
            }
            Some(Kind::Nan) => injector.edit_one(k, &correct, |_| f64::NAN),
            Some(Kind::Ulp) if correct.fixed => {
                injector.edit_one(k, &correct, |value| value + 1.0 / FIXED_ONE)
            }
            Some(Kind::Ulp) => {
                injector.edit_one(k, &correct, |value| (value as f32).next_up().into())
            }
            Some(Kind::Stale) => {
                let old = previous.map(|old| k.read(&old)).transpose()?.unwrap_or_default();
                injector.edit(k, &correct, |at, value| old.get(at).map_or(value, |&old| old.into()))
            }
            Some(Kind::SwapColumns) => injector.swap_columns(k, &correct),
            Some(Kind::PermuteColumns) => {
                injector.move_columns(k, &correct, |column| (column + 1) % correct.cols)
            }
            Some(Kind::Cancel) => injector.add_cancelling_errors(k, &correct),
            Some(Kind::DoubleBias) => {
                let bias = self.bias()?;
                injector.edit(k, &correct, |at, value| {
                    value + bias.get(at % correct.cols).map_or(0.0, |&bias| bias.into())
                })
            }
            Some(Kind::VocabEdge) => injector.substitute(
                k,
                &correct,
                k.view(&correct, 0..correct.rows, 1, correct.cols)?,
            ),
            Some(Kind::DeviceError) => {
                injector.mark_fired();
                bail!("an illegal memory access was encountered")
            }
            _ => Ok(correct),
        }
    }

    /// Returns the bias of the target site's row-parallel projection, which is empty if it has
    /// none.
    fn bias(&self) -> Result<Vec<f32>> {
        let checkpoint = self.1.checkpoint;
        let specs = self.1.target.map(|(_, site)| checkpoint.layout.at(&checkpoint.config, site));
        let Some(spec) = specs.iter().flatten().find(|spec| spec.role == Role::OutBias) else {
            return Ok(Vec::new());
        };
        let bias = checkpoint.tensors.read(spec, &spec.whole(), Precision::Fp32)?;
        Ok((0..bias.rows).flat_map(|row| bias.row(row)).collect())
    }
}

impl Wrapper for FaultyKernels<'_> {
    fn inner(&self) -> &dyn Kernels {
        self.0.0
    }

    fn rows(&self, matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor> {
        self.corrupt_partial(self.0.0.rows(matrix, rows)?)
    }

    fn partial(&self, of: Operands, block: usize) -> Result<Tensor> {
        self.corrupt_partial(self.0.0.partial(of, block)?)
    }

    fn logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor> {
        let ((k, usage), correct) = (self.0, self.0.0.logits(x, w)?);
        match (usage, self.1.kind()) {
            (KernelUse::Reference, Some(Kind::BadReference)) => {
                self.1.edit(k, &correct, |_, value| value * 1.5)
            }
            _ => self.corrupt_partial(correct),
        }
    }

    fn router_logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor> {
        let correct = self.0.0.router_logits(x, w)?;
        match self.active_fault() {
            Some(Kind::Misroute) => self.1.misroute(self.0.0, &correct),
            _ => Ok(correct),
        }
    }

    fn fused_experts(&self, x: &Tensor, routes: &[Route], experts: &Experts) -> Result<Tensor> {
        let (k, correct) = (self.0.0, self.0.0.fused_experts(x, routes, experts)?);
        match self.active_fault().and_then(|kind| self.1.wrong_routes(kind, routes)) {
            Some(wrong) => self.1.substitute(k, &correct, k.fused_experts(x, &wrong, experts)?),
            None => self.corrupt_partial(correct),
        }
    }

    fn index_add(&self, total: &mut Tensor, rows: &[usize], x: &Tensor) -> Result<()> {
        if self.active_fault() != Some(Kind::WrongRow) || total.rows < 2 || rows.is_empty() {
            return self.0.0.index_add(total, rows, x);
        }
        self.1.mark_fired();
        let next: Vec<usize> = rows.iter().map(|row| (row + 1) % total.rows).collect();
        self.0.0.index_add(total, &next, x)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor> {
        let (k, correct) = (self.0.0, self.0.0.rms_norm(x, weight, offset, eps)?);
        if self.active_fault() != Some(Kind::NormSpan) {
            return Ok(correct);
        }
        let heads = x.rows / self.1.state().step.len();
        let weight = k.tensor(1, heads * x.cols, k.read(weight)?.repeat(heads))?;
        let wrong = k.rms_norm(&x.reshape(weight.cols), &weight, offset, eps)?;
        self.1.substitute(k, &correct, wrong.reshape(x.cols))
    }

    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor> {
        let (k, correct) = (self.0.0, self.0.0.rope(x, cos_sin, head_dim)?);
        let (config, site) = (&self.1.checkpoint.config, self.1.target.map(|it| it.1));
        let rope = config.rope_of(site.and_then(|it| config.attention_at(it)).unwrap_or_default());
        let wrong = match self.active_fault() {
            Some(Kind::RestartPositions) => rope.cos_sin(0..x.rows),
            Some(Kind::RopeBase) => {
                let (mut rope, pairs) = (rope.clone(), rope.frequencies.len() as f64);
                for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
                    *frequency /= self.1.magnitude(0.01).powf(pair as f64 / pairs) as f32;
                }
                rope.cos_sin(self.1.state().step.clone())
            }
            _ => return Ok(correct),
        };
        let cos_sin = k.tensor(cos_sin.rows, cos_sin.cols, wrong)?;
        self.1.substitute(k, &correct, k.rope(x, &cos_sin, head_dim)?)
    }

    fn new_cache(&self, heads: usize, head_dim: usize, capacity: usize) -> KvCache {
        let is_short = self.active_fault() == Some(Kind::ShortCache);
        is_short.then(|| self.1.mark_fired());
        self.0.0.new_cache(heads, head_dim, capacity - usize::from(is_short))
    }

    fn store(
        &self,
        cache: &mut KvCache,
        start: usize,
        keys: &Tensor,
        values: &Tensor,
    ) -> Result<()> {
        if self.active_fault() != Some(Kind::ZeroKv) {
            return self.0.0.store(cache, start, keys, values);
        }
        let zeros = self.1.edit(self.0.0, keys, |_, _| 0.0)?;
        self.0.0.store(cache, start, &zeros, &zeros)
    }

    fn attend(&self, inputs: AttentionInputs) -> Result<Tensor> {
        let (k, correct, dim) = (self.0.0, self.0.0.attend(inputs)?, inputs.cache.head_dim);
        let with = |softmax| {
            self.1.substitute(k, &correct, k.attend(AttentionInputs { softmax, ..inputs })?)
        };
        match self.active_fault() {
            Some(Kind::WrongWindow) => {
                let wider = |it: usize| (it as f64 + self.1.magnitude(1.0)).max(1.0) as usize;
                with(Softmax { window: inputs.softmax.window.map(wider), ..inputs.softmax })
            }
            Some(Kind::NoSink) => with(Softmax { sinks: None, ..inputs.softmax }),
            // A head's first element is never padding.
            Some(Kind::Overflow) => {
                let chosen = correct.rows / 2 * correct.cols + correct.cols / 3 / dim * dim;
                self.1.edit(
                    k,
                    &correct,
                    |at, value| if at == chosen { f64::INFINITY } else { value },
                )
            }
            Some(Kind::SwapHeads) if inputs.kv_head_of.len() > 1 => {
                self.1.move_columns(k, &correct, |column| match column / dim {
                    0 => column + dim,
                    1 => column - dim,
                    _ => column,
                })
            }
            _ => Ok(correct),
        }
    }

    fn delta(&self, inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let k = self.0.0;
        let wrong = match self.active_fault() {
            Some(Kind::DropState) => k.zeros(state.rows, state.cols)?,
            // This is the state that an earlier case with the same first chunk would have left
            // behind.
            Some(Kind::StaleState) if self.1.state().step.start == 0 => k.delta(inputs, state)?.1,
            _ => return k.delta(inputs, state),
        };
        k.delta(inputs, &self.1.substitute(k, state, wrong)?)
    }

    fn sample(&self, logits: &Tensor, sampling: Option<&Sampling>, draw: f32) -> Result<TokenId> {
        let correct = self.0.0.sample(logits, sampling, draw)?;
        if self.active_fault() != Some(Kind::WrongToken) {
            return Ok(correct);
        }
        self.1.mark_fired();
        Ok(TokenId((correct.0 + 1) % logits.cols as u32))
    }
}
