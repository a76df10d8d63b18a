//! The `weights` check. Every rank must have read the same config and checkpoint, and must hold the
//! right shard of it.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::{
    digest::Digest,
    ids::{Rank, Site},
    text::{self, printable},
    vote::Vote,
};
use tpgate_evidence::{Check, Finding, FindingKind, Setup, WeightsRecord};

use super::case::CaseEvidence;
use crate::verdict::{CheckResult, Examined};

type Records<'a> = BTreeMap<Rank, &'a WeightsRecord>;

pub fn check(evidence: &CaseEvidence) -> CheckResult {
    let models = || {
        evidence
            .case_logs
            .iter()
            .filter_map(|(log, _)| Some((log.rank, log.model(evidence.planned.suite)?)))
    };
    // The golden is asked first, so that a majority of ranks with a wrong config is still blamed.
    let wrong_config = config_against_golden(evidence).or_else(|| {
        let setups = Vote::of(models().map(|(rank, model)| (rank, &model.record.setup)));
        let dissent = setups.dissent()?;
        let what = setup_difference(dissent.odd, dissent.usual);
        evidence.outvoted(FindingKind::ConfigDiffers, &dissent, &what)
    });
    if wrong_config.is_some() {
        return CheckResult::ran(Examined::records("config", models().count()), wrong_config);
    }
    if let Some(why) = evidence.skips(Check::Weights) {
        return CheckResult::not_run(why);
    }
    let records: Records =
        models().filter_map(|(rank, model)| Some((rank, model.weights?))).collect();
    let findings = match check_files(evidence, &records) {
        Some(finding) => vec![finding],
        None => check_shards(evidence, &records),
    };
    let world = evidence.roll_call.world;
    let is_complete = |rank: &Rank| {
        records.get(rank).is_some_and(|record| !record.files.is_empty())
            && is_read_by_checkers(&records, *rank, world)
    };
    let digests =
        Examined::by_rank("digests of its weights", world, Rank::all(world).filter(is_complete));
    CheckResult::ran(digests, findings)
}

/// Whether a rank gave digests of its shard, and each has a second one that a checker read.
fn is_read_by_checkers(records: &Records, rank: Rank, world: usize) -> bool {
    let Some((_, own)) = records[&rank].shards.first().filter(|(owner, _)| *owner == rank) else {
        return false;
    };
    let checkers = records.iter().filter(|(reader, _)| **reader != rank || world == 1);
    let readings = checkers.flat_map(|(_, record)| record.shards.iter().skip(1));
    let of_rank = readings.filter(|(owner, _)| *owner == rank);
    let read: BTreeSet<&String> = of_rank.flat_map(|(_, shard)| shard.keys()).collect();
    // If a checker gave no record at all, that rank is blamed, and not those that it should have read.
    !own.is_empty() && (records.len() < world || own.keys().all(|name| read.contains(name)))
}

fn config_against_golden(evidence: &CaseEvidence) -> Option<Finding> {
    let differences = evidence.records().map(|(rank, it)| (rank, &it.golden_config_differences));
    let (ranks, lines): (Vec<Rank>, Vec<_>) = differences.filter(|(_, it)| !it.is_empty()).unzip();
    let lines: Vec<String> = lines.first()?.iter().map(|line| printable(line)).collect();
    let what = format!("has another config than the golden was made with\n{}", lines.join("\n"));
    evidence.blame(FindingKind::ConfigDiffers, &ranks, &what)
}

fn setup_difference(odd: &Setup, usual: &Setup) -> String {
    let differences = text::differences(&odd.config, &usual.config);
    if !differences.is_empty() {
        let lines: Vec<String> = differences.iter().map(|line| printable(line)).collect();
        return format!("read another config: {}", lines.join("\n"));
    }
    let shown = |setup: &Setup| {
        let exact = if setup.numerics.exact { " with --exact" } else { "" };
        format!("in {}{exact}", setup.numerics.precision)
    };
    match odd.numerics == usual.numerics {
        true => "was set up with another back end or --reference than the rest".to_owned(),
        false => format!("runs {}, and the rest {}", shown(odd), shown(usual)),
    }
}

/// Compares each rank's copy of the checkpoint with the golden's digests, if it has any, and then
/// with the other ranks' copies.
fn check_files(evidence: &CaseEvidence, records: &Records) -> Option<Finding> {
    let copies = Vote::of(records.iter().map(|(rank, record)| (*rank, &record.files)));
    let golden = evidence.record.oracle.golden.as_ref().map(|golden| &golden.digests);
    let digests = |copy: &BTreeMap<String, (Site, Digest)>| {
        copy.iter().map(|(name, (_, digest))| (name.clone(), *digest)).collect()
    };
    let first_difference = |copy: &BTreeMap<String, (Site, Digest)>,
                            right: &BTreeMap<String, Digest>| {
        let differing = copy.iter().filter(|(name, (_, digest))| right.get(*name) != Some(digest));
        differing.map(|(name, (site, _))| (*site, name.clone())).min()
    };
    let against_golden = golden.filter(|digests| !digests.is_empty()).and_then(|right| {
        let groups = copies.groups.iter();
        let wrong =
            groups.filter_map(|(copy, ranks)| Some((first_difference(copy, right)?, ranks)));
        let (tensors, ranks): (Vec<_>, Vec<_>) = wrong.unzip();
        let mut ranks: Vec<Rank> = ranks.into_iter().flatten().copied().collect();
        ranks.sort();
        let other = "the one that the golden was made from".to_owned();
        Some((tensors.first()?.clone(), ranks, other, ""))
    });
    let ((site, name), ranks, other, tie_note) = against_golden.or_else(|| {
        let dissent = copies.dissent()?;
        let tensor = first_difference(dissent.odd, &digests(dissent.usual))
            .or_else(|| first_difference(dissent.usual, &digests(dissent.odd)));
        let tensor = tensor.unwrap_or((Site::EMBED, "the list of tensors".to_owned()));
        let other = format!("that of {}", text::ranks(dissent.majority));
        Some((tensor, dissent.blamed.clone(), other, dissent.tie_note()))
    })?;
    let what = format!(
        "has a checkpoint that differs at {site}\n`{}` in its copy is not {other}{}{tie_note}",
        printable(&name),
        first_wrong_element(records, ranks[0], &name).unwrap_or_default()
    );
    let row = records
        .get(&ranks[0])
        .and_then(|it| it.disputed.as_ref())
        .filter(|row| is_stored_in(&row.tensor, &name));
    let expert = expert_of(row.map_or(&name, |row| &row.tensor));
    Some(Finding {
        expert,
        ..evidence.blame(FindingKind::WrongCheckpoint, &ranks, &what)?.at(site)
    })
}

