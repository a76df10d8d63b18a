//! Works out from heartbeats, signals and closed connections which rank died or hung first. The
//! caller passes in the time, so that tests need no real clock.

use std::time::{Duration, Instant};

use tpgate_base::{ids::Rank, progress::Progress};
use tpgate_evidence::{Incident, IncidentKind};

/// How long to wait after a death or a signal before reporting it. Other ranks may be hit by the
/// same cause in that time, and the rest send one more heartbeat. It must be short, because
/// Open MPI 5 sends the survivors SIGTERM after 0.25 s and SIGKILL after 0.5 s.
const GRACE: Duration = Duration::from_millis(150);

/// How long all ranks may wait after one has met an error. The others are then in a collective call
/// that it will never finish.
const WAIT_AFTER_ERROR: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct RankState {
    /// `None` until the rank joins.
    host: Option<String>,
    progress: Option<Progress>,
    /// When the rank last sent any message.
    last_message: Instant,
    /// When the rank last sent evidence, or a heartbeat that showed new progress.
    last_progress: Instant,
    closed: Option<Instant>,
    signalled: bool,
    finished: bool,
    /// Whether its latest record is an error of its own, which it has yet to tell the others of.
    has_given_up: bool,
}

pub struct Watchdog {
    timeout: Duration,
    states: Vec<RankState>,
    signal: Option<(Instant, String)>,
}

impl Watchdog {
    pub fn new(world: usize, timeout: Duration, now: Instant) -> Self {
        let (host, progress, closed) = (None, None, None);
        let state = RankState {
            host,
            progress,
            last_message: now,
            last_progress: now,
            closed,
            signalled: false,
            finished: false,
            has_given_up: false,
        };
        Self { timeout, states: vec![state; world], signal: None }
    }

    pub fn joined(&mut self, rank: Rank, host: String, now: Instant) {
        let state = &mut self.states[rank.0];
        (state.host, state.last_message, state.last_progress) = (Some(host), now, now);
    }

    pub fn received(&mut self, rank: Rank, progress: Option<Progress>, now: Instant) {
        let state = &mut self.states[rank.0];
        state.last_message = now;
        if progress.is_none() || progress != state.progress {
            // Nothing that a rank reports while MPI starts is progress.
            if !progress.as_ref().is_some_and(Progress::starting) {
                state.last_progress = now;
            }
            state.progress = progress.or(state.progress.take());
        }
    }

    pub fn recorded(&mut self, rank: Rank, is_error: bool) {
        self.states[rank.0].has_given_up = is_error;
    }

    pub fn signalled(&mut self, rank: Rank, signal: String, now: Instant) {
        self.states[rank.0].signalled = true;
        self.signal.get_or_insert((now, signal));
    }

    pub fn closed(&mut self, rank: Rank, now: Instant) {
        self.states[rank.0].closed = Some(now);
    }

    pub fn finished(&mut self, rank: Rank) {
        self.states[rank.0].finished = true;
    }

    /// Restarts every rank's timeout. It is for when the collector itself was paused, since no rank
    /// is to blame for that time.
    pub fn reset_timeouts(&mut self, now: Instant) {
        self.states
            .iter_mut()
            .for_each(|state| (state.last_message, state.last_progress) = (now, now));
    }

    pub fn all_finished(&self) -> bool {
        self.states.iter().all(|state| state.finished)
    }

    pub fn host(&self, rank: Rank) -> &str {
        self.states[rank.0].host.as_deref().unwrap_or_default()
    }

    /// The progress of the rank that is furthest behind.
    pub fn slowest_progress(&self) -> Option<&Progress> {
        self.states.iter().flat_map(|state| &state.progress).min_by_key(|progress| progress.calls)
    }

    fn ranks_where(&self, wanted: impl Fn(&RankState) -> bool) -> Vec<Rank> {
        Rank::all(self.states.len()).filter(|rank| wanted(&self.states[rank.0])).collect()
    }

    pub fn report(&self, kind: IncidentKind, ranks: Vec<Rank>) -> Incident {
        let progress = self.states.iter().map(|state| state.progress.clone()).collect();
        Incident { kind, ranks, progress }
    }

    /// Returns an incident that names the ranks that have not joined, if there are any.
    pub fn never_started(&self, why: String) -> Option<Incident> {
        let absent = self.ranks_where(|state| state.host.is_none());
        (!absent.is_empty()).then(|| self.report(IncidentKind::NeverStarted(why), absent))
    }

