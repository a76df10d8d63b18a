//! The tensors that a config calls for, and the axis along which each is split. Loading,
//! validation, `plan` and `synth` all read this one list.

use tpgate_base::ids::{Op, Site};

use super::Config;

/// What a tensor's rows or columns stand for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    /// Not split; this many.
    Whole(usize),
    /// The bias of a summed result, which only rank 0 adds.
    Once(usize),
    Vocab,
    Mlp,
    /// This many for each query head.
    Query(usize),
    Kv,
    /// DeltaNet's fused query, key and value heads.
    DeltaQkv,
    /// This many for each DeltaNet value head.
    DeltaValue(usize),
}

#[derive(Clone, Debug)]
pub struct TensorSpec {
    pub name: String,
    pub role: Role,
    pub site: Site,
    pub rows: Axis,
    pub cols: Axis,
    pub shape: Vec<usize>,
}

/// What a tensor is for, within its site.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The norm on the site's input.
    Norm,
    /// The matrix that ends the site: a row-parallel projection, the embedding or the head.
    Out,
    OutBias,
    Weight(Projection),
    Bias(Projection),
    QNorm,
    KNorm,
    /// DeltaNet's convolution.
    Conv1d,
    ALog,
    DtBias,
    /// The norm on each of DeltaNet's value heads.
    HeadNorm,
}

/// The column-parallel projections, under the names that checkpoints give them.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Projection {
    QProj,
    KProj,
    VProj,
    GateProj,
    UpProj,
    InProjQkv,
    InProjZ,
    InProjA,
    InProjB,
}

#[derive(Clone, Debug)]
pub struct Layout {
    /// What stands before `layers.0`, such as `model.`.
    pub prefix: String,
    /// The tensor that serves as the head, if there is one.
    pub head: Option<String>,
}

impl Layout {
    pub fn usual(config: &Config) -> Self {
        let head = if config.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" };
        Self { prefix: "model.".to_owned(), head: Some(format!("{head}.weight")) }
    }

    pub fn final_norm(&self) -> String {
        format!("{}norm.weight", self.prefix)
    }

    /// Every tensor, once.
    pub fn all(&self, config: &Config) -> Vec<TensorSpec> {
        let mut seen = std::collections::HashSet::new();
        let specs = config.sites(true).into_iter().flat_map(|site| self.at(config, site));
        specs.filter(|spec| seen.insert(spec.name.clone())).collect()
    }

    pub fn at(&self, config: &Config, site: Site) -> Vec<TensorSpec> {
        let mut block =
            Block { config, site, module: site.module(&self.prefix), specs: Vec::new() };
        let hidden = Axis::Whole(config.hidden_size);
        let layer = format!("{}layers.{}", self.prefix, site.layer.unwrap_or_default());
        match site.op {
            Op::Embed => {
                block.add(format!("{}.weight", block.module), Role::Out, Axis::Vocab, Some(hidden))
            }
            Op::Logits => {
                block.add(self.final_norm(), Role::Norm, hidden, None);
                self.head
                    .iter()
                    .for_each(|head| block.add(head.clone(), Role::Out, Axis::Vocab, Some(hidden)));
            }
            Op::Mlp => {
                block.add(
                    format!("{layer}.post_attention_layernorm.weight"),
                    Role::Norm,
                    hidden,
                    None,
                );
                block.column_parallel(Projection::GateProj, Axis::Mlp, config.mlp_bias);
                block.column_parallel(Projection::UpProj, Axis::Mlp, config.mlp_bias);
                block.row_parallel("down_proj", Axis::Mlp, config.mlp_bias);
            }
            Op::Attention => {
                block.add(format!("{layer}.input_layernorm.weight"), Role::Norm, hidden, None);
                block.attention();
            }
            Op::Deltanet => {
                block.add(format!("{layer}.input_layernorm.weight"), Role::Norm, hidden, None);
                block.deltanet();
            }
        }
        block.specs
    }
}

struct Block<'a> {
    config: &'a Config,
    site: Site,
    module: String,
    specs: Vec<TensorSpec>,
}

