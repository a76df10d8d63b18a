//! Finds a recording's first failure for `tpgate pack`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::json;
use tpgate_base::files;
use tpgate_checker::recording::SameModel;
use tpgate_checkpoint::Tokenizer;
use tpgate_evidence::{
    Finding, RunId,
    audit::{self, Audit, Audits},
    folder::TraceHeader,
    served,
    tap::{Recording, Stages, requests::Request},
};
use tpgate_judge::{
    audit::{Combined, TappedRun},
    verdict::{self, Verdict},
};
use tpgate_replay::recording::{self, Failure, Reported, SiteFiles};

use super::{Args, Session, checkpoints, measure::Measurer, read_again};
use crate::workers::Part;

/// So many requests with the same finding are tried, until one shows it by itself.
const MAX_TRIED: usize = 8;

/// Whether the folder is a tap's, an audit's, or that of a server which a night or a fleet started.
pub fn is_of_an_engine(folder: &Path) -> bool {
    let is_tapped =
        |it: &Recording| TraceHeader::read(&it.path).is_ok_and(|it| it.id == RunId::Tap);
    stored_audit(folder).is_some()
        || folder.join(served::LOG).exists()
        || Recording::all_in(folder).iter().any(is_tapped)
}

fn stored_audit(folder: &Path) -> Option<PathBuf> {
    [folder.to_owned(), folder.join(served::AUDIT)]
        .into_iter()
        .find(|it| it.join(audit::FILE).exists())
}

/// It takes the hosts' names out of a finding.
fn without_hosts(finding: &Finding, verdict: &Verdict) -> Finding {
    let places = verdict.ranks.iter().map(|it| format!(" ({}, {})", it.host, it.device));
    Finding {
        message: places.fold(finding.message.clone(), |all, it| all.replace(&it, "")),
        ..finding.clone()
    }
}

/// Writes the pack, and returns the lines that say what it holds.
pub fn pack(mut args: Args, to: &Path) -> Result<Vec<String>> {
    let (run, is_tapped) = (args.run.clone(), !Recording::all_in(&args.run).is_empty());
    let label = run.display();
    let audits = match stored_audit(&run) {
        Some(folder) => Audits::read(&folder)?,
        None if is_tapped => {
            Session::new(&args, Part::alone(args.backend)).audit_all(&mut || Ok(()))?
        }
        None => anyhow::bail!(
            "{label}: its server was not audited, so there is nothing to pack; send its probe folder"
        ),
    };
    let (mut combined, mut recording_of) =
        (Combined::new(args.text.choice(), None), BTreeMap::new());
    for audit in &audits {
        let tapped = read_again(audit, &run)?;
        for finding in combined.add(&tapped, audit, &|_| None).findings {
            let is_asked = |it: &&Request| {
                args.cases.is_empty() || it.names().any(|it| args.cases.contains(it))
            };
            let request = tapped
                .requests
                .iter()
                .filter(is_asked)
                .position(|it| Some(&it.name) == finding.case.as_ref());
            recording_of.extend(request.map(|_| (finding.case, audit)));
        }
    }
    let verdict = combined.verdict();
    let mut groups = verdict.findings_by_cause();
    groups.iter_mut().for_each(|it| {
        it.retain(|it| args.cases.is_empty() || recording_of.contains_key(&it.case))
    });
    let alike = groups.into_iter().find(|it| !it.is_empty());
    let alike = alike.with_context(|| {
        format!(
            "{label}: {} no finding to pack",
            if args.cases.is_empty() { "the audit has" } else { "that --case has" }
        )
    })?;
    // The verdict of a server's folder has its command too.
    let stored = files::read_versioned::<Verdict>(&run.join(verdict::FILE), verdict::SCHEMA);
    let facts = stored
        .map(|it| it.facts())
        .unwrap_or_default()
        .into_iter()
        .chain(verdict.facts())
        .collect();
    let mut reported = Reported {
        finding: without_hosts(alike[0], &verdict),
        alike: alike.len(),
        facts,
        request: None,
    };
    for finding in alike.iter().take(MAX_TRIED) {
        let Some(&audit) = recording_of.get(&finding.case) else { continue };
        if args.models.is_empty() && !is_tapped && Path::new(&audit.model).is_dir() {
            args.models.push(audit.model.clone());
        }
        let (site, request) = cut(&args, audit, &read_again(audit, &run)?, finding)?;
        if site.is_some() || reported.request.is_none() {
            reported.request = request;
        }
        if site.is_some() {
            return recording::pack(to, &reported, site);
        }
    }
    recording::pack(to, &reported, None)
}

/// Returns the failing site of a finding's request and, with `--show-text`, that request.
fn cut(
    args: &Args,
    audit: &Audit,
    tapped: &TappedRun,
    finding: &Finding,
) -> Result<(Option<SiteFiles>, Option<serde_json::Value>)> {
    let index = tapped.requests.iter().position(|it| Some(&it.name) == finding.case.as_ref());
    let (Some(index), Some(ranks)) = (index, tapped.measurable()) else { return Ok((None, None)) };
    let (request, stages, measurer) = (
        &tapped.requests[index],
        Stages(&ranks),
        Measurer::open(args, &mut Part::alone(args.backend))?,
    );
    let Some((_, mut checkpoint, _)) = measurer.checkpoint(tapped, stages)? else {
        return Ok((None, None));
    };
    let text = args.text.show_text.then(|| {
        let tokenizer = Tokenizer::open(&checkpoint.source).ok();
        let [prompt, answer] = [&request.prompt, &request.generated].map(|ids| tokenizer.as_ref()?.decode(ids, false).ok());
        json!({"prompt": prompt, "answer": answer, "prompt_token_ids": request.prompt, "token_ids": request.generated})
    });
    let measurements = &audit.requests[index].measurements;
    if measurements.is_empty() || finding.site().is_none() && finding.token_index.is_none() {
        return Ok((None, text));
    }
    checkpoints::use_adapter(args, &mut checkpoint, request.adapter.as_ref())?;
    let same = SameModel { model: &audit.model, checkpoint: &checkpoint, stages };
    checkpoint
        .config
        .sites(true)
        .into_iter()
        .try_for_each(|it| same.ensure_same_tensors(it).map(drop))?;
    let failure = Failure {
        request,
        measurements,
        arithmetic: &tapped.arithmetics[index],
        threshold: tapped.threshold(audit.sites),
        stages,
        checkpoint: &checkpoint,
        device: &measurer.on.device,
        cores: measurer.on.cores,
    };
    Ok((failure.cut()?, text))
}