    /// Returns the incident that ends the run, once its cause is clear.
    pub fn incident(&self, now: Instant) -> Option<Incident> {
        let death = self.states.iter().filter_map(|state| Some((state.closed?, &state.host))).min();
        let signal = self.signal.as_ref();
        let Some(first) = death.map(|d| d.0).into_iter().chain(signal.map(|s| s.0)).min() else {
            return self.timed_out(now);
        };
        if now < first + GRACE {
            return None;
        }
        if let Some((_, host)) = death.filter(|(when, _)| *when == first) {
            // Ranks on other hosts that die just afterwards do so because they lost their peer, so
            // they are not blamed. If no rank is left on the first one's host, the launcher killed
            // the others there, so they are not blamed either.
            let whole_host_died =
                self.states.iter().all(|state| state.host != *host || state.closed.is_some());
            let last = if whole_host_died { first } else { first + GRACE / 3 };
            let died_with_first = |state: &RankState| state.closed.is_some_and(|when| when <= last);
            let dead = self.ranks_where(|state| died_with_first(state) && state.host == *host);
            return Some(self.report(IncidentKind::Died, dead));
        }
        let signal = signal?.1.clone();
        self.never_started(format!("the others were then sent {signal}")).or_else(|| {
            let whole_job =
                self.states.iter().all(|state| state.signalled || state.closed.is_some());
            let ranks = self.ranks_where(|state| state.signalled && !whole_job);
            Some(self.report(IncidentKind::Signalled(signal), ranks))
        })
    }

