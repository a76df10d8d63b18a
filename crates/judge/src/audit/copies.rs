//! Checks that the ranks of a tapped run loaded the same checkpoint and compute by the same config.

use std::collections::BTreeSet;

use tpgate_base::{
    digest::Digest,
    ids::Rank,
    text::{self, printable},
    vote::Vote,
};
use tpgate_evidence::{Finding, FindingKind, trace::site_of_module};

use crate::{traced::Run, verdict::RankInfo};

/// Gives the digest of a tensor in a copy of the checkpoint that the user vouches for.
pub type Trusted<'a> = &'a dyn Fn(&str) -> Option<Digest>;

pub fn check(run: &Run, trusted: Trusted) -> Option<Finding> {
    other_tensors(run, trusted).or_else(|| other_config(run))
}

fn other_tensors(run: &Run, trusted: Trusted) -> Option<Finding> {
    let digests = || {
        run.taps_by_rank().filter_map(|(rank, it)| Some((rank, &it.checkpoint.as_ref()?.digests)))
    };
    let names = BTreeSet::from_iter(digests().flat_map(|(_, own)| own.keys()));
    let mut disputed = names.into_iter().filter_map(|name| {
        let vote = Vote::of(digests().filter_map(|(rank, own)| Some((rank, *own.get(name)?))));
        let blamed = vote.dissent()?.blamed;
        let is_tie = vote.winner().is_none();
        let right = vote.groups.iter().find(|it| is_tie && Some(it.0) == trusted(name));
        let is_wrong = |rank: &Rank| right.is_none_or(|(_, ranks)| !ranks.contains(rank));
        Some((name, Vec::from_iter(blamed.into_iter().filter(is_wrong)), is_tie && right.is_none()))
    });
    let (name, mut blamed, is_tie) = disputed.next()?;
    let mut count = 1;
    for (_, more, _) in disputed {
        blamed.extend(more);
        count += 1;
    }
    let blamed = Vec::from_iter(BTreeSet::from_iter(blamed));
    let known = run.info().ranks;
    let hosts = known.iter().filter(|it| blamed.contains(&it.rank)).map(|it| it.host.as_str());
    let hosts = Vec::from_iter(BTreeSet::from_iter(hosts)).join(", ");
    let advice = match is_tie {
        true => {
            "the ranks are tied, so both sides are blamed; --model with a sound copy decides it"
                .to_owned()
        }
        false => format!("copy or download it again on {hosts}"),
    };
    let lines = [
        format!("{} loaded another copy of the checkpoint", RankInfo::describe(&known, &blamed)),
        format!("`{name}` differs in its files; tensors that differ: {count}"),
        advice,
    ];
    let message = lines.map(|it| printable(&it)).join("\n");
    let finding = Finding::new(FindingKind::WrongCheckpoint, blamed, message);
    let site = name.match_indices('.').find_map(|(end, _)| site_of_module(&name[..end]).ok());
    Some(site.into_iter().fold(finding, Finding::at))
}

fn other_config(run: &Run) -> Option<Finding> {
    let configs = run.taps_by_rank().filter_map(|(rank, tap)| Some((rank, tap.config.as_ref()?)));
    let vote = Vote::of(configs);
    let dissent = vote.dissent()?;
    let (odd, usual) = (dissent.odd, dissent.usual);
    let key = odd.keys().chain(usual.keys()).find(|key| odd.get(*key) != usual.get(*key))?;
    let message = format!(
        "{} has another `{}` in its config than {}{}",
        RankInfo::describe(&run.info().ranks, dissent.minority),
        printable(key),
        text::ranks(dissent.majority),
        dissent.tie_note()
    );
    Some(Finding::new(FindingKind::ConfigDiffers, dissent.blamed, message))
}
