//! Writes `replay.py`, and the two files from which it shows a finding without tpgate.

use std::{borrow::Cow, cell::RefCell, path::Path};

use anyhow::{Context, Result};
use safetensors::{Dtype, View};
use serde_json::{Value, json};
use tpgate_base::{
    files,
    ids::{Expert, Site},
};
use tpgate_checker::{
    recording::{Auditor, Earlier, Tables},
    reference::shard_ranges::closing_width,
};
use tpgate_checkpoint::{
    Checkpoint,
    layout::{ExpertMatrix, Role, TensorSpec},
};
use tpgate_evidence::{
    cause::{Cause, Scaled},
    measurement::{Stage, Statistic},
    tap::{ExpertSharding, Stages, TapJournal},
};
use tpgate_judge::audit::Breach;
use tpgate_numerics::{
    precision::Precision,
    weight::{Weight, widen},
};

use super::{PackedSite, weights_at};

pub const SCRIPT: &str = "replay.py";
const SOURCE: &str = include_str!("replay.py");

/// A tensor of the file. A weight is read only as it is written.
enum Stored<'a> {
    Rows(Weight),
    Weight {
        checkpoint: &'a Checkpoint,
        spec: Box<TensorSpec>,
        precision: Precision,
        failed: &'a RefCell<Result<()>>,
    },
}

struct Tensor<'a>([usize; 2], Stored<'a>);

impl View for Tensor<'_> {
    fn dtype(&self) -> Dtype {
        let (Stored::Rows(Weight { precision, .. }) | Stored::Weight { precision, .. }) = self.1;
        tpgate_checkpoint::synth::dtype_of(precision)
    }

    fn shape(&self) -> &[usize] {
        &self.0
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match &self.1 {
            Stored::Rows(rows) => rows.bytes().into(),
            Stored::Weight { checkpoint, spec, precision, failed } => {
                let read = checkpoint.tensors.read(spec, &spec.whole(), *precision);
                // A weight that is stored in fewer bits is read in those.
                let widened = |it: Weight| {
                    Weight::from_f32(it.rows, it.cols, *precision, &widen(it.precision, it.bytes()))
                };
                let bytes = read.map(|it| widened(it).bytes().to_vec());
                bytes.map_err(|it| *failed.borrow_mut() = Err(it)).unwrap_or_default().into()
            }
        }
    }

    fn data_len(&self) -> usize {
        self.0[0] * self.0[1] * self.dtype().bitsize() / 8
    }
}

fn rows(cols: usize, values: &[f32]) -> Tensor<'static> {
    let shape = [values.len() / cols, cols];
    Tensor(shape, Stored::Rows(Weight::from_f32(shape[0], cols, Precision::Fp32, values)))
}

fn name_of(spec: &TensorSpec) -> String {
    let own = match spec.role {
        Role::Norm => "norm".into(),
        Role::PostNorm => "post_norm".into(),
        Role::LatentNorm => "latent_norm".into(),
        Role::Sinks => "sinks".into(),
        Role::RouterBias => "router_bias".into(),
        Role::Out => "out".into(),
        Role::OutBias => "out.bias".into(),
        Role::Weight(it) => it.to_string(),
        Role::Bias(it) => format!("{it}.bias"),
        Role::QNorm => "q_norm".into(),
        Role::KNorm => "k_norm".into(),
        Role::Conv1d => "conv1d".into(),
        Role::ALog => "a_log".into(),
        Role::DtBias => "dt_bias".into(),
        Role::HeadNorm => "head_norm".into(),
        Role::Router => "router".into(),
        Role::SharedGate => "shared_gate".into(),
        Role::Expert(expert, matrix) | Role::ExpertBias(expert, matrix) => {
            let expert = Expert::index(expert).map_or("shared".to_owned(), |it| it.to_string());
            let ending = if spec.is_matrix() { "" } else { ".bias" };
            match matrix {
                ExpertMatrix::Down => format!("{expert}.out{ending}"),
                _ => format!("{expert}.{matrix}_proj{ending}"),
            }
        }
    };
    format!("{}.{own}", spec.site.module(""))
}

