//! The collector's main loop. It stores the ranks' evidence, ends the run when they finish or fail,
//! and publishes the verdict. It runs on a thread of rank 0, or in `tpgate-launch`.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::TcpStream,
    path::Path,
    sync::mpsc::{self, Receiver, Sender},
    time::{Duration, Instant},
};

use anyhow::Result;
use tpgate_base::{
    exit::Exit,
    files,
    ids::Rank,
    invocation::{self, RunCommands},
    refusal::Refusal,
    text,
    vote::Vote,
};
use tpgate_evidence::{
    Event, Evidence, Incident, IncidentKind, Journal, RunId, SCHEMA,
    folder::{Folder, Header},
};
use tpgate_judge::{
    report,
    verdict::{Outcome, Verdict},
};
use tpgate_manifest::{fault::Kind, options::Options};

use super::{
    HEARTBEAT_INTERVAL,
    listener::{self, CollectorAddress, Listening},
    soak::SoakTracker,
    watchdog::Watchdog,
    wire::{self, ControlsReport, ToCollector, ToRank},
};

const PROGRESS_EVERY: Duration = Duration::from_secs(10);

/// What the listener's threads and a [`CollectorHandle`] send to the main loop.
pub enum Message {
    Joined(Rank, String, TcpStream),
    Received(Rank, Box<ToCollector>),
    Closed(Rank, Instant),
    /// The launcher itself was signalled.
    Interrupted(String),
    /// The program that started the ranks has ended. The string describes its exit status.
    JobEnded(String),
    /// If the ranks never start, the run is refused for this reason, and they are not blamed.
    TurnedDown(Refusal),
    /// Ends the run as refused.
    Abandoned(Refusal),
}

/// Lets the process that hosts a collector report events that the ranks cannot, such as a signal to
/// the launcher.
#[derive(Clone)]
pub struct CollectorHandle(Sender<Message>);

impl CollectorHandle {
    pub fn send(&self, message: Message) {
        let _ = self.0.send(message);
    }
}

pub struct Collector {
    pub address: CollectorAddress,
    pub handle: CollectorHandle,
    messages: Receiver<Message>,
    folder: Folder,
    watchdog: Watchdog,
    connections: BTreeMap<Rank, TcpStream>,
    events: BTreeMap<Rank, Vec<Event>>,
    refusals: BTreeMap<Rank, Refusal>,
    controls_report: ControlsReport,
    soak: SoakTracker,
    job_ended: Option<(Instant, String)>,
    turned_down: Option<Refusal>,
    _listening: Listening,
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
    AllFinished,
    Incident(Incident),
    Abandoned(Refusal),
}

impl Collector {
    /// Creates the run folder and starts listening. If all ranks are `local`, it listens only on
    /// loopback.
    pub fn open(
        options: &Options,
        out: Option<&Path>,
        world: usize,
        local: bool,
        arguments: Vec<String>,
        mut commands: RunCommands,
    ) -> Result<Self> {
        // A replay computes one site of one rank, and these faults need another site or rank.
        let injected = options.inject.as_ref().map(|fault| fault.kind);
        commands.tpgate.take_if(|_| matches!(injected, Some(Kind::Stale | Kind::BadReference)));
        let (sender, messages) = mpsc::channel();
        let (address, listening) = listener::open(local, world, sender.clone())?;
        let header = Header {
            schema: SCHEMA,
            id: RunId::Random(listener::random_hex()?),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            world,
            arguments,
            injected: options.inject.as_ref().map(|fault| fault.spec.clone()),
            controls: Vec::new(),
            incident: None,
            soak: None,
            commands: Some(commands),
        };
        Ok(Self {
            address,
            handle: CollectorHandle(sender),
            messages,
            folder: Folder::create(out, header)?,
            watchdog: Watchdog::new(world, options.timeout, Instant::now()),
            connections: BTreeMap::new(),
            events: BTreeMap::new(),
            refusals: BTreeMap::new(),
            controls_report: ControlsReport::default(),
            soak: SoakTracker::default(),
            job_ended: None,
            turned_down: None,
            _listening: listening,
        })
    }

    /// Collects evidence until the run ends, prints the result, and tells the ranks how to exit.
    pub fn run(mut self) -> RunOutcome {
        let ending = self.listen().and_then(|ending| self.store_soak().map(|()| ending));
        let abrupt = !matches!(ending, Ok(Ending::AllFinished));
        let refusal = match &ending {
            Ok(Ending::Abandoned(why)) => Some(why.clone()),
            _ => self.refusal().filter(|_| !self.has_failed()),
        };
        let outcome = match (refusal, ending) {
            (Some(why), _) => {
                self.folder.discard();
                RunOutcome::refused(&why.into())
            }
            (_, Err(error)) => RunOutcome::refused(&error),
            (_, Ok(Ending::Incident(incident))) => self.publish_verdict(Some(incident)),
            _ => self.publish_verdict(None),
        };
        // Rank 0 is told last, because the collector may be running in its process.
        for connection in self.connections.values_mut().rev() {
            let _ = wire::send(connection, &ToRank::Finish { exit: outcome.exit, abrupt });
        }
        outcome
    }

