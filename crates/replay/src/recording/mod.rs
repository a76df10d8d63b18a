//! Packs and replays one site of one request of another engine. tpgate cannot run that engine's
//! code, so a replay computes the reference again, and compares it with what was recorded.

mod cut;
mod script;
mod summary;

use std::{fs::File, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tpgate_base::{
    ids::{Rank, Site, TokenId},
    text::printable,
};
use tpgate_checker::recording::{Auditor, Earlier};
use tpgate_checkpoint::{
    Checkpoint, Source,
    layout::{Role, TensorSpec},
};
use tpgate_evidence::{
    capture::Capture,
    statistic::Threshold,
    tap::{
        Arithmetic, JournalExcerpt, Stages,
        requests::{Pass, Request},
    },
};
use tpgate_judge::audit::Breach;
use tpgate_kernels::Kernels;
use tpgate_numerics::precision::{Numerics, Precision};
use tpgate_runtime::device::Device;

pub use self::{
    cut::{Failure, SiteFiles},
    summary::{Reported, pack},
};
use crate::ReplayReport;

/// The bytes of all the ranks' excerpts.
const TENSORS: &str = "tensors.bin";
/// For a recording of the cache, what the audit had found before the site.
const EARLIER: &str = "earlier.safetensors";

/// What a pack says of a recording.
#[derive(Serialize, Deserialize)]
pub struct PackedRecording {
    pub finding: String,
    /// It is absent if no one site shows the finding.
    pub site: Option<PackedSite>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PackedSite {
    /// The sites that are computed, and then the one whose input shows their result.
    sites: Vec<Site>,
    /// A number for each position, which is the same where the token is. The bounds count repeats once.
    groups: Vec<u32>,
    prompt_tokens: usize,
    /// These three are as in a [`Pass`].
    first_own: usize,
    after_cache_hit: bool,
    loaded_end: usize,
    precision: Precision,
    arithmetic: Arithmetic,
    threshold: f32,
    /// The engine's own settings, which take the place of those in the checkpoint's config.
    config: Option<Map<String, Value>>,
    has_head: bool,
    has_adapter: bool,
    ranks: Vec<JournalExcerpt>,
}

/// The weights that a replay reads. Of the last site, only a cache recording needs any.
fn weights_at(checkpoint: &Checkpoint, sites: &[Site], is_cache: bool) -> Vec<TensorSpec> {
    let needed = &sites[..if is_cache { sites.len() } else { 1 }];
    let all = needed.iter().flat_map(|it| checkpoint.layout.at(&checkpoint.config, *it));
    all.filter(|it| !(is_cache && it.site == Site::LOGITS && it.role == Role::Out)).collect()
}

fn kernels(device: &Device, stages: Stages, precision: Precision) -> Result<Box<dyn Kernels>> {
    device.kernels(Numerics { precision: Auditor::precision_for(stages, precision), exact: false })
}

impl PackedSite {
    /// `rows` has the row of each position.
    fn request(&self, rows: Vec<usize>) -> Request {
        let Self { first_own, after_cache_hit, loaded_end, .. } = *self;
        let tokens = Vec::from_iter(self.groups.iter().map(|it| TokenId(*it)));
        let prompt = tokens[..self.prompt_tokens].to_vec();
        Request {
            prompt,
            passes: vec![Pass {
                rows,
                tokens,
                first_own,
                after_cache_hit,
                loaded_end,
                ..Pass::default()
            }],
            ..Request::default()
        }
    }

    /// `folder` has the pack's files.
    pub fn replay(
        self,
        folder: &Path,
        source: Source,
        rank: Rank,
        device: &Device,
    ) -> Result<ReplayReport> {
        let mut checkpoint = Checkpoint::open(source, self.has_head)?;
        self.config.as_ref().map(|it| checkpoint.use_settings(it)).transpose()?;
        checkpoint.quantize(self.arithmetic.quantizing)?;
        checkpoint.use_adapter(self.has_adapter.then_some(folder))?;
        let bytes = Arc::new(File::open(folder.join(TENSORS)).context(TENSORS)?);
        let journals = self
            .ranks
            .iter()
            .map(|it| it.clone().open(bytes.clone()))
            .collect::<Result<Vec<_>>>()?;
        let (journals, count, all) =
            (Vec::from_iter(&journals), self.groups.len(), checkpoint.config.sites(true));
        let stages = Stages(&journals);
        let earlier = Capture::read(&folder.join(EARLIER))?.map(|mut it| {
            let mut take = |name: &str| {
                it.tables.remove(name).with_context(|| format!("{EARLIER} lacks `{name}`"))
            };
            anyhow::Ok(Earlier { residual: take("residual")?, noise: take("noise")? })
        });
        let earlier = earlier.transpose()?;
        ensure!(
            journals.first().is_some_and(|it| it.cache.is_some() == earlier.is_some())
                && stages.are_in_order()
                && !self.sites.is_empty()
                && all[1..].windows(self.sites.len()).any(|it| it == self.sites)
                && self.prompt_tokens.max(self.loaded_end).max(self.first_own + 1) <= count,
            "pack.json describes no site of its model; pack it again"
        );

        let (requests, arithmetic) = (
            [&self.request((0..count).collect())],
            Arithmetic { precision: self.precision, ..self.arithmetic },
        );
        let (k, threshold) = (kernels(device, stages, self.precision)?, Threshold(self.threshold));
        let auditor =
            Auditor::new(&*k, &checkpoint, stages, &arithmetic, &requests, threshold, None);
        let measured = auditor.measure_alone(&self.sites, earlier.as_ref())?;
        let finding = Breach::first(&measured, threshold).map(|it| it.finding(&[], stages));
        let has_measured = measured.iter().any(|it| it.rank == rank)
            || finding.is_some()
                && self.sites.iter().any(|it| stages.ranks_at(*it).contains(&rank.0));
        ensure!(
            has_measured,
            "--rank {rank} did not compute {}; the engine had {} ranks",
            self.sites[0],
            journals.len()
        );
        let computed =
            Vec::from_iter(self.sites[..1.max(self.sites.len() - 1)].iter().map(Site::to_string))
                .join(" and ");
        let mut lines = vec![format!(
            "computing {computed} again for {} tokens, on {}, to compare with what the engine recorded",
            count - self.first_own,
            device.id
        )];
        let is_wrong =
            finding.as_ref().is_some_and(|it| it.ranks.is_empty() || it.ranks.contains(&rank));
        let shown = finding.iter().flat_map(|it| it.message.lines()).take(if is_wrong {
            usize::MAX
        } else {
            1
        });
        lines.extend(
            shown
                .enumerate()
                .map(|(at, it)| format!("{}{}", if at > 0 { "  " } else { "" }, printable(it))),
        );
        let conclusion = is_wrong
            .then_some("the difference shows again, from the pack's own tensors and weights");
        Ok(ReplayReport { lines, conclusion, tensors: Vec::new() })
    }
}
