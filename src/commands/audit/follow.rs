//! `tpgate audit --follow`: audits a live folder's requests as they end, until it is stopped.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::Result;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tpgate_base::{colour, exit::Exit, text};
use tpgate_evidence::{
    tap::{
        Recording,
        requests::{Partial, Request},
    },
    traced::{Stamp, stamps},
};
use tpgate_judge::{report::terminal, verdict::Outcome};

use super::Session;

const POLL: Duration = Duration::from_millis(500);
/// The ranks create a recording one after the other, so for this long one of them may be missing.
const GRACE: Duration = Duration::from_secs(30);
/// `timeout` and `sudo` may deliver one signal twice, so signals that are this close count as one.
const ONE_SIGNAL: Duration = Duration::from_secs(1);
/// The tap is asked to keep this many recordings that failed, which is a quarter of its budget.
const MAX_KEPT: usize = 4;

/// What has been done with one recording.
#[derive(Default)]
struct Seen {
    /// Those of its journals, when it was last read.
    stamps: Vec<Option<Stamp>>,
    judged: HashSet<String>,
    /// Whether it has requests that had not ended then, or lacked a seal.
    has_more: bool,
    unsound_since: Option<Instant>,
    is_kept: bool,
}

/// Returns the time of the first signal, once that has come. A later one ends the program at once.
fn watch_signals() -> Result<Arc<OnceLock<Instant>>> {
    let (mut signals, first) = (Signals::new([SIGINT, SIGTERM])?, Arc::new(OnceLock::new()));
    let own = first.clone();
    std::thread::spawn(move || {
        signals.forever().find(|_| own.get_or_init(Instant::now).elapsed() > ONE_SIGNAL);
        signal_hook::low_level::exit(Exit::Failed as i32)
    });
    Ok(first)
}

impl Session<'_> {
    /// Returns once a signal has come and all that was recorded by then is judged.
    pub fn follow(&mut self) -> Result<()> {
        let (stop, mut all) = (watch_signals()?, BTreeMap::<Recording, Seen>::new());
        let folder = text::printable(&self.args.run.to_string_lossy());
        text::print_error(&format!("following {folder}; Ctrl-C or SIGTERM gives the verdict"));
        let mut batches = 0;
        loop {
            let (is_last, recordings) = (stop.get().is_some(), Recording::all_in(&self.args.run));
            all.retain(|known, _| recordings.contains(known));
            for recording in recordings {
                let may_keep = all.values().filter(|it| it.is_kept).count() < MAX_KEPT;
                let seen = all.entry(recording.clone()).or_default();
                self.catch_up(&recording, seen, &mut batches, [is_last, may_keep])?;
            }
            self.write_metrics()?;
            if is_last {
                return Ok(());
            }
            std::thread::sleep(POLL);
        }
    }

    fn catch_up(
        &mut self,
        recording: &Recording,
        seen: &mut Seen,
        batches: &mut usize,
        [is_last, may_keep]: [bool; 2],
    ) -> Result<()> {
        let now = stamps(&recording.path);
        if now == seen.stamps && !(is_last && seen.has_more) {
            return Ok(());
        }
        // The chances of a false alarm in all batches then add up to that of one run.
        let weight = (*batches + 1).saturating_mul(*batches + 2);
        let read = self.read(recording, weight);
        let is_unsound =
            read.as_ref().map_or(true, |it| it.as_ref().is_some_and(|it| !it.is_sound()));
        if is_unsound
            && !is_last
            && seen.unsound_since.get_or_insert_with(Instant::now).elapsed() < GRACE
        {
            return Ok(());
        }
        seen.stamps = now;
        seen.unsound_since.take_if(|_| !is_unsound);
        let Some(mut tapped) = read? else { return Ok(()) };
        // An eager recording drops requests, whose names need not be remembered.
        let held: HashSet<&str> = tapped.requests.iter().map(|it| it.name.as_str()).collect();
        seen.judged.retain(|name| is_unsound || held.contains(name.as_str()));
        let is_over = is_last || tapped.is_closed();
        let has_ended =
            |it: &Request| is_over || it.partial != Some(Partial::Cut) || it.unfollowed.is_some();
        seen.has_more = !tapped.requests.iter().all(has_ended);
        seen.has_more |= !is_last && tapped.await_seals();
        tapped.retain(|it| has_ended(it) && seen.judged.insert(it.name.clone()));
        *batches += usize::from(!tapped.requests.is_empty());
        let (verdict, _) = self.audit(recording, &tapped)?;
        let lines = terminal::render_cases(&verdict, colour::is_wanted());
        if !lines.is_empty() {
            text::print(&lines);
        }
        let failed = verdict.cases.iter().filter(|case| case.verdict == Outcome::Fail);
        let failed = Vec::from_iter(failed.map(|case| case.name.as_str()));
        if !failed.is_empty() && (may_keep || seen.is_kept) {
            seen.is_kept = true;
            if let Err(error) = recording.keep(&failed) {
                text::print_error(&format!("the tap may drop what failed, since {error:#}"));
            }
        }
        self.write_metrics()
    }
}