    fn broadcast(&mut self, message: &ToRank) {
        self.connections.values_mut().for_each(|connection| drop(wire::send(connection, message)));
    }

    fn listen(&mut self) -> Result<Ending> {
        let began = Instant::now();
        let (mut last_poll, mut last_heartbeat, mut last_printed) = (began, began, began);
        loop {
            let mut next = self.messages.recv_timeout(HEARTBEAT_INTERVAL / 5).ok();
            // Read every message that has arrived before looking for an incident.
            while let Some(message) = next {
                if let Some(ending) = self.handle_message(message)? {
                    return Ok(ending);
                }
                next = self.messages.try_recv().ok();
            }
            let now = Instant::now();
            if now - std::mem::replace(&mut last_poll, now) > Duration::from_secs(1) {
                self.watchdog.reset_timeouts(now);
            }
            if let Some(incident) = self.watchdog.incident(now).or_else(|| self.launcher_ended(now))
            {
                let never_started = matches!(incident.kind, IncidentKind::NeverStarted(_));
                let turned_down = self.turned_down.take_if(|_| never_started);
                return Ok(turned_down.map_or(Ending::Incident(incident), Ending::Abandoned));
            }
            if now - last_heartbeat > HEARTBEAT_INTERVAL {
                last_heartbeat = now;
                self.broadcast(&ToRank::Heartbeat);
            }
            if let Some(progress) =
                self.watchdog.slowest_progress().filter(|_| now - last_printed > PROGRESS_EVERY)
            {
                last_printed = now;
                let soak = self.soak.totals.as_ref().map(|soak| format!("; so far {soak}"));
                let (seconds, soak) = ((now - began).as_secs(), soak.unwrap_or_default());
                text::print_error(&format!("tpgate: {seconds} s, {progress}{soak}"));
            }
        }
    }

    /// Returns an incident if the launcher has ended. It waits briefly first, because closed
    /// connections say more about the cause than the launcher's exit status does.
    fn launcher_ended(&self, now: Instant) -> Option<Incident> {
        let (_, status) =
            self.job_ended.as_ref().filter(|(when, _)| now - *when > 3 * HEARTBEAT_INTERVAL)?;
        let absent = self.watchdog.never_started(format!("the launcher ended with {status}"));
        let ended = IncidentKind::LauncherEnded(status.clone());
        absent.or_else(|| Some(self.watchdog.report(ended, Vec::new())))
    }

    fn handle_message(&mut self, message: Message) -> Result<Option<Ending>> {
        let now = Instant::now();
        match message {
            Message::Joined(rank, host, mut connection) => {
                let _ =
                    wire::send(&mut connection, &ToRank::Welcome(self.folder.header.id.clone()));
                self.connections.insert(rank, connection);
                // A job that had to wait for its turn has started after all.
                self.turned_down.take_if(|_| self.connections.len() == self.folder.header.world);
                self.watchdog.joined(rank, host, now);
            }
            Message::Received(rank, message) => {
                if let Some(incident) = self.handle_rank_message(rank, *message, now)? {
                    return Ok(Some(Ending::Incident(incident)));
                }
            }
            Message::Closed(rank, when) => {
                self.connections.remove(&rank);
                self.watchdog.closed(rank, when);
            }
            Message::JobEnded(status) => self.job_ended = Some((now, status)),
            Message::TurnedDown(why) => drop(self.turned_down.get_or_insert(why)),
            Message::Abandoned(why) => return Ok(Some(Ending::Abandoned(why))),
            Message::Interrupted(signal) => {
                let incident = self.watchdog.report(IncidentKind::Signalled(signal), Vec::new());
                return Ok(Some(Ending::Incident(incident)));
            }
        }
        Ok(self.watchdog.all_finished().then_some(Ending::AllFinished))
    }

    fn handle_rank_message(
        &mut self,
        rank: Rank,
        message: ToCollector,
        now: Instant,
    ) -> Result<Option<Incident>> {
        let mut progress = None;
        match message {
            ToCollector::Heartbeat(latest) => progress = Some(latest),
            ToCollector::Event(event) => {
                self.watchdog.recorded(rank, matches!(event, Event::Runtime(_)));
                self.soak.hold(rank, event).map_or(Ok(()), |event| self.store(rank, event))?
            }
            ToCollector::SoakCaseEnded { bytes, is_first } => {
                if self.soak.case_ended(rank, bytes) == self.folder.header.world {
                    let passed = self.soak.judge(self.evidence(None), is_first);
                    self.store_soak()?;
                    let totals = self.soak.totals.as_ref().filter(|_| passed);
                    self.broadcast(&ToRank::SoakJudged(totals.map(|soak| soak.seconds)));
                }
            }
            ToCollector::Attach(name, bytes) => self.folder.attach(&name, &bytes)?,
            ToCollector::Signal(signal) => self.watchdog.signalled(rank, signal, now),
            ToCollector::ControlsReport(controls_report) => self.controls_report = controls_report,
            ToCollector::Finished(refusal) => {
                self.refusals.extend(refusal.map(|why| (rank, why)));
                self.watchdog.finished(rank);
            }
            ToCollector::DeviceLogSent => {}
            // The rank that is first to notice is no more at fault than any other.
            ToCollector::CheckpointChanged(what) => {
                let why =
                    format!("a change to the checkpoint on {}: {what}", self.watchdog.host(rank));
                return Ok(Some(self.watchdog.report(IncidentKind::Signalled(why), Vec::new())));
            }
        }
        self.watchdog.received(rank, progress, now);
        Ok(None)
    }

