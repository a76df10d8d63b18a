//! Lists the tensors of attention.

use super::{Axis, Projection, Role, SpecBuilder};
use crate::{LatentConfig, layer::Attention};

impl SpecBuilder<'_> {
    pub(super) fn attention(&mut self, attention: Attention) {
        match self.config.latent {
            Some(latent) => self.latent_projections(latent, attention.qkv_bias),
            None => self.separate_projections(attention),
        }
        if attention.sinks {
            self.add_in_module("sinks", Role::Sinks, &[Axis::Query(1)]);
        }
        self.row_parallel("o_proj", Axis::Query(self.config.head_dim), attention.output_bias);
    }

    fn separate_projections(&mut self, attention: Attention) {
        let dim = self.config.head_dim;
        // With gated attention, each head has `dim` rows for its query and then `dim` for its gate.
        let query = Axis::Query(if attention.gated { 2 * dim } else { dim });
        self.column_parallel(Projection::QProj, query, attention.qkv_bias);
        self.column_parallel(Projection::KProj, Axis::Kv, attention.qkv_bias);
        self.column_parallel(Projection::VProj, Axis::Kv, attention.qkv_bias);
        if attention.qk_norm {
            self.add_in_module("q_norm.weight", Role::QNorm, &[Axis::Replicated(dim)]);
            self.add_in_module("k_norm.weight", Role::KNorm, &[Axis::Replicated(dim)]);
        }
    }

    /// Every rank has the projections down to the low ranks whole.
    fn latent_projections(&mut self, latent: LatentConfig, bias: bool) {
        let LatentConfig { query_rank, kv_rank, rope_dim, nope_dim, .. } = latent;
        let queries = Axis::Query(nope_dim + rope_dim);
        if let Some(rank) = query_rank {
            self.column_parallel(Projection::QAProj, Axis::Replicated(rank), bias);
            self.add_in_module("q_a_layernorm.weight", Role::QNorm, &[Axis::Replicated(rank)]);
            self.projection(Projection::QBProj, queries, rank, false);
        } else {
            self.column_parallel(Projection::QProj, queries, false);
        }
        self.column_parallel(
            Projection::KvAProjWithMqa,
            Axis::Replicated(kv_rank + rope_dim),
            bias,
        );
        self.add_in_module("kv_a_layernorm.weight", Role::LatentNorm, &[Axis::Replicated(kv_rank)]);
        self.projection(
            Projection::KvBProj,
            Axis::Query(nope_dim + self.config.head_dim),
            kv_rank,
            false,
        );
    }
}
