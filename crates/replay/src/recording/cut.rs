//! Cuts a failing request down to one site, and to few tokens that still show the failure.

use std::{collections::HashMap, fs::File, iter, path::Path};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tpgate_base::{
    files,
    ids::{Op, Site, TokenId},
};
use tpgate_checker::recording::{Auditor, Earlier};
use tpgate_checkpoint::{Checkpoint, Excerpt};
use tpgate_evidence::{
    Finding,
    capture::{self, CapturePoint},
    measurement::Measurement,
    statistic::Threshold,
    tap::{
        Arithmetic, Stages, TensorName,
        requests::{Pass, Request},
    },
};
use tpgate_judge::audit::Breach;
use tpgate_runtime::device::Device;

use super::{EARLIER, PackedSite, TENSORS, kernels, script::Script, weights_at};
use crate::pack::{NO_TEMPORARY_FOLDER, WEIGHTS};

/// So many tokens from the first wrong one on are tried first, and then four times as many, and so on.
const FIRST_TOKENS: usize = 256;

/// A request that has failed its audit.
pub struct Failure<'a> {
    pub request: &'a Request,
    pub measurements: &'a [Measurement],
    pub arithmetic: &'a Arithmetic,
    pub threshold: Threshold,
    pub stages: Stages<'a>,
    /// It must be set up as it was for the audit of this request.
    pub checkpoint: &'a Checkpoint,
    pub device: &'a Device,
    pub cores: Option<usize>,
}

/// The files of one site, in a temporary folder.
pub struct SiteFiles {
    pub(super) folder: TempDir,
    pub(super) site: PackedSite,
    pub(super) excerpt: Excerpt,
    /// What a replay of them finds.
    pub(super) finding: Finding,
}

/// Numbers the tokens in the order in which they first appear.
fn groups(tokens: &[TokenId]) -> Vec<u32> {
    let mut known = HashMap::new();
    let number = |token| {
        let next = known.len() as u32;
        *known.entry(token).or_insert(next)
    };
    tokens.iter().map(number).collect()
}

impl Failure<'_> {
    /// Returns `None` if no site of this request shows the failure by itself.
    pub fn cut(&self) -> Result<Option<SiteFiles>> {
        let Some(breach) = Breach::first(self.measurements, self.threshold) else {
            return Ok(None);
        };
        let position = breach.comparison.reading.position;
        for pass in
            self.request.passes.iter().filter(|it| it.has_prefix() && it.rows.len() > position)
        {
            let (first, all) = (position.max(pass.first_computed()), pass.rows.len());
            let lengths = iter::successors(Some(FIRST_TOKENS), |it| Some(4 * it));
            for end in lengths.map(|it| first + it).take_while(|it| *it < all).chain([all]) {
                let own = Pass {
                    rows: pass.rows[..end].to_vec(),
                    tokens: pass.tokens[..end].to_vec(),
                    ..pass.clone()
                };
                if let Some(files) = self.cut_pass(own, breach.measured)? {
                    return Ok(Some(files));
                }
            }
        }
        Ok(None)
    }

    fn cut_pass(&self, pass: Pass, found: &Measurement) -> Result<Option<SiteFiles>> {
        let Self { checkpoint, stages, arithmetic, threshold, .. } = *self;
        let k = kernels(self.device, stages, arithmetic.precision)?;
        let auditor = |requests| {
            Auditor::new(&*k, checkpoint, stages, arithmetic, requests, threshold, self.cores)
        };
        let whole = [&Request { passes: vec![pass.clone()], ..self.request.clone() }];
        let Some(sites) = auditor(&whole).sites_behind(found) else { return Ok(None) };
        let earlier = auditor(&whole).earlier(&sites)?;
        let mut site = PackedSite {
            sites,
            groups: groups(&pass.tokens),
            prompt_tokens: self.request.prompt.len().min(pass.rows.len()),
            first_own: pass.first_own,
            after_cache_hit: pass.after_cache_hit,
            loaded_end: pass.loaded_end,
            precision: arithmetic.precision,
            arithmetic: arithmetic.clone(),
            threshold: threshold.0,
            config: stages.0[0].config.clone(),
            has_head: checkpoint.layout.head.is_some(),
            has_adapter: false,
            ranks: Vec::new(),
        };
        let without_ids = [&site.request(pass.rows.clone())];
        let auditor = &auditor(&without_ids);
        let measured = auditor.measure_alone(&site.sites, earlier.as_ref())?;
        let breach =
            Breach::first(&measured, threshold).filter(|it| it.measured.site == found.site);
        let Some(breach) = &breach else { return Ok(None) };

        let folder = tempfile::tempdir().context(NO_TEMPORARY_FOLDER)?;
        let (path, earlier) = (folder.path(), earlier.as_ref());
        Script { site: &site, auditor, checkpoint, stages, earlier, breach }.write(path)?;
        self.write_tensors(&mut site, &pass, earlier, path)?;
        let specs = weights_at(checkpoint, &site.sites, earlier.is_some());
        site.has_adapter = Checkpoint::write_adapter(&specs, path)?;
        let wanted = Vec::from_iter(specs.into_iter().map(|it| (it, None)));
        let excerpt = checkpoint.excerpt(&wanted, &mut File::create(path.join(WEIGHTS))?)?;
        Ok(Some(SiteFiles { folder, site, excerpt, finding: breach.finding(&[], stages) }))
    }

    fn write_tensors(
        &self,
        site: &mut PackedSite,
        pass: &Pass,
        earlier: Option<&Earlier>,
        folder: &Path,
    ) -> Result<()> {
        use TensorName::*;
        let sites = site.sites.clone();
        let is_wanted = |own: Site, name| {
            // A tap may not have known that an `mlp` has experts.
            let is_it =
                |it: &Site| *it == own || it.op == Op::Moe && own == Site { op: Op::Mlp, ..*it };
            match sites.iter().position(is_it) {
                _ if matches!(name, TopIds | TopLogits | Pieces) => false,
                Some(1) if earlier.is_none() => matches!(name, Residual | HandedOver),
                at => at.is_some(),
            }
        };
        let first = if earlier.is_some() || sites[0].has_history() { 0 } else { pass.first_own };
        let mut bytes = File::create(folder.join(TENSORS)).context(NO_TEMPORARY_FOLDER)?;
        for journal in self.stages.0 {
            site.ranks.push(journal.excerpt(
                (first, &pass.rows_at(sites[0])[first..]),
                &is_wanted,
                &mut bytes,
            )?);
        }
        let Some(Earlier { residual, noise }) = earlier else { return Ok(()) };
        let place =
            CapturePoint { schema: capture::SCHEMA, run: 0, site: sites[0], start: pass.first_own };
        files::write_atomic(
            &folder.join(EARLIER),
            &capture::encode(&[("residual", residual), ("noise", noise)], Some(&place))?,
        )
    }
}
