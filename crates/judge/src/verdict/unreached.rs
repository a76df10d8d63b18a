//! The experts that a run did not test, because no token went to them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tpgate_base::{
    ids::{Layer, Site},
    text,
};

/// How many layers the note lists, and how many experts of each.
const MAX_LISTED: usize = 6;

/// The experts of one layer that no token went to, in any case of a model.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unreached {
    pub model: String,
    pub layer: Layer,
    pub experts: Vec<usize>,
}

/// `parts` has the experts that each part of the run left out at a site, in ascending order.
pub fn of_model<'a>(
    model: &str,
    parts: impl Iterator<Item = (Site, &'a Vec<usize>)>,
) -> Vec<Unreached> {
    let mut sites = BTreeMap::<Site, Vec<usize>>::new();
    for (site, experts) in parts {
        sites
            .entry(site)
            .or_insert_with(|| experts.clone())
            .retain(|it| experts.binary_search(it).is_ok());
    }
    let left = sites.into_iter().filter(|(_, experts)| !experts.is_empty());
    left.filter_map(|(site, experts)| {
        Some(Unreached { model: model.to_owned(), layer: site.layer?, experts })
    })
    .collect()
}

pub fn note(layers: &[Unreached]) -> Option<String> {
    let shortened = |mut parts: Vec<String>, separator| {
        if parts.len() > MAX_LISTED {
            parts.splice(MAX_LISTED.., ["…".to_owned()]);
        }
        parts.join(separator)
    };
    let of_layer = |it: &Unreached| {
        format!(
            "layer {}: {}",
            it.layer,
            shortened(it.experts.iter().map(usize::to_string).collect(), ", ")
        )
    };
    Some(format!(
        "{}: no token reached {} of its experts, so those were not tested ({}); verdict.json lists \
         them in `unreached_experts`",
        text::printable(&layers.first()?.model),
        layers.iter().map(|it| it.experts.len()).sum::<usize>(),
        shortened(layers.iter().map(of_layer).collect(), "; ")
    ))
}
