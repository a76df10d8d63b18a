//! Divides an audit among workers, and joins what they have measured.

use anyhow::Result;
use tpgate_base::{
    ids::{Op, Site},
    sync::lock,
};
use tpgate_evidence::audit::RequestAudit;

use super::{Auditor, BeforeSite, block::BlockAudit};
use crate::Workers;

impl Auditor<'_> {
    /// About how many multiply-adds a site takes.
    fn cost(&self, site: Site) -> f64 {
        let config = &self.checkpoint.config;
        let passes = self.requests.iter().flat_map(|it| &it.passes);
        let rows: usize = passes.map(|it| it.rows.len() - it.first_own).sum();
        let chosen: usize = self.requests.iter().map(|it| it.generated.len()).sum();
        match site.op {
            Op::Embed => 0.0,
            // Each row of logits is also sketched and sampled from.
            Op::Logits => (chosen * config.vocab_size) as f64 * (config.hidden_size + 1000) as f64,
            _ => {
                let routed = config.moe.as_ref().filter(|_| site.op == Op::Moe);
                let share = routed.map_or(1.0, |it| it.top_k as f64 / it.experts as f64);
                let specs = self.reference().specs(site);
                let weights: usize =
                    specs.iter().map(|it| it.shape.iter().product::<usize>()).sum();
                rows as f64 * (share * weights as f64 + 4000.0 * config.hidden_size as f64)
            }
        }
    }

    /// Each worker takes a stretch of the sites, and reads only their weights.
    pub(super) fn run_on_sites(&self, workers: Workers, before_site: BeforeSite) -> Result<()> {
        let sites = self.checkpoint.config.sites(true);
        let own = workers.stretch(&Vec::from_iter(sites.iter().map(|it| self.cost(*it))));
        let mut run = |requests: Vec<usize>| {
            let requests = &self.by_prefix(requests, |it| self.requests[*it].passes.first());
            // Where the rows leave open how the experts are divided, the block before decides.
            let mut last_split = None;
            if let Some(site) =
                sites[..own.start].iter().rfind(|it| it.op == Op::Moe && !own.is_empty())
            {
                BlockAudit::load(self, *site, *site, &mut last_split)?;
            }
            own.clone().try_for_each(|at| {
                before_site(sites[at])?;
                let next = sites[(at + 1).min(sites.len() - 1)];
                self.run_on_site([sites[at], next], requests, &mut last_split)
            })
        };
        run(Vec::from_iter(0..self.requests.len()))?;

        // One process spends less on a request once it has failed, so such a request is done again.
        let failures = Vec::from_iter(self.progress.iter().map(|it| lock(it).first_failure));
        let (all, mut again) = (workers.all_gather("failures", &failures)?, Vec::new());
        for (index, progress) in self.progress.iter().enumerate() {
            if let Some(first) = all[..workers.rank].iter().find_map(|it| it[index]) {
                let progress = &mut *lock(progress);
                (progress.audit, progress.first_failure) = Default::default();
                progress.first_failure = Some(first);
                again.push(index);
            }
        }
        if again.is_empty() { Ok(()) } else { run(again) }
    }

    /// Adds the other workers' measurements to those of the first, in the order of their ranks.
    pub(super) fn join(&self, workers: Workers) -> Result<()> {
        let sent = self.progress.iter().filter(|_| workers.rank > 0).map(|it| {
            let audit = std::mem::take(&mut lock(it).audit);
            // These ids are never stored, so a choice does not take them along.
            let ids = Vec::from_iter(audit.choices.iter().map(|it| (it.chosen, it.likeliest)));
            (audit, ids)
        });
        for of_worker in workers.gather("measurements", Vec::from_iter(sent))? {
            for (progress, (audit, ids)) in self.progress.iter().zip(of_worker) {
                let RequestAudit {
                    measurements,
                    unfinished,
                    unreached,
                    sums_checked,
                    logits_checked,
                    mut choices,
                } = audit;
                let progress = &mut *lock(progress);
                if progress.audit.unfinished.is_some() {
                    continue;
                }
                progress.record(measurements, self.threshold);
                choices.iter_mut().zip(ids).for_each(|(it, ids)| (it.chosen, it.likeliest) = ids);
                let own = &mut progress.audit;
                own.unfinished = unfinished;
                own.unreached.extend(unreached);
                own.choices.extend(choices);
                own.sums_checked += sums_checked;
                own.logits_checked += logits_checked;
            }
        }
        Ok(())
    }
}