    fn store(&mut self, rank: Rank, event: Event) -> Result<()> {
        self.folder.append(rank, &event)?;
        if !matches!(event, Event::Trace(_)) {
            self.events.entry(rank).or_default().push(event);
        }
        Ok(())
    }

    /// Keeps the soak's totals, and the records of a case that has not passed.
    fn store_soak(&mut self) -> Result<()> {
        self.folder.header.soak.clone_from(&self.soak.totals);
        for (rank, events) in self.soak.take_pending() {
            events.into_iter().try_for_each(|event| self.store(rank, event))?;
        }
        Ok(())
    }

    fn evidence(&self, incident: Option<Incident>) -> Evidence {
        let journal = |(rank, events)| Journal { rank, events, damage: None };
        let Header { id, world, soak, .. } = self.folder.header.clone();
        Evidence {
            id,
            world,
            incident,
            soak,
            journals: self.events.clone().into_iter().map(journal).collect(),
        }
    }

    /// Whether the cases ran to their end and failed. A later refusal must not replace such a
    /// failure.
    fn has_failed(&self) -> bool {
        let done = |events: &Vec<Event>| matches!(events.last(), Some(Event::Done { .. }));
        let verdict =
            || report::verdict(&self.folder.path, &self.folder.header, &self.evidence(None));
        self.events.values().any(done) && verdict().verdict != Outcome::Pass
    }

    /// Returns the refusal of the lowest rank that gave one. It names the ranks that gave it,
    /// unless all did.
    fn refusal(&self) -> Option<Refusal> {
        let vote = Vote::of(self.refusals.iter().map(|(rank, why)| (*rank, why)));
        let (why, ranks) = vote.of_lowest_rank()?;
        let some = format!("{} on {}", text::ranks(ranks), self.watchdog.host(ranks[0]));
        let is_all = ranks.len() == self.folder.header.world;
        Some(if is_all { Refusal::clone(why) } else { why.on_some_ranks(&some) })
    }

    fn publish_verdict(&mut self, incident: Option<Incident>) -> RunOutcome {
        // After a death, Open MPI 5 kills the survivors within half a second.
        let timeout =
            if incident.is_some() { 2 * HEARTBEAT_INTERVAL } else { 50 * HEARTBEAT_INTERVAL };
        self.folder.header.controls = std::mem::take(&mut self.controls_report.findings);
        let closed = self.folder.close(incident.clone());
        let Folder { path, header, .. } = &self.folder;
        let commands = path.join(invocation::FILE);
        let closed = closed.and_then(|()| files::write_json(&commands, &header.commands));
        let verdict = report::verdict(path, header, &self.evidence(incident));
        let written = closed.and_then(|()| report::publish(path, &verdict));
        let passed = verdict.verdict == Outcome::Pass;
        if written.is_ok() || !passed {
            let colour = tpgate_base::colour::is_wanted();
            if self.controls_report.text.is_empty() {
                text::print(&report::terminal::render_with_next_steps(&verdict, colour));
            } else {
                text::print(&self.controls_report.text);
                text::print(&report::terminal::render(&verdict, colour));
            }
        }
        if let Err(error) = written {
            let refused = RunOutcome::refused(&error);
            return if passed { refused } else { RunOutcome { exit: Exit::Failed, ..refused } };
        }
        text::print(&format!("run folder: {}", text::printable(&path.to_string_lossy())));
        if !passed {
            self.collect_device_logs(timeout);
        }
        RunOutcome { exit: Exit::of(passed), verdict: Ok(verdict) }
    }

    fn collect_device_logs(&mut self, timeout: Duration) {
        self.broadcast(&ToRank::SendDeviceLog);
        let deadline = Instant::now() + timeout;
        let mut awaited: BTreeSet<Rank> = self.connections.keys().copied().collect();
        while !awaited.is_empty() && Instant::now() < deadline {
            match self.messages.recv_timeout(HEARTBEAT_INTERVAL / 5) {
                Ok(Message::Received(rank, message)) => match *message {
                    ToCollector::Attach(name, bytes) => drop(self.folder.attach(&name, &bytes)),
                    ToCollector::DeviceLogSent => drop(awaited.remove(&rank)),
                    _ => {}
                },
                Ok(Message::Closed(rank, _)) => drop(awaited.remove(&rank)),
                _ => {}
            }
        }
    }
}
