//! From heartbeats and closed connections to the first casualty. Times are passed in.

use std::time::{Duration, Instant};

use tpgate_base::{ids::Rank, progress::Progress};
use tpgate_evidence::{Incident, IncidentKind};

/// How long to wait, after a death or a signal, for others with the same cause and for one more
/// heartbeat from the rest.
const GRACE: Duration = Duration::from_millis(200);

#[derive(Clone)]
struct Seat {
    /// `None` until the rank joins.
    host: Option<String>,
    progress: Option<Progress>,
    heard: Instant,
    moved: Instant,
    closed: Option<Instant>,
    signalled: bool,
    left: bool,
}

pub struct Watchdog {
    timeout: Duration,
    seats: Vec<Seat>,
    signal: Option<(Instant, String)>,
}

impl Watchdog {
    pub fn new(world: usize, timeout: Duration, now: Instant) -> Self {
        let (host, progress, closed) = (None, None, None);
        let seat =
            Seat { host, progress, heard: now, moved: now, closed, signalled: false, left: false };
        Self { timeout, seats: vec![seat; world], signal: None }
    }

    pub fn joined(&mut self, rank: Rank, host: String, now: Instant) {
        let seat = &mut self.seats[rank.0];
        (seat.host, seat.heard, seat.moved) = (Some(host), now, now);
    }

    pub fn heard(&mut self, rank: Rank, progress: Option<Progress>, now: Instant) {
        let seat = &mut self.seats[rank.0];
        seat.heard = now;
        if progress.is_none() || progress != seat.progress {
            seat.moved = now;
            seat.progress = progress.or(seat.progress.take());
        }
    }

    pub fn signalled(&mut self, rank: Rank, signal: String, now: Instant) {
        self.seats[rank.0].signalled = true;
        self.signal.get_or_insert((now, signal));
    }

    pub fn closed(&mut self, rank: Rank, now: Instant) {
        self.seats[rank.0].closed = Some(now);
    }

    pub fn left(&mut self, rank: Rank) {
        self.seats[rank.0].left = true;
    }

    /// Time in which the keeper itself stood still is held against nobody.
    pub fn forgive(&mut self, now: Instant) {
        self.seats.iter_mut().for_each(|seat| (seat.heard, seat.moved) = (now, now));
    }

    pub fn all_left(&self) -> bool {
        self.seats.iter().all(|seat| seat.left)
    }

    pub fn host(&self, rank: Rank) -> &str {
        self.seats[rank.0].host.as_deref().unwrap_or_default()
    }

    /// The progress of the rank that is furthest behind.
    pub fn hindmost(&self) -> Option<&Progress> {
        self.seats.iter().flat_map(|seat| &seat.progress).min_by_key(|progress| progress.calls)
    }

    fn ranks(&self, wanted: impl Fn(&Seat) -> bool) -> Vec<Rank> {
        Rank::all(self.seats.len()).filter(|rank| wanted(&self.seats[rank.0])).collect()
    }

    pub fn report(&self, kind: IncidentKind, ranks: Vec<Rank>) -> Incident {
        let progress = self.seats.iter().map(|seat| seat.progress.clone()).collect();
        Incident { kind, ranks, progress }
    }

    /// The ranks that have not joined, if there are any.
    pub fn never_started(&self, why: String) -> Option<Incident> {
        let absent = self.ranks(|seat| seat.host.is_none());
        (!absent.is_empty()).then(|| self.report(IncidentKind::NeverStarted(why), absent))
    }

    pub fn incident(&self, now: Instant) -> Option<Incident> {
        let death = self.seats.iter().filter_map(|seat| Some((seat.closed?, &seat.host))).min();
        let signal = self.signal.as_ref();
        let Some(first) = death.map(|d| d.0).into_iter().chain(signal.map(|s| s.0)).min() else {
            return self.timed_out(now);
        };
        if now < first + GRACE {
            return None;
        }
        if let Some((_, host)) = death.filter(|(when, _)| *when == first) {
            // Ranks elsewhere that go down at once do so because their peer has. When none on its
            // host is left, the launcher has cleared them away after the first.
            let swept = self.seats.iter().all(|seat| seat.host != *host || seat.closed.is_some());
            let last = if swept { first } else { first + GRACE / 4 };
            let with_it = |seat: &Seat| seat.closed.is_some_and(|when| when <= last);
            let dead = self.ranks(|seat| with_it(seat) && seat.host == *host);
            return Some(self.report(IncidentKind::Died, dead));
        }
        let signal = signal?.1.clone();
        self.never_started(format!("the others were then sent {signal}")).or_else(|| {
            let whole_job = self.seats.iter().all(|seat| seat.signalled || seat.closed.is_some());
            let ranks = self.ranks(|seat| seat.signalled && !whole_job);
            Some(self.report(IncidentKind::Signalled(signal), ranks))
        })
    }

    fn timed_out(&self, now: Instant) -> Option<Incident> {
        let (timeout, seconds) = (self.timeout, self.timeout.as_secs_f64());
        let quiet = |seat: &Seat| now - seat.heard > timeout / 2;
        if let Some(seat) = self.seats.iter().find(|seat| now - seat.heard > timeout) {
            return match seat.host {
                None => self.never_started(format!("no word in {seconds} s")),
                // Ranks behind one cut link sent their last heartbeats at different moments.
                Some(_) => Some(self.report(IncidentKind::Silent(seconds), self.ranks(quiet))),
            };
        }
        // A rank that is going silent has stopped moving too; wait until it is known which.
        if self.seats.iter().any(quiet) {
            return None;
        }
        let still = |seat: &Seat| !seat.left && now - seat.moved > timeout;
        let waiting = |seat: &Seat| seat.progress.as_ref().is_some_and(Progress::waiting);
        let stalled = self.ranks(|seat| still(seat) && !waiting(seat));
        if !stalled.is_empty() {
            return Some(self.report(IncidentKind::Stalled(seconds), stalled));
        }
        if !self.seats.iter().all(|seat| seat.left || still(seat)) {
            return None;
        }
        // Those that got through the call are only waiting for those that are still in it.
        let fewest = self.hindmost()?.calls;
        let behind = |seat: &Seat| seat.progress.as_ref().is_some_and(|p| p.calls == fewest);
        Some(self.report(IncidentKind::Deadlock(seconds), self.ranks(behind)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four ranks on two hosts. `beat` gives a rank's ticks and calls at each tenth of a second.
    fn first_incident(
        beat: impl Fn(usize, u64) -> Option<(u64, u64)>,
        happen: impl Fn(&mut Watchdog, u64, Instant),
    ) -> Option<(IncidentKind, Vec<usize>)> {
        let began = Instant::now();
        let mut watchdog = Watchdog::new(4, Duration::from_secs(2), began);
        Rank::all(4).for_each(|rank| watchdog.joined(rank, format!("h{}", rank.0 / 2), began));
        (1..100).find_map(|tenth| {
            let now = began + Duration::from_millis(100 * tenth);
            for rank in Rank::all(4) {
                if let Some((ticks, calls)) = beat(rank.0, tenth) {
                    watchdog.heard(
                        rank,
                        Some(Progress { ticks, calls, ..Progress::default() }),
                        now,
                    );
                }
            }
            happen(&mut watchdog, tenth, now);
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