/// The script's steps that stand for a breach's stage, and the figure that it should find there.
fn expected(Breach { measured, comparison, .. }: &Breach) -> (Vec<String>, Statistic, f32) {
    let (statistic, value) = match (measured.cause, comparison.reading) {
        (Some(Cause::Factor(Scaled::Output, factor)), _) => (Statistic::Factor, factor - 1.0),
        (_, reading) => (reading.statistic, reading.value.0),
    };
    let of_partial = format!("{} partial", measured.site.module(""));
    let steps: &[&str] = match (measured.stage, measured.cause) {
        _ if !matches!(statistic, Statistic::Error | Statistic::Factor) => &[],
        (Stage::Norm | Stage::InputCopies, _) => &["norm"],
        (Stage::Heads, _) => &["heads"],
        (Stage::Projection, _) if measured.site == Site::LOGITS => &["partial", "sum"],
        (Stage::Projection | Stage::Partial, _) => &["partial"],
        (Stage::Sum | Stage::UnseenPartials | Stage::Gather, _) => &["sum"],
        (Stage::Keys, _) => &["keys"],
        (Stage::Values, _) => &["values"],
        (Stage::Downstream, Some(Cause::Factor(Scaled::Output, _))) => &[&of_partial],
        (Stage::Downstream | Stage::Unplaced | Stage::Hidden, _) => &["keys", "values", "hidden"],
        _ => &[],
    };
    (steps.iter().map(|it| (*it).to_owned()).collect(), statistic, value)
}

/// The script without the functions that this site does not call.
fn source(used: &[String]) -> String {
    let is_used = |part: &&str| {
        let optional = [
            "attention",
            "latent_heads",
            "compress",
            "in_halves",
            "deltanet",
            "moe",
            "logits",
            "eager",
            "cache",
            "compare_sketch",
        ];
        let name = optional.into_iter().find(|it| part.starts_with(&format!("def {it}(")));
        name.is_none_or(|name| used.iter().any(|it| *it == name.replace("compare_sketch", "eager")))
    };
    Vec::from_iter(SOURCE.split("\n\n\n").filter(is_used)).join("\n\n\n")
}

pub struct Script<'a> {
    pub site: &'a PackedSite,
    pub auditor: &'a Auditor<'a>,
    pub checkpoint: &'a Checkpoint,
    pub stages: Stages<'a>,
    pub earlier: Option<&'a Earlier>,
    pub breach: &'a Breach<'a>,
}

