//! Refuses a checkpoint that is not the engine's, since every rank would seem wrong against it.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use tpgate_base::{
    ids::{Op, Site},
    text::printable,
};
use tpgate_checkpoint::Checkpoint;
use tpgate_evidence::{
    audit::RequestAudit,
    measurement::Measurement,
    statistic::Threshold,
    tap::{Stages, TapJournal, TensorName, requests::Request},
};

use crate::reference::shard_ranges::{closing_width, tiling};

#[derive(Clone, Copy)]
pub struct SameModel<'a> {
    /// What the user calls the checkpoint.
    pub model: &'a str,
    pub checkpoint: &'a Checkpoint,
    pub stages: Stages<'a>,
}

impl SameModel<'_> {
    fn refusal(&self, why: &str) -> String {
        let advice = match &self.stages.0[0].checkpoint {
            Some(loaded) => {
                format!("pass --model with the files that it loaded from {}", loaded.model)
            }
            None => "pass --model with the one that it loaded".to_owned(),
        };
        let why = format!("this is another checkpoint than the engine's, since {why}; {advice}");
        printable(&format!("{}: {why}", self.model))
    }

    pub fn ensure_same_shapes(&self, requests: &[Request]) -> Result<()> {
        self.shape_difference(requests).map_or(Ok(()), |why| bail!(self.refusal(&why)))
    }

    /// Compares a site's tensors with the digests of the files that the engine loaded. Returns whether
    /// the tap had a digest for each of them.
    pub fn ensure_same_tensors(&self, site: Site) -> Result<bool> {
        let Self { checkpoint, stages, .. } = *self;
        let specs = checkpoint.layout.at(&checkpoint.config, site);
        let names = specs.iter().map(|spec| checkpoint.tensors.validate(spec));
        let mut has_all = true;
        for name in BTreeSet::from_iter(names.collect::<Result<Vec<_>>>()?.concat()) {
            let mut recorded = stages.0.iter().enumerate();
            let recorded = recorded
                .find_map(|(rank, it)| Some((rank, it.checkpoint.as_ref()?.digests.get(&name)?)));
            has_all &= recorded.is_some();
            if let Some((rank, digest)) = recorded {
                let why = format!("`{name}` differs from rank {rank}'s file");
                ensure!(checkpoint.tensors.digest(&name)? == *digest, self.refusal(&why));
            }
        }
        Ok(has_all)
    }

    /// Whether the tap has a digest of every tensor, and each is the checkpoint's.
    pub fn has_same_tensors(&self) -> bool {
        let mut sites = self.checkpoint.config.sites(true).into_iter();
        sites.all(|site| self.ensure_same_tensors(site).unwrap_or(false))
    }

    fn shape_difference(&self, requests: &[Request]) -> Option<String> {
        let Self { checkpoint, stages, .. } = *self;
        let (config, mut recorded) = (&checkpoint.config, Vec::new());
        stages.0.iter().for_each(|it| recorded.extend(it.sites()));
        let sites = config.sites(true);
        let layers = |sites: &[Site]| sites.iter().filter_map(|site| Some(site.layer?.0 + 1)).max();
        if let (Some(own), Some(engine)) = (layers(&sites), layers(&recorded))
            && own != engine
        {
            return Some(format!("it has {own} layers and the engine has {engine}"));
        }
        let has = |site: &Site| {
            sites.contains(site)
                || site.op == Op::Mlp && sites.contains(&Site { op: Op::Moe, ..*site })
        };
        if let Some(site) = recorded.iter().find(|site| !has(site)) {
            return Some(format!("it has no {site}"));
        }
        let row = stages.0[0].steps.first()?.first_row;
        let widths =
            recorded.iter().filter_map(|site| stages.0[0].width(*site, TensorName::Input, row));
        let own = config.hidden_size;
        if let Some(engine) = widths.into_iter().find(|width| *width != own) {
            return Some(format!("its `hidden_size` is {own} and the engine's is {engine}"));
        }
        for &site in &sites {
            if let Some(total) = closing_width(&checkpoint.config, site)
                && let Some(columns) = TapJournal::columns(stages.at(site), site, Some(total))
                && tiling(&columns, total).is_none()
            {
                return Some(format!(
                    "the ranks' shards of {site} do not make up its {total} columns"
                ));
            }
        }
        let fed = requests.iter().flat_map(|request| &request.passes).flat_map(|pass| &pass.tokens);
        let is_beyond = fed.max()?.index() >= config.vocab_size;
        is_beyond.then(|| {
            format!("the engine was fed an id beyond its `vocab_size`, {}", config.vocab_size)
        })
    }

    /// For a recording without digests. Each site is judged from its own input, so no single fault of
    /// an engine spoils both the embedding and every block on every rank. Another checkpoint does.
    pub fn ensure_not_all_wrong(
        &self,
        audits: &[RequestAudit],
        threshold: Threshold,
    ) -> Result<()> {
        let is_wrong = |it: &&Measurement| (1.0..f32::INFINITY).contains(&it.ratio(threshold).0);
        let wrong_everywhere = |audit: &RequestAudit| {
            let all = audit.measurements.iter();
            let wrong =
                BTreeSet::from_iter(all.clone().filter(is_wrong).map(|it| (it.site, it.rank)));
            let mut blocks = all.filter(|it| it.site.layer.is_some());
            wrong.first().is_some_and(|(site, _)| *site == Site::EMBED)
                && audit.unfinished.is_none()
                && blocks.all(|it| wrong.contains(&(it.site, it.rank)))
        };
        let why = "the embedding and every block of every rank differ from it";
        ensure!(!audits.iter().any(wrong_everywhere), self.refusal(why));
        Ok(())
    }
}
