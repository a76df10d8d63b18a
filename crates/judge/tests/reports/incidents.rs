//! The finding for a run that ended early.

use tpgate_base::progress::Progress;
use tpgate_evidence::{Evidence, Incident, IncidentKind, RunId};

use crate::*;

fn cause(kind: IncidentKind, ranks: &[usize], progress: Vec<Option<Progress>>) -> Finding {
    let incident =
        Some(Incident { kind, ranks: ranks.iter().copied().map(Rank).collect(), progress });
    let id = RunId::Random("run".into());
    let evidence = Evidence { id, world: 3, incident, journals: vec![], soak: None };
    tpgate_judge::judge(&evidence).findings.remove(0)
}

#[test]
fn each_incident_says_what_happened_and_to_whom() {
    use {FindingKind as Found, IncidentKind::*};
    for (kind, ranks, found, message) in [
        (Died, &[1][..], Found::RankDied, "rank 1 died"),
        (Silent(2.0), &[1], Found::RankHung, "rank 1 sent no heartbeat for 2 s"),
        (Stalled(2.0), &[1], Found::RankHung, "rank 1 is alive but made no progress for 2 s"),
        (Deadlock(2.0), &[0, 1], Found::Deadlock, "each of ranks 0 and 1 has been inside one"),
        (NeverStarted("a\nb".into()), &[], Found::RankMissing, "the job never started: a\\nb"),
        (Signalled("SIGTERM".into()), &[], Found::Interrupted, "the job was ended by SIGTERM"),
        (LauncherEnded("code 3".into()), &[], Found::Interrupted, "the launcher ended with code 3"),
        (Unfinished, &[], Found::Interrupted, "the run is unfinished"),
    ] {
        let finding = cause(kind, ranks, vec![]);
        assert!(finding.message.starts_with(message), "{}", finding.message);
        assert_eq!((finding.kind, finding.ranks.len()), (Some(found), ranks.len()));
    }
}

#[test]
fn a_dead_rank_got_as_far_as_any_rank_that_has_finished_a_later_call() {
    let at = |calls, layer| {
        let (case, site) = (Some("a".into()), Some(Site::at(layer, Op::Mlp)));
        Some(Progress { ticks: 0, calls, case, chunk: Some((layer, 9)), site })
    };
    for (others, layer) in [([9, 11], 1), ([10, 12], 2), ([13, 12], 0)] {
        let progress = vec![at(others[0], 0), at(10, 1), at(others[1], 2)];
        let finding = cause(IncidentKind::Died, &[1], progress);
        assert_eq!(finding.site(), Some(Site::at(layer, Op::Mlp)));
        assert_eq!((finding.case.as_deref(), finding.chunk), (Some("a"), Some(layer)));
        assert_has(&finding.message, &[&format!("\nlast known: case a, chunk {layer} of 9")]);
    }
}
