//! Lists the tensors that a config requires, and the axis along which each is sharded. Loading,
//! validation, `plan` and `synth` all use this one list.

mod attention;
mod deltanet;
mod experts;
mod slice;

use std::{collections::BTreeMap, sync::Arc};

use tpgate_base::ids::{Expert, Op, Site};
use tpgate_numerics::quantizer::{Quantized, Quantizer};

pub(crate) use self::experts::expert_names;
pub use self::{experts::ExpertMatrix, slice::TensorSlice};
use super::{
    Config, LowRank,
    layer::{FeedForward, Mixer},
    moe::ExpertNames,
};

/// What a tensor's rows or columns are indexed by, which decides how they are sharded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    /// An axis of this size that is not sharded: every rank holds all of it.
    Replicated(usize),
    /// The bias of a row-parallel projection, of this size. Only rank 0 holds and adds it, so that
    /// the all-reduce counts it once.
    RankZeroOnly(usize),
    Vocab,
    Mlp,
    /// The bias of an expert's down projection. The rank that has the expert's first row holds it.
    ExpertOutput(Expert),
    /// The intermediate rows of one expert.
    Expert(Expert),
    /// Sharded by query head, with this many entries for each head.
    Query(usize),
    Kv,
    /// DeltaNet's fused query, key and value heads.
    DeltaQkv,
    /// Sharded by DeltaNet value head, with this many entries for each head.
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
    /// Where the matrix is, if the checkpoint stores it in one tensor with others.
    pub fused: Option<FusedPart>,
    quantizers: Vec<Quantizer>,
    pub adapter: Option<Arc<LowRank>>,
}

/// A matrix within a tensor that holds several.
#[derive(Clone, Debug)]
pub struct FusedPart {
    pub tensor: String,
    pub shape: Vec<usize>,
    /// Its index in the first dimension, if the tensor holds all of a layer's experts.
    pub expert: Option<usize>,
    /// Its rows among those of the tensor, or of that expert.
    pub rows: Vec<std::ops::Range<usize>>,
    /// It has only every `step`th row of those.
    pub step: usize,
    /// Whether those rows are stored as columns.
    pub is_transposed: bool,
}

/// What a tensor is for, within its site.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The norm on the site's input.
    Norm,
    /// The norm on the site's sum.
    PostNorm,
    /// The matrix that ends the site: a row-parallel projection, the embedding or the head.
    Out,
    OutBias,
    Weight(Projection),
    Bias(Projection),
    QNorm,
    KNorm,
    /// The norm on latent attention's latent vector.
    LatentNorm,
    Sinks,
    /// DeltaNet's convolution.
    Conv1d,
    ALog,
    DtBias,
    /// The norm on each of DeltaNet's value heads.
    HeadNorm,
    Router,
    /// It is added to the router's logits, or to the scores by which a grouped router chooses.
    RouterBias,
    /// The row that gives the shared expert's weight.
    SharedGate,
    Expert(Expert, ExpertMatrix),
    ExpertBias(Expert, ExpertMatrix),
}

/// The column-parallel projections, under the names that checkpoints give them.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Projection {
    QProj,
    KProj,
    VProj,
    #[strum(serialize = "q_a_proj")]
    QAProj,
    #[strum(serialize = "q_b_proj")]
    QBProj,
    #[strum(serialize = "kv_a_proj_with_mqa")]
    KvAProjWithMqa,
    #[strum(serialize = "kv_b_proj")]
    KvBProj,
    GateProj,
    UpProj,
    InProjQkv,
    InProjZ,
    InProjA,
    InProjB,
}

#[derive(Clone, Debug)]
pub struct Layout {
    /// The part of a tensor name that comes before `layers.0`, such as `model.`.
    pub prefix: String,
    /// The name of the embedding. It is the head's if a tied checkpoint stores only that.
    pub embedding: String,
    /// The name of the tensor that serves as the LM head, if the model has a head.
    pub head: Option<String>,
    /// The names in each layer, if the model has experts.
    pub experts: Vec<ExpertNames>,
    /// For the name of a projection's weight, how its input and what is cached of its output are quantised.
    pub(crate) quantizers: BTreeMap<String, Vec<Quantizer>>,
    /// For the same names, what an adapter adds.
    pub(crate) adapters: BTreeMap<String, Arc<LowRank>>,
}

impl Layout {
    pub fn usual(config: &Config) -> Self {
        let embedding = "model.embed_tokens.weight".to_owned();
        let head = if config.tie_word_embeddings { &embedding } else { "lm_head.weight" };
        Self {
            prefix: "model.".to_owned(),
            head: Some(head.to_owned()),
            embedding,
            experts: expert_names(config, |_| None),
            quantizers: BTreeMap::new(),
            adapters: BTreeMap::new(),
        }
    }