/// Compares each shard, as its owner's device holds it, with the same shard as other ranks read it
/// from the checkpoint.
fn check_shards(evidence: &CaseEvidence, records: &Records) -> Vec<Finding> {
    let mut readings: BTreeMap<Rank, Vec<_>> = BTreeMap::new();
    for (&reader, record) in records {
        for (owner, shard) in &record.shards {
            readings.entry(*owner).or_default().push((reader, shard));
        }
    }
    let (mut faults, world) = (Vec::new(), evidence.roll_call.world);
    for (&owner, all) in
        readings.iter().filter(|(_, all)| all.iter().any(|(_, shard)| *shard != all[0].1))
    {
        let site = |name: &String| {
            let files = &records.get(&all[0].0)?.files;
            let mut nearby = files.range(stem(name).to_owned()..).map(|(_, file)| file);
            Some(files.get(name).or_else(|| nearby.next())?.0)
        };
        let names: BTreeSet<_> =
            all.iter().flat_map(|(_, shard)| shard.keys()).map(|name| (site(name), name)).collect();
        faults.extend(names.into_iter().find_map(|(site, name)| {
            // The owner and one checker read every tensor. The other ranks read only the tensors on
            // which those two disagree.
            let asked =
                all.iter().filter(|(reader, shard)| *reader == owner || shard.contains_key(name));
            let vote = Vote::of(asked.map(|(reader, shard)| (*reader, shard.get(name))));
            let mut dissent = vote.dissent()?;
            dissent.blamed.dedup();
            let whose = if dissent.blamed == [owner] {
                "its shard".to_owned()
            } else {
                format!("rank {owner}'s shard")
            };
            let tie_note = if world > 1 { dissent.tie_note() } else { "" };
            let detail = format!(
                "{whose} of `{}` is not what the checkpoint gives{}{tie_note}",
                printable(name),
                first_wrong_element(records, dissent.blamed[0], name).unwrap_or_default()
            );
            Some((site.unwrap_or(Site::EMBED), dissent.blamed, detail, expert_of(name)))
        }));
    }
    faults.sort();
    let finding = |same_site: &[(Site, Vec<Rank>, String, Option<usize>)]| {
        let ranks: BTreeSet<Rank> =
            same_site.iter().flat_map(|(_, ranks, ..)| ranks).copied().collect();
        let (site, _, detail, expert) = &same_site[0];
        let what = format!("holds wrong weights at {site}\n{detail}");
        let finding = evidence.blame(FindingKind::WrongShard, &Vec::from_iter(ranks), &what)?;
        Some(Finding { expert: *expert, ..finding.at(*site) })
    };
    faults.chunk_by(|a, b| a.0 == b.0).filter_map(finding).collect()
}

/// How the names of the tensors that store a matrix begin. `down_proj[3]` is a part of `down_proj`,
/// and `o_proj.weight` may be stored as `o_proj.qweight` and `o_proj.scales`.
fn stem(matrix: &str) -> &str {
    matrix.split('[').next().unwrap_or(matrix).trim_end_matches("weight")
}

fn is_stored_in(matrix: &str, tensor: &str) -> bool {
    matrix == tensor || !tensor.contains('[') && tensor.starts_with(stem(matrix))
}

/// The expert in a name such as `experts.3.up_proj.weight` or `experts.down_proj[3]`.
fn expert_of(matrix: &str) -> Option<usize> {
    let (_, rest) = matrix.split_once('[').or(matrix.split_once(".experts."))?;
    rest.split(['.', ',', ']']).next()?.parse().ok()
}

/// A line that names the first wrong element, if the ranks kept its row.
fn first_wrong_element(records: &Records, rank: Rank, name: &str) -> Option<String> {
    let row = |record: &&'_ WeightsRecord| {
        record.disputed.clone().filter(|row| is_stored_in(&row.tensor, name))
    };
    let blamed = row(records.get(&rank)?)?;
    records.values().filter_map(row).find_map(|other| {
        let (column, actual, expected) = blamed.first_difference(&other.values)?;
        let within =
            (blamed.tensor != name).then(|| format!("in `{}`, ", printable(&blamed.tensor)));
        Some(format!(
            "\n{}row {}, column {column} is {actual:e} and not {expected:e}",
            within.unwrap_or_default(),
            blamed.row
        ))
    })
}
