//! Qwen2 and Qwen2.5, dense and with experts. The q, k and v projections have biases.

use super::*;

pub const QWEN2: Family = Family { alias: Some("qwen"), ..Family::new("qwen2", layers) };

pub const QWEN2_MOE: Family =
    Family { alias: Some("qwen_moe"), kv_heads: Some(16), ..Family::new("qwen2_moe", moe_layers) };

fn window(fields: &mut Fields) -> Result<Option<usize>> {
    let is_on = fields.or("use_sliding_window", false)?;
    if is_on { fields.window(4096) } else { Ok(None) }
}

/// Dense layers, which slide from `max_window_layers` on unless `layer_types` says what they do.
pub fn dense(fields: &mut Fields, attention: Attention, count: usize) -> Result<Vec<Layer>> {
    let (window, first) = (window(fields)?, fields.or("max_window_layers", 28)?);
    with_windows(fields, (attention, window), count, |at| at >= first)
}

/// Layers with experts, among which the config may leave some or all dense. All slide, or none.
pub fn sparse(
    fields: &mut Fields,
    config: &mut Config,
    (attention, usual): (Attention, UsualExperts),
    count: usize,
) -> Result<Vec<Layer>> {
    let layers = vec![Layer::dense(Attention { window: window(fields)?, ..attention }); count];
    with_experts(fields, config, layers, usual)
}

/// Gives experts to those of some dense layers that the config says have them.
pub fn with_experts(
    fields: &mut Fields,
    config: &mut Config,
    mut layers: Vec<Layer>,
    usual: UsualExperts,
) -> Result<Vec<Layer>> {
    let (count, experts) = (layers.len(), usual.count(fields)?);
    let renormalise = fields.or("norm_topk_prob", usual.renormalise)?;
    let step = fields.size("decoder_sparse_step", Some(1), 1024)?;
    let listed: Vec<usize> = fields.or("mlp_only_layers", Vec::new())?;
    for at in (step - 1..count).step_by(step).filter(|at| experts > 0 && !listed.contains(at)) {
        layers[at].feed_forward = FeedForward::Experts;
    }
    if layers.iter().any(|layer| layer.feed_forward == FeedForward::Experts) {
        config.moe = Some(usual.read(fields, experts, renormalise)?);
    }
    Ok(layers)
}

fn layers(fields: &mut Fields, _: &mut Config, count: usize) -> Result<Vec<Layer>> {
    dense(fields, Attention { qkv_bias: true, ..Attention::default() }, count)
}

fn moe_layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    let attention = Attention { qkv_bias: fields.or("qkv_bias", true)?, ..Attention::default() };
    let usual = UsualExperts { shared_width: Some(5632), ..UsualExperts::new(60, 4, Some(1408)) };
    let (window, end) = (window(fields)?, fields.or("max_window_layers", 28)?);
    let layers = with_windows(fields, (attention, window), count, |at| at % 2 == 0 && at < end)?;
    with_experts(fields, config, layers, usual)
}