    /// Every tensor of the model. An embedding that is tied to the head is listed once.
    pub fn all(&self, config: &Config) -> Vec<TensorSpec> {
        let mut seen = std::collections::HashSet::new();
        let specs = config.sites(true).into_iter().flat_map(|site| self.at(config, site));
        specs.filter(|spec| seen.insert(spec.name.clone())).collect()
    }

    /// The path of a site's module in the checkpoint.
    pub fn module(&self, site: Site) -> String {
        match site.layer.filter(|_| site.op == Op::Moe) {
            Some(layer) => format!("{}layers.{layer}.{}", self.prefix, self.experts[layer.0].block),
            None => site.module(&self.prefix),
        }
    }

    pub fn at(&self, config: &Config, site: Site) -> Vec<TensorSpec> {
        let mut builder =
            SpecBuilder { config, site, module: self.module(site), specs: Vec::new() };
        let hidden = Axis::Replicated(config.hidden_size);
        let index = site.layer.unwrap_or_default();
        let layer = format!("{}layers.{index}", self.prefix);
        match site.op {
            Op::Embed => builder.add(self.embedding.clone(), Role::Out, &[Axis::Vocab, hidden]),
            Op::Logits => {
                builder.add(format!("{}norm.weight", self.prefix), Role::Norm, &[hidden]);
                if let Some(head) = &self.head {
                    builder.add(head.clone(), Role::Out, &[Axis::Vocab, hidden]);
                }
            }
            Op::Mlp | Op::Moe => {
                let before =
                    if config.has_post_norms { "pre_feedforward" } else { "post_attention" };
                builder.norms(&layer, [before, "post_feedforward"]);
                match config.layer(site).feed_forward {
                    FeedForward::Mlp { bias } => builder.mlp(bias),
                    FeedForward::Experts => builder.experts(&self.experts[index.0]),
                }
            }
            Op::Attention | Op::Deltanet => {
                builder.norms(&layer, ["input", "post_attention"]);
                match config.layer(site).mixer {
                    Mixer::Attention(attention) => builder.attention(attention),
                    Mixer::DeltaNet => builder.deltanet(),
                }
            }
        }
        for spec in &mut builder.specs {
            spec.quantizers.extend(self.quantizers.get(&spec.name).into_iter().flatten());
            spec.adapter = self.adapters.get(&spec.name).cloned();
        }
        builder.specs
    }
}

/// Collects the tensors of one site.
struct SpecBuilder<'a> {
    config: &'a Config,
    site: Site,
    module: String,
    specs: Vec<TensorSpec>,
}

impl SpecBuilder<'_> {
    /// Adds a tensor with these axes, of which the first is its rows and the last its columns.
    fn add(&mut self, name: String, role: Role, axes: &[Axis]) {
        let shape = axes.iter().map(|axis| axis.size(self.config)).collect();
        let (rows, cols) = (axes[0], *axes[1..].last().unwrap_or(&Axis::Replicated(1)));
        let (site, (fused, quantizers, adapter)) = (self.site, Default::default());
        self.specs.push(TensorSpec {
            name,
            role,
            site,
            rows,
            cols,
            shape,
            fused,
            quantizers,
            adapter,
        });
    }

    fn add_in_module(&mut self, name: &str, role: Role, axes: &[Axis]) {
        self.add(format!("{}.{name}", self.module), role, axes);
    }

    /// Adds the norm before the block, and the one after it if the model has those.
    fn norms(&mut self, layer: &str, names: [&str; 2]) {
        let all = names.into_iter().zip([Role::Norm, Role::PostNorm]);
        for (name, role) in all.take(1 + usize::from(self.config.has_post_norms)) {
            self.add(
                format!("{layer}.{name}_layernorm.weight"),
                role,
                &[Axis::Replicated(self.config.hidden_size)],
            );
        }
    }

    fn column_parallel(&mut self, name: Projection, rows: Axis, bias: bool) {
        self.projection(name, rows, self.config.hidden_size, bias);
    }

    fn projection(&mut self, name: Projection, rows: Axis, inputs: usize, bias: bool) {
        self.add_in_module(
            &format!("{name}.weight"),
            Role::Weight(name),
            &[rows, Axis::Replicated(inputs)],
        );
        if bias {
            self.add_in_module(&format!("{name}.bias"), Role::Bias(name), &[rows]);
        }
    }

    fn row_parallel(&mut self, name: &str, cols: Axis, bias: bool) {
        let (name, hidden) = (format!("{}.{name}", self.module), self.config.hidden_size);
        self.add(format!("{name}.weight"), Role::Out, &[Axis::Replicated(hidden), cols]);
        if bias {
            self.add(format!("{name}.bias"), Role::OutBias, &[Axis::RankZeroOnly(hidden)]);
        }
    }

    fn mlp(&mut self, bias: bool) {
        self.column_parallel(Projection::GateProj, Axis::Mlp, bias);
        self.column_parallel(Projection::UpProj, Axis::Mlp, bias);
        self.row_parallel("down_proj", Axis::Mlp, bias);
    }
}

