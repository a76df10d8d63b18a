//! The end of the side channel that collects. It lives on a thread of rank 0, or in the launcher.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::TcpStream,
    path::Path,
    sync::mpsc::{self, Receiver, Sender},
    time::{Duration, Instant},
};

use anyhow::Result;
use tpgate_base::{exit::Exit, ids::Rank, refusal::Refusal, text, vote::Vote};
use tpgate_evidence::{
    Event, Evidence, Incident, IncidentKind, Journal, RunId, SCHEMA,
    folder::{Folder, Header},
};
use tpgate_judge::{
    report,
    verdict::{Outcome, Verdict},
};

use super::{
    BEAT,
    listener::{self, CollectorAddress},
    watchdog::Watchdog,
    wire::{self, ControlsReport, ToCollector, ToRank},
};

const PROGRESS_EVERY: Duration = Duration::from_secs(10);

pub enum Message {
    Joined(Rank, String, TcpStream),
    Heard(Rank, Box<ToCollector>),
    Closed(Rank, Instant),
    /// The launcher itself was signalled.
    Interrupted(String),
    /// The program that started the ranks has ended, in this way.
    JobEnded(String),
    Abandoned(Refusal),
}

/// Tells a running keeper what only its host can know.
#[derive(Clone)]
pub struct CollectorHandle(Sender<Message>);

impl CollectorHandle {
    pub fn interrupted(&self, signal: String) {
        let _ = self.0.send(Message::Interrupted(signal));
    }

    pub fn job_ended(&self, how: String) {
        let _ = self.0.send(Message::JobEnded(how));
    }

    /// Ends the run as refused.
    pub fn abandon(&self, why: Refusal) {
        let _ = self.0.send(Message::Abandoned(why));
    }
}

pub struct Collector {
    pub address: CollectorAddress,
    pub handle: CollectorHandle,
    news: Receiver<Message>,
    folder: Folder,
    watchdog: Watchdog,
    lines: BTreeMap<Rank, TcpStream>,
    events: BTreeMap<Rank, Vec<Event>>,
    refusals: BTreeMap<Rank, Refusal>,
    controls_report: ControlsReport,
    job_ended: Option<(Instant, String)>,
}

/// How a run ended.
pub struct RunOutcome {
    pub exit: Exit,
    /// The verdict that is in the run folder, or why there is none.
    pub verdict: Result<Verdict, Refusal>,
}

impl RunOutcome {
    fn refused(error: &anyhow::Error) -> Self {
        Self { exit: Exit::refuse(error), verdict: Err(Refusal::of(error)) }
    }
}

enum Ending {
    AllLeft,
    Incident(Incident),
    Abandoned(Refusal),
}

impl Collector {
    /// Makes the run folder and starts listening; on loopback alone if the ranks are all `local`.
    pub fn open(
        out: Option<&Path>,
        world: usize,
        local: bool,
        timeout: Duration,
        arguments: Vec<String>,
        injected: Option<String>,
    ) -> Result<Self> {
        let (sender, news) = mpsc::channel();
        let address = listener::open(local, world, sender.clone())?;
        let header = Header {
            schema: SCHEMA,
            id: RunId::Random(listener::random_word()?),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            world,
            arguments,
            injected,
            controls: Vec::new(),
            incident: None,
        };
        Ok(Self {
            address,
            handle: CollectorHandle(sender),
            news,
            folder: Folder::create(out, header)?,
            watchdog: Watchdog::new(world, timeout, Instant::now()),
            lines: BTreeMap::new(),
            events: BTreeMap::new(),
            refusals: BTreeMap::new(),
            controls_report: ControlsReport::default(),
            job_ended: None,
        })
    }

