//! The end of the side channel that collects. It lives on a thread of rank 0, or in the launcher.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::TcpStream,
    path::Path,
    sync::mpsc::{self, Receiver, Sender},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tpgate_base::{exit::Exit, ids::Rank, text};
use tpgate_evidence::{
    Event, Evidence, Incident, IncidentKind, Journal, SCHEMA,
    folder::{Folder, Header},
};
use tpgate_judge::{report, verdict::Outcome};

use super::{
    BEAT,
    door::{self, Invitation},
    watch::Watch,
    wire::{self, Down, Postscript, Up},
};

const PROGRESS_EVERY: Duration = Duration::from_secs(10);

pub enum News {
    Joined(Rank, String, TcpStream),
    Heard(Rank, Box<Up>),
    Closed(Rank, Instant),
    /// The launcher itself was signalled.
    Interrupted(String),
    /// The program that started the ranks has ended, in this way.
    JobEnded(String),
    Abandoned(String),
}

/// Tells a running keeper what only its host can know.
#[derive(Clone)]
pub struct Remote(Sender<News>);

impl Remote {
    pub fn interrupted(&self, signal: String) {
        let _ = self.0.send(News::Interrupted(signal));
    }

    pub fn job_ended(&self, how: String) {
        let _ = self.0.send(News::JobEnded(how));
    }

    /// Ends the run as refused.
    pub fn abandon(&self, why: String) {
        let _ = self.0.send(News::Abandoned(why));
    }
}

pub struct Keeper {
    pub invitation: Invitation,
    pub remote: Remote,
    news: Receiver<News>,
    folder: Folder,
    watch: Watch,
    lines: BTreeMap<Rank, TcpStream>,
    events: BTreeMap<Rank, Vec<Event>>,
    refusals: BTreeMap<Rank, String>,
    postscript: Postscript,
    job_ended: Option<(Instant, String)>,
}

/// How a run ended.
pub struct Kept {
    pub exit: Exit,
    /// Why there is no verdict in the run folder, if there is none.
    pub trouble: Option<String>,
}

impl Kept {
    fn troubled(error: &anyhow::Error) -> Self {
        Self { exit: Exit::refuse(error), trouble: Some(format!("{error:#}")) }
    }
}

enum Ending {
    AllLeft,
    Incident(Incident),
    Abandoned(String),
}