impl Axis {
    pub fn size(self, config: &Config) -> usize {
        let delta = |size: &dyn Fn(super::DeltaConfig) -> usize| config.deltanet.map_or(0, size);
        match self {
            Self::Replicated(size) | Self::RankZeroOnly(size) => size,
            Self::Vocab => config.vocab_size,
            Self::ExpertOutput(_) => config.hidden_size,
            Self::Mlp => config.intermediate_size,
            Self::Expert(expert) => config.moe.as_ref().map_or(0, |moe| moe.width_of(expert)),
            Self::Query(per_head) => config.num_attention_heads * per_head,
            Self::Kv => config.num_key_value_heads * config.head_dim,
            Self::DeltaQkv => delta(&|d| 2 * d.key_heads * d.key_dim + d.value_heads * d.value_dim),
            Self::DeltaValue(per_head) => delta(&|d| d.value_heads * per_head),
        }
    }
}

impl Role {
    pub fn expert(self) -> Option<Expert> {
        if let Self::Expert(expert, _) | Self::ExpertBias(expert, _) = self {
            Some(expert)
        } else {
            None
        }
    }

    /// Whether it is a matrix that ends a site or an expert.
    pub fn is_output(self) -> bool {
        matches!(self, Self::Out | Self::Expert(_, ExpertMatrix::Down))
    }
}

impl TensorSpec {
    /// Another matrix of the same site, which is neither sharded nor quantised.
    pub(crate) fn plain(&self, name: String, shape: [usize; 2]) -> Self {
        let ([rows, cols], (fused, quantizers, adapter)) =
            (shape.map(Axis::Replicated), Default::default());
        Self { name, rows, cols, shape: shape.into(), fused, quantizers, adapter, ..*self }
    }

    /// The name and the shape of the tensor that holds this one, unless it is packed.
    pub fn stored(&self) -> (&str, &[usize]) {
        self.fused.as_ref().map_or((&self.name, &self.shape), |part| (&part.tensor, &part.shape))
    }

    /// The expert whose part of the stored tensor it is in, and whether that is transposed.
    pub(crate) fn place(&self) -> (Option<usize>, bool) {
        self.fused.as_ref().map_or((None, false), |it| (it.expert, it.is_transposed))
    }

    /// The rows and columns of that part, or of the whole stored matrix, as if it were not transposed.
    pub(crate) fn stored_matrix(&self) -> [usize; 2] {
        let shape = self.stored().1;
        [shape[shape.len() - if self.place().1 { 1 } else { 2 }], self.width()]
    }

    /// The same elements, with the rows numbered as they are in the tensor that holds them.
    pub(crate) fn stored_slice(&self, slice: &TensorSlice) -> TensorSlice {
        let Some(part) = &self.fused else { return slice.clone() };
        let all = TensorSlice { rows: part.rows.clone(), cols: slice.cols.clone() };
        let runs = slice
            .rows
            .iter()
            .flat_map(|run| all.part(run.start * part.step..run.end * part.step).rows);
        let rows = match part.step {
            1 => runs.filter(|it| !it.is_empty()).collect(),
            step => runs.flat_map(|run| run.step_by(step)).map(|row| row..row + 1).collect(),
        };
        TensorSlice { rows, cols: slice.cols.clone() }
    }

    pub fn quantizers(&self) -> &[Quantizer] {
        &self.quantizers
    }

    pub fn quantizer(&self, of: Quantized) -> Option<Quantizer> {
        self.quantizers.iter().copied().find(|it| it.of == of)
    }

    pub fn width(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub fn row_slice(&self, rows: std::ops::Range<usize>) -> TensorSlice {
        TensorSlice { rows: vec![rows], cols: 0..self.width() }
    }

    pub fn whole(&self) -> TensorSlice {
        self.row_slice(0..self.shape[0])
    }

    /// Whether this is a projection or an embedding, as opposed to a small per-channel tensor.
    pub fn is_matrix(&self) -> bool {
        self.shape.len() == 2
    }
}
