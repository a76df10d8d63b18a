//! Chooses the site in a model at which a fault is injected.

use anyhow::{Context, Result};
use tpgate_base::ids::{Layer, Op, Site};
use tpgate_checkpoint::Config;
use tpgate_manifest::fault::{Fault, Kind};

/// Returns the site that a fault affects. If the fault names no layer, that is the first site of
/// the right operation from the middle layer on, or else the last such site.
pub fn site_of(fault: &Fault, config: &Config) -> Result<Site> {
    let default_op =
        if fault.kind == Kind::DoubleBias && !config.mlp_bias { Op::Attention } else { Op::Mlp };
    let (op, layers) =
        (fault.op.or(fault.kind.op()).unwrap_or(default_op), config.layer_types.len());
    let mut sites = config.sites(true);
    sites.retain(|site| site.op == op && (fault.layer.is_none() || site.layer == fault.layer));
    let middle = sites.iter().find(|site| site.layer >= Some(Layer(layers / 2)));
    middle.or(sites.last()).copied().with_context(|| match fault.layer {
        Some(layer) => {
            format!("the model has no {op} at layer {layer}; its layers are 0 to {}", layers - 1)
        }
        None => format!("the model has no {op} layer"),
    })
}