impl Block<'_> {
    fn add(&mut self, name: String, role: Role, rows: Axis, cols: Option<Axis>) {
        let shape =
            [Some(rows), cols].into_iter().flatten().map(|axis| axis.size(self.config)).collect();
        let cols = cols.unwrap_or(Axis::Whole(1));
        self.specs.push(TensorSpec { name, role, site: self.site, rows, cols, shape });
    }

    fn own(&mut self, name: &str, role: Role, rows: Axis, cols: Option<Axis>) {
        self.add(format!("{}.{name}", self.module), role, rows, cols);
    }

    fn column_parallel(&mut self, name: Projection, rows: Axis, bias: bool) {
        self.own(
            &format!("{name}.weight"),
            Role::Weight(name),
            rows,
            Some(Axis::Whole(self.config.hidden_size)),
        );
        if bias {
            self.own(&format!("{name}.bias"), Role::Bias(name), rows, None);
        }
    }

    fn row_parallel(&mut self, name: &str, cols: Axis, bias: bool) {
        let (name, hidden) = (format!("{}.{name}", self.module), self.config.hidden_size);
        self.add(format!("{name}.weight"), Role::Out, Axis::Whole(hidden), Some(cols));
        if bias {
            self.add(format!("{name}.bias"), Role::OutBias, Axis::Once(hidden), None);
        }
    }

    fn attention(&mut self) {
        let (config, dim) = (self.config, self.config.head_dim);
        // A gated head's rows are its query and then its gate.
        let query = Axis::Query(if config.gated_attention { 2 * dim } else { dim });
        for (name, rows) in [
            (Projection::QProj, query),
            (Projection::KProj, Axis::Kv),
            (Projection::VProj, Axis::Kv),
        ] {
            self.column_parallel(name, rows, config.qkv_bias);
        }
        if config.qk_norm {
            self.own("q_norm.weight", Role::QNorm, Axis::Whole(dim), None);
            self.own("k_norm.weight", Role::KNorm, Axis::Whole(dim), None);
        }
        self.row_parallel("o_proj", Axis::Query(dim), config.output_bias);
    }

    fn deltanet(&mut self) {
        let Some(delta) = self.config.deltanet else { return };
        let (values, heads) = (Axis::DeltaValue(delta.value_dim), Axis::DeltaValue(1));
        self.column_parallel(Projection::InProjQkv, Axis::DeltaQkv, false);
        self.column_parallel(Projection::InProjZ, values, false);
        self.column_parallel(Projection::InProjA, heads, false);
        self.column_parallel(Projection::InProjB, heads, false);
        self.own("conv1d.weight", Role::Conv1d, Axis::DeltaQkv, Some(Axis::Whole(delta.taps)));
        self.specs.last_mut().into_iter().for_each(|conv| conv.shape.insert(1, 1));
        self.own("A_log", Role::ALog, heads, None);
        self.own("dt_bias", Role::DtBias, heads, None);
        self.own("norm.weight", Role::HeadNorm, Axis::Whole(delta.value_dim), None);
        self.row_parallel("out_proj", values, false);
    }
}

impl Axis {
    pub fn size(self, config: &Config) -> usize {
        let delta = |size: &dyn Fn(super::DeltaConfig) -> usize| config.deltanet.map_or(0, size);
        match self {
            Self::Whole(size) | Self::Once(size) => size,
            Self::Vocab => config.vocab_size,
            Self::Mlp => config.intermediate_size,
            Self::Query(each) => config.num_attention_heads * each,
            Self::Kv => config.num_key_value_heads * config.head_dim,
            Self::DeltaQkv => delta(&|d| 2 * d.key_heads * d.key_dim + d.value_heads * d.value_dim),
            Self::DeltaValue(each) => delta(&|d| d.value_heads * each),
        }
    }
}

const SLAB_ELEMENTS: usize = 1 << 16;

/// Some rows, in order, and one run of columns.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorSlice {
    pub rows: Vec<std::ops::Range<usize>>,
    pub cols: std::ops::Range<usize>,
}

impl TensorSlice {
    pub fn row_count(&self) -> usize {
        self.rows.iter().map(|rows| rows.len()).sum()
    }

    /// Some of its rows, counted within the cut.
    pub fn part(&self, wanted: std::ops::Range<usize>) -> TensorSlice {
        let (mut rows, mut before) = (Vec::new(), 0);
        for run in &self.rows {
            let place = |row: usize| run.start + row.saturating_sub(before).min(run.len());
            rows.push(place(wanted.start)..place(wanted.end));
            before += run.len();
        }
        TensorSlice { rows, cols: self.cols.clone() }
    }

    /// Parts that fit a core's cache, each with the number of rows before it.
    pub fn slabs(&self) -> impl Iterator<Item = (usize, TensorSlice)> {
        let each = (SLAB_ELEMENTS / self.cols.len().max(1)).max(16);
        (0..self.row_count())
            .step_by(each)
            .map(move |first| (first, self.part(first..first + each)))
    }
}

impl TensorSpec {
    pub fn width(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub fn some_rows(&self, rows: std::ops::Range<usize>) -> TensorSlice {
        TensorSlice { rows: vec![rows], cols: 0..self.width() }
    }

    pub fn whole(&self) -> TensorSlice {
        self.some_rows(0..self.shape[0])
    }

    /// Whether this is a projection or an embedding, as opposed to a small per-channel tensor.
    pub fn is_matrix(&self) -> bool {
        self.shape.len() == 2
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn listed(cut: &TensorSlice) -> Vec<usize> {
        cut.rows.iter().cloned().flatten().collect()
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn parts_and_slabs_keep_a_cut_s_rows_in_order(
            runs in prop::collection::vec((0..99usize, 0..40usize), 1..4),
            first in 0..99usize,
            count in 0..99usize,
        ) {
            let rows = runs.iter().map(|&(start, length)| start..start + length).collect();
            let cut = TensorSlice { rows, cols: 5..3000 };
            let wanted: Vec<_> = listed(&cut).into_iter().skip(first).take(count).collect();
            prop_assert_eq!(listed(&cut.part(first..first + count)), wanted);
            let mut seen = Vec::new();
            for (before, slab) in cut.slabs() {
                prop_assert_eq!(before, seen.len());
                seen.extend(listed(&slab));
            }
            prop_assert_eq!(seen, listed(&cut));
        }
    }
}
