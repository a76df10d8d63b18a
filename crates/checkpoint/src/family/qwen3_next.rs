//! Qwen3-Next. It has the layers of Qwen3.5 and the experts of Qwen2, and stores each DeltaNet's
//! projections in two tensors.

use super::*;

pub const QWEN3_NEXT: Family = Family {
    head_dim: Some(256),
    kv_heads: Some(2),
    partial_rotary: Some(0.25),
    ..Family::new("qwen3_next", layers)
};

fn layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    let dense = (qwen3_5::QWEN3_5.layers)(fields, config, count)?;
    config.deltanet.iter_mut().for_each(|it| it.is_interleaved = true);
    let usual = UsualExperts {
        shared_width: Some(512),
        renormalise: true,
        ..UsualExperts::new(512, 10, Some(512))
    };
    qwen2::with_experts(fields, config, dense, usual)
}
