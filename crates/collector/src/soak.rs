//! Holds the records of a soak's case until all ranks have ended it, and then has them judged.

use std::{collections::BTreeMap, time::Instant};

use tpgate_base::ids::Rank;
use tpgate_evidence::{Event, Evidence, Real, Soak};
use tpgate_judge::verdict::Outcome;

#[derive(Default)]
pub struct SoakTracker {
    /// It is `None` until the first case begins.
    pub totals: Option<Soak>,
    /// The records of the current case, for each rank that has begun it.
    pending: BTreeMap<Rank, Vec<Event>>,
    /// For each rank that has ended the current case, the bytes that it gave to collective calls.
    ended: BTreeMap<Rank, usize>,
    /// When the time was last added up. It is `None` while the ranks are at other work.
    clock: Option<Instant>,
}

/// Makes a journal that has reached the end of a soak's case look like that of a whole run. Unless
/// `with_earlier_cases` is set, it keeps only what the ranks recorded outside any case.
fn close_journal(events: &mut Vec<Event>, case: &[Event], with_earlier_cases: bool) {
    let mut is_in_case = false;
    events.retain(|event| {
        is_in_case |= matches!(event, Event::Case(_));
        let keep = with_earlier_cases || !is_in_case;
        is_in_case &= !matches!(event, Event::CaseEnd {});
        keep
    });
    let name =
        |event: &Event| if let Event::Case(it) = event { Some(it.name.clone()) } else { None };
    let begun: Vec<String> = events.iter().filter_map(name).collect();
    for event in events.iter_mut() {
        if let Event::Agenda(agenda) = event {
            agenda.cases.retain(|case| begun.contains(&case.name));
            agenda.soak_seconds = None;
        }
    }
    events.extend(case.iter().cloned().chain([Event::Done { order: None }]));
}

impl SoakTracker {
    /// Keeps an event that belongs to a case of the soak, and gives any other back.
    pub fn hold(&mut self, rank: Rank, event: Event) -> Option<Event> {
        if matches!(event, Event::SoakCase(_)) {
            self.totals.get_or_insert_default();
            self.clock.get_or_insert_with(Instant::now);
            self.pending.entry(rank).or_default();
        }
        let Some(pending) = self.pending.get_mut(&rank) else {
            self.clock.take_if(|_| self.pending.is_empty());
            return Some(event);
        };
        pending.push(event);
        None
    }

    /// Returns how many ranks have now ended the case.
    pub fn case_ended(&mut self, rank: Rank, bytes: usize) -> usize {
        self.ended.insert(rank, bytes);
        self.ended.len()
    }

    /// Judges the case, given the run's evidence before it. The manifest's own cases are judged along
    /// with it if `is_first`, so that no soak follows a failure. If it passes, its records are dropped.
    pub fn judge(&mut self, mut evidence: Evidence, is_first: bool) -> bool {
        for journal in &mut evidence.journals {
            let case = self.pending.get(&journal.rank).map_or(&[][..], |events| events);
            close_journal(&mut journal.events, case, is_first);
        }
        let (verdict, bytes) = (tpgate_judge::judge(&evidence), std::mem::take(&mut self.ended));
        let totals = self.totals.get_or_insert_default();
        let now = Instant::now();
        totals.seconds += self.clock.replace(now).map_or(0.0, |last| (now - last).as_secs_f64());
        let passed = verdict.cases.last().filter(|_| verdict.verdict == Outcome::Pass);
        let Some(case) = passed else { return false };
        totals.cases += 1;
        totals.tokens += case.prompt_token_ids.len() + case.token_ids.len();
        totals.bytes += bytes.values().sum::<usize>();
        let errors = totals.worst_error_over_bound.into_iter().chain(case.worst_ratio());
        totals.worst_error_over_bound = errors.reduce(Real::worse);
        self.pending.clear();
        true
    }

    /// The records of a case that failed or was cut short, which must go into the journals.
    pub fn take_pending(&mut self) -> BTreeMap<Rank, Vec<Event>> {
        std::mem::take(&mut self.pending)
    }
}
