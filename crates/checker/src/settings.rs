//! The wrong settings that are tried as the cause of an engine's errors.

use tpgate_checkpoint::{
    Config,
    layer::Attention,
    layout::{Role, TensorSpec},
};
use tpgate_evidence::cause::Setting;
use tpgate_numerics::{
    coarse::{Coarse, Scales},
    precision::Precision,
    quantizer::Quantized,
};

/// The bases that models are published with, which an engine may have in place of the config's.
const USUAL_BASES: [f64; 6] = [1e4, 1e5, 5e5, 1e6, 5e6, 1e7];
const BASE_FACTORS: [f64; 6] = [0.1, 0.5, 0.9, 1.1, 2.0, 10.0];
const SCALE_FACTORS: [f32; 4] = [0.25, 0.5, 2.0, 4.0];
const COARSE_CACHES: [Coarse; 3] = [Coarse::Bf16, Coarse::E4m3(None), Coarse::E5m2];
const COARSE_WEIGHTS: [Coarse; 8] = [
    Coarse::Bf16,
    Coarse::E4m3(None),
    Coarse::E4m3(Some(Scales::Tensor)),
    Coarse::E4m3(Some(Scales::Row)),
    Coarse::E4m3(Some(Scales::Block)),
    Coarse::Int8(Scales::Row),
    Coarse::Q8_0,
    Coarse::Q4_0,
];

fn coarser_than(precision: Precision, types: &[Coarse]) -> impl Iterator<Item = Coarse> {
    types.iter().copied().filter(move |it| *it != Coarse::Bf16 || precision != Precision::Bf16)
}

pub fn of_cache(precision: Precision) -> impl Iterator<Item = Setting> {
    coarser_than(precision, &COARSE_CACHES).map(Setting::Cache)
}

pub fn of_weights(precision: Precision) -> impl Iterator<Item = Setting> {
    coarser_than(precision, &COARSE_WEIGHTS).map(Setting::Weights)
}

/// Wrong scales for what a block quantises before its closing projection. One there is a factor on
/// the partial.
pub fn of_scales(specs: &[TensorSpec]) -> impl Iterator<Item = Setting> {
    let has =
        |of: &Quantized| specs.iter().any(|it| it.role != Role::Out && it.quantizer(*of).is_some());
    let quantized =
        [Quantized::Activations, Quantized::Keys, Quantized::Values].into_iter().filter(has);
    quantized.flat_map(|of| SCALE_FACTORS.map(|times| Setting::Scale(of, times)))
}

pub fn of_rope(config: &Config) -> impl Iterator<Item = Setting> {
    let own =
        Vec::from_iter([&config.rope].into_iter().chain(&config.local_rope).map(|it| it.theta));
    let near = own.iter().flat_map(|own| BASE_FACTORS.map(|it| (it * own).round()));
    // One of two ropes may have been given the other's base.
    let mut bases = Vec::from_iter(near.chain(USUAL_BASES).chain(own.clone()));
    bases.sort_by(f64::total_cmp);
    bases.dedup();
    let bases =
        bases.into_iter().filter(move |it| own.iter().any(|own| own != it)).map(Setting::RopeBase);
    [Precision::Bf16, Precision::Fp16].map(Setting::RopeRounding).into_iter().chain(bases)
}

/// The mistakes that engines make with a window or with sinks, where attention has those.
pub fn of_softmax(attention: Attention) -> impl Iterator<Item = Setting> {
    let near = attention
        .window
        .into_iter()
        .flat_map(|it| [it - 1, it.saturating_add(1)])
        .filter(|it| *it > 0);
    let missing =
        [attention.window.map(|_| Setting::NoWindow), attention.sinks.then_some(Setting::NoSinks)];
    near.map(Setting::Window).chain(missing.into_iter().flatten())
}

/// Gives a config a setting, if it is one that a config can have.
pub fn apply(setting: Setting, config: &mut Config) {
    match setting {
        Setting::RopeBase(base) => config.ropes_mut().for_each(|it| *it = it.with_base(base)),
        Setting::RopeRounding(to) => {
            config.ropes_mut().for_each(|it| to.round_all(&mut it.frequencies))
        }
        Setting::NormEpsilon(eps) => config.rms_norm_eps = eps,
        Setting::Window(_)
        | Setting::NoWindow
        | Setting::NoSinks
        | Setting::Cache(_)
        | Setting::Weights(_)
        | Setting::Scale(..) => {}
    }
}
