//! Trace records, which hold a sketch of each token's activations at one module. `tpgate diff`
//! compares them between runs. Other engines write them too; `docs/tap-format.md` has the format.

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use tpgate_base::ids::{Op, Site, TokenId};
use tpgate_numerics::{SKETCH, Summary};

/// The sketch of one token's activations, followed by their norm. A negative norm stands for one
/// that was not recorded, and its size is an estimate.
#[derive(Clone, Copy, Debug)]
pub struct Row(pub [f32; Floats::ROW]);

impl Row {
    pub fn norm(&self) -> f32 {
        self.0[SKETCH].abs()
    }

    /// The sum of the sketch, which is what `Trace::pieces` add up to.
    pub fn total(&self) -> f32 {
        self.0[..SKETCH].iter().sum()
    }

    /// The sketch's entries, without the norm. Column `i` is added to entry `i % lanes.len()`.
    pub fn lanes(&self) -> &[f32] {
        &self.0[..SKETCH]
    }

    pub fn is_finite(&self) -> bool {
        self.0.iter().all(|value| value.is_finite())
    }

    /// Estimates the distance between two tokens' activations, relative to the larger of their
    /// norms. The result is NaN unless both rows are finite.
    pub fn error(&self, other: &Row) -> f32 {
        if !(self.is_finite() && other.is_finite()) {
            return f32::NAN;
        }
        let difference = |at: usize| f64::from(self.0[at]) - f64::from(other.0[at]);
        let sketched = (0..SKETCH).map(|at| difference(at).powi(2)).sum::<f64>().sqrt();
        let size = self.norm().max(other.norm()).max(f32::MIN_POSITIVE);
        let has_norms = self.0[SKETCH] >= 0.0 && other.0[SKETCH] >= 0.0;
        let norms = if has_norms { difference(SKETCH).abs() } else { 0.0 };
        (sketched.max(norms) / f64::from(size)) as f32
    }

    /// Whether two ranks hold the same values. Devices may sum a sketch in different orders, so a
    /// small error is allowed.
    pub fn is_copy_of(&self, other: &Row) -> bool {
        self.error(other) <= crate::rounding::MAX_COPY_ERROR
            || !(self.is_finite() || other.is_finite())
    }
}

/// A list of floats, stored as little-endian f32s in base64.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Floats(pub Vec<f32>);

impl Floats {
    pub const ROW: usize = SKETCH + 1;

    pub fn of(rows: &[Summary]) -> Self {
        Self(rows.iter().flat_map(|row| row.sketch.into_iter().chain([row.norm as f32])).collect())
    }
}

impl From<Floats> for String {
    fn from(floats: Floats) -> String {
        STANDARD.encode(floats.0.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
    }
}

impl TryFrom<String> for Floats {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let bytes = STANDARD.decode(text)?;
        let (floats, rest) = bytes.as_chunks();
        ensure!(rest.is_empty(), "{} bytes are not a whole number of floats", bytes.len());
        Ok(Self(floats.iter().copied().map(f32::from_le_bytes).collect()))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trace {
    pub module: String,
    /// The position of the first row.
    pub start: usize,
    pub input: Option<Floats>,
    pub partial: Option<Floats>,
    pub result: Option<Floats>,
    /// Boundaries that divide this rank's input columns of the row-parallel projection (such as
    /// `o_proj` or `down_proj`) into ranges. Columns are numbered as in the unsharded model.
    #[serde(default)]
    pub columns: Vec<usize>,
    /// For each token and each range of columns, the sum of the sketch of what that range adds to
    /// the result. These sums can be added up to match any sharding, which is how `diff` names a
    /// faulty rank by comparison with an unsharded run.
    pub pieces: Option<Floats>,
}

impl Trace {
    pub fn site(&self) -> Result<Site> {
        site_of_module(&self.module)
    }
}

/// The site that a module's path names. Any prefix of the path is ignored.
pub fn site_of_module(module: &str) -> Result<Site> {
    let layer = module.rsplit('.').nth(1).and_then(|word| word.parse().ok());
    let blocks =
        layer.into_iter().flat_map(|layer| Op::in_layers().map(move |op| Site::at(layer, op)));
    let named = |site: &Site| format!(".{module}").ends_with(&site.module("."));
    let head = module.rsplit('.').next() == Some("lm_head");
    blocks.chain([Site::EMBED]).find(named).or(head.then_some(Site::LOGITS)).with_context(|| {
        format!(
            "`module` is {module:?}; it must end in embed_tokens, lm_head, or layers.N. and \
             self_attn, linear_attn, mlp or moe"
        )
    })
}

/// The largest logits of one forward pass, which show how close its choice of a token was.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopLogits {
    pub ids: Vec<TokenId>,
    /// One for each of `ids`, largest first.
    pub logits: Floats,
    /// The root mean square of all the logits.
    pub rms: crate::Real,
}

impl TopLogits {
    pub fn is_finite(&self) -> bool {
        self.logits.0.iter().chain([&self.rms.0]).all(|value| value.is_finite())
    }

    /// The size that the rounding error of these logits is proportional to.
    pub fn scale(&self) -> f32 {
        self.logits.0.iter().map(|logit| logit.abs()).fold(self.rms.0, f32::max)
    }

    /// How far the token's logit is below the largest, or `None` if the token is not listed.
    pub fn gap(&self, token: TokenId) -> Option<f32> {
        let at = self.ids.iter().position(|id| *id == token)?;
        Some(self.logits.0.first()? - self.logits.0.get(at)?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn site(module: String) -> Option<Site> {
        let trace = serde_json::json!({"module": module, "start": 0});
        tpgate_base::files::from_value::<Trace>(&trace).ok()?.site().ok()
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn a_module_path_names_its_site_under_any_prefix(
            prefix in "([a-z_]{1,9}\\.){0,3}", layer in 0..999usize,
        ) {
            let blocks = [Op::Attention, Op::Deltanet, Op::Mlp, Op::Moe].map(|op| Site::at(layer, op));
            for wanted in blocks.into_iter().chain([Site::EMBED, Site::LOGITS]) {
                prop_assert_eq!(site(wanted.module(&prefix)), Some(wanted));
                prop_assert_eq!(site(wanted.module(&prefix) + ".weight"), None);
            }
        }

        #[test]
        fn floats_keep_their_bits(bits in prop::collection::vec(any::<u32>(), 0..40)) {
            let text = String::from(Floats(bits.iter().copied().map(f32::from_bits).collect()));
            prop_assert!(Floats::try_from(text).unwrap().0.into_iter().map(f32::to_bits).eq(bits));
        }
    }
}