impl Script<'_> {
    pub fn write(&self, folder: &Path) -> Result<()> {
        let (sites, config) = (&self.site.sites, &self.checkpoint.config);
        let (kind, blocks, (tables, parts)) = match self.earlier {
            Some(_) => ("cache", &sites[..sites.len() - 1], self.auditor.view_tables(sites)?),
            None => ("eager", &sites[..1], (self.auditor.site_tables(sites)?, Vec::new())),
        };
        let (finding, (steps, statistic, value)) =
            (self.breach.finding(&[], self.stages), expected(self.breach));
        let (first, reading) = (self.stages.0[0], self.breach.comparison.reading);
        let shares_experts = first.replica.is_some_and(|it| it.experts.is_some());
        let sharding = first
            .cache
            .filter(|_| !shares_experts)
            .map_or(ExpertSharding::Unknown, |it| it.experts);
        let settings = json!({
            "finding": finding.message, "kind": kind, "steps": steps, "ranks": finding.ranks,
            "statistic": statistic, "value": value.to_string(), "from": reading.position, "to": reading.last,
            "tokens": self.site.groups.len(), "world": self.stages.width(),
            "first_rank": self.stages.ranks_at(self.breach.measured.site).start,
            "blocks": Vec::from_iter(blocks.iter().map(|it| self.block(*it))),
            "view": sites[sites.len() - 1].module(""),
            "parts": Vec::from_iter(parts.into_iter().map(|(stage, ranks, it)| json!([stage, ranks, it.start, it.end]))),
            "eps": config.rms_norm_eps, "norm_offset": u8::from(config.zero_centred_norms), "head_dim": config.head_dim,
            "softmax_scale": config.multipliers.attention / (config.attention_dim() as f32).sqrt(),
            "window": config.attention_at(sites[0]).and_then(|it| it.window), "attention_cap": config.attention_cap,
            "latent": config.latent, "activation": config.activation,
            "logits_cap": config.logits_cap.filter(|_| first.scaled_logits),
            "residual_multiplier": config.multipliers.residual,
            "logits_multiplier": if first.scaled_logits { config.multipliers.logits } else { 1.0 },
            "deltanet": config.deltanet, "moe": config.moe, "expert_sharding": sharding,
        });
        files::write_json(&folder.join("site.json"), &settings)?;
        let mut used =
            Vec::from_iter(blocks.iter().map(|it| it.op.to_string()).chain([kind.to_owned()]));
        used.extend(
            config
                .latent
                .iter()
                .flat_map(|_| ["latent_heads", "compress", "in_halves"].map(str::to_owned)),
        );
        files::write_atomic(&folder.join(SCRIPT), source(&used).as_bytes())?;
        self.write_tensors(tables, &folder.join("site.safetensors"))
    }

    /// A block with each rank's columns of its closing projection, or its rows of the LM head.
    fn block(&self, site: Site) -> Value {
        let config = &self.checkpoint.config;
        let total = closing_width(config, site).unwrap_or(config.vocab_size);
        let columns = TapJournal::columns(self.stages.at(site), site, Some(total));
        let columns = columns.unwrap_or_else(|| vec![0..total; self.stages.width()]);
        json!({"name": site.module(""), "op": site.op, "columns": Vec::from_iter(columns.iter().map(|it| [it.start, it.end]))})
    }

    fn write_tensors(&self, tables: Tables, path: &Path) -> Result<()> {
        let (checkpoint, failed) = (self.checkpoint, RefCell::new(Ok(())));
        let residual = self.earlier.map(|it| ("residual", &it.residual));
        let tables = tables.iter().map(|(name, it)| (name.as_str(), it)).chain(residual);
        let mut all = Vec::from_iter(
            tables.map(|(name, it)| (name.to_owned(), rows(it.cols, &it.values.real()))),
        );
        if let Some(attention) = checkpoint.config.attention_at(self.site.sites[0]) {
            let rope = checkpoint.config.rope_of(attention);
            all.push((
                "cos_sin".to_owned(),
                rows(2 * rope.frequencies.len(), &rope.cos_sin(0..self.site.groups.len())),
            ));
        }
        for spec in weights_at(checkpoint, &self.site.sites, self.earlier.is_some()) {
            if let Some(adapter) = &spec.adapter {
                for (half, (it, scale)) in ["a", "b"]
                    .into_iter()
                    .zip(adapter.read(Precision::Fp32)?.iter().zip([1.0, adapter.scale]))
                {
                    let values =
                        Vec::from_iter((0..it.rows).flat_map(|at| it.row(at)).map(|it| it * scale));
                    all.push((format!("{}.lora_{half}", name_of(&spec)), rows(it.cols, &values)));
                }
            }
            let precision = if spec.is_matrix() { self.site.precision } else { Precision::Fp32 };
            let (name, shape) = (name_of(&spec), [spec.shape[0], spec.width()]);
            all.push((
                name,
                Tensor(
                    shape,
                    Stored::Weight { checkpoint, spec: spec.into(), precision, failed: &failed },
                ),
            ));
        }
        let written = safetensors::serialize_to_file(all, None, path);
        failed.into_inner()?;
        written.with_context(|| format!("{}: cannot write it", path.display()))
    }
}