    /// Runs to the end, prints the result, and tells the ranks how to exit.
    pub fn keep(mut self) -> RunOutcome {
        let ending = self.listen();
        let abrupt = !matches!(ending, Ok(Ending::AllLeft));
        let refusal = match &ending {
            Ok(Ending::Abandoned(why)) => Some(why.clone()),
            _ => self.refusal().filter(|_| !self.has_failed()),
        };
        let kept = match (refusal, ending) {
            (Some(why), _) => {
                self.folder.discard();
                RunOutcome::refused(&why.into())
            }
            (_, Err(error)) => RunOutcome::refused(&error),
            (_, Ok(Ending::Incident(incident))) => self.conclude(Some(incident)),
            _ => self.conclude(None),
        };
        // Rank 0 goes last, since this may be its thread.
        for line in self.lines.values_mut().rev() {
            let _ = wire::send(line, &ToRank::Finish { exit: kept.exit, abrupt });
        }
        kept
    }

    fn tell_all(&mut self, message: &ToRank) {
        self.lines.values_mut().for_each(|line| drop(wire::send(line, message)));
    }

    fn listen(&mut self) -> Result<Ending> {
        let began = Instant::now();
        let (mut looked, mut beaten, mut shown) = (began, began, began);
        loop {
            let mut next = self.news.recv_timeout(BEAT / 5).ok();
            // Conclusions wait until all that has arrived is read.
            while let Some(news) = next {
                if let Some(ending) = self.take(news)? {
                    return Ok(ending);
                }
                next = self.news.try_recv().ok();
            }
            let now = Instant::now();
            if now - std::mem::replace(&mut looked, now) > Duration::from_secs(1) {
                self.watchdog.forgive(now);
            }
            if let Some(incident) = self.watchdog.incident(now).or_else(|| self.job_is_gone(now)) {
                return Ok(Ending::Incident(incident));
            }
            if now - beaten > BEAT {
                beaten = now;
                self.tell_all(&ToRank::Beat);
            }
            if let Some(progress) =
                self.watchdog.hindmost().filter(|_| now - shown > PROGRESS_EVERY)
            {
                shown = now;
                text::print_error(&format!("tpgate: {} s, {progress}", (now - began).as_secs()));
            }
        }
    }

    /// Closed connections say more than the launcher's status does, so they get time to arrive.
    fn job_is_gone(&self, now: Instant) -> Option<Incident> {
        let (_, how) = self.job_ended.as_ref().filter(|(when, _)| now - *when > 3 * BEAT)?;
        let ended = || self.watchdog.report(IncidentKind::LauncherEnded(how.clone()), Vec::new());
        Some(
            self.watchdog
                .never_started(format!("the launcher ended with {how}"))
                .unwrap_or_else(ended),
        )
    }

    fn take(&mut self, news: Message) -> Result<Option<Ending>> {
        let now = Instant::now();
        match news {
            Message::Joined(rank, host, mut line) => {
                let _ = wire::send(&mut line, &ToRank::Welcome(self.folder.header.id.clone()));
                self.lines.insert(rank, line);
                self.watchdog.joined(rank, host, now);
            }
            Message::Heard(rank, message) => self.hear(rank, *message, now)?,
            Message::Closed(rank, when) => {
                self.lines.remove(&rank);
                self.watchdog.closed(rank, when);
            }
            Message::JobEnded(how) => self.job_ended = Some((now, how)),
            Message::Abandoned(why) => return Ok(Some(Ending::Abandoned(why))),
            Message::Interrupted(signal) => {
                let incident = self.watchdog.report(IncidentKind::Signalled(signal), Vec::new());
                return Ok(Some(Ending::Incident(incident)));
            }
        }
        Ok(self.watchdog.all_left().then_some(Ending::AllLeft))
    }

