//! Builds the finding for a run that ended early.

use tpgate_base::{progress::Progress, text::printable};
use tpgate_evidence::{Finding, FindingKind, Incident, IncidentKind};

use super::roll_call::RollCall;

/// The last known progress of the failed rank, whose own heartbeat can be a tenth of a second old.
/// Ranks move in lockstep, so if another rank has completed a later collective call, the failed
/// rank got as far as that rank did.
fn last_known(incident: &Incident) -> Option<&Progress> {
    let reported =
        incident.progress.get(incident.ranks.first().map_or(0, |rank| rank.0))?.as_ref()?;
    let ahead = incident.progress.iter().flatten().filter(|other| other.calls > reported.calls + 1);
    ahead.max_by_key(|other| other.calls).or(Some(reported))
}

pub fn finding(roll_call: &RollCall, incident: &Incident) -> Finding {
    let who = if incident.ranks.is_empty() {
        "the job".to_owned()
    } else {
        roll_call.name(&incident.ranks)
    };
    let mut message = match &incident.kind {
        IncidentKind::Died => format!("{who} died"),
        IncidentKind::Silent(seconds) => {
            format!(
                "{who} sent no heartbeat for {seconds} s: it is stopped, or its host or link is \
                 down"
            )
        }
        IncidentKind::Stalled(seconds) => {
            format!(
                "{who} is alive but made no progress for {seconds} s, and is waiting for nobody"
            )
        }
        IncidentKind::Deadlock(seconds) => {
            format!("{who} has been inside one collective call for {seconds} s")
        }
        IncidentKind::NeverStarted(why) => format!("{who} never started: {}", printable(why)),
        IncidentKind::Signalled(signal) => format!("{who} was ended by {}", printable(signal)),
        IncidentKind::LauncherEnded(how) => {
            format!("the launcher ended with {} before its ranks did", printable(how))
        }
        IncidentKind::Unfinished => {
            "the run is unfinished: it is still going, or rank 0 or the launcher died".to_owned()
        }
    };
    let last = last_known(incident).cloned();
    message.extend(last.as_ref().map(|progress| format!("\nlast known: {progress}")));
    let last = last.unwrap_or_default();
    let kind = match incident.kind {
        IncidentKind::Died => FindingKind::RankDied,
        IncidentKind::Silent(_) | IncidentKind::Stalled(_) => FindingKind::RankHung,
        IncidentKind::Deadlock(_) => FindingKind::Deadlock,
        IncidentKind::NeverStarted(_) => FindingKind::RankMissing,
        IncidentKind::Signalled(_) | IncidentKind::LauncherEnded(_) | IncidentKind::Unfinished => {
            FindingKind::Interrupted
        }
    };
    Finding {
        case: last.case,
        chunk: last.chunk.map(|(chunk, _)| chunk),
        layer: last.site.and_then(|site| site.layer),
        op: last.site.map(|site| site.op),
        ..Finding::new(kind, incident.ranks.clone(), message)
    }
}