    fn timed_out(&self, now: Instant) -> Option<Incident> {
        let (timeout, seconds) = (self.timeout, self.timeout.as_secs_f64());
        let quiet = |state: &RankState| now - state.last_message > timeout / 2;
        if let Some(state) = self.states.iter().find(|state| now - state.last_message > timeout) {
            return match state.host {
                None => self.never_started(format!("it did not connect within {seconds} s")),
                // Ranks behind one broken link sent their last heartbeats at different moments, so
                // all that have been quiet for half the timeout are named.
                Some(_) => {
                    Some(self.report(IncidentKind::Silent(seconds), self.ranks_where(quiet)))
                }
            };
        }
        // A rank that has gone quiet has also stopped making progress. Wait until it is clear
        // whether it is silent or only stalled.
        if self.states.iter().any(quiet) {
            return None;
        }
        let no_progress =
            |state: &RankState| !state.finished && now - state.last_progress > timeout;
        let waiting = |state: &RankState| state.progress.as_ref().is_some_and(Progress::waiting);
        let stalled = self.ranks_where(|state| no_progress(state) && !waiting(state));
        let starting = |state: &RankState| state.progress.as_ref().is_none_or(Progress::starting);
        if self.states.iter().all(|state| starting(state) && !state.finished) {
            // The others wait for a rank that has not connected, and its own timeout names it.
            if !self.states.iter().all(|state| state.host.is_some() && no_progress(state)) {
                return None;
            }
            if !(1..=self.states.len() / 2).contains(&stalled.len()) {
                let why = format!(
                    "MPI's start-up did not end within {seconds} s, and no rank stands out"
                );
                return Some(self.report(IncidentKind::NeverStarted(why), Vec::new()));
            }
        }
        if !stalled.is_empty() {
            return Some(self.report(IncidentKind::Stalled(seconds), stalled));
        }
        let is_stuck = |state: &RankState| {
            state.finished || waiting(state) && now - state.last_progress > WAIT_AFTER_ERROR
        };
        let is_in_vain = self.states.iter().any(|state| state.has_given_up && !state.finished)
            && self.states.iter().all(is_stuck);
        if !is_in_vain && !self.states.iter().all(|state| state.finished || no_progress(state)) {
            return None;
        }
        let seconds = if is_in_vain { WAIT_AFTER_ERROR.as_secs_f64() } else { seconds };
        // Every unfinished rank is waiting in a collective call. Those that got through a call are
        // only waiting for those still in it, so the ranks with the fewest calls are blamed.
        let fewest = self.slowest_progress()?.calls;
        let behind = |state: &RankState| state.progress.as_ref().is_some_and(|p| p.calls == fewest);
        Some(self.report(IncidentKind::Deadlock(seconds), self.ranks_where(behind)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates four ranks on two hosts. `heartbeat` gives a rank's ticks and calls at each tenth
    /// of a second.
    fn first_incident(
        heartbeat: impl Fn(usize, u64) -> Option<(u64, u64)>,
        events: impl Fn(&mut Watchdog, u64, Instant),
    ) -> Option<(IncidentKind, Vec<usize>)> {
        let began = Instant::now();
        let mut watchdog = Watchdog::new(4, Duration::from_secs(2), began);
        Rank::all(4).for_each(|rank| watchdog.joined(rank, format!("h{}", rank.0 / 2), began));
        (1..100).find_map(|tenth| {
            let now = began + Duration::from_millis(100 * tenth);
            for rank in Rank::all(4) {
                if let Some((ticks, calls)) = heartbeat(rank.0, tenth) {
                    let progress = Progress { ticks, calls, ..Progress::default() };
                    watchdog.received(rank, Some(progress), now);
                }
            }
            events(&mut watchdog, tenth, now);
            let incident = watchdog.incident(now)?;
            Some((incident.kind, incident.ranks.iter().map(|rank| rank.0).collect()))
        })
    }

    const WAITING: Option<(u64, u64)> = Some((0, 3));

    #[test]
    fn ranks_that_wait_for_a_slow_one_are_no_incident() {
        let slow = |rank, tenth| if rank == 1 { Some((tenth / 15, 2)) } else { WAITING };
        assert_eq!(first_incident(slow, |_, _, _| ()), None);
    }

    #[test]
    fn a_stopped_spinning_or_stuck_rank_is_named_and_not_those_that_wait_for_it() {
        let only = |odd: fn(u64) -> Option<(u64, u64)>| {
            first_incident(|rank, tenth| if rank == 2 { odd(tenth) } else { WAITING }, |_, _, _| ())
        };
        assert_eq!(only(|t| (t < 5).then_some((0, 3))), Some((IncidentKind::Silent(2.0), vec![2])));
        assert_eq!(only(|_| Some((0, 2))), Some((IncidentKind::Stalled(2.0), vec![2])));
        assert_eq!(only(|_| Some((0, 1))), Some((IncidentKind::Deadlock(2.0), vec![2])));
    }

    #[test]
    fn after_an_error_the_run_ends_once_all_wait_and_not_while_one_works() {
        let gives_up = |watchdog: &mut Watchdog, _, _| watchdog.recorded(Rank(1), true);
        let (kind, _) = first_incident(|_, _| WAITING, gives_up).unwrap();
        assert_eq!(kind, IncidentKind::Deadlock(1.0));
        let slow = |rank, tenth| if rank == 3 { Some((tenth / 15, 2)) } else { WAITING };
        assert_eq!(first_incident(slow, gives_up), None);
    }

    #[test]
    fn while_mpi_starts_only_a_rank_that_stands_out_is_named() {
        let asleep = |ranks: &[usize]| {
            let heartbeat = |rank, tenth| Some((tenth, u64::from(!ranks.contains(&rank))));
            first_incident(heartbeat, |_, _, _| ()).unwrap()
        };
        assert_eq!(asleep(&[2]), (IncidentKind::Stalled(2.0), vec![2]));
        for ranks in [&[][..], &[0, 1, 3]] {
            assert!(
                matches!(asleep(ranks), (IncidentKind::NeverStarted(_), none) if none.is_empty())
            );
        }
    }

    #[test]
    fn the_first_death_is_named_and_not_what_follows_from_it() {
        let incident = first_incident(
            |_, _| WAITING,
            |watchdog, tenth, now| {
                if tenth == 3 {
                    watchdog.closed(Rank(3), now);
                    watchdog.closed(Rank(2), now + Duration::from_millis(2));
                    watchdog.closed(Rank(0), now + Duration::from_millis(5));
                    watchdog.signalled(Rank(1), "SIGTERM".into(), now + Duration::from_millis(9));
                }
            },
        );
        assert_eq!(incident, Some((IncidentKind::Died, vec![3])));
    }

    #[test]
    fn a_signal_to_the_whole_job_blames_no_rank() {
        let sent_to = |count| {
            let send = |watchdog: &mut Watchdog, _, now| {
                Rank::all(count).for_each(|rank| watchdog.signalled(rank, "SIGTERM".into(), now));
            };
            first_incident(|_, _| WAITING, send).unwrap().1
        };
        assert_eq!((sent_to(4), sent_to(1)), (vec![], vec![0]));
    }
}