    fn hear(&mut self, rank: Rank, message: ToCollector, now: Instant) -> Result<()> {
        let mut progress = None;
        match message {
            ToCollector::Beat(latest) => progress = Some(latest),
            ToCollector::Event(event) => {
                self.folder.append(rank, &event)?;
                if !matches!(event, Event::Trace(_)) {
                    self.events.entry(rank).or_default().push(event);
                }
            }
            ToCollector::Attach(name, bytes) => self.folder.attach(&name, &bytes)?,
            ToCollector::Signal(signal) => self.watchdog.signalled(rank, signal, now),
            ToCollector::ControlsReport(controls_report) => self.controls_report = controls_report,
            ToCollector::Leave(refusal) => {
                self.refusals.extend(refusal.map(|why| (rank, why)));
                self.watchdog.left(rank);
            }
            ToCollector::Examined => {}
        }
        self.watchdog.heard(rank, progress, now);
        Ok(())
    }

    fn evidence(&self, incident: Option<Incident>) -> Evidence {
        let journal = |(rank, events)| Journal { rank, events, damage: None };
        let Header { id, world, .. } = self.folder.header.clone();
        Evidence {
            id,
            world,
            incident,
            journals: self.events.clone().into_iter().map(journal).collect(),
        }
    }

    /// Whether the cases ran to their end and failed. No later refusal may take that away.
    fn has_failed(&self) -> bool {
        let done = |events: &Vec<Event>| matches!(events.last(), Some(Event::Done {}));
        let verdict =
            || report::verdict(&self.folder.path, &self.folder.header, &self.evidence(None));
        self.events.values().any(done) && verdict().verdict != Outcome::Pass
    }

    /// One message, which names the ranks unless they all gave it.
    fn refusal(&self) -> Option<Refusal> {
        let vote = Vote::of(self.refusals.iter().map(|(rank, why)| (*rank, why)));
        let (why, ranks) = vote.of_lowest_rank()?;
        Some(match ranks.len() == self.folder.header.world {
            true => Refusal::clone(why),
            false => why.prefixed(&format!(
                "{} on {}: ",
                text::ranks(ranks),
                self.watchdog.host(ranks[0])
            )),
        })
    }

    fn conclude(&mut self, incident: Option<Incident>) -> RunOutcome {
        // After a death, mpirun leaves the survivors one second.
        let patience = if incident.is_some() { 3 * BEAT } else { 50 * BEAT };
        self.folder.header.controls = std::mem::take(&mut self.controls_report.findings);
        let closed = self.folder.close(incident.clone());
        let evidence = self.evidence(incident);
        let verdict = report::verdict(&self.folder.path, &self.folder.header, &evidence);
        let written = closed.and_then(|()| report::publish(&self.folder.path, &verdict));
        let passed = verdict.verdict == Outcome::Pass;
        if written.is_ok() || !passed {
            let colour = report::terminal::colour();
            if self.controls_report.text.is_empty() {
                text::print(&report::terminal::render_for_newcomers(&verdict, colour));
            } else {
                text::print(&self.controls_report.text);
                text::print(&report::terminal::render(&verdict, colour));
            }
        }
        if let Err(error) = written {
            let refused = RunOutcome::refused(&error);
            return if passed { refused } else { RunOutcome { exit: Exit::Failed, ..refused } };
        }
        text::print(&format!(
            "run folder: {}",
            text::printable(&self.folder.path.to_string_lossy())
        ));
        if !passed {
            self.collect_device_logs(patience);
        }
        RunOutcome { exit: Exit::of(passed), verdict: Ok(verdict) }
    }

    fn collect_device_logs(&mut self, patience: Duration) {
        self.tell_all(&ToRank::Failed);
        let deadline = Instant::now() + patience;
        let mut awaited: BTreeSet<Rank> = self.lines.keys().copied().collect();
        while !awaited.is_empty() && Instant::now() < deadline {
            match self.news.recv_timeout(BEAT / 5) {
                Ok(Message::Heard(rank, message)) => match *message {
                    ToCollector::Attach(name, bytes) => drop(self.folder.attach(&name, &bytes)),
                    ToCollector::Examined => drop(awaited.remove(&rank)),
                    _ => {}
                },
                Ok(Message::Closed(rank, _)) => drop(awaited.remove(&rank)),
                _ => {}
            }
        }
    }
}
