//! Chooses the site in a model at which a fault is injected.

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::{Layer, Op, Site};
use tpgate_checkpoint::Config;
use tpgate_manifest::fault::{Fault, Kind};

/// Returns the site that a fault affects. If the fault names no layer, that is the first site of
/// the right operation from the middle layer on, or else the last such site.
pub fn site_of(fault: &Fault, config: &Config) -> Result<Site> {
    let (mut sites, layers) = (config.sites(true), config.layers.len());
    sites.retain(|site| fault.layer.is_none() || site.layer == fault.layer);
    let default_op = match fault.kind {
        Kind::DoubleBias if !config.layers[0].has_mlp_bias() => Op::Attention,
        _ if sites.iter().any(|site| site.op == Op::Moe) => Op::Moe,
        _ => Op::Mlp,
    };
    let op = fault.op.or(fault.kind.op()).unwrap_or(default_op);
    if let Some((expert, moe)) = fault.expert.zip(config.moe.as_ref()) {
        ensure!(
            expert < moe.experts,
            "the model has no expert {expert}; its experts are 0 to {}",
            moe.experts - 1
        );
    }
    sites.retain(|site| site.op == op);
    if fault.kind == Kind::WrongWindow {
        sites.retain(|site| config.attention_at(*site).is_some_and(|it| it.window.is_some()));
        ensure!(
            !sites.is_empty(),
            "the model has no sliding window{}",
            fault.layer.map(|it| format!(" at layer {it}")).unwrap_or_default()
        );
    }
    let has_sinks = |site: &Site| config.attention_at(*site).is_some_and(|it| it.sinks);
    ensure!(
        fault.kind != Kind::NoSink || sites.iter().any(has_sinks),
        "the model has no attention sinks"
    );
    let middle = sites.iter().find(|site| site.layer >= Some(Layer(layers / 2)));
    middle.or(sites.last()).copied().with_context(|| match fault.layer {
        Some(layer) => {
            format!("the model has no {op} at layer {layer}; its layers are 0 to {}", layers - 1)
        }
        None => format!("the model has no {op} layer"),
    })
}