impl Keeper {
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
        let invitation = door::open(local, world, sender.clone())?;
        let header = Header {
            schema: SCHEMA,
            id: door::random_word()?,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            world,
            arguments,
            injected,
            controls: Vec::new(),
            incident: None,
        };
        Ok(Self {
            invitation,
            remote: Remote(sender),
            news,
            folder: Folder::create(out, header)?,
            watch: Watch::new(world, timeout, Instant::now()),
            lines: BTreeMap::new(),
            events: BTreeMap::new(),
            refusals: BTreeMap::new(),
            postscript: Postscript::default(),
            job_ended: None,
        })
    }

    /// Runs to the end, prints the result, and tells the ranks how to exit.
    pub fn keep(mut self) -> Kept {
        let ending = self.listen();
        let abrupt = !matches!(ending, Ok(Ending::AllLeft));
        let refusal = match &ending {
            Ok(Ending::Abandoned(why)) => Some(why.clone()),
            _ => self.refusal().filter(|_| !self.has_failed()),
        };
        let kept = match (refusal, ending) {
            (Some(why), _) => {
                self.folder.discard();
                Kept::troubled(&anyhow!(why))
            }
            (_, Err(error)) => Kept::troubled(&error),
            (_, Ok(Ending::Incident(incident))) => self.conclude(Some(incident)),
            _ => self.conclude(None),
        };
        // Rank 0 goes last, since this may be its thread.
        for line in self.lines.values_mut().rev() {
            let _ = wire::send(line, &Down::Finish { exit: kept.exit, abrupt });
        }
        kept
    }

    fn tell_all(&mut self, message: &Down) {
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
                self.watch.forgive(now);
            }
            if let Some(incident) = self.watch.incident(now).or_else(|| self.job_is_gone(now)) {
                return Ok(Ending::Incident(incident));
            }
            if now - beaten > BEAT {
                beaten = now;
                self.tell_all(&Down::Beat);
            }
            if let Some(progress) = self.watch.hindmost().filter(|_| now - shown > PROGRESS_EVERY) {
                shown = now;
                text::complain(&format!("tpgate: {} s, {progress}", (now - began).as_secs()));
            }
        }
    }

    /// Closed connections say more than the launcher's status does, so they get time to arrive.
    fn job_is_gone(&self, now: Instant) -> Option<Incident> {
        let (_, how) = self.job_ended.as_ref().filter(|(when, _)| now - *when > 3 * BEAT)?;
        let ended = || self.watch.report(IncidentKind::LauncherEnded(how.clone()), Vec::new());
        Some(
            self.watch
                .never_started(format!("the launcher ended with {how}"))
                .unwrap_or_else(ended),
        )
    }

    fn take(&mut self, news: News) -> Result<Option<Ending>> {
        let now = Instant::now();
        match news {
            News::Joined(rank, host, mut line) => {
                let _ = wire::send(&mut line, &Down::Welcome(self.folder.header.id.clone()));
                self.lines.insert(rank, line);
                self.watch.joined(rank, host, now);
            }
            News::Heard(rank, message) => self.hear(rank, *message, now)?,
            News::Closed(rank, when) => {
                self.lines.remove(&rank);
                self.watch.closed(rank, when);
            }
            News::JobEnded(how) => self.job_ended = Some((now, how)),
            News::Abandoned(why) => return Ok(Some(Ending::Abandoned(why))),
            News::Interrupted(signal) => {
                let incident = self.watch.report(IncidentKind::Signalled(signal), Vec::new());
                return Ok(Some(Ending::Incident(incident)));
            }
        }
        Ok(self.watch.all_left().then_some(Ending::AllLeft))
    }

    fn hear(&mut self, rank: Rank, message: Up, now: Instant) -> Result<()> {
        let mut progress = None;
        match message {
            Up::Beat(latest) => progress = Some(latest),
            Up::Event(event) => {
                self.folder.append(rank, &event)?;
                if !matches!(event, Event::Trace(_)) {
                    self.events.entry(rank).or_default().push(event);
                }
            }
            Up::Attach(name, bytes) => self.folder.attach(&name, &bytes)?,
            Up::Signal(signal) => self.watch.signalled(rank, signal, now),
            Up::Postscript(postscript) => self.postscript = postscript,
            Up::Leave(refusal) => {
                self.refusals.extend(refusal.map(|why| (rank, why)));
                self.watch.left(rank);
            }
            Up::Examined => {}
        }
        self.watch.heard(rank, progress, now);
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
    fn refusal(&self) -> Option<String> {
        let (&first, why) = self.refusals.first_key_value()?;
        let alike = self.refusals.iter().filter(|(_, other)| *other == why);
        let ranks: Vec<Rank> = alike.map(|(rank, _)| *rank).collect();
        Some(match ranks.len() == self.folder.header.world {
            true => why.clone(),
            false => format!("{} on {}: {why}", text::ranks(&ranks), self.watch.host(first)),
        })
    }

    fn conclude(&mut self, incident: Option<Incident>) -> Kept {
        // After a death, mpirun leaves the survivors one second.
        let patience = if incident.is_some() { 3 * BEAT } else { 50 * BEAT };
        self.folder.header.controls = std::mem::take(&mut self.postscript.findings);
        let closed = self.folder.close(incident.clone());
        let evidence = self.evidence(incident);
        let verdict = report::verdict(&self.folder.path, &self.folder.header, &evidence);
        let written = closed.and_then(|()| report::publish(&self.folder.path, &verdict));
        let passed = verdict.verdict == Outcome::Pass;
        if written.is_ok() || !passed {
            if !self.postscript.text.is_empty() {
                text::say(&self.postscript.text);
            }
            text::say(&report::terminal::render(&verdict, report::terminal::colour()));
        }
        if let Err(error) = written {
            let refused = Kept::troubled(&error);
            return if passed { refused } else { Kept { exit: Exit::Failed, ..refused } };
        }
        text::say(&format!("run folder: {}", text::printable(&self.folder.path.to_string_lossy())));
        if !passed {
            self.collect_device_logs(patience);
        }
        Kept { exit: Exit::of(passed), trouble: None }
    }

    fn collect_device_logs(&mut self, patience: Duration) {
        self.tell_all(&Down::Failed);
        let deadline = Instant::now() + patience;
        let mut awaited: BTreeSet<Rank> = self.lines.keys().copied().collect();
        while !awaited.is_empty() && Instant::now() < deadline {
            match self.news.recv_timeout(BEAT / 5) {
                Ok(News::Heard(rank, message)) => match *message {
                    Up::Attach(name, bytes) => drop(self.folder.attach(&name, &bytes)),
                    Up::Examined => drop(awaited.remove(&rank)),
                    _ => {}
                },
                Ok(News::Closed(rank, _)) => drop(awaited.remove(&rank)),
                _ => {}
            }
        }
    }
}
